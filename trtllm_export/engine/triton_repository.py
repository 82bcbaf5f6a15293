"""`triton`: write a Triton model repository by filling in upstream's templates."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import yaml
from google.protobuf.text_encoding import CEscape

from trtllm_export.engine.deployment import Deployment, open_deployment
from trtllm_export.engine.folder import Engine, owned_by
from trtllm_export.engine.tokenizer_files import write_files
from trtllm_export.errors import ExportError
from trtllm_export.options import PathArg
from trtllm_export.storage.documents import json_bytes, parse_json, read_yaml
from trtllm_export.storage.files import File
from trtllm_export.stream.staging import published

RECORD = "repository.json"
# In Triton's image, and in TensorRT-LLM's own Triton build.
TEMPLATE_PLACES = (Path("/app/all_models"), Path("/app/tensorrt_llm/triton_backend/all_models"))
ENGINE_MODELS = ("preprocessing", "tensorrt_llm", "postprocessing", "ensemble")
OPTIONAL_MODEL = "tensorrt_llm_bls"
TOKENIZER = "preprocessing/1/tokenizer"
FIELD = re.compile(r"\$\{(\w+)\}")


@dataclass(frozen=True)
class Repository:
    path: Path
    model: str  # the name that clients ask for
    ranks: int
    notes: list[str]


def triton(
    model: PathArg,
    out: PathArg,
    *,
    templates: PathArg | None = None,
    streaming: bool = False,
    tp: int | None = None,
    pp: int | None = None,
    tokenizer: PathArg | None = None,
    overwrite: bool = False,
) -> Repository:
    """The repository names the model, and itself, by absolute path: the server must see both at those paths."""
    deployment = open_deployment(model, tp, pp, tokenizer)
    engine, out = deployment.engine, Path(out).expanduser()
    source = _find_templates(templates, "inflight_batcher_llm" if engine else "llmapi")
    with published(out, overwrite, owned_by(RECORD, "|".join([*ENGINE_MODELS, OPTIONAL_MODEL]))) as folder:
        if engine:
            _fill_for_engine(source, folder, _engine_fields(engine, out.resolve() / TOKENIZER, streaming))
            write_files(folder / TOKENIZER, _tokenizer_for(deployment, engine))
        else:
            _fill_for_pytorch(source, folder, deployment, streaming)
        (folder / RECORD).write_bytes(json_bytes({"format_version": 1, "model": str(deployment.path)}))
    if engine:
        notes = [f"The server's image must carry TensorRT-LLM {engine.version}, which built the engine."]
        return Repository(out, "ensemble", engine.model.mapping.world_size, notes)
    return Repository(out, "tensorrt_llm", deployment.tp * deployment.pp, [])


def _find_templates(given: PathArg | None, kind: str) -> Path:
    places = TEMPLATE_PLACES if given is None else (Path(given), Path(given, "triton_backend/all_models"))
    candidates = [place / kind for place in places]
    if given is not None and (Path(given, "ensemble").is_dir() != (kind == "llmapi")):
        candidates.append(Path(given))
    for folder in candidates:
        if (folder / "tensorrt_llm/config.pbtxt").is_file():
            return folder
    raise ExportError(
        f"Triton's {kind} templates were not found in {given or ' or '.join(map(str, places))}",
        "Run this in Triton's TensorRT-LLM image, or pass --templates with the triton_backend/all_models folder "
        "of the TensorRT-LLM release that will serve the model.",
    )


def _copy_model(source: Path, destination: Path) -> None:
    if not (source / "config.pbtxt").is_file():
        raise ExportError(f"{source.parent} lacks {source.name}/config.pbtxt", "Copy the templates again.")
    for file in source.rglob("*"):  # without their modes, since the templates may be read-only
        if file.is_file():
            copy = destination / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    (destination / "1").mkdir(exist_ok=True)  # Triton needs a version, and Git keeps no empty folder


def _engine_fields(engine: Engine, tokenizer: Path, streaming: bool) -> dict[str, object]:
    path = engine.path.resolve()
    fields: dict[str, object] = {
        "triton_backend": "tensorrtllm",
        "triton_max_batch_size": engine.limits.max_batch_size,
        "engine_dir": path,
        "tokenizer_dir": tokenizer,
        "add_special_tokens": True,
        "batching_strategy": "inflight_fused_batching",
        "decoupled_mode": streaming,
        "exclude_input_in_output": True,
        "max_beam_width": engine.limits.max_beam_width,
        "max_queue_delay_microseconds": 0,
        "max_queue_size": 0,
        "logits_datatype": "TYPE_FP16" if engine.model.logits_dtype == "float16" else "TYPE_FP32",
        "encoder_input_features_data_type": "TYPE_FP16",
        "prompt_embedding_table_data_type": "TYPE_FP16",
        "preprocessing_instance_count": 1,
        "postprocessing_instance_count": 1,
        "bls_instance_count": min(engine.limits.max_batch_size, 8),  # each is a process, and takes one request
        "tensorrt_llm_model_name": "tensorrt_llm",
    }
    if engine.windows:
        fields |= {"max_attention_window_size": ",".join(map(str, engine.windows)), "enable_kv_cache_reuse": False}
    if engine.encoder_limits:
        fields |= {"engine_dir": path / "decoder", "encoder_engine_dir": path / "encoder"}
        fields |= {"cross_kv_cache_fraction": 0.5, "enable_kv_cache_reuse": False, "enable_chunked_context": False}
    return fields


def _fill_for_engine(source: Path, folder: Path, fields: dict[str, object]) -> None:
    filled: set[str] = set()
    for name in (*ENGINE_MODELS, *([OPTIONAL_MODEL] if (source / OPTIONAL_MODEL).is_dir() else [])):
        _copy_model(source / name, folder / name)
        config = folder / name / "config.pbtxt"
        template = config.read_text("utf-8-sig")
        filled.update(FIELD.findall(template))
        config.write_text(_fill(template, fields, source / name / "config.pbtxt"), "utf-8")
    needed = {"engine_dir", "tokenizer_dir", "encoder_engine_dir", "max_attention_window_size"} & set(fields)
    if missing := sorted(needed - filled):
        raise ExportError(
            f"{source} has no field ${{{missing[0]}}}", "It may have been filled in already. Use a fresh copy."
        )


def _fill(template: str, fields: dict[str, object], label: Path) -> str:
    """The backend takes a quoted field that is left unfilled to mean its default. A bare one would not parse."""
    bare = re.sub(r'"(?:\\.|[^"\\\n])*"|#.*', "", template)
    if unknown := sorted(set(FIELD.findall(bare)) - set(fields)):
        raise ExportError(
            f"{label} needs a value for {unknown[0]}", "Use the templates of a TensorRT-LLM release from 0.20 to 1.2."
        )

    def value(match: re.Match[str]) -> str:
        return CEscape(os.fsencode(str(fields[match[1]])), False) if match[1] in fields else match[0]

    return FIELD.sub(value, template)


def _tokenizer_for(deployment: Deployment, engine: Engine) -> dict[str, bytes]:
    """Triton starts a decoder with the padding token, so that has to be the one that the model starts with."""
    files = deployment.tokenizer_files()
    start = engine.model.decoder_start_token_id
    if not engine.encoder_limits or start is None:
        return files
    from tokenizers import Tokenizer

    config = parse_json(files.get("tokenizer_config.json", b"{}"), "tokenizer_config.json")
    config["pad_token"] = Tokenizer.from_buffer(files["tokenizer.json"]).id_to_token(start)
    files.pop("special_tokens_map.json", None)  # it would win over the config
    return {**files, "tokenizer_config.json": json_bytes(config)}


def _fill_for_pytorch(source: Path, folder: Path, deployment: Deployment, streaming: bool) -> None:
    _copy_model(source / "tensorrt_llm", folder / "tensorrt_llm")
    settings = read_yaml(File.at(source / "tensorrt_llm/1/model.yaml"))
    settings |= {
        "model": str(deployment.path),
        "backend": "pytorch",
        "tensor_parallel_size": deployment.tp,
        "pipeline_parallel_size": deployment.pp,
        "triton_config": {**settings.get("triton_config", {}), "decoupled": streaming},
    }
    (folder / "tensorrt_llm/1/model.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
