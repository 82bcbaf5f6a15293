"""`serve`: start trtllm-serve, an OpenAI-compatible server, with what this model needs."""

import json
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from trtllm_export.base.arguments import normalises_arguments
from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg
from trtllm_export.deploy.serving.adapters import adapter_folder, attached_adapters, lora_config
from trtllm_export.deploy.serving.deployment import deployable_in, open_deployment
from trtllm_export.deploy.serving.llm_options import LlmOptions
from trtllm_export.deploy.upstream import process
from trtllm_export.deploy.upstream.process import Status, quiet
from trtllm_export.deploy.upstream.toolchain import IMAGE, find_tool, release
from trtllm_export.storage.documents import read_json
from trtllm_export.storage.files import File


@normalises_arguments
def serve(
    model: PathArg,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    tp: int | None = None,
    pp: int | None = None,
    tokenizer: PathArg | None = None,
    flags: Sequence[str] = (),
    status: Status = quiet,
) -> None:
    """Serve an engine or a Hugging Face folder until the server stops. `flags` go to trtllm-serve."""
    deployment = open_deployment(deployable_in(model), tp, pp, tokenizer)
    engine = deployment.engine
    if engine and engine.encoder_limits:
        raise ExportError(f"{model} is an encoder-decoder engine", "trtllm-serve cannot run one. Use `triton`.")
    if not host.strip():
        raise ExportError("--host is empty", "Name an address: 127.0.0.1 for this machine, 0.0.0.0 for everyone.")
    with tempfile.TemporaryDirectory(prefix="trtllm-export-") as name:
        scratch = Path(name)
        hub_folder, options = deployment.hub_folder(scratch), LlmOptions.parse(flags)
        tool = find_tool("trtllm-serve", f"Install TensorRT-LLM, or run this in an image made from {IMAGE}.")
        if cap := deployment.fit_options(options, tool.version):
            status(f"note: {cap.note}")
        if engine:
            engine.check_version(tool.version)
            loading = [*_engine_backend(tool.version), "--tokenizer", str(hub_folder)]
            for limit in ("max_batch_size", "max_num_tokens"):  # its own defaults may be above the engine's
                loading += [f"--{limit}", str(getattr(engine.limits, limit))]
            adapters = [deployment.path / adapter_folder(number) for number in range(engine.adapters)]
        else:
            loading = ["--backend", "pytorch", "--tp_size", str(deployment.tp), "--pp_size", str(deployment.pp)]
            if adapters := attached_adapters(deployment.path):
                config = read_json(File.at(deployment.path / "config.json"))
                options.file["lora_config"] = lora_config(adapters, config) | options.section("lora_config")
        for number, adapter in enumerate(adapters):
            request = {"lora_name": str(number), "lora_int_id": number, "lora_path": str(adapter)}
            status(f'note: A request gets the base model unless it has "lora_request": {json.dumps(request)}.')
        command = [*tool.command, str(deployment.path), *loading, f"--host={host}", f"--port={port}"]
        command += options.as_flags(scratch)
        status(shlex.join(command))
        if code := process.run(command):
            raise ExportError(f"trtllm-serve {process.ending(code)}", "Its own messages are above.")


def _engine_backend(version: str) -> list[str]:
    """Engines were the default until 1.0, and their backend was renamed in 1.2."""
    if release(version) < (1, 0):
        return []
    return ["--backend", "trt" if release(version) < (1, 2) else "tensorrt"]
