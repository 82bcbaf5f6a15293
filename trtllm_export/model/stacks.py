"""What a source gives and a target takes: the mathematics, and a view of the weights for each role."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from trtllm_export.base.errors import ExportError
from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.tables.layouts import slot_shapes, unpack
from trtllm_export.model.tables.schema import Architecture
from trtllm_export.model.tables.slots import Slot, entries
from trtllm_export.model.views import LowRank, View
from trtllm_export.storage.tensors import StoredTensor


@dataclass
class Stack:
    """A model, or one half of an encoder-decoder. Norm weights are the factors themselves, whatever is stored."""

    spec: ModelSpec
    architecture: Architecture
    views: dict[Slot, View] = field(default_factory=dict, repr=False)


@dataclass
class Adapter:
    """LoRA matrices by layer and site: "in" is A, and "out" is B, whose rows follow Megatron's fused matrices."""

    label: str
    rank: int
    alpha: float
    base: str | None  # where the base model was during training
    matrices: dict[tuple[int, str], dict[str, StoredTensor]] = field(default_factory=dict, repr=False)

    def misfit(self, base: object, cause: str) -> ExportError:
        return ExportError(f"{self.label} does not fit {base}", cause, "Pass the model that it was trained on.")

    def updates(self, stack: Stack, base: object) -> dict[Slot, LowRank]:
        """For each slot that it adapts, whatever form the base is stored in."""
        pending, updates = dict(self.matrices), {}
        for entry in entries(stack.architecture, stack.spec, "mcore"):
            role, parameter, layer, expert = entry.slots[0]
            site = stack.architecture.roles[role].site
            if site is None or parameter != "weight" or layer is None or expert is not None:
                continue
            if (pair := pending.pop((layer, site), None)) is None:
                continue
            shapes = slot_shapes(entry, stack.architecture)
            heights = [shape[0] for shape in shapes]
            for side, shape in (("in", (self.rank, shapes[0][1])), ("out", (sum(heights), self.rank))):
                if side not in pair or pair[side].shape != shape:
                    found = list(pair[side].shape) if side in pair else "missing"
                    raise self.misfit(base, f"linear_{side} for {entry.name} is {found}, but should be {list(shape)}.")
            for slot, left in zip(entry.slots, unpack(entry, pair["out"], heights), strict=True):
                updates[slot] = LowRank(left, View.of(pair["in"]), self.alpha / self.rank)
        if pending:
            layer, linear = min(pending)
            raise self.misfit(base, f"It adapts the {linear} linear of layer {layer}, which the model does not have.")
        return updates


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
