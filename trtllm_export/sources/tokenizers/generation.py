"""Generation defaults and special ids, in the form of generation_config.json."""

from collections.abc import Mapping
from typing import Any

from trtllm_export import limits
from trtllm_export.errors import ExportError
from trtllm_export.sources.tokenizers.vocabulary import Json
from trtllm_export.storage.documents import as_list, parse_json
from trtllm_export.storage.files import File, Folder

ID_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
BOOKKEEPING = ("transformers_version",)


def read_settings(file: File | None) -> Json:
    """A small JSON file that may be absent, or hold `{}`."""
    settings = parse_json(file.read(limits.CONFIG_BYTES), file) if file else {}
    if not isinstance(settings, dict):
        raise ExportError(f"{file} does not hold fields and their values", "Restore it from the original.")
    return settings


def read_generation(folder: Folder, model_config: Mapping[str, Any] | None = None) -> Json:
    """A Hugging Face folder's defaults. The model's config supplies the ids that they leave out."""
    if model_config is None:
        model_config = read_settings(folder.file("config.json"))
    file = folder.file("generation_config.json")
    ids = {field: model_config.get(field) for field in ID_FIELDS}
    return clean_generation(ids, f"{folder}/config.json") | clean_generation(read_settings(file), file)


def clean_generation(stored: Mapping[str, Any], where: object) -> Json:
    kept = {
        field: value
        for field, value in stored.items()
        if value is not None and not str(field).startswith("_") and field not in BOOKKEEPING
    }
    for field in ID_FIELDS:
        if not all(type(number) is int for number in as_list(kept.get(field))):
            raise ExportError(f"{where} sets {field} to {kept[field]!r}", "Expected a token id, or a list of them.")
    return kept


def merge_generation(*layers: Mapping[str, Any]) -> Json:
    """Later layers win, but every layer's end tokens are kept: losing one makes a chat model run on."""
    merged = {field: value for layer in layers for field, value in layer.items()}
    ends = [number for layer in reversed(layers) for number in as_list(layer.get("eos_token_id"))]
    return _with_ids(merged, "eos_token_id", list(dict.fromkeys(ends)))


def within(generation: Mapping[str, Any], size: int) -> Json:
    """Without the ids that name no token, such as a pad id of -1."""
    kept = dict(generation)
    for field in ID_FIELDS:
        kept = _with_ids(kept, field, [number for number in as_list(kept.get(field)) if 0 <= number < size])
    return kept


def _with_ids(generation: Json, field: str, ids: list[int]) -> Json:
    others = {name: value for name, value in generation.items() if name != field}
    return others | {field: ids if len(ids) > 1 else ids[0]} if ids else others
