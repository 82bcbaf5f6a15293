"""The linears of a model, grouped by the input that they share."""

from dataclasses import dataclass

from trtllm_export.model.facts import facts_at
from trtllm_export.model.flattening import Facts
from trtllm_export.model.stacks import Stack
from trtllm_export.model.tables.schema import Conditions
from trtllm_export.model.tables.slots import Slot, unmet

# By role: what may scale its input channels for it, since nothing else reads that role's outputs and nothing between
# the two bends them. The facts say when that is so.
_LINEAR_BRANCH = {"gated": True, "clamp": None, "up_offset": 0}
_FEEDERS: dict[str, tuple[str, Conditions]] = {
    **dict.fromkeys(["attn.q", "latent.kv_down"], ("attn.norm", {})),
    "attn.out": ("attn.v", {}),
    "latent.q_up": ("latent.q_norm", {}),
    "mamba.x": ("mamba.norm", {}),
    "mlp.gate": ("mlp.norm", {}),
    **{f"{block}.down": (f"{block}.up", _LINEAR_BRANCH) for block in ("mlp", "moe", "shared")},
}
FUSED_SITES = ("qkv", "fc", "shared_fc")  # whose matrices a loader joins, if there are several


@dataclass(frozen=True)
class Site:
    """Matrices that loaders may fuse, such as Q, K and V. Each expert has sites of its own."""

    layer: int
    name: str
    expert: int | None
    slots: tuple[Slot, ...]
    width: int  # of the input
    feeder: Slot | None  # a norm or a linear, each of whose rows scales channels of this input and nothing else

    @property
    def is_fused(self) -> bool:
        return self.name in FUSED_SITES and len(self.slots) > 1


def sites_of(stack: Stack) -> list[Site]:
    """Embeddings, heads, routers, state-space parameters and prediction modules have none."""
    grouped: dict[tuple[int, str, int | None], list[Slot]] = {}
    for slot in stack.views:
        site = stack.architecture.roles[slot.role].site
        if site and slot.parameter == "weight" and slot.layer is not None and slot.layer < stack.spec.layers:
            grouped.setdefault((slot.layer, site, slot.expert), []).append(slot)
    facts = [facts_at(stack.spec, layer) for layer in range(stack.spec.layers)]

    sites = []
    for (layer, name, expert), slots in grouped.items():
        feeder = slots[0]._replace(role=feeder_of([slot.role for slot in slots], facts[layer]) or "")
        width = stack.views[slots[0]].width
        sites.append(Site(layer, name, expert, tuple(slots), width, feeder if feeder in stack.views else None))
    return sites


def feeder_of(roles: list[str], facts: Facts) -> str | None:
    """The role that feeds the site of these roles, in a layer with these facts."""
    feeder, conditions = next((_FEEDERS[role] for role in roles if role in _FEEDERS), (None, {}))
    return None if unmet(conditions, facts) else feeder


def channels_of_rows(rows: int, width: int, head_size: int) -> list[list[int]]:
    """For each row of a feeder, the channels that it scales. Several heads of attention may share one of V."""
    repeats = width // rows
    return [
        [(row // head_size * repeats + repeat) * head_size + row % head_size for repeat in range(repeats)]
        for row in range(rows)
    ]
