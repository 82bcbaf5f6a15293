"""`triton`: write a Triton model repository by filling in upstream's templates."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import yaml
from google.protobuf.text_encoding import CEscape

from trtllm_export.base import limits
from trtllm_export.base.arguments import normalises_arguments
from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg
from trtllm_export.deploy.serving.deployment import Deployment, deployable_in, open_deployment
from trtllm_export.deploy.serving.llm_options import LlmOptions
from trtllm_export.deploy.serving.pytorch_folder import Cap
from trtllm_export.deploy.tokenizer_files import write_files
from trtllm_export.deploy.upstream.toolchain import installed_version
from trtllm_export.output.ownership import RecordedFolder
from trtllm_export.output.places import local_output
from trtllm_export.output.staging import published
from trtllm_export.runtime.engines.folder import Engine
from trtllm_export.storage.documents import as_list, json_bytes, parse_json, read_yaml
from trtllm_export.storage.files import File

RECORD = "repository.json"
# In Triton's image, and in TensorRT-LLM's own Triton build.
TEMPLATE_PLACES = (Path("/app/all_models"), Path("/app/tensorrt_llm/triton_backend/all_models"))
ENGINE_MODELS = ("preprocessing", "tensorrt_llm", "postprocessing", "ensemble")
OPTIONAL_MODEL = "tensorrt_llm_bls"
REPOSITORY_OF_OURS = RecordedFolder(RECORD, "|".join([*ENGINE_MODELS, OPTIONAL_MODEL]))
TOKENIZER = "preprocessing/1/tokenizer"
POLICY = re.compile(r"^\s*model_transaction_policy\s*:?\s*\{[^}]*\}", re.MULTILINE)
FIELD = re.compile(r"\$\{(\w+)\}")


@dataclass(frozen=True)
class Repository:
    path: Path
    model: str  # the name that clients ask for
    ranks: int
    notes: list[str]


@normalises_arguments
def triton(
    model: PathArg,
    out: PathArg,
    *,
    templates: PathArg | None = None,
    streaming: bool = False,
    tp: int | None = None,
    pp: int | None = None,
    tokenizer: PathArg | None = None,
    release: str | None = None,
    overwrite: bool = False,
) -> Repository:
    """The repository names the model, and itself, by absolute path: the server must see both at those paths.

    `release` is the TensorRT-LLM that will serve a Hugging Face folder: by default the installed one, or else any.
    """
    if release is not None and not re.fullmatch(r"\d+\.\d+\S*", release):
        raise ExportError(f"--release is {release!r}", "Expected a version of TensorRT-LLM, such as 1.2.1.")
    out = local_output(out)
    deployment = open_deployment(deployable_in(model), tp, pp, tokenizer)
    engine = deployment.engine
    source = _find_templates(templates, "inflight_batcher_llm" if engine else "llmapi")
    if engine and release:
        engine.check_version(release)
    version = engine.version if engine else release or installed_version()
    cap = deployment.fit_options(LlmOptions([], {}), version)
    with published(out, overwrite, REPOSITORY_OF_OURS) as folder:
        if engine:
            _fill_for_engine(source, folder, _engine_fields(engine, out.resolve() / TOKENIZER, streaming))
            write_files(folder / TOKENIZER, _tokenizer_for(deployment, engine))
        else:
            _fill_for_pytorch(source, folder, deployment, streaming, cap)
        (folder / RECORD).write_bytes(json_bytes({"format_version": 1, "model": str(deployment.path)}))
    if engine:
        return Repository(out, "ensemble", engine.model.mapping.world_size, _engine_notes(engine))
    notes = [cap.note] if cap else []
    if version:
        notes.append(f"The model was checked for TensorRT-LLM {version}. If the server has another, pass --release.")
    return Repository(out, "tensorrt_llm", deployment.tp * deployment.pp, notes)


def _engine_notes(engine: Engine) -> list[str]:
    notes = [f"The server's image must carry TensorRT-LLM {engine.version}, which built the engine."]
    if engine.adapters:
        notes.append(
            "Triton does not load the engine's adapters. The first request for one must send lora_task_id, "
            "lora_weights and lora_config, which TensorRT-LLM's examples/hf_lora_convert.py makes from a folder in "
            f"{engine.path / 'lora'}. Later ones need only lora_task_id; a request without it gets the base model."
        )
    return notes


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
    """Triton's preprocessor cannot load without an end token, and starts a decoder with the padding token."""
    from tokenizers import Tokenizer

    files = deployment.tokenizer_files()
    config, older, generation = (
        parse_json(files.get(name, b"{}"), name, limits.JSON_INDEX_VALUES)
        for name in ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
    )
    ids = {}
    if engine.encoder_limits and engine.model.decoder_start_token_id is not None:
        ids["pad_token"] = engine.model.decoder_start_token_id
    if not (config.get("eos_token") or older.get("eos_token")):
        if not (ends := as_list(generation.get("eos_token_id"))):
            raise ExportError(
                f"the tokenizer of {deployment.path} has no end token, and Triton cannot start without one",
                "Pass --tokenizer with a copy whose tokenizer_config.json names an eos_token.",
            )
        ids["eos_token"] = ends[0]
    if not ids:
        return files
    vocabulary = Tokenizer.from_buffer(files["tokenizer.json"])
    config = config | older | {role: vocabulary.id_to_token(number) for role, number in ids.items()}
    files.pop("special_tokens_map.json", None)  # it would win over the config
    return {**files, "tokenizer_config.json": json_bytes(config)}


def _fill_for_pytorch(source: Path, folder: Path, deployment: Deployment, streaming: bool, cap: Cap | None) -> None:
    _copy_model(source / "tensorrt_llm", folder / "tensorrt_llm")
    settings = read_yaml(File.at(source / "tensorrt_llm/1/model.yaml"))
    settings |= {
        "model": str(deployment.path),
        "backend": "pytorch",
        "tensor_parallel_size": deployment.tp,
        "pipeline_parallel_size": deployment.pp,
        "triton_config": {**settings.get("triton_config", {}), "decoupled": streaming},
    }
    if cap:
        settings["max_seq_len"] = LlmOptions([], settings).cap_length(cap.tokens)
    (folder / "tensorrt_llm/1/model.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    # The model would copy this from model.yaml, but upstream's launcher turns that completion off.
    config = folder / "tensorrt_llm/config.pbtxt"
    policy = f"model_transaction_policy {{ decoupled: {str(streaming).lower()} }}"
    config.write_text(f"{POLICY.sub('', config.read_text('utf-8-sig')).rstrip()}\n\n{policy}\n", "utf-8")
