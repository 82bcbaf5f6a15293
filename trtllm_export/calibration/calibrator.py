"""Where a recipe's values come from: the training run, or a measurement. None is ever made up."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from trtllm_export.base.dtypes import FP8_MAX, FP8_SLACK
from trtllm_export.base.errors import ExportError, needs_extra
from trtllm_export.base.options import ConvertOptions, Progress
from trtllm_export.calibration.store import Store, Values
from trtllm_export.calibration.text import calibration_texts, token_rows
from trtllm_export.model.sites import Site
from trtllm_export.model.tables.matching import can_express
from trtllm_export.model.views import one_below_another
from trtllm_export.output.provenance import source_stamp
from trtllm_export.output.records import fingerprint, records_of
from trtllm_export.quant.schemes import Fp8
from trtllm_export.runtime.text.codec import Codec
from trtllm_export.sources.checkpoint import Checkpoint
from trtllm_export.sources.megatron.fp8_state import StoredScales, read_stored_scales
from trtllm_export.stream.memory import largest_in
from trtllm_export.stream.threads import in_order
from trtllm_export.targets.recipe import Item, Recipe

if TYPE_CHECKING:
    from trtllm_export.calibration.inputs import Observer, Pass


class Calibrator:
    """Making one refuses bad input before any work. torch is imported only if a text has to be run."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, options: ConvertOptions) -> None:
        self.checkpoint, self.recipe, self.options = checkpoint, recipe, options
        self.trained = self._trained_scales()
        runs_text = recipe.kv_cache or (recipe.needs_inputs and not self.trained)
        self.texts = calibration_texts(options.get("calibration")) if runs_text else None
        if runs_text and checkpoint.tokenizer is None:
            raise ExportError(f"{checkpoint} cannot be calibrated without a tokenizer", "Pass one with --tokenizer.")
        self._sites: dict[int, list[Site]] = defaultdict(list)
        for site in recipe.sites:
            self._sites[site.layer].append(site)

    def _trained_scales(self) -> dict[Site, StoredScales]:
        """They know nothing of an adapter, and whoever passes a text wants it used."""
        recipe = self.recipe
        if recipe.scheme != Fp8() or recipe.compensated or self.checkpoint.merged or self.options.get("calibration"):
            return {}
        stored = read_stored_scales(self.checkpoint.weights.extra_state)
        keys = {site: (site.layer, site.name, site.expert) for site in recipe.sites}
        return {site: stored[key] for site, key in keys.items()} if stored.keys() >= set(keys.values()) else {}

    @cached_property
    def _rows(self) -> list[list[int]]:
        checkpoint = self.checkpoint
        if self.texts is None or checkpoint.tokenizer is None:
            return []
        codec = Codec(checkpoint.tokenizer, str(checkpoint))
        return token_rows(codec, self.texts, checkpoint.spec.vocab, checkpoint.spec.context)

    @property
    def _heaviest_token(self) -> float | None:
        """In medians of the norm, for GPTQ. A sequence's first token can have a thousand, and would outweigh the rest.

        All later tokens attend to it, though, so it gets more where no rounding of the inputs spoils it anyway.
        """
        if not self.recipe.compensated or self.recipe.scheme is None:
            return None
        return 4.0 if self.recipe.scheme.has_input_scale else 30.0

    def fill(self, planned: str, shared: bool, progress: Progress | None) -> tuple[str, list[str]]:
        """Finish the store, and return its digest and the notes on it. `planned` is the fingerprint of the plan."""
        files, is_private = self.checkpoint.weights.files, self.texts is None and not shared
        source = source_stamp(files) if is_private else records_of(files)
        store = Store(self.recipe, fingerprint(planned, self.texts, source), is_private)
        with store.opened(shared):
            if left := [layer for layer in self.recipe.files if layer not in store.state.layers]:
                self._fill(store, left, progress or (lambda *_: None))
        return store.digest, self._notes(Counter(store.state.counts))

    def _fill(self, store: Store, layers: list[int], progress: Progress) -> None:
        sizes = Counter[int | None]()
        for slot, view in self.recipe.stack.views.items():
            sizes[slot.layer] += 2 * view.height * view.width
        done, total = 0, sum(sizes[layer] for layer in layers)
        progress(done, total)
        text, hidden = self._start(store) if self._rows else None, self.recipe.folder / "hidden.tmp"
        hidden.unlink(missing_ok=True)
        for layer in layers:
            counts = Counter[str]()
            seen = text.run_to(layer, self._heaviest_token) if text else None
            store.write(layer, self._values(layer, seen, counts))
            if text and layer != layers[-1]:
                text.save(hidden)
            store.finish(layer, counts, hidden)
            done += sizes[layer]
            progress(done, total)

    def _start(self, store: Store) -> Pass:
        with needs_extra("runtime", "calibration"):
            from trtllm_export.calibration.inputs import Pass

        device = self.options.get("device", "cpu")
        text = Pass(self.checkpoint, self._rows, device, self.recipe.kv_cache, quick=not self.recipe.compensated)
        if store.state.layers:
            text.resume(store.hidden_path, max(store.state.layers) + 1)
        return text

    def _values(self, layer: int, seen: Observer | None, counts: Counter[str]) -> Values:
        recipe, scheme, sites = self.recipe, self.recipe.scheme, self._sites[layer]
        if recipe.kv_cache and seen:
            yield Item("cache_scale", layer), self._cache_scale(layer, seen.cache_peak)
        if scheme is None:
            return
        if (
            seen
            and recipe.needs_inputs
            and (unseen := {site.name for site in sites} - {name for name, _ in seen.sites})
        ):
            raise ExportError(
                f"{self.checkpoint} cannot be calibrated: the inputs of layer {layer}'s {min(unseen)} cannot be seen",
                "Its class does not multiply by those matrices in a usual way. Spare them with --keep.",
            )
        if recipe.compensated and seen:
            from trtllm_export.calibration.compensated import CompensatedLayer

            weights = self._weight_scales([site for site in sites if site.name in recipe.stacked], counts)
            method = CompensatedLayer(recipe, seen, weights)
            yield from method.quantise(sites)
            peaks = method.input_peaks
            counts["barely reached"] += len(method.barely_reached)
        else:
            weights = self._weight_scales(sites, counts)
            peaks = {site: seen.peak(site) for site in sites} if seen else {}
            yield from ((item, np.ones(site.width, np.float32)) for site in sites if (item := recipe.pre_scale(site)))
        yield from weights.items()
        inputs: dict[Item, float] = defaultdict(float)
        for site in sites if scheme.has_input_scale else ():
            scale = self.trained[site].input if self.trained else scheme.tensor_scale(_rounded_up(peaks[site]))
            inputs[recipe.input_scale(site)] = max(inputs[recipe.input_scale(site)], scale)
        yield from inputs.items()

    def _weight_scales(self, sites: list[Site], counts: Counter[str]) -> dict[Item, float]:
        recipe, scheme, scales = self.recipe, self.recipe.scheme, defaultdict[Item, float](float)
        if scheme is None or not scheme.tensor_scale_name:
            return {}
        views = recipe.stack.views
        for site, peak in in_order(lambda site: largest_in(one_below_another([views[it] for it in site.slots])), sites):
            scale = scheme.tensor_scale(peak)
            if self.trained and scale < self.trained[site].weight * FP8_SLACK:
                scale = self.trained[site].weight
            elif self.trained:
                counts["stale"] += 1
            scales[recipe.tensor_scale(site)] = max(scales[recipe.tensor_scale(site)], scale)
        return dict(scales)

    def _cache_scale(self, layer: int, peak: float) -> float:
        scale = Fp8().tensor_scale(_rounded_up(peak))
        if self.recipe.format == "trtllm":
            return max(scale, 1.0)  # ModelOpt's floor, which it has in this format only
        if scale > 1:
            has_engine = can_express(self.recipe.stack.architecture, "trtllm", self.recipe.stack.spec)
            raise ExportError(
                f"{self.checkpoint} cannot be exported as hf with --kv-cache fp8",
                f"Keys or values of layer {layer} reach {peak:,.0f}. The PyTorch backend applies no "
                f"scale to an FP8 cache, and would clip them at {FP8_MAX:.0f}.",
                "Leave out --kv-cache, or use --format trtllm." if has_engine else "Leave out --kv-cache.",
            )
        return scale

    def _notes(self, counts: Counter[str]) -> list[str]:
        notes = []
        if self.trained:
            notes.append("The FP8 scales of weights and activations are those that training left in the checkpoint.")
        if stale := counts["stale"]:
            notes.append(f"{stale} stored weight scales would have clipped their weights, and were measured anew.")
        if self._rows:
            what = "The KV cache's scales were" if self.trained or not self.recipe.needs_inputs else "It was"
            text = self.options.get("calibration") or "the built-in text; pass text like your own with --calibration"
            notes.append(f"{what} calibrated on {sum(map(len, self._rows)):,} tokens of {text}.")
        if barely := counts["barely reached"]:
            experts = len({(site.layer, site.expert) for site in self.recipe.sites if site.expert is not None})
            notes.append(
                f"The text barely reached {barely:,} of {experts:,} experts, so their scales were searched without "
                "it. A longer and more varied --calibration would reach more."
            )
        return notes


def _rounded_up(value: float) -> float:
    """To six bits, so that machines whose arithmetic differs in the last place agree on the scale."""
    fraction, exponent = math.frexp(value)
    return math.ldexp(math.ceil(fraction * 64) / 64, exponent)
