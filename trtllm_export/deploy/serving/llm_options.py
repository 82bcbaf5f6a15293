"""What a user passes on to trtllm-serve or trtllm-bench: flags, and the YAML file of options that one of them names."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trtllm_export.base.errors import ExportError
from trtllm_export.storage.documents import read_yaml
from trtllm_export.storage.files import File

FILE_FLAGS = ("--extra_llm_api_options", "--config")
# For an option of the file, the flags of either tool that set it too.
_FLAGS = {
    "tensor_parallel_size": ("--tensor_parallel_size", "--tp_size", "--tp"),
    "pipeline_parallel_size": ("--pipeline_parallel_size", "--pp_size", "--pp"),
    "moe_expert_parallel_size": ("--moe_expert_parallel_size", "--ep_size", "--ep"),
}


def _take(flags: Sequence[str], names: Sequence[str]) -> tuple[str | None, list[str]]:
    """The value of the last flag of these names, which is the one that counts, and the other flags."""
    value, others, words = None, [], iter(flags)
    for word in words:
        name, equals, attached = word.partition("=")
        if name not in names:
            others.append(word)
        elif not (value := attached if equals else next(words, "")):
            raise ExportError(f"{name} has no value", "Give it one, or leave it out.")
    return value, others


@dataclass
class LlmOptions:
    flags: list[str]  # without the one that names the file
    file: dict[str, Any]

    @staticmethod
    def parse(flags: Sequence[str]) -> "LlmOptions":
        path, others = _take([str(flag) for flag in flags], FILE_FLAGS)
        return LlmOptions(others, read_yaml(File.at(Path(path))) if path else {})

    def get(self, option: str) -> Any:
        """The file wins over a flag."""
        value = self.file.get(option)
        return _take(self.flags, _FLAGS.get(option, [f"--{option}"]))[0] if value is None else value

    def count(self, option: str) -> int | None:
        value = self.get(option)
        if value is None or value == -1:  # upstream's two ways to say "not set"
            return None
        if not str(value).isdecimal() or int(value) < 1:
            raise ExportError(f"{option} is {value!r}", "Expected a whole number, 1 or more.")
        return int(value)

    def section(self, option: str) -> dict[str, Any]:
        fields = self.file.get(option) or {}
        if not isinstance(fields, dict):
            raise ExportError(f"{option} is {fields!r}", "Expected fields and their values.")
        return fields

    def set_windows(self, windows: list[int]) -> None:
        theirs = {name: value for name, value in self.section("kv_cache_config").items() if value is not None}
        # Not every release can reuse cached blocks under a window.
        self.file["kv_cache_config"] = {"max_attention_window": windows, "enable_block_reuse": False, **theirs}

    def cap_length(self, longest: int) -> int:
        """The limit that now holds: `longest`, or the user's own if that is lower."""
        length = min(longest, self.count("max_seq_len") or longest)
        self.file.pop("max_seq_len", None)
        self.flags = [*_take(self.flags, ["--max_seq_len"])[1], "--max_seq_len", str(length)]
        return length

    def as_flags(self, scratch: Path) -> list[str]:
        if not self.file:
            return self.flags
        (scratch / "options.yaml").write_text(yaml.safe_dump(self.file))
        return [*self.flags, FILE_FLAGS[0], str(scratch / "options.yaml")]
