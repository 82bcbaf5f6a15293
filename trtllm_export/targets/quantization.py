"""The tensors and the config of a quantised export, named and shaped as ModelOpt's are."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from trtllm_export.base.version import __version__
from trtllm_export.model.stacks import Stack
from trtllm_export.model.tables.layouts import pack, slot_shapes
from trtllm_export.model.tables.slots import Entry, Slot, entries
from trtllm_export.model.views import View, one_below_another
from trtllm_export.quant.names import INPUT_SCALE, PRE_SCALE, beside
from trtllm_export.quant.schemes import Fp8, Fp8Block, Int4
from trtllm_export.targets.plan import EncodedTensor, PlannedTensor
from trtllm_export.targets.recipe import Item, Recipe
from trtllm_export.targets.splitting import Shard

_PRODUCER = {"name": "trtllm-export", "version": __version__}
_STATIC_FLOAT = {"dynamic": False, "type": "float"}
_NEVER_QUANTISED_IN_ENGINES = ["*lm_head", "*router", "*vocab_embedding", "*position_embedding"]
_IN_BACKEND = {"mlp.c_fc": "mlp.up_proj", "mlp.c_proj": "mlp.down_proj"}  # its names for StarCoder2's modules


class Quantizer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._encoded: dict[tuple[Slot, ...], tuple[View, View]] = {}  # ranks share these, so that each is rounded once

    def smoothed(self, stack: Stack) -> Stack:
        """With the norms and biases that calibration will have scaled."""
        slots = (slot for site in self.recipe.sites for slot in self.recipe.smoothed_vectors(site))
        return replace(stack, views=stack.views | {slot: self._stored(Item.of("smoothed", slot)) for slot in slots})

    def _stored(self, item: Item) -> View:
        view = self.recipe.stored(item)
        assert view is not None
        return view

    def linear(self, group: list[Entry], shard: Shard) -> dict[str, PlannedTensor]:
        """A quantised weight and its scales, or nothing. `group` is one entry, or the experts of a stacked one."""
        recipe, scheme, entry = self.recipe, self.recipe.scheme, group[0]
        if scheme is None or (site := recipe.site_of.get(entry.slots[0])) is None:
            return {}
        is_engine = recipe.format == "trtllm"
        scalar = (1,) if is_engine and isinstance(scheme, Fp8) else ()
        scales = {}
        if scheme.scales_name:
            scales[scheme.scales_name] = self._matrices(group, shard, scheme.scales_dtype, of_scales=True)
        if scheme.tensor_scale_name:
            items = dict.fromkeys(recipe.tensor_scale(recipe.site_of[expert.slots[0]]) for expert in group)
            shape = (len(items), 1) if is_engine and entry.stacked else scalar
            view = one_below_another([self._stored(item) for item in items])
            scales[scheme.tensor_scale_name] = PlannedTensor(shape, "float32", view)
        if scheme.has_input_scale:
            scales[INPUT_SCALE] = PlannedTensor(scalar, "float32", self._stored(recipe.input_scale(site)))
        if factors := recipe.stored(recipe.pre_scale(site)):
            if recipe.stack.architecture.roles[entry.slots[0].role].split == "columns":
                factors = shard(factors.transpose(), entry.slots[0], entry).transpose()
            scales[PRE_SCALE] = PlannedTensor((factors.height,), recipe.dtype, factors)
        dtype = "int8" if is_engine and isinstance(scheme, Int4) else scheme.codes_dtype
        named = {beside(entry.name, kind, recipe.format): tensor for kind, tensor in scales.items()}
        return {entry.name: self._matrices(group, shard, dtype, of_scales=False)} | named

    def _matrices(self, group: list[Entry], shard: Shard, dtype: str, of_scales: bool) -> PlannedTensor:
        views = [self._joined(entry, shard, of_scales) for entry in group]
        shape = views[0].height, views[0].width
        return PlannedTensor((len(group), *shape) if group[0].stacked else shape, dtype, one_below_another(views))

    def _joined(self, entry: Entry, shard: Shard, of_scales: bool) -> View:
        """Codes and scales are split and fused just as the values would be."""
        recipe, scheme = self.recipe, self.recipe.scheme
        assert scheme is not None
        if scheme.block[0] > 1:  # but a block of several rows may hold rows of two slots
            whole = pack(entry, [recipe.stack.views[slot] for slot in entry.slots])
            return self._rounded(entry.slots, whole)[of_scales]
        if not of_scales and (head_size := entry.facts["head_size"]):
            entry = entry._replace(facts=entry.facts | {"head_size": head_size // scheme.packing[0]})
        return pack(entry, [shard(self._of_slot(slot, of_scales), slot, entry) for slot in entry.slots])

    def _of_slot(self, slot: Slot, of_scales: bool) -> View:
        if self.recipe.compensated:
            return self._stored(Item.of("scales" if of_scales else "codes", slot))
        return self._rounded([slot], self.recipe.stack.views[slot])[of_scales]

    def _rounded(self, slots: list[Slot], view: View) -> tuple[View, View]:
        recipe, key = self.recipe, tuple(slots)
        if key not in self._encoded:
            assert recipe.scheme is not None
            tensor_scale = recipe.stored(recipe.tensor_scale(recipe.site_of[slots[0]]))
            self._encoded[key] = EncodedTensor.pair(view, recipe.scheme, tensor_scale)
        return self._encoded[key]

    def cache_scales(self, entry: Entry) -> dict[str, PlannedTensor]:
        """Those that go with the weights of K and V."""
        cached = [slot for slot in entry.slots if slot.role in ("attn.k", "attn.v") and slot.parameter == "weight"]
        if not self.recipe.kv_cache or not cached:
            return {}
        scale = self._stored(Item("cache_scale", cached[0].layer or 0))
        if self.recipe.format == "trtllm":
            return {entry.name.replace("qkv.weight", "kv_cache_scaling_factor"): PlannedTensor((1,), "float32", scale)}
        return {beside(entry.name, f"{slot.role[-1]}_scale"): PlannedTensor((), "float32", scale) for slot in cached}

    def _algorithms(self) -> dict[str, Any]:
        recipe, scheme = self.recipe, self.recipe.scheme
        algorithm = scheme.algorithm if scheme else "W8A16" if recipe.sites else None
        settings: dict[str, Any] = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8" if recipe.kv_cache else None}
        if scheme and scheme.scales_name:
            settings["group_size"] = scheme.block[1]
        if scheme and scheme.has_pre_scale:
            settings |= {"has_zero_point": False, "pre_quant_scale": True}
        return settings

    def _unquantised(self, with_site_only: bool) -> list[str]:
        """The modules of the layers whose matrices stay as they are. Loaders know all experts as one."""
        stack, modules = self.recipe.stack, []
        for entry in entries(stack.architecture, stack.spec, self.recipe.format):
            slot = entry.slots[0]
            is_matrix = slot.layer is not None and len(slot_shapes(entry, stack.architecture)[0]) > 1
            has_site = stack.architecture.roles[slot.role].site
            if is_matrix and slot not in self.recipe.site_of and (has_site or not with_site_only):
                module = entry.name.removesuffix(".weight")
                if self.recipe.format == "trtllm":  # later pipeline stages go by the first one's names
                    modules.append(module if slot.expert is None else module.rpartition(".")[0])
                    if self.recipe.scheme is None:  # INT8's loader packs every tensor that is not itself named
                        modules.append(entry.name)
                elif slot.expert is None:
                    modules.append(module)
                else:
                    experts = module.partition(".experts")[0] + ".experts"
                    modules += [experts, f"{experts}.*"]
        return list(dict.fromkeys(modules))

    def _plain_layers(self) -> list[str]:
        """DeepSeek's and GLM's classes choose a layer's kernels by its own name, and not by those of its linears.

        These stay out of config.json, whose readers would take `layers.1` for the start of `layers.10`.
        """
        stack, is_quantised = self.recipe.stack, defaultdict[str, bool](bool)
        for entry in entries(stack.architecture, stack.spec, "hf"):
            if layer := re.match(r".*?\.layers\.\d+", entry.name):
                is_quantised[layer[0]] |= entry.slots[0] in self.recipe.site_of
        return [layer for layer, quantised in is_quantised.items() if not quantised]

    def trtllm_config(self) -> dict[str, Any]:
        kept = self._unquantised(with_site_only=True) if self.recipe.sites else []
        excluded = {"exclude_modules": [*_NEVER_QUANTISED_IN_ENGINES, *kept]} if kept else {}
        return {"quantization": self._algorithms() | excluded}

    def hf_documents(self, config: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """TensorRT-LLM reads hf_quant_config.json. Other loaders read the same from config.json."""
        scheme, excluded = self.recipe.scheme, ["lm_head", *self._unquantised(with_site_only=False)]
        assert scheme is not None
        algorithms = self._algorithms()
        renamed = [name.replace(old, new) for name in excluded for old, new in _IN_BACKEND.items() if old in name]
        listed = {"exclude_modules": excluded + renamed + self._plain_layers()}
        apart = {"producer": _PRODUCER, "quantization": algorithms | listed}
        inline: dict[str, Any]
        if isinstance(scheme, Fp8Block):  # DeepSeek's dialect, the only one in which experts load
            inline = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
            inline |= {"weight_block_size": list(scheme.block), "modules_to_not_convert": excluded}
            return {"config.json": config | {"quantization_config": inline}, "hf_quant_config.json": apart}
        groups = {key: algorithms[key] for key in algorithms.keys() & {"group_size"}}
        inline = {"ignore": excluded, "quant_algo": scheme.algorithm, **groups}
        inline |= {"producer": _PRODUCER, "quant_method": "modelopt"}
        if scheme.has_input_scale:
            numbers = _STATIC_FLOAT | {"num_bits": scheme.grid.bits} | groups
            group = {"input_activations": numbers, "weights": numbers, "targets": ["Linear"]}
            inline["config_groups"] = {"group_0": group}
        if self.recipe.kv_cache:
            inline["kv_cache_scheme"] = _STATIC_FLOAT | {"num_bits": 8}
        return {"config.json": config | {"quantization_config": inline}, "hf_quant_config.json": apart}
