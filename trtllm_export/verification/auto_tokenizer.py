"""One side's tokenizer for `verify`: a Hugging Face folder as AutoTokenizer loads it, and any other as we do."""

from pathlib import Path
from typing import Any

from trtllm_export.runtime.text.codec import Codec
from trtllm_export.sources.tokenizers.classes import GENERIC_CLASS
from trtllm_export.sources.tokenizers.generation import ID_FIELDS
from trtllm_export.sources.tokenizers.tokenizer import ROLES
from trtllm_export.storage.documents import as_list

_DEFAULT_SETTINGS = {
    "padding_side": "right",
    "truncation_side": "right",
    "model_max_length": int(1e30),
    "clean_up_tokenization_spaces": False,
}


class LoadedTokenizer:
    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.notes: list[str] = []
        folder = codec.tokenizer.folder
        self.auto = self._load(folder) if folder else None
        self.backend = codec.backend if self.auto is None else self.auto.backend_tokenizer

    def _load(self, folder: Path) -> Any:
        from transformers import AutoTokenizer
        from transformers.utils import logging

        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # its advice is for those who train
        try:
            auto = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            auto.backend_tokenizer.no_truncation()  # as every call of the tokenizer does unless asked
            auto.backend_tokenizer.no_padding()
        except Exception as error:  # it needs remote code or another version, or has no fast form
            cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
            self.notes.append(f"AutoTokenizer cannot load {folder} ({cause}), so this toolkit's reader did.")
            return None
        finally:
            logging.set_verbosity(verbosity)
        return auto

    def encode(self, text: str, special_tokens: bool) -> list[int]:
        ids: list[int] = self.backend.encode(text, add_special_tokens=special_tokens).ids
        return ids

    def encode_as_stored(self, text: str, special_tokens: bool) -> list[int] | None:
        """The ids by our reader, if transformers' versions can disagree about this folder. Otherwise None.

        transformers 5 rebuilds a named class from its own recipe, so Llama 2's folder has two right readings.
        """
        tokenizer = self.codec.tokenizer
        if self.auto is None or tokenizer.folder is None:
            return None
        is_rebuilt = type(self.auto).__name__ not in (GENERIC_CLASS, "TokenizersBackend")
        is_export = (tokenizer.folder / "export.json").exists()  # which is at fault if its model type imposes a class
        if not (tokenizer.has_own_class or tokenizer.unlisted or (is_rebuilt and not is_export)):
            return None
        ours = self.codec.backend
        prefixes = {getattr(backend.pre_tokenizer, "add_prefix_space", None) for backend in (ours, self.backend)}
        if prefixes == {True, False}:  # a setting that every version honours
            return None
        ids: list[int] = ours.encode(text, add_special_tokens=special_tokens).ids
        return ids

    @property
    def chat_templates(self) -> dict[str, str]:
        if self.auto is None:
            return self.codec.tokenizer.chat_templates
        stored = self.auto.chat_template or {}
        return {"default": stored} if isinstance(stored, str) else stored

    def settings(self) -> dict[str, Any]:
        """All that can differ between two tokenizers that give a text the same ids, by its name in a report."""
        tokenizer, generation = self.codec.tokenizer, self.codec.tokenizer.generation
        if self.auto is None:
            values = _DEFAULT_SETTINGS | tokenizer.settings | tokenizer.roles
            special = tokenizer.special_tokens
        else:
            values = self.auto.special_tokens_map | {name: getattr(self.auto, name) for name in _DEFAULT_SETTINGS}
            special = self.auto.all_special_tokens
        roles = {role: values.get(role) for role in ROLES}
        ids = {kind: generation.get(f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
        return {
            **roles,
            "other special tokens": sorted(set(special) - set(roles.values())),
            **{name: values[name] for name in _DEFAULT_SETTINGS},
            "ids put around every text": self.encode("", special_tokens=True),
            **{f"{kind.upper()} ids": sorted(as_list(number)) for kind, number in ids.items()},
            "generation defaults": {name: value for name, value in generation.items() if name not in ID_FIELDS},
        }
