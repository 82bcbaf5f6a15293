"""A vocabulary with all that surrounds it: special tokens, chat template and generation defaults."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.sources.tokenizers.classes import GENERIC_CLASS
from trtllm_export.sources.tokenizers.generation import merge_generation, within
from trtllm_export.sources.tokenizers.vocabulary import (
    QWEN2_PATTERN,
    QWEN3_5_PATTERN,
    AddedToken,
    Json,
    Vocabulary,
    unusable,
)
from trtllm_export.storage.documents import json_bytes
from trtllm_export.storage.files import File

if TYPE_CHECKING:
    import tokenizers

# In the order in which NeMo adds them to a Hugging Face tokenizer.
ROLES = ("unk_token", "mask_token", "pad_token", "sep_token", "eos_token", "bos_token", "cls_token")
ENDS_OF_TURN = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<|end|>")
IMPOSED_PATTERNS = {"qwen2": QWEN2_PATTERN, "qwen3_5_moe_text": QWEN3_5_PATTERN}  # by model type
SPARE_TOKENS = 0.01  # of a vocabulary; Gemma 3's tokenizer has an image token for which its text models have no row


class NoTokenizer(ExportError):
    """There is none to be had, as opposed to a damaged one."""

    @classmethod
    def because(cls, where: object, *causes: str) -> NoTokenizer:
        advice = "Pass its file, folder or hub name with --tokenizer, or go without one with --no-tokenizer."
        return cls(f"{where} has no tokenizer", *causes, advice)


def _most_tokens(vocab: int) -> int:
    return int(vocab * (1 + SPARE_TOKENS))


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, origin: str) -> None:
        self.vocabulary = vocabulary
        self.origin = origin
        self.hub_name: str | None = None
        self.folder: Path | None = None  # from which AutoTokenizer loads this same tokenizer, if there is one
        self.has_own_class = False  # whether that folder asks for more than the generic class and a tokenizer.json
        self.sentencepiece_file: File | None = None  # one that lies beside a tokenizer.json
        self.added = {token.content: token for token in vocabulary.added}
        self.size = 1 + max([max(vocabulary.ids.values()), *(token.id for token in vocabulary.added)])
        self.roles: dict[str, str] = {}
        self.unlisted: list[tuple[str, str]] = []  # (field, token): named as special, but not in the vocabulary
        self.rows: int | None = None  # of the model's embedding, where known
        self.frame = vocabulary.frame
        self.defines_frame = False  # as opposed to a frame that is only our convention
        self.chat_templates: dict[str, str] = {}
        self.settings: Json = {}  # for tokenizer_config.json
        self.defaults: Json = {}  # for generation_config.json
        self.judgements: list[str] = []
        for role, token in vocabulary.roles.items():
            self.add_special(token, role)

    def __repr__(self) -> str:
        return f"<Tokenizer: {self.kind}, {self.size:,} tokens, from {self.origin}>"

    @property
    def kind(self) -> str:
        return self.vocabulary.kind

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_templates)

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens to which a chat template can refer."""
        others = {name: token for name, token in self.settings.items() if name.endswith("_token")}
        return {**others, **self.settings.get("extra_special_tokens", {}), **self.roles}

    @property
    def special_tokens(self) -> list[str]:
        return [*self.named_tokens.values(), *self.settings.get("additional_special_tokens", ())]

    @property
    def generation(self) -> Json:
        """The stored generation defaults and the special ids, as generation_config.json holds them."""
        ids = {f"{role}_id": self.role_id(role) for role in ("bos_token", "eos_token", "pad_token")}
        turns = {"eos_token_id": [self.id_of(token) for token in self._unlisted_ends_of_turn()]}
        merged = merge_generation(turns, within(ids, self.rows or self.size), within(self.defaults, self.size))
        return dict(sorted(merged.items()))

    @property
    def notes(self) -> list[str]:
        notes = list(self.judgements)
        for field, token in self.unlisted:
            notes.append(f"{token!r}, named in {field}, is left out: the vocabulary lacks it.")
        if turns := self._unlisted_ends_of_turn():
            notes.append(f"Generation also stops at {listing(turns)}, with which the chat template ends a turn.")
        if "eos_token_id" not in self.generation:
            notes.append("The tokenizer names no end token, so generation stops only at the length limit.")
        return notes

    def is_overruled_by(self, model_type: str) -> bool:
        """Whether AutoTokenizer would impose other rules on these files beside a config.json of this `model_type`."""
        if model_type not in IMPOSED_PATTERNS:
            return False
        # Qwen's classes also add the special tokens afresh, without their flags.
        special = [self.added[token] for token in self.special_tokens]
        has_flags = any(token.lstrip or token.rstrip or token.single_word for token in special)
        return has_flags or self.vocabulary.qwen_pattern != IMPOSED_PATTERNS[model_type]

    def check_fit(self, vocab: int, model: object, may_exceed: bool = True) -> list[str]:
        """Refuse a model whose vocabulary of `vocab` tokens is too small, and return notes on one that just serves.

        `may_exceed` is for a size that the model states: a few special tokens are often added beyond it.
        """
        if self.size > (_most_tokens(vocab) if may_exceed else vocab):
            raise ExportError(
                f"the tokenizer does not fit {model}",
                f"{self.origin} has {self.size:,} tokens, but the model has only {vocab:,}.",
                "Pass the tokenizer that it was trained with as --tokenizer.",
            )
        if self.size > vocab:
            return [f"The model has no rows for the tokenizer's last {self.size - vocab} tokens: do not send them."]
        return []

    def append_unlisted(self, vocab: int) -> None:
        """Give the unlisted tokens the next ids, as transformers does, if the result fits a vocabulary of `vocab`."""
        self.rows = vocab
        if self.size + len({token for _, token in self.unlisted}) > _most_tokens(vocab):
            return
        for field, token in self.unlisted:
            self.add_special(token, field if field in ROLES else None)
            if field not in ROLES:
                self.settings.setdefault("additional_special_tokens", []).append(token)
        self.unlisted = []

    def _unlisted_ends_of_turn(self) -> list[str]:
        if "eos_token_id" in within(self.defaults, self.size):
            return []
        template = "".join(self.chat_templates.values())
        used = [token for token in ENDS_OF_TURN if token in template and token in self.added]
        return [token for token in used if token != self.roles.get("eos_token")]

    def id_of(self, token: str) -> int | None:
        return self.added[token].id if token in self.added else self.vocabulary.ids.get(token)

    def role_id(self, role: str) -> int | None:
        return self.id_of(self.roles[role]) if role in self.roles else None

    def add(self, token: AddedToken) -> None:
        self.added[token.content] = token
        self.size = max(self.size, token.id + 1)

    def add_special(self, content: str, role: str | None = None) -> None:
        """A token that the vocabulary lacks takes the next id."""
        if content not in self.added:
            self.add(AddedToken(self.vocabulary.ids.get(content, self.size), content))
        if role:
            self.roles[role] = content

    def files(self) -> dict[str, bytes]:
        """The tokenizer as a Hugging Face folder."""
        files = {"tokenizer.json": self._serialize(), "tokenizer_config.json": json_bytes(self._config())}
        if list(self.chat_templates) == ["default"]:
            files["chat_template.jinja"] = self.chat_templates["default"].encode()
        return files | {"generation_config.json": json_bytes(self.generation)}

    def load(self) -> tokenizers.Tokenizer:
        import tokenizers

        data = self._serialize()
        try:
            loaded: tokenizers.Tokenizer = tokenizers.Tokenizer.from_buffer(data)
        except ValueError as error:
            raise unusable(self.vocabulary.file, "a valid tokenizer", error) from error
        loaded.encode_special_tokens = bool(self.settings.get("split_special_tokens"))
        return loaded

    def _added_in_order(self) -> list[AddedToken]:
        return sorted(self.added.values(), key=lambda token: token.id)

    def _serialize(self) -> bytes:
        return self.vocabulary.serialize(self._added_in_order(), self.frame)

    def _config(self) -> Json:
        added = {str(token.id): msgspec.structs.asdict(token) for token in self._added_in_order()}
        config = {
            # transformers 5 rebuilds a named class from its own recipe, which changes ids. This one it loads as it is.
            "tokenizer_class": GENERIC_CLASS,
            # Where it insists on a named class, null keeps that from adding default tokens.
            **dict.fromkeys(("unk_token", "bos_token", "eos_token", "pad_token")),
            **dict(sorted(self.roles.items())),
            "add_prefix_space": self.vocabulary.adds_prefix_space,  # transformers 4 imposes this on the file
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **dict(sorted(self.settings.items())),
            "added_tokens_decoder": {
                key: {flag: value for flag, value in token.items() if flag != "id"} for key, token in added.items()
            },
        }
        if set(self.chat_templates) - {"default"}:
            config["chat_template"] = [{"name": name, "template": text} for name, text in self.chat_templates.items()]
        return config
