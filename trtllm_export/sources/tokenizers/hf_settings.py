"""What surrounds a Hugging Face vocabulary: special and added tokens, padding and the like, and chat templates."""

from typing import Any, Literal

import msgspec
from msgspec.structs import asdict, replace

from trtllm_export.base import limits
from trtllm_export.sources.tokenizers.byte_level import MOST_RESERVED
from trtllm_export.sources.tokenizers.classes import BERT, CODE_LLAMA, GENERIC, INFILLING_TOKENS, T5
from trtllm_export.sources.tokenizers.generation import read_settings
from trtllm_export.sources.tokenizers.hf_config import TokenizerConfig
from trtllm_export.sources.tokenizers.ready import ReadyVocabulary
from trtllm_export.sources.tokenizers.tokenizer import ROLES, Tokenizer
from trtllm_export.sources.tokenizers.vocabulary import AddedToken, Frame, Json, read_text

CARRIED = {
    "model_max_length": int | float,
    "padding_side": Literal["left", "right"],
    "truncation_side": Literal["left", "right"],
    "split_special_tokens": bool,
    "clean_up_tokenization_spaces": bool,
    # Only transformers 5 reads the rest.
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": bool,
    "response_template": Any,
    "chat_control_tokens": list[Any],
    "sanitize_control_tokens": bool,
}
# The order in which transformers gives ids to special tokens that the vocabulary lacks.
ROLES_IN_ID_ORDER = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
CHATGLM_PREFIX = ("[gMASK]", "sop")


class _Spelled(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


def apply_settings(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    _add_listed_tokens(tokenizer, config)
    _name_roles(tokenizer, config)
    _name_other_special_tokens(tokenizer, config)
    if config.values or config.tokenizer_class is not GENERIC:
        tokenizer.frame = _frame(tokenizer, config)
    tokenizer.chat_templates = _chat_templates(config)
    tokenizer.settings |= _carried_settings(tokenizer, config)


def _listed_tokens(config: TokenizerConfig) -> list[AddedToken]:
    if "added_tokens_decoder" in config.values:
        entries = config.get("added_tokens_decoder", dict[str, Json], {})
        listed = [
            {"special": False, "normalized": not entry.get("special"), **entry}
            | {"id": int(key) if key.isdecimal() else key}
            for key, entry in entries.items()
        ]
    else:
        stored = read_settings(config.folder.file("added_tokens.json"))
        listed = [{"id": number, "content": content, "special": False} for content, number in stored.items()]
    tokens: list[AddedToken] = config.checked(listed, list[AddedToken], "list of added tokens")
    return sorted(tokens, key=lambda token: token.id)


def _add_listed_tokens(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    is_ready = isinstance(tokenizer.vocabulary, ReadyVocabulary)
    for token in _listed_tokens(config):
        known = tokenizer.id_of(token.content)
        if is_ready and (stored := tokenizer.added.get(token.content)):
            if "added_tokens_decoder" in config.values:  # whose flags overrule those of tokenizer.json
                tokenizer.add(replace(token, id=stored.id, special=token.special or stored.special))
        elif known is None and token.id < tokenizer.size:
            tokenizer.judgements.append(f"The added token {token.content!r} is left out: id {token.id} is taken.")
        else:
            fresh = tokenizer.size if is_ready else token.id  # transformers numbers them afresh in a tokenizer.json
            # Text is normalised with a prefix here, which a token's own spelling must not receive.
            normalized = token.normalized and is_ready
            tokenizer.add(replace(token, id=fresh if known is None else known, normalized=normalized))


def _mark_special(tokenizer: Tokenizer, config: TokenizerConfig, value: Any, field: str) -> str | None:
    """The token's text, if the vocabulary holds it."""
    token: str | _Spelled | None = config.checked(value, str | _Spelled | None, field)
    spelled = token if isinstance(token, _Spelled) else _Spelled(token or "")
    if not spelled.content:
        return None
    number = tokenizer.id_of(spelled.content)
    if number is None:
        tokenizer.unlisted.append((field, spelled.content))
        return None
    added = tokenizer.added.get(spelled.content) or AddedToken(number, **asdict(spelled))
    tokenizer.add(replace(added, special=True))
    return spelled.content


def _name_roles(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    defaults = dict(config.tokenizer_class.roles)
    if not config.class_name:  # a model type's class may not suit the vocabulary at all
        defaults = {role: token for role, token in defaults.items() if tokenizer.id_of(token) is not None}
    if "eos_token" in defaults:
        tokenizer.roles.clear()  # a class knows only its own, whatever else the vocabulary suggests
    named = dict(tokenizer.vocabulary.stored_settings) | defaults | config.values
    for role in ROLES_IN_ID_ORDER:
        if content := _mark_special(tokenizer, config, named.get(role), role):
            tokenizer.roles[role] = content
        elif role in named:
            tokenizer.roles.pop(role, None)


def _name_other_special_tokens(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    def held(value: Any, field: str) -> str | None:
        return _mark_special(tokenizer, config, value, field)

    class_tokens = _class_tokens(tokenizer, config)
    extra = []
    for field in ("additional_special_tokens", "extra_special_tokens"):
        values = config.get(field, list[Any] | Json, [])
        if isinstance(values, list):
            extra += [content for value in values if (content := held(value, field))]
        elif named := {name: content for name, value in values.items() if (content := held(value, field))}:
            tokenizer.settings[field] = named  # chat templates refer to these by name
    extra += [content for value in class_tokens if (content := held(value, "additional_special_tokens"))]
    if extra:
        tokenizer.settings["additional_special_tokens"] = list(dict.fromkeys(extra))
    for field, value in config.values.items():  # such as image_token, which transformers 5 gives to chat templates
        if field.endswith("_token") and field not in ROLES and isinstance(value, str) and value in tokenizer.added:
            tokenizer.settings[field] = value


def _class_tokens(tokenizer: Tokenizer, config: TokenizerConfig) -> list[Any]:
    """The special tokens without a role that a class brings. T5's are added here, since they count down."""
    if config.tokenizer_class is CODE_LLAMA:
        return [config.values.get(name, token) for name, token in INFILLING_TOKENS.items()]
    if config.tokenizer_class is not T5:
        return []
    count = config.get("extra_ids", int, 0 if config.family.startswith("mt5") else 100)
    limits.check_limit(config.folder, count, MOST_RESERVED, "sentinel tokens")
    sentinels = [f"<extra_id_{number}>" for number in range(count)]
    if config.class_name and not isinstance(tokenizer.vocabulary, ReadyVocabulary):
        for sentinel in reversed(sentinels):
            tokenizer.add_special(sentinel)
    return [sentinel for sentinel in sentinels if tokenizer.id_of(sentinel) is not None]


def _frame(tokenizer: Tokenizer, config: TokenizerConfig) -> Frame:
    def token(role: str, wanted: bool = True) -> tuple[str, ...]:
        return (tokenizer.roles[role],) if wanted and role in tokenizer.roles else ()

    tokenizer_class = config.tokenizer_class
    adds_bos = config.flag("add_bos_token", tokenizer_class.adds_bos or bool(tokenizer.frame.before))
    if isinstance(tokenizer.vocabulary, ReadyVocabulary):
        # transformers 5 keeps these flags in tokenizer.json alone.
        if tokenizer_class.adds_bos is None or config.saved_by_transformers_5:
            return tokenizer.frame
        adds_bos = config.flag("add_bos_token", tokenizer_class.adds_bos)
        if adds_bos and "bos_token" not in tokenizer.roles:
            return tokenizer.frame
    elif tokenizer_class is BERT:
        return Frame(token("cls_token"), token("sep_token"))
    elif tokenizer_class is T5:
        return Frame((), token("eos_token"))
    elif config.family.startswith("chatglm") and all(token in tokenizer.added for token in CHATGLM_PREFIX):
        return Frame(CHATGLM_PREFIX)
    return Frame(token("bos_token", adds_bos), token("eos_token", config.flag("add_eos_token", False)))


def _carried_settings(tokenizer: Tokenizer, config: TokenizerConfig) -> Json:
    vocabulary = tokenizer.vocabulary
    settings = {
        "padding_side": config.tokenizer_class.padding_side,
        "model_max_length": config.get("max_len", int | float),
    } | {name: value for name, value in vocabulary.stored_settings.items() if name in CARRIED}
    if config.tokenizer_class is GENERIC and config.values and isinstance(vocabulary, ReadyVocabulary):
        # transformers 4 imposes this on the file, and 5 does not. Passed on, it has the same effect in each.
        settings["add_prefix_space"] = config.flag("add_prefix_space", False) and vocabulary.is_plain_byte_level
    settings |= {name: config.get(name, shape, settings.get(name)) for name, shape in CARRIED.items()}
    return {name: value for name, value in settings.items() if value is not None}


def _chat_templates(config: TokenizerConfig) -> dict[str, str]:
    folder = config.folder
    files = {"default": folder.file("chat_template.jinja")}
    if more := folder.folder("additional_chat_templates"):
        files |= {name.removesuffix(".jinja"): more.file(name) for name in more.names() if name.endswith(".jinja")}
    if templates := {name: read_text(file, "a chat template") for name, file in files.items() if file}:
        return templates
    value = config.values.get("chat_template") or read_settings(folder.file("chat_template.json")).get("chat_template")
    shape = str | dict[str, str] | list[_NamedTemplate]
    stored: str | dict[str, str] | list[_NamedTemplate] = config.checked(value or {}, shape, "chat_template")
    if isinstance(stored, list):
        return {entry.name: entry.template for entry in stored}
    return {"default": stored} if isinstance(stored, str) else stored
