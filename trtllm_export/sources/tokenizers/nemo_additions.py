"""What NeMo adds to a tokenizer's files when it loads them: special tokens, T5's sentinels and a chat template."""

import json
import re
from collections.abc import Mapping
from typing import Any

from trtllm_export.base.errors import ExportError
from trtllm_export.base.limits import check_limit
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.tokenizers.byte_level import MOST_RESERVED
from trtllm_export.sources.tokenizers.nemo_section import Section, tokenizer_fields
from trtllm_export.sources.tokenizers.ready import ReadyVocabulary
from trtllm_export.sources.tokenizers.sentencepiece_model import SPACE, SentencePieceVocabulary
from trtllm_export.sources.tokenizers.tokenizer import Tokenizer
from trtllm_export.sources.tokenizers.vocabulary import Frame


def apply_additions(tokenizer: Tokenizer, section: Section, document: Mapping[str, Any], where: object) -> None:
    tokenizer.folder = None  # AutoTokenizer would know nothing of what follows
    if isinstance(tokenizer.vocabulary, ReadyVocabulary) and "add_prefix_space" in tokenizer.settings:
        tokenizer.vocabulary.set_prefix_space(tokenizer.settings["add_prefix_space"])  # NeMo ran transformers 4
    size, old_bos = tokenizer.size, tokenizer.roles.get("bos_token")
    for role, token in section.special_tokens:
        tokenizer.add_special(token, role)
    if tokenizer.frame.before == (old_bos,):
        tokenizer.frame = Frame((tokenizer.roles["bos_token"],), tokenizer.frame.after)
    if _is_t5(document, where):
        _add_t5_tokens(tokenizer, section, document, where)
    if tokenizer.size > size:
        tokenizer.hub_name = None  # no longer the whole of it
        tokenizer.judgements.append(
            f"The config appends special tokens to the tokenizer's files, with ids {size} to {tokenizer.size - 1}."
        )
    if isinstance(section.chat_template, dict):
        template = tokenizer_fields(document, where).section("chat_template")
        tokenizer.chat_templates = {"default": _as_jinja(template, tokenizer)}
    elif section.chat_template:
        tokenizer.chat_templates = {"default": section.chat_template}


def _is_t5(document: Mapping[str, Any], where: object) -> bool:
    sentinels = tokenizer_fields(document, where).get("num_sentinel_tokens", int, 0)
    model_class = str(document.get("target") or "").rpartition(".")[2]
    return "T5" in model_class or (bool(sentinels) and "GPT" not in model_class)


def _add_t5_tokens(tokenizer: Tokenizer, section: Section, document: Mapping[str, Any], where: object) -> None:
    fields = tokenizer_fields(document, where)
    count = fields.get("num_sentinel_tokens", int, 0)
    check_limit(where, count, MOST_RESERVED, "sentinel tokens")
    sentinels = [f"<extra_id_{number}>" for number in range(count)]
    is_ul2 = Fields(document, where).section("data").get("dataset_type", str, "") == "ul2"
    modes = [f"<extra_id_{mode}>" for mode in "rsx"] if is_ul2 else []

    def append(tokens: list[str]) -> None:
        for token in tokens:
            if tokenizer.id_of(SPACE + token) is None:  # Google's models hold their sentinels in this form
                tokenizer.add_special(token)

    if section.library == "sentencepiece" or isinstance(tokenizer.vocabulary, SentencePieceVocabulary):
        if fields.get("add_sentinel_tokens_in_reverse_order", bool, False):
            sentinels.reverse()
        sentinels_first = fields.get("add_sentinel_tokens_first", bool, False)
        if sentinels_first:
            append(sentinels)
        for role in ("cls", "sep", "mask", "pad", "bos", "eos"):
            # NeMo takes an id of 0 to mean that the model lacks the token.
            own = role in ("pad", "bos", "eos") and tokenizer.role_id(f"{role}_token")
            if not own and not (role == "pad" and sentinels_first and "pad_token" in tokenizer.roles):
                tokenizer.add_special(f"<{role}>", f"{role}_token")
    for role, stand_in in (("bos_token", "cls_token"), ("eos_token", "sep_token")):
        if role not in tokenizer.roles and stand_in in tokenizer.roles:
            tokenizer.roles[role] = tokenizer.roles[stand_in]
    append(sentinels + modes)
    tokenizer.frame, tokenizer.defines_frame = Frame(), False  # BOS starts the decoder, not the input
    if "bos_token" in tokenizer.roles:
        tokenizer.defaults["decoder_start_token_id"] = tokenizer.role_id("bos_token")


def _as_jinja(template: Fields, tokenizer: Tokenizer) -> str:
    """NeMo 1 gives each role a string in which {_content_} and names such as {_eos_} are filled in."""

    def literal(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def variable(name: str) -> str:
        role = name.removesuffix("_id") + "_token"
        if name != "content" and role not in tokenizer.roles:
            raise ExportError(
                f"{template.what} has a chat template that uses {{_{name}_}}, which names no token of its tokenizer",
                "Correct the template, or drop it with --set tokenizer.chat_template=null.",
            )
        return "message['content']" if name == "content" else literal(tokenizer.roles[role])

    def output(text: str) -> str:
        parts = re.split(r"\{_([A-Za-z]\w*)_\}", text)
        return "".join(f"{{{{ {(variable if n % 2 else literal)(part)} }}}}" for n, part in enumerate(parts) if part)

    # NeMo's Mistral converter writes User and Assistant; chat clients send user and assistant.
    roles = {role.lower(): text for role, text in template.get("roles", dict[str, str], {}).items()}
    turns = "".join(
        f"{{% if message['role'] | lower == {literal(role)} %}}{output(text)}{{% endif %}}"
        for role, text in roles.items()
    )
    known = ", ".join(map(literal, roles))
    return (
        f"{output(template.get('prefix', str, ''))}{{% for message in messages %}}"
        f"{{% if message['role'] | lower not in [{known}] %}}"
        "{{ raise_exception('This chat template has no role ' + message['role']) }}{% endif %}"
        f"{turns}{{% endfor %}}"
    )
