"""An engine folder: what trtllm-build writes, and the record that `build` adds to it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg
from trtllm_export.model.spec import Size
from trtllm_export.output.ownership import RecordedFolder
from trtllm_export.output.records import FileRecord, is_cut
from trtllm_export.sources.trtllm.config import STACKS, BuildConfig, ModelConfig
from trtllm_export.storage.documents import read_json, typed
from trtllm_export.storage.files import File

RECORD = "engine.json"
RECORD_VERSION = 1
CONTENTS = r"rank\d+(\.engine|_managed_weights\.safetensors)|(generation_)?config\.json|quant_cfg\.json|build\.log"
CONTENTS += r"|timing\.cache|encoder|decoder|lora|tokenizer"
LOG = "build.log"
ENGINE_OF_OURS = RecordedFolder(RECORD, CONTENTS, witness=LOG)


class EngineRecord(Struct, kw_only=True):
    format_version: int = RECORD_VERSION
    tensorrt_llm: str
    gpu: str
    compute_capability: str
    image: str | None = None
    checkpoint: str
    checkpoint_digest: str = ""  # of its export.json's checksums, if it has any; 0.1.0 recorded none
    flags: dict[str, list[str]]  # by part, without the paths
    max_attention_window: list[Size] | None = None
    fingerprint: str = ""  # of everything that went in
    notes: list[str] = field(default_factory=list)
    files: dict[str, FileRecord] = field(default_factory=dict)  # 0.1.0 recorded none


class _EngineConfig(Struct):
    version: str
    pretrained_config: dict[str, Any]
    build_config: BuildConfig


@dataclass(frozen=True)
class Engine:
    """For T5, `config`, `model` and `limits` are the decoder's."""

    path: Path
    version: str
    config: dict[str, Any]
    model: ModelConfig
    limits: BuildConfig
    encoder_limits: BuildConfig | None
    record: EngineRecord | None  # None when another tool built it

    @property
    def tokenizer(self) -> Path | None:
        folder = self.path / "tokenizer"
        return folder if folder.is_dir() else None

    @property
    def adapters(self) -> int:
        return len(self.limits.lora_config.get("lora_dir") or ())

    @property
    def stated_windows(self) -> list[int] | None:
        return self.record.max_attention_window if self.record else self.model.windows

    @property
    def windows(self) -> list[int] | None:
        """What the runtime must be told: the engine itself knows of no window."""
        windows, longest = self.stated_windows, self.limits.max_seq_len
        return [min(window, longest) for window in windows] if windows and min(windows) < longest else None

    def check_version(self, installed: str) -> None:
        if installed != self.version:
            raise ExportError(
                f"{self.path} was built by TensorRT-LLM {self.version}, but {installed} is installed",
                "An engine runs only on the release that built it.",
                f"Run it under {self.version}, or build it again here.",
            )

    def check_request(self, prompt: int, new_tokens: int) -> None:
        longest_prompt = (self.encoder_limits or self.limits).max_input_len
        if prompt > longest_prompt:
            raise ExportError(
                f"{self.path} takes prompts of up to {longest_prompt:,} tokens, not {prompt:,}",
                "Shorten the prompt, or build again with a larger --max-input-len.",
            )
        total = (1 if self.encoder_limits else prompt) + new_tokens
        if total > self.limits.max_seq_len:
            raise ExportError(
                f"{self.path} takes sequences of up to {self.limits.max_seq_len:,} tokens, not {total:,}",
                f"Ask for fewer than {new_tokens:,} new tokens, or build again with a larger --max-seq-len.",
            )


def is_engine(path: PathArg) -> bool:
    return any(Path(path, part, "rank0.engine").is_file() for part in ("", "decoder"))


def open_engine(path: PathArg) -> Engine:
    path = Path(path)
    if not is_engine(path):
        raise ExportError(f"{path} is not an engine folder", "Expected rank0.engine. `trtllm-export build` makes one.")
    *encoder, main = (_read_part(path / part) for part in (STACKS if (path / "decoder").is_dir() else ("",)))
    config, model = main
    encoder_limits = encoder[0][0].build_config if encoder else None
    return Engine(
        path, config.version, config.pretrained_config, model, config.build_config, encoder_limits, read_record(path)
    )


def _read_part(folder: Path) -> tuple[_EngineConfig, ModelConfig]:
    def require(name: str) -> Path:
        if not (folder / name).is_file():
            raise ExportError(f"{folder} lacks {name}", "Copy or build the engine again.")
        return folder / name

    file = File.at(require("config.json"))
    config = typed(read_json(file), _EngineConfig, f"{file} cannot be used")
    model = typed(config.pretrained_config, ModelConfig, f"{file} cannot be used")
    for rank in range(model.mapping.world_size):
        require(f"rank{rank}.engine")
    return config, model


def read_record(folder: Path) -> EngineRecord | None:
    path = folder / RECORD
    if not path.is_file():
        return None
    if is_cut(path):
        raise ExportError(f"{path} is empty or cut", "Copy the engine again, or build it again with --overwrite.")
    document = read_json(File.at(path))
    if document.get("format_version") != RECORD_VERSION:
        raise ExportError(
            f"{path} has format version {document.get('format_version')}",
            f"This release of trtllm-export reads version {RECORD_VERSION}. Upgrade it.",
        )
    return typed(document, EngineRecord, f"{path} cannot be used")
