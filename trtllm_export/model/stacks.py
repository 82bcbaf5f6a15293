"""What a source gives and a target takes: the mathematics, and a view of the weights for each role."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from trtllm_export.base.errors import ExportError
from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.tables.layouts import slot_shapes, unpack
from trtllm_export.model.tables.schema import Architecture
from trtllm_export.model.tables.slots import Entry, Slot, entries
from trtllm_export.model.views import LowRank, View, fuse, unfuse, with_one_right
from trtllm_export.storage.tensors import StoredTensor

_BRANCHES = {"linear_qkv": ("q", "k", "v"), "linear_fc1": ("gate", "up")}


@dataclass
class Stack:
    """A model, or one half of an encoder-decoder. Norm weights are the factors themselves, whatever is stored."""

    spec: ModelSpec
    architecture: Architecture
    views: dict[Slot, View] = field(default_factory=dict, repr=False)


def misfit(adapter: object, base: object, cause: str) -> ExportError:
    return ExportError(f"{adapter} does not fit {base}", cause, "Pass the model that it was trained on.")


class Adaptation(NamedTuple):
    low_rank: LowRank
    lengths: View | None = None  # DoRA's, for each row


@dataclass
class Adapter:
    """LoRA matrices by the name of their Megatron module. "in" is A, and "out" is B, whose rows follow the module's.

    Where torch_dist stores the module's weight in pieces, B is in the same ones, such as "out.z". DoRA adds
    "magnitude". Canonical LoRA has a pair for each branch of a fused module, such as "q.in" and "q.out".
    """

    label: str
    rank: int
    alpha: float
    base: str | None  # where the base model was during training
    method: str = "LoRA"
    # Until 2026, canonical LoRA added each rank's [Q; K; V] to rows that lie by KV head, and was trained so.
    concatenates_qkv: bool = False
    matrices: dict[str, dict[str, StoredTensor]] = field(default_factory=dict, repr=False)
    # Training moves a router's bias although it has no gradient, so an adapter holds the new one whole.
    replaced: dict[str, StoredTensor] = field(default_factory=dict, repr=False)

    def misfit(self, base: object, cause: str) -> ExportError:
        return misfit(self.label, base, cause)

    def updates(self, stack: Stack, base: object) -> dict[Slot, Adaptation]:
        """For each slot that it adapts, whatever form the base is stored in."""
        pending = self._kept(self.matrices, stack)
        updates: dict[Slot, Adaptation] = {}
        for entry in entries(stack.architecture, stack.spec, "mcore"):
            module, _, piece = entry.name.partition(".weight")
            if module not in self.matrices:  # a layer's experts may share one adapter
                module = module.replace(f".experts.{entry.slots[0].expert}.", ".experts.")
            if module in self.matrices:
                pending.discard(module)
                adaptations = self._adaptations(entry, module, piece, stack, base)
                updates |= dict(zip(entry.slots, adaptations, strict=True))
        if pending:
            raise self.misfit(base, f"It adapts {min(pending)}, which the model does not have.")
        return updates

    def _adaptations(self, entry: Entry, module: str, piece: str, stack: Stack, base: object) -> list[Adaptation]:
        matrices, shapes = self.matrices[module], slot_shapes(entry, stack.architecture)
        heights, width, rank = [shape[0] for shape in shapes], shapes[0][-1], self.rank
        if entry.slots[0].expert is not None and "in" in matrices:  # normalize_moe_lora lowers the experts' rank
            rank = matrices["in"].matrix_shape[0] or rank

        def matrix(name: str, *shape: int) -> StoredTensor:
            if name not in matrices or matrices[name].shape != shape:
                found = list(matrices[name].shape) if name in matrices else "missing"
                raise self.misfit(base, f"linear_{name} for {entry.name} is {found}, but should be {list(shape)}.")
            return matrices[name]

        factor, branches = self.alpha / rank, _BRANCHES.get(module.rpartition(".")[2], ())
        if len(branches) == len(heights) and any(f"{branch}.in" in matrices for branch in branches):
            pairs = [
                LowRank(View.of(matrix(f"{it}.out", height, rank)), View.of(matrix(f"{it}.in", rank, width)), factor)
                for it, height in zip(branches, heights, strict=True)
            ]
            if self.concatenates_qkv and "q" in branches:
                lefts, right = with_one_right(pairs)
                lefts = unfuse(fuse(lefts, len(matrices["q.out"].chunks)), heights, entry.facts["kv_heads"])
                pairs = [LowRank(left, right, factor) for left in lefts]
            return [Adaptation(pair) for pair in pairs]
        right = View.of(matrix("in", rank, width))
        pairs = [
            LowRank(left, right, factor) for left in unpack(entry, matrix(f"out{piece}", sum(heights), rank), heights)
        ]
        if self.method != "DoRA":
            return [Adaptation(pair) for pair in pairs]
        if module.endswith("linear_qkv") and entry.facts["qkv_bias"]:
            raise ExportError(
                f"{self.label} has DoRA on {module}, whose bias it scales too, which is not supported",
                "Merge it with the tool that trained it.",
            )
        return list(map(Adaptation, pairs, unpack(entry, matrix("magnitude", sum(heights)), heights)))

    def replacements(self, stack: Stack, base: object) -> dict[Slot, View]:
        pending, views = self._kept(self.replaced, stack), {}
        for entry in entries(stack.architecture, stack.spec, "mcore") if pending else ():
            if (tensor := self.replaced.get(entry.name)) and [tensor.shape] == slot_shapes(entry, stack.architecture):
                pending.discard(entry.name)
                views[entry.slots[0]] = View.of(tensor)
        if pending:
            raise self.misfit(base, f"It holds {min(pending)}, which the model does not have in that shape.")
        return views

    @staticmethod
    def _kept(names: Iterable[str], stack: Stack) -> set[str]:
        """Where the prediction layers are left out, so are their adapters."""
        return {name for name in names if stack.spec.predictors or not name.startswith("mtp.")}


class TokenizerRules(Protocol):
    """What a target needs to know of a tokenizer."""

    def is_overruled_by(self, model_type: str) -> bool: ...


@dataclass(kw_only=True)
class Model:
    label: str  # for messages
    dtype: str  # that an export has by default
    stacks: dict[str, Stack] = field(default_factory=dict, repr=False)  # "", or "encoder" and "decoder"
    tokenizer: TokenizerRules | None = None
    generation: dict[str, Any] = field(default_factory=dict)
    adapter: Adapter | None = None  # set if the source itself is an adapter, and then the stacks have no views
    faults: list[ExportError] = field(default_factory=list)  # `inspect` shows these, and an export is refused
    suspects: dict[str, str] = field(default_factory=dict)  # notes on facts that a converter may have got wrong

    def __str__(self) -> str:
        return self.label

    @property
    def last_stack(self) -> Stack:
        return list(self.stacks.values())[-1]

    @property
    def spec(self) -> ModelSpec:
        """Of the decoder, if there is an encoder too."""
        return self.last_stack.spec

    @property
    def model_type(self) -> str:
        return self.last_stack.architecture.name.removesuffix("_decoder")

    @property
    def family(self) -> str:
        return self.last_stack.architecture.family
