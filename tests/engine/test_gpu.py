"""Real engines, wherever TensorRT-LLM 0.20 to 1.2 is installed: pytest -m gpu"""

import importlib.util
import json
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest

from tests.support import COMMAND, LLAMA_NEMO2, run_cli
from trtllm_export.deploy.upstream.gpus import visible_gpus

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(importlib.util.find_spec("tensorrt_llm") is None, reason="tensorrt_llm is not installed"),
]
TOKENIZER = LLAMA_NEMO2 / "context/nemo_tokenizer"


def succeed(*arguments):
    """Each command has a process of its own, which gives the GPU's memory back."""
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The samples' heads are too narrow for the fused attention kernels, so this model is made here."""
    import torch
    from transformers import AutoTokenizer, MistralConfig, MistralForCausalLM

    folder, tokenizer = tmp_path_factory.mktemp("original"), AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
    lengths = {"max_position_embeddings": 512, "sliding_window": 64}
    torch.manual_seed(0)
    model = MistralForCausalLM(MistralConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes, **lengths))
    model.to(torch.float16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def real_engine(original, tmp_path_factory):
    out = tmp_path_factory.mktemp("real")
    succeed("export", original, "-o", out, "--max-batch-size", 4)
    return out / "engine"


@pytest.mark.parametrize("options", ["", "--tp 2", "--pp 2", "--quantize fp8 --kv-cache fp8", "--quantize int8"])
def test_an_engine_gives_the_originals_logits(original, tmp_path, options):
    gpus = visible_gpus()
    if ("2" in options and len(gpus) < 2) or ("fp8" in options and gpus[0].capability < (8, 9)):
        pytest.skip("needs more or newer GPUs")
    if "int8" in options and (10, 0) <= gpus[0].capability < (12, 0):
        pytest.skip("this generation has no INT8 kernels")
    succeed("export", original, "-o", tmp_path, *options.split(), "--", "--gather_context_logits")
    succeed("verify", tmp_path / "engine", "--against", original)


def test_t5(converted, tmp_path):
    """The sample's checkpoint, widened to a head size that has kernels, with random weights."""
    import torch
    from safetensors.torch import load_file, save_file

    checkpoint = shutil.copytree(converted("t5"), tmp_path / "checkpoint")
    (checkpoint / "export.json").unlink()
    torch.manual_seed(0)
    for stack in (checkpoint / "encoder", checkpoint / "decoder"):
        config = json.loads((stack / "config.json").read_text())
        factor = 64 // config["head_size"]
        widths = ("hidden_size", "head_size", "intermediate_size", "encoder_hidden_size", "encoder_head_size")
        config |= {name: config[name] * factor for name in widths if name in config}
        (stack / "config.json").write_text(json.dumps(config))
        tensors = load_file(stack / "rank0.safetensors")
        for name, tensor in tensors.items():
            kept = 2 if "rel_attn" in name else 1 if "embedding" in name or "lm_head" in name else 0
            shape = [size if axis < kept else size * factor for axis, size in enumerate(tensor.shape)]
            tensors[name] = torch.randn(shape) * 0.05 + (len(shape) == 1 and name.endswith("weight"))
        save_file(tensors, stack / "rank0.safetensors")
    succeed("build", checkpoint, "-o", tmp_path / "engine")
    succeed("verify", tmp_path / "engine", "--against", checkpoint)


def test_generate_and_bench(real_engine):
    assert run_cli("generate", real_engine, "Hello", "--greedy", "--max-new-tokens", 8).stdout.strip()
    results = json.loads(succeed("bench", real_engine, "--batch-sizes", 2, "--json"))
    assert results["runs"][0]["points"][0]["tokens_per_second"] > 0


def test_serve(real_engine):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    chat = {"model": "engine", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(chat).encode(), {"Content-Type": "application/json"}
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*COMMAND, "serve", real_engine, "--port", str(port)]) as server:
        try:
            for _ in range(300):
                assert server.poll() is None
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(1)
            assert json.load(direct.open(request, timeout=120))["usage"]["completion_tokens"] > 0
        finally:
            server.terminate()
