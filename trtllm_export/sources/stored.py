"""A checkpoint as it is stored: found, its config read with --set applied, and its tensors listed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.model.tables.schema import Architecture
from trtllm_export.sources.fields import Fields, apply_overrides
from trtllm_export.sources.runs import Location
from trtllm_export.sources.source import Contents, Document, Source


@dataclass
class Stored:
    source: Source
    document: Document  # the whole config file
    config: Document  # the model's section of it
    contents: Contents
    notes: Sequence[str] = ()  # on how it was found
    commit: str | None = None


def read_located(location: Location, overrides: Mapping[str, Any], tables: Sequence[Architecture]) -> Stored:
    assert location.kind is not None
    stored = read_stored(location.kind(location.folder, location.name), overrides, tables)
    stored.notes, stored.commit = location.notes, location.commit
    return stored


def read_stored(source: Source, overrides: Mapping[str, Any], tables: Sequence[Architecture]) -> Stored:
    file, document = source.read_document()
    section = source.model_section
    original = Fields(document, file).get(section, dict[str, Any]) if section else document
    config = source.resolved(apply_overrides(original, overrides))
    document = document | {section: config} if section else config
    fields = Fields(config, file, overridden={name.partition(".")[0] for name in overrides})
    contents = source.read_contents(fields, document, tables)
    contents.weights.files.append(file)
    for name in overrides:
        if (field := name.partition(".")[0]) not in original and field not in fields.asked:
            similar = get_close_matches(name.rpartition(".")[2], [*original, *fields.asked], 3)
            advice = f"Did you mean {listing(dict.fromkeys(similar))}?" if similar else "Use the source's own names."
            raise ExportError(f"--set {name} would have no effect on {file}", f"There is no such field. {advice}")
    return Stored(source, document, config, contents)
