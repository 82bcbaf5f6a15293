"""A PEFT adapter as changes to the views of its base, whatever form that is stored in."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from trtllm_export.base.errors import ExportError
from trtllm_export.model.stacks import Stack, misfit
from trtllm_export.model.tables.layouts import is_transposed, packed_shape, slot_shapes, unpack, untransposed
from trtllm_export.model.tables.slots import EMBEDDING, HEAD, Entry, Slot, entries, is_zero_centered
from trtllm_export.model.views import LowRank, View, one_below_another
from trtllm_export.sources.hf.folder import HuggingFace
from trtllm_export.sources.hf.peft_folder import PeftAdapter, ends_with_any
from trtllm_export.sources.source import Source
from trtllm_export.storage.reshaping import every_nth
from trtllm_export.storage.tensors import Shape, StoredTensor

_TOKENS = "trainable_tokens_delta"
_SAVE_BOTH = "For new tokens, save the embedding and the head with save_embedding_layers=True."
_SHARED_IN_T5 = ("embedding", "head", "attn.relative")  # each serves several places
_Pieces = dict[str, StoredTensor]


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


@dataclass
class _Touched:
    """The names of a model's tensors that an adapter may mean, where a table has several for one role."""

    modules: Collection[str]
    whole: Collection[str]

    def __contains__(self, name: object) -> bool:
        return name in self.whole or _module_of(str(name)) in self.modules


class Base(Protocol):
    """The checkpoint that an adapter is merged into."""

    kind: type[Source]


def merge_peft(adapter: PeftAdapter, stacks: Sequence[Stack], base: Base) -> None:
    """Change the stacks' views and specs. Each tensor of the adapter must find a place in one of them."""
    left = set.intersection(*(_Merger(adapter, stack, base).merge() for stack in stacks))
    if left and len(stacks) > 1:
        raise ExportError(
            f"{adapter.folder} holds {min(left)}, which cannot be merged into {base}",
            "In T5, only the linears and norms of the layers can. For this adapter, try peft's merge_and_unload.",
        )
    if left:
        raise misfit(adapter.folder, base, f"It holds {min(left)}, which the model has no place for.")


class _Merger:
    def __init__(self, adapter: PeftAdapter, stack: Stack, base: Base) -> None:
        self.adapter, self.config, self.stack, self.base = adapter, adapter.config, stack, base
        if stack.architecture.hf is None:
            raise self._misfit(f"The {stack.architecture.name} table has no Hugging Face names.")
        self.naming = stack.architecture.hf
        self.whole = {self._full_name(name): tensor for name, tensor in adapter.whole.items()}
        self.own_names = {self._full_name(module): module for module, _ in adapter.pieces}  # patterns match these
        self.pieces = {(self._full_name(module), depth): dict(it) for (module, depth), it in adapter.pieces.items()}
        every = entries(stack.architecture, stack.spec, "hf", stored=_Touched(self.own_names, self.whole))
        self.is_half = stack.spec.stack in ("encoder", "decoder")
        self.entries = [entry for entry in every if not (self.is_half and entry.slots[0].role in _SHARED_IN_T5)]

    def merge(self) -> set[str]:
        """Gives the names of the tensors that it had no place for.

        Whole tensors come first, since the low-rank updates were trained on top of them.
        """
        if not self.is_half:
            self._replace_tables()
            self._replace_tokens()
        self._replace_whole_tensors()
        self._adapt_linears()
        self._adapt_stacked_experts()
        if not self.is_half:
            views, spec = self.stack.views, self.stack.spec
            tied = spec.tied and views[HEAD] is views[EMBEDDING]
            self.stack.spec = replace(spec, tied=tied, vocab=views[EMBEDDING].height)
        return {tensor.name for pieces in (self.whole, *self.pieces.values()) for tensor in pieces.values()}

    def _full_name(self, name: str) -> str:
        """An adapter may be of the model without its head, or of a class that has another prefix."""
        prefix, other = self.naming.optional_prefix, self.naming.other_prefix
        if other and name.startswith(other):
            return prefix + name.removeprefix(other)
        return name if name.startswith((prefix, "lm_head")) else prefix + name

    def _misfit(self, cause: str) -> ExportError:
        return misfit(self.adapter.folder, self.base, cause)

    def _shaped(self, tensor: StoredTensor, shape: Shape) -> StoredTensor:
        if tensor.shape != shape:
            raise self._misfit(f"{tensor.name} is {list(tensor.shape)}, but should be {list(shape)}.")
        return tensor

    def _take(self, pieces: _Pieces, piece: str, shape: Shape, module: str) -> StoredTensor:
        if piece not in pieces:
            raise self._misfit(f"It lacks lora_{piece} for {module}.")
        return self._shaped(pieces.pop(piece), shape)

    def _table_names(self) -> dict[Slot, str]:
        return {entry.slots[0]: entry.name for entry in self.entries if entry.slots[0] in (EMBEDDING, HEAD)}

    def _replace_tables(self) -> None:
        """The embedding and the head, whose rows become the vocabulary."""
        views, spec, names = self.stack.views, self.stack.spec, self._table_names()
        saved = {slot: self.whole.pop(name) for slot, name in names.items() if name in self.whole}
        if not saved:
            return
        first = next(iter(saved.values()))
        rows = first.matrix_shape[0]
        for slot in (EMBEDDING, HEAD):
            if slot in saved:
                views[slot] = View.of(self._shaped(saved[slot], (rows, spec.hidden)))
        if spec.tied and self._stay_tied(saved, names):
            views[EMBEDDING] = views[HEAD] = View.of(first)
        for slot in (EMBEDDING, HEAD):
            if views[slot].height < rows:
                raise self._misfit(
                    f"{first.name} has {rows:,} rows, but the model's {slot.role} has {views[slot].height:,}, and the "
                    f"adapter does not replace it. {_SAVE_BOTH}"
                )
            views[slot] = views[slot].take_rows(range(rows))
        if rows != spec.vocab:
            self._allow_new_vocabulary(first.name)

    def _allow_new_vocabulary(self, cause: str) -> None:
        if self.stack.spec.predictors or Slot("head", "bias") in self.stack.views:
            raise self._misfit(f"{cause} changes the vocabulary, which other tensors of the model depend on.")

    def _stay_tied(self, saved: dict[Slot, StoredTensor], names: dict[Slot, str]) -> bool:
        """A module in modules_to_save is trained as a copy of its own."""
        from trtllm_export.storage.equality import same_rows

        if len(saved) == 2:
            return same_rows(saved[HEAD], saved[EMBEDDING], saved[HEAD].shape[0])
        return not any(ends_with_any(_module_of(names[slot]), self.config.modules_to_save) for slot in saved)

    def _replace_whole_tensors(self) -> None:
        architecture, used = self.stack.architecture, set()
        for entry in self.entries:
            if (tensor := self.whole.get(entry.name)) is None:
                continue
            used.add(entry.name)
            shapes = slot_shapes(entry, architecture)
            if entry.stacked:
                self._shaped(tensor, (entry.facts["experts"], *packed_shape(entry, shapes)))
                tensor = tensor.unstack()[entry.slots[0].expert or 0]
            self._shaped(tensor, packed_shape(entry, shapes))
            for slot, view in zip(entry.slots, unpack(entry, tensor, [shape[0] for shape in shapes]), strict=True):
                is_less_one = self.naming.zero_centered and is_zero_centered(architecture, "hf", slot)
                self.stack.views[slot] = view.compute(shift=1) if is_less_one else view
        self.whole = {name: tensor for name, tensor in self.whole.items() if name not in used}

    def _replace_tokens(self) -> None:
        """Despite its name, the tensor holds the new rows themselves."""
        views, vocab = self.stack.views, self.stack.views[EMBEDDING].height
        modules = {slot: _module_of(name) for slot, name in self._table_names().items()}
        tokens = {slot: self.config.tokens_of(module) for slot, module in modules.items()}
        tokens[HEAD] = tokens.get(HEAD) or tokens[EMBEDDING]
        stored = {
            slot: pieces.pop(_TOKENS)
            for slot, module in modules.items()
            if _TOKENS in (pieces := self.pieces.get((module, 0), {}))
        }
        # A tied head follows the embedding, unless it was given other tokens to train.
        follows = views[HEAD] is views[EMBEDDING] and EMBEDDING in stored
        if follows and tokens[HEAD] == tokens[EMBEDDING]:
            stored.pop(HEAD, None)
        if list(stored) == [EMBEDDING] and not follows:
            self._refuse_lost_tie()
        for slot, rows in stored.items():
            views[slot] = self._with_rows(views[slot], tokens[slot], rows)
        if follows and HEAD not in stored:
            views[HEAD] = views[EMBEDDING]
        if views[HEAD].height != views[EMBEDDING].height:
            raise self._misfit(f"It adds tokens to only one of the embedding and the head. {_SAVE_BOTH}")
        if views[EMBEDDING].height != vocab:
            self._allow_new_vocabulary("trainable_token_indices")

    def _refuse_lost_tie(self) -> None:
        """NeMo's importers may store a tied head as a copy, and the adapter does not say whether its own was tied."""
        from trtllm_export.storage.equality import same_rows

        if issubclass(self.base.kind, HuggingFace):  # peft goes by the same config
            return
        head, embedding = (self.stack.views[slot] for slot in (HEAD, EMBEDDING))
        if same_rows(head.parts[0].tensor, embedding.parts[0].tensor, embedding.height):
            raise ExportError(
                f"{self.adapter.folder} does not say whether its tokens were trained in the head too",
                f"The head of {self.base} equals the embedding, but is not tied to it.",
                f"If they were tied in training, pass --set {self.base.kind.tying_field}=true. "
                "If not, convert the base with --format hf, and merge into that.",
            )

    def _with_rows(self, table: View, tokens: list[int], tensor: StoredTensor) -> View:
        """Tokens past the table's end are added to it, if they leave no gap."""
        rows = View.of(self._shaped(tensor, (len(tokens), table.width)))
        runs, top = [], 0
        for token, row in sorted({token: row for row, token in enumerate(tokens)}.items()):
            if not 0 <= token <= max(top, table.height):
                raise self._misfit(
                    f"trainable_token_indices has {token}, but there are {table.height:,} tokens. {_SAVE_BOTH}"
                )
            runs += [table.take_rows(range(top, token)), rows.take_rows(range(row, row + 1))]
            top = token + 1
        return one_below_another([*runs, table.take_rows(range(top, max(top, table.height)))])

    def _adapt_linears(self) -> None:
        views = self.stack.views
        for entry in self.entries:
            module = _module_of(entry.name)
            if entry.stacked or not entry.name.endswith(".weight") or not (pieces := self.pieces.get((module, 0))):
                continue
            own_name = self.own_names[module]
            if ends_with_any(f"{own_name}.weight", self.config.target_parameters):
                own_name += ".weight"
            rank, factor = self.config.rank_and_factor(own_name)
            # A table is looked up by row, so its rows are the inputs.
            is_table = entry.slots[0].role in ("embedding", "positions")
            matrices = [views[slot].transpose() if is_table else views[slot] for slot in entry.slots]
            heights, upright = [matrix.height for matrix in matrices], untransposed(entry)
            a = View.of(self._take(pieces, "A", (rank, matrices[0].width), module))
            bs = unpack(upright, self._take(pieces, "B", (sum(heights), rank), module), heights)
            lengths: list[View | None] = [None for _ in heights]
            if self.config.use_dora:
                lengths = [*unpack(upright, self._take(pieces, "magnitude_vector", (sum(heights),), module), heights)]
            for slot, matrix, b, length in zip(entry.slots, matrices, bs, lengths, strict=True):
                merged = matrix.add(LowRank(b, a, factor), length)
                views[slot] = merged.transpose() if is_table else merged

    def _adapt_stacked_experts(self) -> None:
        """The adapter of a module's last parameter is the outermost."""
        parameters: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
        for entry in self.entries:
            module, _, parameter = entry.name.rpartition(".")
            if entry.stacked and module in self.own_names:
                own_name = f"{self.own_names[module]}.{parameter}"
                if entry.slots[0].parameter == "weight" and ends_with_any(own_name, self.config.target_parameters):
                    parameters[module][own_name].append(entry)
        adapted = [
            (name, experts, self.pieces.get((module, depth), {}))
            for module, targets in parameters.items()
            for depth, (name, experts) in enumerate(reversed(targets.items()))
        ]
        if adapted:
            swapped = self._has_swapped_sides([(experts[0], pieces) for _, experts, pieces in adapted])
            for name, experts, pieces in adapted:
                self._adapt_parameter(name, experts, pieces, swapped)

    def _sizes(self, entry: Entry) -> Shape:
        """Of the outputs and the inputs."""
        shape = packed_shape(entry, slot_shapes(entry, self.stack.architecture))
        return shape[::-1] if is_transposed(entry) else shape

    def _has_swapped_sides(self, adapted: list[tuple[Entry, _Pieces]]) -> bool:
        """For some models, some releases of peft take the outputs for the inputs. Only the shapes tell."""
        for entry, pieces in adapted:
            outputs, inputs = self._sizes(entry)
            if outputs != inputs:
                return "A" in pieces and pieces["A"].matrix_shape[1] == outputs
        raise ExportError(
            f"{self.adapter.folder} adapts only square matrices of the experts",
            "Releases of peft differ in which way round they store those. Merge it with the one that trained it.",
        )

    def _adapt_parameter(self, name: str, experts: list[Entry], pieces: _Pieces, swapped: bool) -> None:
        """A has the experts one after another, and B has them in turn."""
        views, count, (rank, factor) = self.stack.views, len(experts), self.config.rank_and_factor(name)
        height, width = self._sizes(experts[0])[:: -1 if swapped else 1]
        all_a = self._take(pieces, "A", (count * rank, width), name)
        all_b = self._take(pieces, "B", (height, count * rank), name)
        for index, entry in enumerate(experts):
            a, b = all_a.take(range(index * rank, (index + 1) * rank)), every_nth(all_b, 1, index, count)
            heights, upright = [views[slot].height for slot in entry.slots], untransposed(entry)
            if swapped:
                lefts = unpack(upright._replace(layouts=[*upright.layouts, "transposed"]), a, heights)
                right = View.of(b).transpose()
            else:
                lefts, right = unpack(upright, b, heights), View.of(a)
            for slot, left in zip(entry.slots, lefts, strict=True):
                views[slot] = views[slot].add(LowRank(left, right, factor))
