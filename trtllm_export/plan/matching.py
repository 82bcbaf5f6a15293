"""Choose a model's architecture, and find what a target cannot express."""

from collections.abc import Sequence
from typing import Any

from msgspec import NODEFAULT
from msgspec.structs import fields

from trtllm_export.errors import ExportError, listing
from trtllm_export.plan.config_values import Inexpressible, reference
from trtllm_export.plan.schema import Architecture
from trtllm_export.plan.slots import unmet
from trtllm_export.spec import ModelSpec, describe_field

TARGETS = ("trtllm", "hf")
_PLAIN = {field.name: field.default for field in fields(ModelSpec) if field.default is not NODEFAULT}


def inexpressible(architecture: Architecture, format: str, spec: ModelSpec) -> list[str] | None:
    """The fields that the target would silently get wrong; None if the architecture has no such target.

    A field is safe if the config carries it, the table vouches for its value, or it has the plain value.
    """
    target = architecture.target(format)
    if target is None:
        return None
    wrong = unmet(target.allows, spec)
    settled = {*architecture.when, *target.allows}
    for value in filter(None, map(reference, target.config.values())):
        settled.update(value.fields)
        try:
            value.write(spec)
        except Inexpressible:
            wrong += value.fields
    plain: dict[str, Any] = _PLAIN | {"kv_heads": spec.heads, "head_size": spec.hidden / spec.heads}
    wrong += [name for name, value in plain.items() if name not in settled and getattr(spec, name) != value]
    return list(dict.fromkeys(wrong))


def choose_architecture(spec: ModelSpec, candidates: Sequence[Architecture], hints: str, what: object) -> Architecture:
    """Of those whose facts hold, the one that most targets can express. A class name only breaks ties."""
    fitting = [architecture for architecture in candidates if not unmet(architecture.when, spec)]
    if not fitting:
        nearest = min(candidates, key=lambda architecture: len(unmet(architecture.when, spec)))
        raise ExportError(
            f"{what} matches no mapping table",
            f"The nearest is {nearest.name}, but this model has {_describe(unmet(nearest.when, spec), spec)}.",
            "If its config is wrong, mend it with --set. A new family needs a table: see docs/model-maps.md.",
        )

    def badness(architecture: Architecture) -> tuple[int, bool, int]:
        problems = [inexpressible(architecture, format, spec) for format in TARGETS]
        hinted = any(hint in hints for hint in architecture.hints)
        return sum(found != [] for found in problems), not hinted, sum(len(found or ()) for found in problems)

    return min(fitting, key=badness)


def require_expressible(architecture: Architecture, format: str, spec: ModelSpec, what: object) -> None:
    wrong = inexpressible(architecture, format, spec)
    if wrong == []:
        return
    tool = {"trtllm": "TensorRT-LLM", "hf": "Hugging Face"}[format]
    if wrong is not None:
        cause = f"{tool}'s {architecture.name} class cannot express {_describe(wrong, spec)}."
    elif spec.stack != "causal":
        cause = f"NeMo's T5 differs from {tool}'s in its biases, norms and scaling."
    else:
        cause = f"{tool} has no class with {_describe(['norm', 'positions', 'activation', 'gated', 'mlp_bias'], spec)}."
    raise refuse_target(architecture, format, spec, what, cause)


def refuse_target(architecture: Architecture, format: str, spec: ModelSpec, what: object, cause: str) -> ExportError:
    able = [other for other in TARGETS if inexpressible(architecture, other, spec) == []]
    advice = f"Use --format {listing(able)}." if able else "No target can. If the config is wrong, mend it with --set."
    return ExportError(f"{what} cannot be exported as {format}", cause, advice)


def _describe(names: Sequence[str], spec: ModelSpec) -> str:
    return listing((describe_field(spec, name) for name in names), "and")
