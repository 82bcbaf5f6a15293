"""Setting two stacks against each other: their settings, and their weights under common keys."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.model.facts import facts_at
from trtllm_export.model.flattening import Facts
from trtllm_export.model.spec import ModelSpec
from trtllm_export.runtime.errors import Unloadable
from trtllm_export.runtime.hf.stack import HfStack
from trtllm_export.runtime.reference.graph import QK_NORM_EPS
from trtllm_export.runtime.reference.stack import ReferenceStack
from trtllm_export.runtime.reference.weights import reference_weights
from trtllm_export.runtime.tensors import LazyTensor, as_matrix
from trtllm_export.runtime.weights import Piece, Weight, WeightKey, WeightsByKey
from trtllm_export.verification.hf_settings import compare_configs
from trtllm_export.verification.pieces import reordered
from trtllm_export.verification.results import Difference, Verification
from trtllm_export.verification.settings import comparable, compare_settings

AnyStack = ReferenceStack | HfStack
APPROXIMATION = 5e-3  # the tolerance for TensorRT-LLM's tanh GELU, and for its fixed QK-norm epsilon
_ROTATED_ROLES = ("attn.q", "attn.k", "attn.q_norm", "attn.k_norm")
# Older releases of transformers saved these. They follow from the config, and no loader reads them.
_RECOMPUTED = re.compile(r"\.(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$")


@dataclass
class Pairing:
    settings: list[Difference]
    comparable: bool  # whether the two can be run side by side at all
    weights: Callable[[], tuple[WeightsByKey, WeightsByKey]]
    tolerances: dict[str, float] = field(default_factory=dict)  # of the parts that need more than float32's noise
    spec: ModelSpec | None = None  # the model's, if the weights go by role


def describe(stack: AnyStack) -> ModelSpec:
    """In neutral terms, to be set against a model of another class or format."""
    if isinstance(stack, ReferenceStack):
        return stack.spec
    if isinstance(table := stack.model.table_or_refusal, ExportError):
        raise Unloadable(
            f"{stack.model.label} cannot be compared with a model of another class or format, since {table.summary}",
            *table.details,
            "If a table of your own describes it, pass that with --model-map.",
        )
    return table.spec


def compare_described(model: ModelSpec, model_is_trtllm: bool, original: AnyStack, prefix: str) -> list[Difference]:
    tanh_is_forced = model_is_trtllm if model.activation == "gelu_tanh" else isinstance(original, ReferenceStack)
    return compare_settings(model, describe(original), tanh_is_forced, prefix)


def pair_stacks(model: AnyStack, original: AnyStack, prefix: str) -> Pairing:
    if isinstance(model, HfStack) and isinstance(original, HfStack) and _class_of(model) is _class_of(original):
        return _pair_within_class(model, original)
    ours, theirs = describe(model), describe(original)
    settings = compare_described(ours, isinstance(model, ReferenceStack), original, prefix)
    tolerances = {"MLP": APPROXIMATION} if ours.activation != theirs.activation else {}
    if ours.qk_norm and ours.norm_eps != QK_NORM_EPS and type(model) is not type(original):
        tolerances["attention"] = APPROXIMATION
    weights = partial(_weights_by_role, model, original, ours, theirs)
    return Pairing(settings, comparable(ours, theirs), weights, tolerances, ours)


def _class_of(stack: HfStack) -> type:
    return type(stack.model.module)


def _pair_within_class(model: HfStack, original: HfStack) -> Pairing:
    """No table is needed. Where there is one, it knows which spellings of a config mean the same."""
    modules, tables = (model.model.module, original.model.module), (model.model.table, original.model.table)
    if tables[0] and tables[1]:
        settings = compare_described(describe(model), False, original, "")
        settings += compare_configs(*modules, only=[*tables[0].unread_keys, *tables[1].unread_keys])
    else:
        settings = compare_configs(*modules)
    alike = (model.sizes.layers, model.sizes.hidden) == (original.sizes.layers, original.sizes.hidden)
    if tables[0] and tables[1] and alike and model.quantization.quant_algo:  # roles tell what feeds each linear
        return Pairing(settings, alike, lambda: (_by_role(model), _by_role(original)), spec=tables[0].spec)
    return Pairing(settings, alike, lambda: (model.weights(), original.weights()))


def _by_role(stack: AnyStack) -> WeightsByKey:
    if isinstance(stack, ReferenceStack):
        return reference_weights(stack)
    assert stack.model.table
    return stack.model.table.weights(stack.model.parameters)


def _weights_by_role(
    model: AnyStack, original: AnyStack, ours: ModelSpec, theirs: ModelSpec
) -> tuple[WeightsByKey, WeightsByKey]:
    """Weights can be permuted to suit either pairing of RoPE's channels, so the original's are put as the model's."""
    weights = _by_role(original)
    for key, weight in weights.items():
        if key.role in _ROTATED_ROLES:
            facts, other = facts_at(ours, key.layer), facts_at(theirs, key.layer)
            if facts["rope"] and other["rope"] and facts["rope_interleaved"] != other["rope_interleaved"]:
                weights[key] = reordered(weight, _other_pairing(weight.height, other))
    return _by_role(model), weights


def _other_pairing(rows: int, facts: Facts) -> torch.Tensor:
    """The order of rows that turns RoPE on neighbours into RoPE on halves, or the reverse."""
    head = torch.arange(facts["head_size"])
    rotated = int(len(head) * facts["rope_share"]) // 2 * 2
    head[:rotated] = head[:rotated].view((-1, 2) if facts["rope_interleaved"] else (2, -1)).T.flatten().clone()
    return (torch.arange(0, rows, len(head))[:, None] + head).flatten()


def pair_unloaded(model: AnyStack, original: AnyStack, result: Verification) -> tuple[WeightsByKey, WeightsByKey]:
    """Tensors of a folder that transformers does not load, such as prediction layers, are compared by name.

    One that only the model has fails, since another loader may use it, unless its class is known to pass over it.
    """
    ours, theirs = _unloaded(model), _unloaded(original)
    expected = model.model.passed_over if isinstance(model, HfStack) else []
    spare = [name for name in ours if name not in theirs and any(re.search(it, name) for it in expected)]
    stray = [name for name in ours if name not in theirs and name not in spare]
    if stray:
        result.failures.append(f"the model holds {listing(stray, 'and', 3)}, which transformers would not load")
    for side, names in (("model", spare), ("original", [name for name in theirs if name not in ours])):
        if names:
            result.notes.append(
                f"Only the {side} holds {listing(names, 'and', 3)}, which transformers does not load, "
                "and which are not compared."
            )
    shared = [name for name in ours if name in theirs]
    return _by_name(ours, shared), _by_name(theirs, shared)


def _unloaded(stack: AnyStack) -> dict[str, LazyTensor]:
    tensors = stack.model.unloaded if isinstance(stack, HfStack) else {}
    return {name: tensor for name, tensor in tensors.items() if not _RECOMPUTED.search(name)}


def _by_name(tensors: dict[str, LazyTensor], names: list[str]) -> WeightsByKey:
    return {
        WeightKey(name): Weight(*as_matrix(tensors[name].shape), "unloaded", [Piece(tensors[name], tensors[name].rows)])
        for name in names
    }
