"""What a source gives and a target takes: the mathematics, and a view of the weights for each role."""

from collections.abc import Iterable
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
    """LoRA matrices by the name of their Megatron module. "in" is A, and "out" is B, whose rows follow the module's.

    Where torch_dist stores the module's weight in pieces, B is in the same ones, such as "out.z".
    """

    label: str
    rank: int
    alpha: float
    base: str | None  # where the base model was during training
    matrices: dict[str, dict[str, StoredTensor]] = field(default_factory=dict, repr=False)
    # Training moves a router's bias although it has no gradient, so an adapter holds the new one whole.
    replaced: dict[str, StoredTensor] = field(default_factory=dict, repr=False)

    def misfit(self, base: object, cause: str) -> ExportError:
        return ExportError(f"{self.label} does not fit {base}", cause, "Pass the model that it was trained on.")

    def updates(self, stack: Stack, base: object) -> dict[Slot, LowRank]:
        """For each slot that it adapts, whatever form the base is stored in."""
        pending, updates = self._kept(self.matrices, stack), {}
        for entry in entries(stack.architecture, stack.spec, "mcore"):
            module, _, piece = entry.name.partition(".weight")
            if (matrices := self.matrices.get(module)) is None:
                continue
            pending.discard(module)
            shapes = slot_shapes(entry, stack.architecture)
            heights = [shape[0] for shape in shapes]
            for side, shape in (("in", (self.rank, shapes[0][-1])), (f"out{piece}", (sum(heights), self.rank))):
                if side not in matrices or matrices[side].shape != shape:
                    found = list(matrices[side].shape) if side in matrices else "missing"
                    raise self.misfit(base, f"linear_{side} for {entry.name} is {found}, but should be {list(shape)}.")
            for slot, left in zip(entry.slots, unpack(entry, matrices[f"out{piece}"], heights), strict=True):
                updates[slot] = LowRank(left, View.of(matrices["in"]), self.alpha / self.rank)
        if pending:
            raise self.misfit(base, f"It adapts {min(pending)}, which the model does not have.")
        return updates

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
