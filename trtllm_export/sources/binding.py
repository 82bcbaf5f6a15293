"""Give every stored tensor its role, or a reason why it is not needed. Every disagreement goes in one report."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from trtllm_export.dtypes import FLOATS
from trtllm_export.errors import ExportError
from trtllm_export.plan.schema import Architecture
from trtllm_export.plan.slots import Entry, Slot, entries, is_transposed, slot_shape, unpack
from trtllm_export.plan.views import View
from trtllm_export.spec import NEMO_FIELDS, ModelSpec
from trtllm_export.storage.tensors import StoredTensor

HEAD, EMBEDDING = Slot("head"), Slot("embedding")
_MOST_PROBLEMS = 6


@dataclass
class Stack:
    """A model, or one half of an encoder-decoder. Norm weights are the factors themselves, whatever is stored."""

    spec: ModelSpec
    architecture: Architecture
    views: dict[Slot, View] = field(default_factory=dict, repr=False)


class Binder:
    def __init__(self, tensors: dict[str, StoredTensor], format: str, what: object) -> None:
        self.tensors = tensors
        self.format = format
        self.what = what
        self.unused = dict.fromkeys(tensors)
        self.ignored: dict[str, str] = {}
        self.spare_head: StoredTensor | None = None  # stored although the config ties it
        self._problems: list[str] = []

    def height_of(self, role: str, stack: Stack) -> int | None:
        """The rows of a table at the start of the model, whose length only the tensor can tell."""
        for entry in entries(stack.architecture, stack.spec, self.format, layers=(), stored=self.tensors):
            if entry.slots[0] == Slot(role) and entry.name in self.tensors:
                return self.tensors[entry.name].matrix_shape[0]
        return None

    def bind(self, stack: Stack, zero_centered: bool, head_groups: int) -> None:
        for entry in entries(stack.architecture, stack.spec, self.format, stored=self.tensors):
            self.unused.pop(entry.name, None)
            if stack.spec.tied and entry.slots == [HEAD]:
                self._tie(stack, entry.name)
            elif entry.name not in self.tensors:
                self._problems.append(f"{entry.name} is missing{_reason_for(entry, stack)}.")
                if len(self._problems) > 10_000:
                    break
            else:
                self._bind_entry(entry, stack, zero_centered, head_groups)
        naming = stack.architecture.naming(self.format)
        for pattern, reason in naming.ignore.items() if naming else ():
            for name in [name for name in self.unused if fnmatchcase(name, pattern)]:
                self.ignored[name] = reason
                del self.unused[name]

    def _tie(self, stack: Stack, name: str) -> None:
        if EMBEDDING in stack.views:
            stack.views[HEAD] = stack.views[EMBEDDING]
        if name in self.tensors:
            self.spare_head, self.ignored[name] = self.tensors[name], "the head is tied to the embedding"

    def _bind_entry(self, entry: Entry, stack: Stack, zero_centered: bool, head_groups: int) -> None:
        tensor, spec = self.tensors[entry.name], stack.spec
        roles = [stack.architecture.roles[slot.role] for slot in entry.slots]
        shapes = [slot_shape(role, slot.parameter, spec) for role, slot in zip(roles, entry.slots, strict=True)]
        heights = [shape[0] for shape in shapes]
        expected = (sum(heights), *shapes[0][1:])[:: -1 if is_transposed(entry) else 1]
        view = View.of(tensor)
        if roles[0].split in ("table", "vocabulary") and tensor.shape[1:] == expected[1:] and view.height > heights[0]:
            view = view.take_rows(range(heights[0]))  # the rest is padding
        elif tensor.shape != expected:
            sizes = dict.fromkeys(NEMO_FIELDS.get(size, size) for role in roles for size in role.shape)
            self._problems.append(
                f"{entry.name} has shape {list(tensor.shape)}, but the config gives {list(expected)} "
                f"(from {', '.join(sizes)})."
            )
            return
        if tensor.dtype not in FLOATS:
            raise ExportError(f"{tensor} is {tensor.dtype}", "Only bfloat16, float16 and float32 weights can be read.")
        tensor.strips  # noqa: B018 - refuses an index whose chunks do not tile the tensor
        for slot, role, part in zip(entry.slots, roles, unpack(entry, view, heights, head_groups), strict=True):
            if role.norm and zero_centered and slot.parameter == "weight":
                part = part.compute(shift=1)
            if role.times_layer and getattr(spec, role.times_layer):
                part = part.compute(scale=(slot.layer or 0) + 1)
            stack.views[slot] = part

    def finish(self, stacks: list[Stack]) -> None:
        problems = self._problems + [f"{name} is stored, but the config has no place for it." for name in self.unused]
        if not problems:
            return
        numbers = (re.search(r"\b(?:layers|h)\.(\d{1,6})\.", name) for name in self.tensors)
        stored_layers = max((int(number[1]) + 1 for number in numbers if number), default=0)
        if stored_layers != (layers := max(stack.spec.layers for stack in stacks)):
            problems.insert(0, f"num_layers is {layers}, but the tensors hold {stored_layers} layers.")
        kinds: dict[str, str] = {}  # the same problem in every layer is shown once
        for problem in problems:
            kinds.setdefault(re.sub(r"\.\d+\.", ".", problem), problem)
        shown = list(kinds.values())[:_MOST_PROBLEMS]
        more = [f"There are {len(problems) - len(shown):,} more like these."] * (len(problems) > len(shown))
        raise ExportError(
            f"the config of {self.what} disagrees with its tensors",
            *shown,
            *more,
            "Mend the config, or pass --set FIELD=VALUE.",
        )


def _reason_for(entry: Entry, stack: Stack) -> str:
    slot = entry.slots[0]
    role = stack.architecture.roles[slot.role]
    if slot == HEAD:
        return ", and the config does not tie it (share_embeddings_and_output_weights)"
    facts = [role.bias] if slot.parameter == "bias" and role.bias else list(role.when)
    return "".join(f", though {fact} is {getattr(stack.spec, fact)}" for fact in facts[-1:])
