"""Give every stored tensor its role, or a reason why it is not needed. Every disagreement goes in one report."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import count, islice, takewhile

from trtllm_export.base.dtypes import FLOATS
from trtllm_export.base.errors import ExportError
from trtllm_export.model.flattening import ByLayer
from trtllm_export.model.nemo_names import NEMO_FIELDS
from trtllm_export.model.stacks import Stack
from trtllm_export.model.tables.layouts import packed_shape, slot_shapes, unpack
from trtllm_export.model.tables.schema import Target
from trtllm_export.model.tables.slots import (
    EMBEDDING,
    HEAD,
    Entry,
    Slot,
    entries,
    is_zero_centered,
    predictor_prefix,
    terms_of,
)
from trtllm_export.sources.source import Contents, Source
from trtllm_export.storage.reshaping import as_matrix
from trtllm_export.storage.tensors import StoredTensor

_MOST_SHOWN = 6
_MOST_PREDICTORS = 64
_MOST_PROBLEMS = 10_000


class Binder:
    def __init__(self, contents: Contents, source: Source) -> None:
        self.contents, self.source = contents, source
        self.tensors, self.format = contents.tensors, contents.naming
        self.unused = dict.fromkeys(self.tensors)
        self.ignored: dict[str, str] = {}
        self.spare_head: StoredTensor | None = None  # stored although the config ties it
        self._problems: list[str] = []
        self._experts: dict[str, list[StoredTensor]] = {}  # the slices of each stacked tensor

    def _entries(self, stack: Stack, layers: Sequence[int] | None = None) -> Iterator[Entry]:
        every = entries(stack.architecture, stack.spec, self.format, layers, stored=self.tensors)
        prefix = self.contents.prefixes.get(stack.spec.stack)
        return (entry._replace(name=prefix + entry.name) for entry in every) if prefix else every

    def height_of(self, role: str, stack: Stack) -> int | None:
        """The rows of a table at the start of the model, whose length only the tensor can tell."""
        for entry in self._entries(stack, layers=()):
            if entry.slots[0] == Slot(role) and entry.name in self.tensors:
                return self.tensors[entry.name].matrix_shape[0]
        return None

    def count_predictors(self, stack: Stack) -> int:
        """Those that are stored and that the table has names for. Configs often claim ones that were dropped."""
        naming, spec = stack.architecture.naming(self.format), stack.spec
        if not (naming and naming.predictor_layer and stack.architecture.hf and stack.architecture.hf.predictor_layer):
            return 0
        prefixes = {".".join(name.split(".")[:3]) + "." for name in self.tensors}
        modules = (predictor_prefix(naming, spec, index) for index in count(0, len(spec.predictor_layers)))
        # A name that has no layer's prefix can serve only one module.
        roles = stack.architecture.roles.values()
        has_one = any(role.at == "predictor_start" and str(role.hf).startswith("/") for role in roles)
        return len(list(takewhile(prefixes.__contains__, islice(modules, 1 if has_one else _MOST_PREDICTORS))))

    def predictor_layers(self, stack: Stack) -> tuple[int, ...]:
        """A module of one layer is mostly like the last layer, but Qwen's has full attention even if that has none."""
        naming, spec = stack.architecture.naming(self.format), stack.spec
        if naming is None or len(spec.predictor_layers) > 1 or not isinstance(spec.mixer, ByLayer):
            return spec.predictor_layers

        def names_under(prefix: str) -> set[str]:
            return {name.removeprefix(prefix) for name in self.tensors if name.startswith(prefix)}

        def likeness(layer: int) -> int:
            return len(stored & names_under(naming.layer.replace("{layer}", str(layer))))

        stored = names_under(predictor_prefix(naming, spec, 0))
        last_of_each_kind = {kind: layer for layer, kind in enumerate(spec.layer_specs)}
        return (max(sorted(last_of_each_kind.values(), reverse=True), key=likeness),)

    def bind(self, stack: Stack) -> None:
        for entry in self._entries(stack):
            self.unused.pop(entry.name, None)
            if stack.spec.tied and entry.slots == [HEAD]:
                self._tie(stack, entry.name)
            elif entry.name in self.tensors:
                self._bind_entry(entry, stack)
            elif not stack.architecture.roles[entry.slots[0].role].copy_of:
                self._problems.append(f"{entry.name} is missing{self._reason_for(entry, stack)}.")
            if len(self._problems) > _MOST_PROBLEMS:
                break
        self._copy_into_predictors(stack)
        naming = stack.architecture.naming(self.format)
        for pattern, reason in naming.ignore.items() if naming else ():
            for name in [name for name in self.unused if fnmatchcase(name, pattern)]:
                self.ignored[name] = reason
                del self.unused[name]

    def _copy_into_predictors(self, stack: Stack) -> None:
        spec, each = stack.spec, len(stack.spec.predictor_layers)
        for name, role in stack.architecture.roles.items():
            if role.copy_of and (original := stack.views.get(Slot(role.copy_of))):
                first = spec.layers + (each - 1 if role.at == "predictor_end" else 0)
                for layer in range(first, spec.layers + spec.predictors * each, each):
                    stack.views.setdefault(Slot(name, layer=layer), original)

    def _tie(self, stack: Stack, name: str) -> None:
        if EMBEDDING in stack.views:
            stack.views[HEAD] = stack.views[EMBEDDING]
        if name in self.tensors:
            self.spare_head, self.ignored[name] = self.tensors[name], "the head is tied to the embedding"

    def _bind_entry(self, entry: Entry, stack: Stack) -> None:
        tensor = self.tensors[entry.name]
        roles = [stack.architecture.roles[slot.role] for slot in entry.slots]
        shapes = slot_shapes(entry, stack.architecture)
        expected = packed_shape(entry, shapes)
        if entry.stacked:
            expected = (entry.facts["experts"], *expected)
        has_padding = roles[0].split in ("table", "vocabulary") and tensor.shape[:1] > expected[:1]
        if tensor.shape != expected and not (has_padding and tensor.shape[1:] == expected[1:]):
            terms = (term for role in roles for size in role.shape for term in terms_of(size) if not term.isdecimal())
            sizes = dict.fromkeys(self._fields_for(term, stack) for term in terms)
            self._problems.append(
                f"{entry.name} has shape {list(tensor.shape)}, but the config gives {list(expected)} "
                f"(from {', '.join(sizes)})."
            )
            return
        if tensor.dtype not in FLOATS:
            raise ExportError(f"{tensor} is {tensor.dtype}", "Only bfloat16, float16 and float32 weights can be read.")
        if entry.stacked:
            if entry.name not in self._experts:
                self._experts[entry.name] = tensor.unstack()
            tensor = self._experts[entry.name][entry.slots[0].expert or 0]
        as_matrix(tensor).strips  # noqa: B018 - refuses an index whose chunks do not tile the tensor
        views = unpack(entry, tensor, [shape[0] for shape in shapes], self.contents.kv_groups)
        for slot, role, view in zip(entry.slots, roles, views, strict=True):
            if self.contents.description.zero_centered and is_zero_centered(stack.architecture, self.format, slot):
                view = view.compute(shift=1)
            if role.times_layer and entry.facts[role.times_layer]:
                view = view.compute(scale=(slot.layer or 0) + 1)
            stack.views[slot] = view

    def _fields_for(self, size: str, stack: Stack) -> str:
        """What the source's own config calls a size."""
        target = stack.architecture.naming(self.format)
        if not isinstance(target, Target):
            return NEMO_FIELDS.get(size, size)
        factors = {"q_size": ("heads", "head_size"), "kv_size": ("kv_heads", "head_size")}.get(size, (size,))
        keys = [key for key, name in target.meanings.items() if name[1:].rpartition(".")[2] in factors]
        return ", ".join(keys) or size

    def _reason_for(self, entry: Entry, stack: Stack) -> str:
        slot = entry.slots[0]
        role = stack.architecture.roles[slot.role]
        if slot == HEAD:
            return f", and the config does not tie it ({self.source.tying_field})"
        facts = [role.bias] if slot.parameter == "bias" and role.bias else list(role.when)
        return "".join(f", though {fact} is {entry.facts[fact]}" for fact in facts[-1:])

    def finish(self, stacks: list[Stack]) -> None:
        problems = self._problems + [f"{name} is stored, but the config has no place for it." for name in self.unused]
        if not problems:
            return
        numbers = (re.search(r"\b(?:layers|h)\.(\d{1,6})\.", name) for name in self.tensors)
        stored_layers = max((int(number[1]) + 1 for number in numbers if number), default=0)
        layers = max(stack.spec.layers for stack in stacks)
        if stored_layers not in (layers, layers + stacks[-1].spec.predictors):  # some formats number those on
            problems.insert(0, f"num_layers is {layers}, but the tensors hold {stored_layers} layers.")
        kinds: dict[str, str] = {}  # the same problem in every layer is shown once
        for problem in problems:
            kinds.setdefault(re.sub(r"\.\d+\.", ".", problem), problem)
        shown = list(kinds.values())[:_MOST_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"There are {len(problems) - len(shown):,} more like these.")
        raise ExportError(
            f"the config of {self.source} disagrees with its tensors",
            *shown,
            "Mend the config, or pass --set FIELD=VALUE.",
        )
