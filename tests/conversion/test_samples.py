"""Checkpoints that NeMo wrote, against logits and tensors that neither came from us."""

import hashlib
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.conversion.helpers import assert_logits, config_of, load_model, packed, rank, unpacked
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2, SAMPLES
from trtllm_export import convert, open_checkpoint

DIGESTS = json.loads((SAMPLES / "trtllm_digests.json").read_text())
LAYOUTS = {
    "tp1": {},
    "tp2": {"tp": 2},
    "pp3": {"pp": 3},
    "tp2pp2": {"tp": 2, "pp": 2},
    "tp2_parallel_embedding": {"tp": 2, "parallel_embedding": True},
}
SOURCES = ["llama2/nemo1.nemo", "llama2/zarr.nemo", "llama2/legacy-fast-swiglu-tp2pp2.nemo", "llama31/nemo2-fp8-pickle"]


def digest(tensors):
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        total.update(
            f"{name} {list(tensor.shape)} {tensor.dtype}".encode() + tensor.view(torch.uint8).numpy().tobytes()
        )
    return total.hexdigest()[:16]


@pytest.mark.parametrize(
    ("source", "reference"), [(s, r) for s in SOURCES for r in DIGESTS if r.split("/")[0] == s.split("/")[0]]
)
def test_ranks_equal_tensorrt_llms_own(source, reference, tmp_path):
    conversion = convert(SAMPLES / source, tmp_path / "out", **LAYOUTS[reference.split("/")[1]])
    assert [digest(rank(conversion.out, file.rank)) for file in conversion.files] == DIGESTS[reference]


@pytest.mark.parametrize("source", [*SOURCES, "gpt2b/legacy-tp2.nemo"])
def test_hf_export_gives_the_originals_logits(source, tmp_path):
    convert(SAMPLES / source, tmp_path / "out", format="hf", dtype="float32")
    own = (SAMPLES / source).with_suffix(".logits.safetensors")
    assert_logits(load_model(tmp_path / "out"), own if own.exists() else own.with_name("logits.safetensors"))


def test_a_gzip_archive_converts_alike_and_leaves_nothing(tmp_path):
    archive = packed(unpacked(LLAMA_NEMO1, tmp_path / "folder"), tmp_path / "old.nemo", mode="w:gz")
    convert(archive, tmp_path / "out")
    assert [digest(rank(tmp_path / "out"))] == DIGESTS["llama2/tp1"]
    assert {path.name for path in tmp_path.iterdir()} == {"folder", "old.nemo", "out"}


def test_llama3_scaling_and_the_chat_template_travel(tmp_path):
    out = convert(LLAMA_NEMO2, tmp_path / "out").out
    assert config_of(out)["rotary_scaling"] == {
        "type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    assert (out / "tokenizer/chat_template.jinja").exists()
    assert config_of(out, "tokenizer/generation_config.json")["eos_token_id"] in (2, [2])


def test_t5_has_two_stacks_and_every_tensor_takes_the_output_dtype(tmp_path):
    out = convert(SAMPLES / "t5/relative-tp2.nemo", tmp_path / "out", tp=2, dtype="float16").out
    assert [config_of(out / stack)["num_hidden_layers"] for stack in ("encoder", "decoder")] == [2, 3]
    decoder = rank(out / "decoder", 1)
    assert {tensor.dtype for tensor in decoder.values()} == {torch.float16}
    assert decoder["lm_head.weight"].shape == (202, 64) and not decoder["lm_head.weight"][-1].any()
    first, second = (decoder[f"transformer.layers.{i}.self_attention.rel_attn_table"] for i in (0, 1))
    assert first.shape == (2, 32) and torch.equal(second, 2 * first)


def test_the_state_dict_is_lazy_whole_and_alike_in_every_storage():
    distributed, zarr = (open_checkpoint(SAMPLES / source) for source in SOURCES[:2])
    assert (distributed.model_type, distributed.dtype, distributed.config["num_layers"]) == ("llama", "bfloat16", 4)
    assert distributed.tokenizer.size == 384
    assert set(distributed.state_dict) == set(zarr.state_dict)
    for name, array in distributed.state_dict.items():
        assert array.dtype == ml_dtypes.bfloat16
        np.testing.assert_array_equal(array.view("u2"), zarr.state_dict[name].view("u2"))
    merged = open_checkpoint(SAMPLES / SOURCES[2]).state_dict
    np.testing.assert_array_equal(
        merged["model.language_model.encoder.layers.3.mlp.dense_h_to_4h.weight"].view("u2"),
        distributed.state_dict["model.decoder.layers.mlp.linear_fc1.weight"][3].view("u2"),
    )


def test_inspect_and_convert_import_nothing_heavy(tmp_path):
    script = """
import sys, trtllm_export as t
t.inspect(sys.argv[1])
assert "numpy" not in sys.modules
t.convert(sys.argv[1], sys.argv[2] + "/a", dtype="float16")
t.convert(sys.argv[1], sys.argv[2] + "/a.nemo", format="nemo")
t.convert(sys.argv[1], sys.argv[2] + "/b", quantize="fp8")
print(*{"torch", "transformers", "ml_dtypes", "huggingface_hub", "obstore", "botocore"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script, LLAMA_NEMO2, tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == (0, ""), result.stderr
