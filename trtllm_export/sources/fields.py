"""A source's config, read field by field so that nothing in it goes unaccounted for."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from fnmatch import translate
from pathlib import Path
from typing import Any

from trtllm_export.base.errors import ExportError
from trtllm_export.storage.documents import typed

REQUIRED: Any = object()
_HARMLESS = Path(__file__).with_name("harmless")


class Fields:
    def __init__(
        self, values: Mapping[str, Any], what: object, prefix: str = "", overridden: Collection[str] = ()
    ) -> None:
        self.values = values
        self.what = what
        self.prefix = prefix
        self.overridden = overridden  # the fields that --set gave
        self.asked: set[str] = set()

    def get(self, name: str, kind: Any, default: Any = REQUIRED) -> Any:
        """The field as a value of the type `kind`. Null stands for the default."""
        self.asked.add(name)
        value = self.values.get(name)
        if value is None:
            if default is REQUIRED:
                raise self.refusal(name, "It is required.")
            return default
        return typed(value, kind, self._problem(name), self._mend(name), strict=False)

    def choice(self, name: str, meanings: Mapping[str, Any], default: str) -> Any:
        word = str(self.get(name, str | int, default)).lower()
        if word not in meanings:
            raise self.unsupported(name, f"Supported: {', '.join(meanings)}.")
        return meanings[word]

    def section(self, name: str) -> Fields:
        return Fields(self.get(name, dict[Any, Any], {}), self.what, f"{self.prefix}{name}.")

    def respelled(self, values: Mapping[str, Any]) -> Fields:
        """The same config in other terms. What is asked of either counts for both."""
        other = Fields(values, self.what, self.prefix, self.overridden)
        other.asked = self.asked
        return other

    def require_plain(self, plain: Mapping[str, tuple[Any, ...]]) -> None:
        """Refuse settings that change the mathematics in a way that no target has."""
        for name, values in plain.items():
            self.asked.add(name)
            if self.values.get(name) not in (None, *values):
                raise self.unsupported(name, "It changes the model's mathematics in a way that no target expresses.")

    def unknown(self, harmless: str) -> list[str]:
        """The fields that were never asked for, and are not in this list of harmless ones."""
        return [self.prefix + name for name in unlisted({str(name) for name in self.values} - self.asked, harmless)]

    def refusal(self, name: str, cause: str) -> ExportError:
        return ExportError(self._problem(name), f"{cause} {self._mend(name)}")

    def _problem(self, name: str) -> str:
        found = "lacks" if self.values.get(name) is None else "has an invalid"
        return f"{self.what} {found} {self._show(name)}"

    def _mend(self, name: str) -> str:
        return f"Mend the config, or pass --set {self.prefix}{name}=VALUE."

    def unsupported(self, name: str, cause: str) -> ExportError:
        return ExportError(f"{self.what} has the unsupported setting {self._show(name)}", cause)

    def _show(self, name: str) -> str:
        value = self.values.get(name)
        return self.prefix + name + ("" if value is None else f": {value!r:.100}")


def unlisted(names: Collection[str], harmless: str) -> list[str]:
    """`harmless` is the name of a list in the folder harmless/."""
    lines = (_HARMLESS / f"{harmless}.txt").read_text().splitlines()
    words = [word for line in lines if not line.startswith("#") for word in line.split()]
    patterns = re.compile("|".join(translate(word) for word in words if "*" in word))
    return sorted(name for name in set(names).difference(words) if not patterns.fullmatch(name))


def apply_overrides(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A dotted name reaches into a section."""
    config = dict(config)
    for name, value in overrides.items():
        section, dot, rest = name.partition(".")
        inner = config.get(section)
        config[section] = apply_overrides(inner if isinstance(inner, dict) else {}, {rest: value}) if dot else value
    return config
