"""What each rank of a TensorRT-LLM checkpoint holds."""

from typing import NamedTuple

from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.tables.schema import Architecture, Role
from trtllm_export.model.tables.slots import Entry, Slot, entries
from trtllm_export.model.views import View


class Split(NamedTuple):
    tp: int = 1
    pp: int = 1
    ep: int = 1
    parallel_embedding: bool = False

    def layers_of(self, stage: int, layers: int) -> range:
        """The first stages take one more layer when they do not divide evenly."""
        each, extra = divmod(layers, self.pp)
        start = stage * each + min(stage, extra)
        return range(start, start + each + (stage < extra))

    def entries_of(self, stage: int, table: Architecture, spec: ModelSpec) -> list[Entry]:
        """Under the names that they have in that stage's files."""
        absent = {"start": stage > 0, "end": stage < self.pp - 1}
        every = entries(table, spec, "trtllm", self.layers_of(stage, spec.layers))
        return [entry for entry in every if not absent.get(table.roles[entry.slots[0].role].at)]

    def experts_of(self, tp_rank: int, experts: int) -> range:
        each = experts // self.ep
        return range(tp_rank % self.ep * each, (tp_rank % self.ep + 1) * each)

    def shard(self, view: View, role: Role, slot: Slot, tp_rank: int, kv_heads: int) -> View:
        index, count = (tp_rank, self.tp) if slot.expert is None else (tp_rank // self.ep, self.tp // self.ep)
        if role.split == "kv_heads" and kv_heads < count:
            return view.row_shard(index * kv_heads // count, kv_heads)
        if role.split in ("rows", "kv_heads", "vocabulary") or (role.split == "table" and self.parallel_embedding):
            return view.row_shard(index, count)
        # A row-parallel bias is added after the all-reduce, so every rank has all of it.
        return view.column_shard(index, count) if role.split == "columns" and slot.parameter == "weight" else view
