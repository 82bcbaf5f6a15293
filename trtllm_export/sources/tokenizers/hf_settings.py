"""The files around a Hugging Face vocabulary: special and added tokens, and chat templates."""

from typing import Any, TypeVar

import msgspec

from trtllm_export.errors import ExportError
from trtllm_export.sources.tokenizers.generation import read_settings
from trtllm_export.sources.tokenizers.ready import ReadyVocabulary
from trtllm_export.sources.tokenizers.tokenizer import ROLES, Tokenizer
from trtllm_export.sources.tokenizers.vocabulary import AddedToken, Frame, Json, read_text
from trtllm_export.storage.files import Folder

T = TypeVar("T")

CARRIED = ("model_max_length", "padding_side", "truncation_side", "split_special_tokens")
# These classes add BOS unless add_bos_token says otherwise, whatever their tokenizer.json holds.
BOS_CLASSES = ("llama", "codellama", "gemma")
CHATGLM_PREFIX = ("[gMASK]", "sop")


class _Spelled(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


def checked(value: Any, shape: type[T] | Any, field: str, where: object) -> T:
    try:
        converted: T = msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise ExportError(f"{where} has a tokenizer whose {field} is not valid", f"{error}.") from error
    return converted


class FolderSettings:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.config = read_settings(folder.file("tokenizer_config.json"))
        if "added_tokens_decoder" not in self.config:  # the older layout, in which this file wins
            self.config |= read_settings(folder.file("special_tokens_map.json"))
        named = self.config.get("tokenizer_class") or read_settings(folder.file("config.json")).get("model_type")
        self.family = str(named or "").lower()

    def flag(self, name: str, default: bool) -> bool:
        value: bool | None = checked(self.config.get(name), bool | None, name, self.folder)
        return default if value is None else value

    def apply(self, tokenizer: Tokenizer) -> None:
        self._add_tokens(tokenizer)
        self._name_special_tokens(tokenizer)
        if self.config:
            tokenizer.frame = self._frame(tokenizer)
        tokenizer.chat_templates = self._chat_templates()
        tokenizer.settings |= {name: self.config[name] for name in CARRIED if self.config.get(name) is not None}

    def _listed_tokens(self) -> list[AddedToken]:
        field = "added_tokens_decoder"
        if field in self.config:
            entries: dict[str, Json] = checked(self.config[field], dict[str, Json], field, self.folder)
            listed = [{**entry, "id": int(key) if key.isdecimal() else key} for key, entry in entries.items()]
        else:
            stored = read_settings(self.folder.file("added_tokens.json"))
            listed = [{"id": number, "content": content, "special": False} for content, number in stored.items()]
        tokens: list[AddedToken] = checked(listed, list[AddedToken], "list of added tokens", self.folder)
        return sorted(tokens, key=lambda token: token.id)

    def _add_tokens(self, tokenizer: Tokenizer) -> None:
        is_ready = isinstance(tokenizer.vocabulary, ReadyVocabulary)
        for token in self._listed_tokens():
            known = tokenizer.id_of(token.content)
            if is_ready and token.content in tokenizer.added:
                continue
            if known is None and token.id < tokenizer.size:
                tokenizer.judgements.append(f"The added token {token.content!r} is left out: id {token.id} is taken.")
                continue
            unknown = tokenizer.size if is_ready else token.id  # transformers numbers them afresh in a tokenizer.json
            # Text is normalised with a prefix here, which a token's own spelling must not receive.
            normalized = token.normalized and is_ready
            tokenizer.add(msgspec.structs.replace(token, id=unknown if known is None else known, normalized=normalized))

    def _name_special_tokens(self, tokenizer: Tokenizer) -> None:
        def held(value: Any, field: str) -> str | None:
            token: str | _Spelled | None = checked(value, str | _Spelled | None, field, self.folder)
            content = token.content if isinstance(token, _Spelled) else token
            if content and tokenizer.id_of(content) is None:
                tokenizer.judgements.append(f"{content!r}, named in {field}, is left out: the vocabulary lacks it.")
                return None
            if content:
                tokenizer.add_special(content)
                tokenizer.add(msgspec.structs.replace(tokenizer.added[content], special=True))
            return content

        for role in ROLES:
            if content := held(self.config.get(role), role):
                tokenizer.roles[role] = content
            elif role in self.config:
                tokenizer.roles.pop(role, None)
        extra = []
        for field in ("additional_special_tokens", "extra_special_tokens"):
            values: list[Any] | Json = checked(self.config.get(field) or [], list[Any] | Json, field, self.folder)
            if isinstance(values, dict):  # chat templates refer to these by name
                named = {name: content for name, value in values.items() if (content := held(value, field))}
                tokenizer.settings |= {field: named} if named else {}
            else:
                extra += [content for value in values if (content := held(value, field))]
        if extra:
            tokenizer.settings["additional_special_tokens"] = list(dict.fromkeys(extra))

    def _frame(self, tokenizer: Tokenizer) -> Frame:
        def token_if(flag: str, default: bool, role: str) -> tuple[str, ...]:
            return (tokenizer.roles[role],) if self.flag(flag, default) and role in tokenizer.roles else ()

        uses_bos = self.family.startswith(BOS_CLASSES)
        if isinstance(tokenizer.vocabulary, ReadyVocabulary) and not (uses_bos and "tokenizer_class" in self.config):
            return tokenizer.frame
        if self.family.startswith("chatglm") and all(token in tokenizer.added for token in CHATGLM_PREFIX):
            return Frame(CHATGLM_PREFIX)
        return Frame(
            token_if("add_bos_token", uses_bos or bool(tokenizer.frame.before), "bos_token"),
            token_if("add_eos_token", self.family.startswith(("t5", "mt5")), "eos_token"),
        )

    def _chat_templates(self) -> dict[str, str]:
        files = {"default": self.folder.file("chat_template.jinja")}
        if more := self.folder.folder("additional_chat_templates"):
            files |= {name.removesuffix(".jinja"): more.file(name) for name in more.names() if name.endswith(".jinja")}
        if templates := {name: read_text(file, "a chat template") for name, file in files.items() if file}:
            return templates
        holder = (
            self.config if self.config.get("chat_template") else read_settings(self.folder.file("chat_template.json"))
        )
        stored: str | dict[str, str] | list[_NamedTemplate] = checked(
            holder.get("chat_template") or {}, str | dict[str, str] | list[_NamedTemplate], "chat_template", self.folder
        )
        if isinstance(stored, list):
            return {entry.name: entry.template for entry in stored}
        return {"default": stored} if isinstance(stored, str) else stored
