"""Choose a model's architecture, and find what a target cannot express."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.model.differences import describe_fact, differing_settings, with_tanh_gelu, without_idle_windows
from trtllm_export.model.facts import facts_at
from trtllm_export.model.flattening import absent_facts, layer_facts
from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.tables.config_values import DERIVED
from trtllm_export.model.tables.configs import UnreadableKey, read_config, write_config
from trtllm_export.model.tables.schema import HF_CLASS_KEYS, Architecture, Conditions, Role, Target
from trtllm_export.model.tables.slots import has_role, unmet
from trtllm_export.model.tables.values.basics import Inexpressible

TARGETS = ("trtllm", "hf")
_TOOLS = {"trtllm": "TensorRT-LLM", "hf": "Hugging Face", "nemo": "NeMo 1"}


def unmet_by(spec: ModelSpec, conditions: Conditions) -> list[str]:
    """A table's conditions may name derived values as well as facts."""
    facts = dict.fromkeys(conditions) | spec.facts
    for name in conditions.keys() & DERIVED.keys():
        with suppress(Inexpressible):
            facts[name] = DERIVED[name].write(spec)
    return unmet(conditions, facts)


def unmet_where_present(spec: ModelSpec, conditions: Conditions) -> list[str]:
    """A class holds a model whose layers happen to lack one of its blocks."""
    lacking = absent_facts().keys() - {name for layer in set(spec.layer_specs) for name in layer_facts(layer)}
    return unmet_by(spec, {name: value for name, value in conditions.items() if name not in lacking})


def inexpressible(architecture: Architecture, format: str, spec: ModelSpec) -> list[str] | None:
    """In words, each thing that the target would silently get wrong; None if the architecture has no such target."""
    target = architecture.target(format)
    if target is None or (format == "hf" and spec.stack != "causal"):  # a folder is written from one stack
        return None
    return [
        *(describe_fact(spec, name) for name in _lost_facts(target, format, spec)),
        *lost_literals(architecture, format),
        *_foreign_roles(architecture, format, spec),
    ]


def can_express(architecture: Architecture, format: str, spec: ModelSpec) -> bool:
    return inexpressible(architecture, format, spec) == []


def _lost_facts(target: Target, format: str, spec: ModelSpec) -> list[str]:
    return list(dict.fromkeys([*unmet_where_present(spec, target.allows), *_lost_settings(target, format, spec)]))


def _lost_settings(target: Target, format: str, spec: ModelSpec) -> list[str]:
    """Write the config, read it back, and compare: so no setting can be lost by being forgotten."""
    try:
        read_back = read_config(target, write_config(target, spec), "the config", preferred=spec.facts)
    except Inexpressible as error:
        return list(error.args)
    except UnreadableKey as error:
        return [error.key]
    except ExportError:  # sizes that contradict each other once some are left out
        return ["set of sizes"]
    if format == "trtllm":
        spec, read_back = (with_tanh_gelu(without_idle_windows(it, spec.context)) for it in (spec, read_back))
    return differing_settings(spec, read_back)


def lost_literals(architecture: Architecture, format: str) -> list[str]:
    """A literal in the Hugging Face config stands for mathematics that the spec knows nothing of."""
    hf = architecture.hf
    if hf is None or format == "hf":
        return []
    theirs = architecture.trtllm.literals if format == "trtllm" and architecture.trtllm else {}
    understood = {*HF_CLASS_KEYS, *hf.meanings, *hf.harmless}
    return [
        f"{key} = {value}"
        for key, value in hf.literals.items()
        if key not in understood and (key, value) not in (*hf.plain.items(), *theirs.items())
    ]


def _foreign_roles(architecture: Architecture, format: str, spec: ModelSpec) -> list[str]:
    """A class has the weights that its first table gave it, and no others."""
    usual = architecture.class_roles.get(format, architecture.roles)
    if usual == architecture.roles:
        return []
    one_of_each_kind = {kind: layer for layer, kind in enumerate(spec.layer_specs)}
    layers = [facts_at(spec, layer) for layer in one_of_each_kind.values()]

    def shapes(roles: dict[str, Role]) -> dict[str, object]:
        return {name: role.shape for name, role in roles.items() if any(has_role(role, facts) for facts in layers)}

    ours, theirs = shapes(architecture.roles), shapes(usual)
    return [
        f"{name} of shape {ours[name]}" if name in ours else f"the lack of {name}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]


def choose_architecture(spec: ModelSpec, candidates: Sequence[Architecture], hints: str, what: object) -> Architecture:
    """Of those whose facts hold, the one that most targets can express. A class name only breaks ties."""
    fitting = [architecture for architecture in candidates if not unmet_by(spec, architecture.when)]
    if not fitting:
        nearest = min(candidates, key=lambda architecture: len(unmet_by(spec, architecture.when)))
        raise ExportError(
            f"{what} matches no mapping table",
            f"The nearest is {nearest.name}, but this model has {describe_facts(spec, unmet_by(spec, nearest.when))}.",
            "If its config is wrong, mend it with --set. A new family needs a table: see docs/model-maps.md.",
        )

    def preference(architecture: Architecture) -> int:
        """A table with hints is a special case, so it comes first if it is named and last if it is not."""
        if not architecture.hints:
            return 1
        return 0 if any(hint in hints for hint in architecture.hints) else 2

    fitting.sort(key=preference)
    scores = []
    for architecture in fitting:
        problems = [inexpressible(architecture, format, spec) for format in TARGETS]
        refused = sum(found != [] for found in problems)
        if not refused:
            return architecture
        scores.append((refused, preference(architecture), sum(len(found or ()) for found in problems)))
    return fitting[scores.index(min(scores))]


def require_expressible(
    architecture: Architecture, format: str, spec: ModelSpec, what: object, suspects: Mapping[str, str]
) -> None:
    """`suspects` has, for each fact that a converter may have got wrong, a note on how to mend it."""
    wrong = inexpressible(architecture, format, spec)
    if wrong == []:
        return
    tool = _TOOLS[format]
    mends = []
    if wrong and (target := architecture.target(format)):
        cause = f"{tool}'s {architecture.name} class cannot express {listing(wrong, 'and')}."
        mends = [suspects[name] for name in _lost_facts(target, format, spec) if name in suspects]
    elif spec.stack != "causal":
        cause = f"T5 models are only read in {tool}'s form."
    elif format == "hf":
        facts = ["norm", "positions", "activation", "gated", "mlp_bias"]
        cause = f"{tool} has no class with {describe_facts(spec, facts)}."
    else:
        cause = no_such_target(architecture, format)
    raise refuse_target(architecture, format, spec, what, cause, *mends)


def no_such_target(architecture: Architecture, format: str) -> str:
    runner = "an engine" if format == "trtllm" else _TOOLS[format]
    return f"The {architecture.name} table states no `{format}` form, so {runner} is not known to compute it."


def refuse_target(
    architecture: Architecture, format: str, spec: ModelSpec, what: object, cause: str, *mends: str
) -> ExportError:
    able = [other for other in TARGETS if other != format and can_express(architecture, other, spec)]
    advice = f"Use --format {listing(able)}." if able else "No target can. If the config is wrong, mend it with --set."
    if mends and able:  # another format would keep what may be a fault
        advice = f"If it was trained with that setting, use --format {listing(able)}."
    return ExportError(f"{what} cannot be exported as {format}", cause, *mends, advice)


def describe_facts(spec: ModelSpec, names: Sequence[str]) -> str:
    return listing((describe_fact(spec, name) for name in names), "and")
