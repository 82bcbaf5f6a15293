"""Load the mapping tables: each entry over the one that it extends, and with what is known of the classes it names."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import yaml

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.base.options import PathArg
from trtllm_export.model.tables.checks import problems_in
from trtllm_export.model.tables.config_values import is_reference
from trtllm_export.model.tables.migration import migrate
from trtllm_export.model.tables.schema import HF_CLASS_KEYS, Architecture
from trtllm_export.storage.documents import as_list, read_yaml, typed
from trtllm_export.storage.files import File

_PACKAGE = Path(__file__).parents[2]
# The wheel holds the tables inside the package, and a checkout beside it.
TABLE_FOLDER = _PACKAGE / "model_maps" if (_PACKAGE / "model_maps").is_dir() else _PACKAGE.parent / "model_maps"
_DROP = "$drop"
_CLASS_KEYS = {"hf": HF_CLASS_KEYS, "trtllm": ("architecture",)}
Table = dict[str, Any]


@dataclass
class _Library:
    """The entries so far, which later ones can extend."""

    entries: dict[str, Table]
    classes: dict[tuple[str, str], Architecture] = field(default_factory=dict)  # the first table to name each
    withheld: dict[str, set[str]] = field(default_factory=dict)  # by entry, the targets that it inherits but lacks

    def load(self, path: Path, table: Table) -> list[Architecture]:
        architectures = []
        for name, entry in table.items():
            where = f"{name} in {path} is not a valid architecture"
            if not isinstance(entry, dict):
                raise ExportError(where, "Expected a mapping with `extends`, `when`, `roles`, `hf` or `trtllm`.")
            parent = str(entry.get("extends", "decoder"))
            if parent not in self.entries:
                raise ExportError(where, f"It extends {parent}, which is not {listing(self.entries, most=40)}.")
            merged = _extend(self.entries[parent], entry)
            withheld = self.withheld.get(parent, set()) | self._doubtful_targets(self.entries[parent], merged)
            self.entries[name] = merged
            self.withheld[name] = withheld - entry.keys()
            stated = {key: value for key, value in self.entries[name].items() if key not in self.withheld[name]}
            named = stated | {"name": name, "family": path.stem}
            architecture = typed(named, Architecture, where, "docs/model-maps.md lists the keys.")
            if path.parent != TABLE_FOLDER and (problems := problems_in(architecture)):
                raise ExportError(where, *problems)
            architectures.append(self._with_classes(architecture))
        return architectures

    def _doubtful_targets(self, parent: Table, merged: Table) -> set[str]:
        """Another Hugging Face class may compute anything, unless its first table vouches for the same targets."""
        before, after = (_section(it, "hf", "config") for it in (parent, merged))
        if not after or _class_name(before, "hf") == _class_name(after, "hf"):
            return set()
        first = self.classes.get(("hf", _class_name(after, "hf")))
        engine = _class_name(_section(merged, "trtllm", "config"), "trtllm")
        if first and first.trtllm and _class_name(first.trtllm.config, "trtllm") == engine:
            return {"nemo"}  # which `_with_classes` gives back if that table has it
        return {"trtllm", "nemo"}

    def _with_classes(self, architecture: Architecture) -> Architecture:
        """What a class computes is settled by the first table that names it. A later `when` cannot add to that."""
        replace = msgspec.structs.replace
        for format in _CLASS_KEYS:
            if (target := architecture.target(format)) is None:
                continue
            name = format, _class_name(target.config, format)
            if (first := self.classes.get(name)) and (known := first.target(format)):
                target = replace(
                    target,
                    allows=known.allows | target.allows,
                    reads=known.meanings | target.reads,
                    plain=known.plain | target.plain,
                    harmless=known.harmless | target.harmless,
                    defaults=target.defaults | known.defaults,
                    aliases=known.aliases | target.aliases,
                )
                is_unstated = (
                    "nemo" in self.withheld[architecture.name] or "nemo" not in self.entries[architecture.name]
                )
                nemo = architecture.nemo or (format == "hf" and first.nemo and is_unstated)
                roles = architecture.class_roles | {format: first.roles}
                architecture = replace(architecture, **{format: target}, nemo=nemo, class_roles=roles)
                continue
            if format == "hf":  # the class is the one that the table was written for
                architecture = replace(architecture, hf=replace(target, allows=architecture.when | target.allows))
            self.classes[name] = architecture
        return architecture


def _class_name(config: Table, format: str) -> str:
    return str([as_list(config.get(key))[:1] for key in _CLASS_KEYS[format]])


def _section(entry: Table, format: str, key: str) -> Table:
    target = entry.get(format)
    section = target.get(key) if isinstance(target, dict) else None
    return section if isinstance(section, dict) else {}


def _extend(parent: Table, entry: Table) -> Table:
    merged: Table = _merge(parent | {"hints": []}, entry | {"extends": _DROP})
    for format in _CLASS_KEYS:
        # A literal in the place of a $name still means that fact, and a key that was dropped means nothing.
        inherited, own = _section(parent, format, "config"), _section(entry, format, "config")
        pinned = {key: inherited[key] for key in own if is_reference(inherited.get(key)) and not is_reference(own[key])}
        if pinned and isinstance(merged.get(format), dict):
            merged[format] = merged[format] | {"reads": _section(merged, format, "reads") | pinned}
    return merged


def _merge(base: Any, changes: Any) -> Any:
    if not isinstance(changes, dict):
        return changes
    base = base if isinstance(base, dict) else {}
    merged = base | {key: _merge(base.get(key), value) for key, value in changes.items()}
    return {key: value for key, value in merged.items() if value != _DROP}


@cache
def _built_in() -> tuple[_Library, list[Architecture]]:
    """Every command pays for this, so it is a test that checks these files as a user's are checked."""
    tables = {path: yaml.load(path.read_bytes(), yaml.CSafeLoader) for path in sorted(TABLE_FOLDER.glob("*.yaml"))}
    library, architectures = _Library(tables.pop(TABLE_FOLDER / "base.yaml")), []
    while tables:  # a file waits for those that it extends
        path = next(path for path, table in tables.items() if _parents(table) <= {*library.entries, *table})
        architectures += library.load(path, tables.pop(path))
    return library, architectures


def _parents(table: Table) -> set[str]:
    return {entry.get("extends", "decoder") for entry in table.values()}


def built_in_architectures() -> list[Architecture]:
    return _built_in()[1]


def load_model_map(path: PathArg) -> list[Architecture]:
    if not Path(path).is_file():
        raise ExportError(f"the model map {path} does not exist", "--model-map takes a YAML file.")
    table = read_yaml(File.at(Path(path)))
    if str(version := table.pop("version", 1)) != "1":
        raise ExportError(f"{path} has format version {version}, but this release reads 1", "Upgrade trtllm-export.")
    if not table:
        raise ExportError(f"{path} describes no architecture", "docs/model-maps.md has an example.")
    library = _built_in()[0]
    entries = {name: migrate(entry) for name, entry in table.items()}
    own = _Library(dict(library.entries), dict(library.classes), dict(library.withheld))
    return own.load(Path(path), entries)
