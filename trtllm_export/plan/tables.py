"""Load and check the mapping tables."""

from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from trtllm_export.errors import ExportError, listing
from trtllm_export.options import PathArg
from trtllm_export.plan.config_values import SPEC_NAMES, reference
from trtllm_export.plan.schema import Architecture, Role
from trtllm_export.plan.slots import FORMATS
from trtllm_export.storage.documents import as_list, read_yaml
from trtllm_export.storage.files import File

# Where several architectures fit a model equally well, the first family wins.
FAMILIES = ("llama", "qwen", "gemma", "gpt", "mixtral", "phi3", "baichuan", "chatglm", "t5")
_PACKAGE = Path(__file__).parent.parent
# The wheel holds the tables inside the package, and a checkout beside it.
TABLE_FOLDER = _PACKAGE / "model_maps" if (_PACKAGE / "model_maps").is_dir() else _PACKAGE.parent / "model_maps"
_DROP = "$drop"
_SIZES = (
    "hidden",
    "heads",
    "kv_heads",
    "head_size",
    "q_size",
    "kv_size",
    "ffn",
    "vocab",
    "context",
    "experts",
    "relative_buckets",
)


@cache
def _built_in() -> tuple[dict[str, Any], list[Architecture]]:
    entries = read_yaml(File.at(TABLE_FOLDER / "base.yaml"))
    return entries, [found for family in FAMILIES for found in _load(TABLE_FOLDER / f"{family}.yaml", entries)]


def built_in_architectures() -> list[Architecture]:
    return _built_in()[1]


def load_model_map(path: PathArg) -> list[Architecture]:
    if not Path(path).is_file():
        raise ExportError(f"the model map {path} does not exist", "--model-map takes a YAML file.")
    return _load(Path(path), dict(_built_in()[0]))


def _load(path: Path, entries: dict[str, Any]) -> list[Architecture]:
    """Each entry is added to `entries`, so that later ones can extend it."""
    architectures = []
    table = read_yaml(File.at(path))
    if (version := table.pop("version", 1)) != 1:
        raise ExportError(f"{path} has format version {version}, but this release reads 1", "Upgrade trtllm-export.")
    if not table:
        raise ExportError(f"{path} describes no architecture", "docs/model-maps.md has an example.")
    for name, entry in table.items():
        where = f"{name} in {path} is not a valid architecture"
        if not isinstance(entry, dict):
            raise ExportError(where, "Expected a mapping with `extends`, `when`, `roles`, `hf` or `trtllm`.")
        parent = str(entry.pop("extends", "decoder"))
        if parent not in entries:
            raise ExportError(where, f"It extends {parent}, which is not {listing(entries, most=40)}.")
        _rename_windows_key(entry)
        entries[name] = _merge(entries[parent] | {"hints": []}, entry)
        try:
            architectures.append(msgspec.convert(entries[name] | {"name": name, "family": path.stem}, Architecture))
        except msgspec.ValidationError as error:
            raise ExportError(where, f"{error}.") from error
        if problems := _problems(architectures[-1]):
            raise ExportError(where, *problems)
    return architectures


def _rename_windows_key(entry: dict[str, Any]) -> None:
    """A table written for 0.1.0 may put the windows in runtime_defaults, on which trtllm-build fails."""
    match entry:
        case {"trtllm": {"config": {"runtime_defaults": {"max_attention_window": windows}} as config}}:
            pass
        case {"trtllm": {"config": {"runtime_defaults": windows} as config}}:
            pass
        case _:
            return
    del config["runtime_defaults"]
    config["max_attention_window"] = windows


def _merge(base: Any, changes: Any) -> Any:
    if not isinstance(changes, dict):
        return changes
    base = base if isinstance(base, dict) else {}
    merged = base | {key: _merge(base.get(key), value) for key, value in changes.items()}
    return {key: value for key, value in merged.items() if value != _DROP}


def _can_fuse(a: Role, b: Role) -> bool:
    """Roles that the same model never has may share a name too."""
    exclusive = any(b.when.get(fact, value) != value for fact, value in a.when.items())
    return exclusive or (a.at, a.shape[1:], a.site, a.norm) == (b.at, b.shape[1:], b.site, b.norm)


def _problems(architecture: Architecture) -> list[str]:
    """What the schema's types cannot say."""
    problems = []
    used = list(architecture.when)
    for name, role in architecture.roles.items():
        used += [*role.shape, *role.when, *as_list(role.bias), *as_list(role.times_layer)]
        if len(role.shape) not in (1, 2):
            problems.append(f"The shape of {name} must have one or two sizes.")
        problems += [f"{size} is no size." for size in role.shape if size in SPEC_NAMES and size not in _SIZES]
    for target, key in (
        (architecture.trtllm, "architecture"),
        (architecture.hf, "model_type"),
        (architecture.hf, "architectures"),
    ):
        if target and not target.config.get(key):
            problems.append(f"A config lacks {key}.")
    for target in filter(None, (architecture.hf, architecture.trtllm)):
        used += target.allows
        for key, value in target.config.items():
            try:
                reference(value)
            except KeyError:
                problems.append(f"{key} refers to {value}, which the spec does not supply.")
    for format in FORMATS:
        if naming := architecture.naming(format):
            if "{layer}" not in naming.layer:
                problems.append(f"{format}'s `layer` lacks {{layer}}, so all layers would have the same names.")
            names: dict[str, str] = {}
            for role_name, role in architecture.roles.items():
                for name in as_list(getattr(role, format)):
                    if naming.layouts.get(name) == "transposed" and len(role.shape) == 1:
                        problems.append(f"{name} is a vector, which cannot be transposed.")
                    first = names.setdefault(name, role_name)
                    if not _can_fuse(architecture.roles[first], role) and first != role_name:
                        problems.append(f"{first} and {role_name} cannot share the {format} name {name}.")
            problems += [
                f"{format} has a layout for {name}, which no role uses."
                for name in naming.layouts.keys() - names.keys()
            ]
    return problems + [f"{name} is no field of the spec." for name in dict.fromkeys(used) if name not in SPEC_NAMES]
