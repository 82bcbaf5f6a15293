"""The reference runtime against transformers and NeMo, and its likeness to upstream's loader."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.runtime.models import CPU, edit_json, edit_tensor, edit_tensors, layered_logits, load_transformers
from tests.support import SAMPLES
from trtllm_export import ExportError, convert
from trtllm_export.runtime.opening import open_model
from trtllm_export.runtime.reference.graph import read_graph
from trtllm_export.runtime.timing import Timer

IDS = torch.randint(3, 384, (2, 40), generator=torch.Generator().manual_seed(0))
LAYOUTS = [
    ("llama", {"tp": 4, "pp": 2, "parallel_embedding": True}),
    ("mistral", {"tp": 2}),
    ("mixtral", {"tp": 4, "ep": 2}),
    ("qwen2", {"tp": 2, "pp": 3}),
    ("qwen3", {"tp": 2}),
    ("qwen3_moe", {"tp": 2}),
    ("gemma2", {"tp": 2}),
    ("gemma3", {}),
    ("gpt2", {"tp": 2, "parallel_embedding": True}),
    ("starcoder", {"tp": 2}),
    ("nemotron", {"tp": 2}),
    ("stablelm", {"tp": 2}),
    ("phi3", {"tp": 2}),
    ("chatglm", {"tp": 2}),
]
MINIMAL = {
    "architecture": "LlamaForCausalLM",
    "dtype": "float16",
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 100,
    "max_position_embeddings": 32,
    "hidden_act": "silu",
    "position_embedding_type": "rope_gpt_neox",
}


@pytest.mark.parametrize(("name", "layout"), LAYOUTS, ids=[name for name, _ in LAYOUTS])
@torch.inference_mode()
def test_every_way_to_run_gives_transformers_logits(original, exported, name, layout, monkeypatch):
    monkeypatch.setattr("trtllm_export.runtime.reference.stack._PIECE", 5)
    expected = load_transformers(original(name))(IDS).logits
    for path in (exported(name, dtype="float32", **layout), original(name)):
        torch.testing.assert_close(layered_logits(path, IDS), expected, atol=2e-3, rtol=0)
        # With the cache, from prompts of unequal length, and well past the window.
        logits, advance = (
            open_model(path, {}).backend.runner(CPU, "float32").start([IDS[0, :12].tolist(), IDS[1, :3].tolist()])
        )
        for step in range(20):
            torch.testing.assert_close(logits, expected[[0, 1], [11 + step, 2 + step]], atol=2e-3, rtol=0)
            logits = advance(IDS[[0, 1], [12 + step, 3 + step]])


@pytest.mark.parametrize("length", [40, 41, 120])  # the original context is 40, beyond which LongRoPE's factors change
@pytest.mark.parametrize("name", ["llama with yarn", "phi3 with longrope"])
@torch.inference_mode()
def test_scaled_rope_gives_transformers_logits(original, exported, name, length):
    ids = IDS.flatten().repeat(2)[None, :length]
    expected, path = load_transformers(original(name))(ids).logits, exported(name, dtype="float32", tp=2)
    torch.testing.assert_close(layered_logits(path, ids), expected, atol=2e-3, rtol=0)
    logits, _ = open_model(path, {}).backend.runner(CPU, "float32").start(ids.tolist())
    torch.testing.assert_close(logits, expected[:, -1], atol=2e-3, rtol=0)


@pytest.mark.parametrize("tp", [1, 2])
@torch.inference_mode()
def test_t5_gives_nemos_logits(tmp_path, tp):
    convert(SAMPLES / "t5/relative-tp2.nemo", tmp_path / "t5", dtype="float32", tp=tp)
    expected = load_file(SAMPLES / "t5/relative-tp2.logits.safetensors")
    logits = layered_logits(tmp_path / "t5", expected["input_ids"], expected["decoder_input_ids"])
    torch.testing.assert_close(logits, expected["logits"][..., :403], atol=2e-3, rtol=0)


@torch.inference_mode()
def test_t5_decodes_a_padded_batch_as_it_does_each_text_whole():
    path, prompts, fed = SAMPLES / "t5/relative-tp2.nemo", [IDS[0, :17], IDS[1, :5]], IDS[0, :12]
    runner = open_model(path, {}, "float32").backend.runner(CPU, "float32")
    logits, advance = runner.start([prompt.tolist() for prompt in prompts])
    found = torch.stack([logits, *(advance(token.repeat(2)) for token in fed)], 1)
    decoder_ids = torch.cat([torch.tensor([runner.start_token]), fed])[None]
    for row, prompt in zip(found, prompts, strict=True):
        torch.testing.assert_close(row, layered_logits(path, prompt[None], decoder_ids)[0], atol=1e-3, rtol=0)


def test_absent_keys_take_upstreams_defaults():
    graph = read_graph(MINIMAL | {"rope_theta": 5e5, "head_dim": 32, "tie_word_embeddings": True}, "config")
    spec = graph.spec
    assert (spec.rope_base, spec.head_size, spec.kv_heads, spec.ffn, spec.norm_eps) == (1e4, 16, 4, 256, 1e-5)
    assert (graph.tp, spec.window, spec.qkv_bias) == (1, None, False)
    assert read_graph(MINIMAL | {"architecture": "Qwen2ForCausalLM", "qwen_type": "qwen2"}, "config").spec.qkv_bias


def test_the_first_stages_take_the_remaining_layers():
    graph = read_graph(MINIMAL | {"mapping": {"world_size": 3, "pp_size": 3}}, "config")
    assert [graph.place(layer) for layer in range(4)] == [(0, 0), (0, 1), (1, 0), (2, 0)]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architecture": "MambaForCausalLM"}, "MambaForCausalLM"),
        ({"position_embedding_type": "alibi"}, "alibi"),
        ({"rotary_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"hidden_act": "swiglu"}, "hidden_act"),
        ({"rotary_pct": 0.5}, "rotary_pct"),
        ({"residual_mlp": True}, "residual_mlp"),
        ({"quantization": {"quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
        ({"quantization": {"quant_algo": "FP8", "exclude_modules": []}}, "lm_head"),
        ({"architecture": "Gemma2ForCausalLM"}, "query_pre_attn_scalar"),
        ({"mapping": {"world_size": 3, "tp_size": 3}}, "does not divide"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(change, named):
    with pytest.raises(ExportError, match=named):
        read_graph(MINIMAL | change, "config")


def test_a_bias_is_dropped_when_the_config_does_not_ask_for_it(foreign):
    folder = foreign("qwen2")
    with_bias = layered_logits(folder, IDS)
    edit_json(folder / "config.json", attn_bias=False)
    dropped = layered_logits(folder, IDS)
    edit_json(folder / "config.json", attn_bias=True)
    edit_tensors(folder, lambda tensors: [tensor.zero_() for name, tensor in tensors.items() if name.endswith("bias")])
    torch.testing.assert_close(dropped, layered_logits(folder, IDS))
    assert (dropped - with_bias).abs().max() > 0.1


def test_the_embedding_stands_in_for_a_missing_head_only_if_it_fits(foreign, exported):
    folder = foreign("wide", tp=2, parallel_embedding=True)
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    torch.testing.assert_close(layered_logits(folder, IDS), layered_logits(exported("wide"), IDS), atol=1e-3, rtol=0)
    whole = load_file(exported("wide") / "rank0.safetensors")["transformer.vocab_embedding.weight"]
    edit_tensor(folder, "transformer.vocab_embedding.weight", lambda _: whole)
    edit_json(folder / "config.json", use_parallel_embedding=False)
    with pytest.raises(ExportError, match="random head"):
        layered_logits(folder, IDS)


def test_an_embedding_may_be_split_by_columns(foreign, exported):
    folder, name = foreign("llama", tp=2), "transformer.vocab_embedding.weight"
    for rank in range(2):
        edit_tensor(folder, name, lambda table, rank=rank: table.chunk(2, 1)[rank], f"rank{rank}.*")
    edit_json(folder / "config.json", use_parallel_embedding=True, embedding_sharding_dim=1)
    assert torch.equal(layered_logits(folder, IDS), layered_logits(exported("llama", tp=2), IDS))


def test_the_timer_gives_one_time_for_each_step(exported):
    timer = Timer(exported("llama"), "cpu")
    timer.load()
    config = json.loads((exported("llama") / "config.json").read_text())
    assert (timer.vocab, timer.context) == (config["vocab_size"], config["max_position_embeddings"])
    times = timer.token_times([[5, 6, 7], [8, 9, 10]], 4)
    assert len(times) == 4 and times == sorted(times)
