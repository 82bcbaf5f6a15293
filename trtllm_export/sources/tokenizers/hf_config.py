"""A Hugging Face folder's tokenizer_config.json, with the class whose defaults fill its gaps."""

from typing import Any, TypeVar

from trtllm_export.sources.tokenizers.classes import find_class
from trtllm_export.sources.tokenizers.generation import read_settings
from trtllm_export.storage.documents import typed
from trtllm_export.storage.files import Folder

T = TypeVar("T")


class TokenizerConfig:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.values = read_settings(folder.file("tokenizer_config.json"))
        if "added_tokens_decoder" not in self.values:  # the older layout, in which this file wins
            self.values |= read_settings(folder.file("special_tokens_map.json"))
        self.class_name, model_type = str(self.values.get("tokenizer_class") or ""), ""
        if not self.class_name:
            model = read_settings(folder.file("config.json"))
            self.class_name, model_type = (str(model.get(name) or "") for name in ("tokenizer_class", "model_type"))
        self.family = (self.class_name or model_type).lower()
        self.tokenizer_class = find_class(self.class_name, model_type)
        self.saved_by_transformers_5 = "backend" in self.values

    def get(self, name: str, shape: Any, default: Any = None) -> Any:
        """The field as a value of the type `shape`. Null stands for the default."""
        value = self.values.get(name)
        return default if value is None else self.checked(value, shape, name)

    def flag(self, name: str, default: bool) -> bool:
        return bool(self.get(name, bool, default))

    def checked(self, value: Any, shape: type[T] | Any, name: str) -> T:
        advice = "Mend tokenizer_config.json, or pass an intact tokenizer with --tokenizer."
        return typed(value, shape, f"{self.folder} has a tokenizer whose {name} is not valid", advice)
