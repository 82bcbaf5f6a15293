"""What TensorRT-LLM's PyTorch backend makes of a Hugging Face config: it ignores, without a word, what it lacks.

A version of None stands for any release. Limits of its kernels, such as head sizes, it reports by itself.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.model.spec import Size
from trtllm_export.model.split_sizes import LARGEST_TP, SplitSizes
from trtllm_export.storage.documents import as_list, typed
from trtllm_export.targets.pytorch_classes import (
    ALWAYS,
    EARLY_1_3,
    JUDGED,
    LATE_1_3,
    OTHERS,
    OTHERS_AFTER_EARLY_1_3,
    BackendClass,
)

USE_ENGINE = "Try an engine instead: convert with --format trtllm, and build with TensorRT-LLM 1.2."
CONVERT = "`convert --format hf` writes the model in a form that it reads."
_OTHER_LOADER = "Serve it with another loader, such as transformers."
_BRING_CONFIG_CODE = (
    "Copy the original model's *.py files into the folder and its auto_map into config.json, "
    "and give trtllm-serve --trust_remote_code."
)
KV_CACHE_AT_RUN_TIME = (
    "Any folder gets an FP8 cache when it is served, from `kv_cache_config: {dtype: fp8}` in the file of "
    "--extra_llm_api_options."
)


@dataclass(frozen=True)
class Shortfall:
    """One way in which the backend would fail to load a model, or run it wrongly."""

    fact: str  # continues "The backend ..."
    remedy: str | None = None  # if there is none, an engine may do
    right_up_to: int | None = None  # sequences of this many tokens are still right
    mended_in: str | None = None

    def advice(self, has_engine: bool) -> str:
        return self.remedy or (USE_ENGINE if has_engine else _OTHER_LOADER)

    def sentence(self, backend: str) -> str:
        return f"{backend} {self.fact}" + (f" ({self.mended_in} mends that)." if self.mended_in else ".")


class _Rope(Struct):
    rope_type: str | None = None
    type: str | None = None  # its older spelling
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    factor: float | None = None
    original_max_position_embeddings: Size | None = None
    attention_factor: float | None = None
    truncate: bool = True
    mscale: float | None = None
    mscale_all_dim: float | None = None
    full_attention: "_Rope | None" = None  # transformers 5 nests Gemma 3's by the kind of layer

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"


class _BlockAttention(Struct):
    n_heads_in_group: Size | None = None


class _Block(Struct):
    attention: _BlockAttention


class _Config(Struct):
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    intermediate_size: Size | list[Size] | None = None  # Nemotron-H may have one for each layer
    moe_intermediate_size: Size | list[Size] | None = None
    n_routed_experts: Size | None = None
    num_experts: Size | None = None
    num_local_experts: Size | None = None
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Size | None = None
    tie_word_embeddings: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool = True  # only Qwen has this switch
    layer_types: list[str] | None = None
    rope_theta: float = 10000.0
    partial_rotary_factor: float | None = None
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    hybrid_override_pattern: str = ""
    block_configs: list[_Block] = []
    auto_map: dict[str, Any] | None = None


def _order(version: str) -> tuple[float, ...]:
    """A release candidate comes before its release."""
    final, _, candidate = version.partition("rc")
    numbers = [int(number) for number in re.findall(r"\d+", final)]
    candidates = re.findall(r"\d+", candidate)
    return (*[*numbers, 0, 0, 0][:3], int(candidates[0]) if candidates else math.inf)


def class_name(document: Mapping[str, Any]) -> str:
    names = document.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else "class named in architectures"


def lacks_class(document: Mapping[str, Any], version: str | None) -> bool:
    name = class_name(document)
    if name in JUDGED or name.startswith(OTHERS):
        return False
    if name.startswith(OTHERS_AFTER_EARLY_1_3):
        return version is not None and _order(version) <= _order(EARLY_1_3)
    return version is None or _order(version)[:2] <= _order(LATE_1_3)[:2]  # a later one must speak for itself


def _read(document: Mapping[str, Any], known: BackendClass, label: object) -> tuple[dict[str, Any], _Config]:
    fields = known.defaults | dict(document)
    return fields, typed(fields, _Config, f"{label} cannot be used")


def shortfalls(document: Mapping[str, Any], version: str | None, label: object) -> list[Shortfall]:
    """`document` is the content of config.json, and `label` names it in errors."""
    name = class_name(document)
    if lacks_class(document, version):
        return [Shortfall(f"has no {name}")]
    if name not in JUDGED:
        return []
    known = JUDGED[name]
    if missing := [key for key in known.requires if key not in document]:
        return [Shortfall(f"needs {listing(missing, 'and')}, which config.json lacks", CONVERT)]
    fields, config = _read(document, known, label)
    found = [*_keys(fields, known), *_window(config, known), *_rope_spelling(config, known), *_rope(config, known)]
    found += map(Shortfall, known.assumptions(fields))
    if name == "DeciLMForCausalLM" and "AutoConfig" not in (config.auto_map or {}):
        found.append(
            Shortfall("reads block_configs only through the model's own configuration code", _BRING_CONFIG_CODE)
        )
    if name == "Phi3ForCausalLM" and config.head_dim not in (None, config.hidden_size // config.num_attention_heads):
        found.append(Shortfall(f"ignores head_dim: {config.head_dim} when it splits qkv_proj"))
    return [it for it in found if not (version and it.mended_in and _order(version) >= _order(it.mended_in))]


def _keys(fields: dict[str, Any], known: BackendClass) -> Iterator[Shortfall]:
    for key, value in known.needs.items():
        if key not in fields:
            yield Shortfall(f"needs {key}, which config.json lacks", f'Add "{key}": {json.dumps(value)} to it.')
    for key, right in known.fixed.items():
        if key in fields and fields[key] not in right:
            yield Shortfall(f"runs {key}: {json.dumps(fields[key])} wrongly, being made for {json.dumps(right[0])}")


def _window(config: _Config, known: BackendClass) -> Iterator[Shortfall]:
    window = config.sliding_window
    if not (known.has_window and config.use_sliding_window and window and window > 0):
        return
    # Where a class does apply the window, it applies it to every layer.
    on_every_layer = "full_attention" not in (config.layer_types or ())
    if not known.window_since and config.layer_types and "sliding_attention" not in config.layer_types:
        return
    mended_in = known.window_since if on_every_layer else None
    if mended_in != ALWAYS and window < _longest_served(config):
        setting = f"sliding_window: {window}" + ("" if on_every_layer else " on some layers")
        yield Shortfall(f"ignores {setting}", right_up_to=window, mended_in=mended_in)


def _longest_served(config: _Config) -> float:
    """Left to itself, the backend stretches the context by the factor of these two scalings."""
    rope = config.rope_scaling or config.rope_parameters or _Rope()
    return config.max_position_embeddings * ((rope.factor or 1) if rope.kind in ("linear", "dynamic") else 1)


def _rope_spelling(config: _Config, known: BackendClass) -> Iterator[Shortfall]:
    """Until late in 1.3 the config is read by transformers 4, to which transformers 5's keys mean nothing."""
    old, new = config.rope_scaling, config.rope_parameters
    if old and old.kind == "default" and "default" not in known.scalings:
        yield Shortfall('cannot load a rope_scaling of the type "default"', CONVERT, mended_in=LATE_1_3)
    if old and old.rope_theta not in (None, config.rope_theta):
        yield Shortfall("ignores rope_theta inside rope_scaling", CONVERT, mended_in=LATE_1_3)
    if not new:
        return
    if new.full_attention or (new.kind != "default" and not old):
        yield Shortfall("cannot read these rope_parameters, of transformers 5", CONVERT, mended_in=LATE_1_3)
    share = config.partial_rotary_factor or 1
    if new.rope_theta not in (None, config.rope_theta) or new.partial_rotary_factor not in (None, share):
        yield Shortfall("ignores rope_parameters, of transformers 5", CONVERT, mended_in=EARLY_1_3)


def _rope(config: _Config, known: BackendClass) -> Iterator[Shortfall]:
    rope = config.rope_scaling or config.rope_parameters or _Rope()
    rope, context = rope.full_attention or rope, config.max_position_embeddings
    original = config.original_max_position_embeddings or rope.original_max_position_embeddings
    is_older_name = rope.kind in ("su", "yarn") and "longrope" in known.scalings  # as Phi-3's config class reads it
    kind = "longrope" if is_older_name else rope.kind
    if kind == "default" or not known.reads_rope:
        return
    if kind not in known.scalings:
        yield Shortfall(f"does not apply {kind} rope_scaling to this class")
    elif kind == "dynamic":
        yield Shortfall("ignores dynamic rope_scaling", right_up_to=context)
    elif kind == "yarn":
        if not known.own_yarn:
            # Its table of angles holds each row twice, as only DeepSeek's kernel expects.
            yield Shortfall("applies yarn rope_scaling wrongly", mended_in=LATE_1_3)
        lone_mscale = bool(rope.mscale) != bool(rope.mscale_all_dim) and (rope.mscale_all_dim or rope.mscale != 1)
        if rope.attention_factor is not None or not rope.truncate or lone_mscale:
            yield Shortfall("does not follow yarn's attention_factor, truncate, or an mscale without its pair")
        if not (original and rope.factor):
            advice = "Add both to rope_scaling."
            yield Shortfall("guesses yarn's factor and original_max_position_embeddings", advice)
    elif kind == "longrope" and original:
        if rope.attention_factor is not None or rope.factor not in (None, context / original):
            yield Shortfall("ignores longrope's factor and attention_factor")
        if context > original:
            fact = "applies longrope's long factors to short sequences too, if it is allowed long ones"
            yield Shortfall(fact, right_up_to=original)


def check_split(
    document: Mapping[str, Any],
    label: object,
    tp: int,
    pp: int,
    ep: int,
    split_attention: bool,
    weights_problem: Callable[[int], str | None],
) -> None:
    """`split_attention` is false where each rank runs whole attention on requests of its own.

    `weights_problem` says why the stored weights do not suit a TP size that the config allows.
    """
    if (known := JUDGED.get(class_name(document))) is None:
        return
    fields, config = _read(document, known, label)
    if pp > (layers := config.num_hidden_layers):
        raise ExportError(
            f"{label} cannot be split into {pp} pipeline stages",
            f"num_hidden_layers is {layers}. Use --pp {layers} or less.",
        )
    if pp > 1 and not known.has_pipeline:
        raise ExportError(
            f"{label} cannot be split into {pp} pipeline stages",
            "The PyTorch backend has none for this class. Use --tp.",
        )
    has_bias = bool(known.qkv_bias and fields.get(known.qkv_bias))

    def problem(size: int) -> str | None:
        if known.tp_sizes and size not in known.tp_sizes:
            return f"The PyTorch backend runs this class only on {listing(known.tp_sizes)} ranks."
        if not split_attention:
            return _mlp_problem(config, size, ep) or weights_problem(size)
        attention = _attention_problem(config, known, size, has_bias) or _undivided(fields, config, known, size)
        return attention or _mlp_problem(config, size, ep) or weights_problem(size)

    if found := problem(tp):
        sizes = [size for size in range(1, min(config.num_attention_heads, LARGEST_TP) + 1) if not problem(size)]
        advice = f"Use --tp {listing(sizes, most=20)}." if sizes else "Use fewer groups of experts."
        raise ExportError(f"{label} cannot be split {tp} ways", f"{found} {advice}")


def _attention_problem(config: _Config, known: BackendClass, tp: int, has_bias: bool) -> str | None:
    sizes = _split_sizes(config)
    kv_heads = sizes.kv_heads
    if problem := sizes.attention_problem(tp):
        return problem
    # It repeats a bias element by element, and not head by head.
    if tp > kv_heads and (has_bias or not known.repeats_kv_heads):
        return (
            f"num_key_value_heads is {kv_heads}, and the PyTorch backend repeats this model's wrongly for more ranks."
        )
    if tp > 1 and config.tie_word_embeddings and not known.splits_embedding:
        return "tie_word_embeddings is true, and the PyTorch backend cannot split this class's embedding."
    return None


def _undivided(fields: dict[str, Any], config: _Config, known: BackendClass, tp: int) -> str | None:
    for key, letter in known.divided.items():
        is_used = letter is None or letter in config.hybrid_override_pattern
        if is_used and any(isinstance(size, int) and size % tp for size in as_list(fields.get(key))):
            return f"{key} is {fields[key]}, which {tp} does not divide."
    return None


def _mlp_problem(config: _Config, tp: int, ep: int) -> str | None:
    experts = config.num_experts or config.num_local_experts or config.n_routed_experts
    if experts and (tp % ep or experts % ep):
        return f"{ep} groups of experts must divide both the {tp} ranks and the {experts} experts."
    return _split_sizes(config).mlp_problem(tp, ep if experts else 1)


def _split_sizes(config: _Config) -> SplitSizes:
    heads, width = config.num_attention_heads, config.moe_intermediate_size or config.intermediate_size or 0
    key = "moe_intermediate_size" if config.moe_intermediate_size else "intermediate_size"
    groups = (block.attention.n_heads_in_group for block in config.block_configs)
    kv_heads = math.gcd(*(heads // group for group in groups if group)) or config.num_key_value_heads or heads
    return SplitSizes(heads, kv_heads, math.gcd(*as_list(width)), "num_key_value_heads", key)
