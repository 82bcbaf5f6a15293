"""What upstream's servers and benchmark can load: an engine, or a Hugging Face folder for the PyTorch backend."""

from dataclasses import dataclass
from pathlib import Path

from trtllm_export.base.arguments import require_local
from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg
from trtllm_export.deploy.serving.llm_options import LlmOptions
from trtllm_export.deploy.serving.pytorch_folder import Cap, check_folder
from trtllm_export.deploy.tokenizer_files import fitted, read_files, write_files
from trtllm_export.output.steps import export_digest
from trtllm_export.runtime.engines.folder import Engine, is_engine, open_engine, read_record
from trtllm_export.sources.export_folder import checkpoint_in, holds_a_source
from trtllm_export.sources.given_tokenizer import given_tokenizer
from trtllm_export.storage.documents import json_bytes, read_json
from trtllm_export.storage.files import DiskFolder, File

ENGINE_NAMES = ("engine", "trtllm_engine")  # within the folder of `export`; the second is NVIDIA's


@dataclass(frozen=True)
class Deployment:
    path: Path  # absolute
    engine: Engine | None
    tp: int
    pp: int
    tokenizer: PathArg | None  # in place of the folder's own

    def tokenizer_files(self) -> dict[str, bytes]:
        if self.engine and self.tokenizer is not None:
            return fitted(given_tokenizer(self.tokenizer), self.path, self.engine.model.vocab_size).files
        if self.engine is None or self.engine.tokenizer is None:
            raise ExportError(f"{self.path} has no tokenizer", "Name one with --tokenizer.")
        return read_files(DiskFolder(self.engine.tokenizer))

    def hub_folder(self, scratch: Path) -> Path:
        """Even for an engine, upstream's tools read a Hugging Face config from beside the tokenizer."""
        if self.engine is None:
            return self.path
        model = self.engine.model
        config = {
            "model_type": "llama",  # any plain text model: the tools only look for multimodal and hybrid ones
            "head_dim": model.head_width,
            "num_key_value_heads": model.kv_heads,
            "max_position_embeddings": self.engine.limits.max_seq_len,
        }
        for name in ("dtype", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"):
            config[name] = getattr(model, name)
        write_files(scratch / "tokenizer", {**self.tokenizer_files(), "config.json": json_bytes(config)})
        return scratch / "tokenizer"

    def fit_options(self, options: LlmOptions, version: str | None) -> Cap | None:
        """Change the user's `options` so that this release runs the model rightly, or refuse the model."""
        if self.engine:
            if self.engine.windows:
                options.set_windows(self.engine.windows)
            return None
        cap = check_folder(self.path, version, self.tp, self.pp, options)
        return cap and Cap(options.cap_length(cap.tokens), cap.reason)


def is_hub_folder(path: Path) -> bool:
    config = path / "config.json"
    return config.is_file() and "architectures" in read_json(File.at(config))


def deployable_in(path: PathArg) -> PathArg:
    """Of a folder that `export` wrote, the engine, or without one the checkpoint. Of any other, `path` itself."""
    checkpoint = Path(checkpoint_in(path))
    engine = next((Path(path, name) for name in ENGINE_NAMES if is_engine(Path(path, name))), None)
    if checkpoint == Path(path):  # of a .qnemo, `export` writes only the engine
        return engine if engine and not is_engine(path) and not holds_a_source(Path(path)) else path
    if engine is None or is_hub_folder(checkpoint):
        return checkpoint
    record = read_record(engine)
    if record and record.checkpoint_digest not in ("", export_digest(checkpoint)):
        raise ExportError(
            f"{engine} was not built from the present {checkpoint}",
            f"Build it again with `export --overwrite`, or pass {engine} to use it as it is.",
        )
    return engine


def open_deployment(model: PathArg, tp: int | None, pp: int | None, tokenizer: PathArg | None) -> Deployment:
    require_local(model, "TensorRT-LLM")
    path = Path(model)
    if is_engine(path):
        engine = open_engine(path)
        mapping = engine.model.mapping
        if tp not in (None, mapping.tp_size) or pp not in (None, mapping.pp_size):
            raise ExportError(
                f"{path} was built for TP {mapping.tp_size} and PP {mapping.pp_size}",
                "An engine cannot be split again. Leave --tp and --pp out, or convert and build anew.",
            )
        return Deployment(path.resolve(), engine, mapping.tp_size, mapping.pp_size, tokenizer)
    if not is_hub_folder(path):
        advice = "Make one with `export`, `build` or `convert --format hf`."
        if (path / "rank0.safetensors").is_file():
            advice = "It is a TensorRT-LLM checkpoint, which `build` or `export` has yet to make an engine of."
        raise ExportError(
            f"{path} is neither an engine nor a Hugging Face folder" if path.exists() else f"{path} does not exist",
            advice,
        )
    if tokenizer is not None:
        raise ExportError(f"{path} is served with its own tokenizer", "--tokenizer is for engines. Leave it out.")
    return Deployment(path.resolve(), None, tp or 1, pp or 1, None)
