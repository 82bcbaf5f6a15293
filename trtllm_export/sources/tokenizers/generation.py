"""Generation defaults and special ids, in the form of generation_config.json."""

from collections.abc import Mapping
from typing import Any

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError
from trtllm_export.sources.tokenizers.vocabulary import Json
from trtllm_export.storage.documents import as_list, parse_json
from trtllm_export.storage.files import File, Folder

ID_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# transformers refuses to load the second from a file.
NOT_SETTINGS = ("transformers_version", "compile_config")
# transformers 4 wrote these into every full dump of a config. transformers 5 takes each as somebody's choice, and so
# refuses a prompt of more than 20 tokens.
OLD_DEFAULTS = {
    "max_length": 20,
    "top_k": 50,
    "num_assistant_tokens": 20,
    "num_assistant_tokens_schedule": "constant",
    "assistant_confidence_threshold": 0.4,
    **dict.fromkeys(("assistant_lookbehind", "target_lookbehind"), 10),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "length_penalty"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty"), 0),
    **dict.fromkeys(("do_sample", "early_stopping", "renormalize_logits", "remove_invalid_values"), False),
    **dict.fromkeys(("token_healing", "disable_compile", "output_scores", "return_dict_in_generate"), False),
    **dict.fromkeys(("output_attentions", "output_hidden_states"), False),
    "use_cache": True,
}
# In a model's config these are left over from training, and change no token.
TRAINING_FIELDS = ("use_cache", "output_attentions", "output_hidden_states")
MODEL_CONFIG_FIELDS = (
    *(field for field in OLD_DEFAULTS if field not in TRAINING_FIELDS),
    *("max_new_tokens", "min_new_tokens", "max_time", "stop_strings", "min_p", "top_h", "guidance_scale"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "penalty_alpha"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "cache_implementation"),
)


def read_settings(file: File | None) -> Json:
    """A small JSON file that may be absent, or hold `{}`."""
    settings = parse_json(file.read(limits.CONFIG_BYTES), file, limits.JSON_INDEX_VALUES) if file else {}
    if not isinstance(settings, dict):
        raise ExportError(f"{file} does not hold fields and their values", "Restore it from the original.")
    return settings


def read_generation(folder: Folder, model_config: Mapping[str, Any] | None = None) -> Json:
    """A Hugging Face folder's defaults. The model's config supplies the ids that they leave out.

    As in transformers, it supplies the other settings only if there is no generation_config.json.
    """
    if model_config is None:
        model_config = read_settings(folder.file("config.json"))
    file = folder.file("generation_config.json")
    fields = ID_FIELDS if file else (*ID_FIELDS, *MODEL_CONFIG_FIELDS)
    from_model = clean_generation({field: model_config.get(field) for field in fields}, f"{folder}/config.json")
    stored = clean_generation(read_settings(file), file)
    is_full_dump = stored.get("max_length") == OLD_DEFAULTS["max_length"] and "num_beams" in stored
    if is_full_dump:
        stored = without_defaults(stored)
    elif stored.get("max_length") == OLD_DEFAULTS["max_length"]:  # which transformers 4 cannot tell from none
        del stored["max_length"]
    return without_defaults(from_model) | stored


def without_defaults(generation: Json) -> Json:
    return {field: value for field, value in generation.items() if value != OLD_DEFAULTS.get(field)}


def clean_generation(stored: Mapping[str, Any], where: object) -> Json:
    kept = {
        field: value
        for field, value in stored.items()
        if value is not None and not str(field).startswith("_") and field not in NOT_SETTINGS
    }
    for field in ID_FIELDS:
        if not all(type(number) is int for number in as_list(kept.get(field))):
            raise ExportError(f"{where} sets {field} to {kept[field]!r}", "Expected a token id, or a list of them.")
    if not kept.get("do_sample") and kept.get("num_beams", 1) == 1:
        kept.pop("num_return_sequences", None)  # transformers would refuse to load the model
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
