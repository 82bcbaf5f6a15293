"""transformers has no class for it, so the logits come from a forward pass that is written out here."""

import json
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from tests.conversion.helpers import assert_refused, config_of, export
from tests.families.longhand import WRITERS
from tests.families.twins import LLAMA, Twin, tensors_of
from trtllm_export import generate, inspect, verify
from trtllm_export.runtime.text.prompts import Prompt

# For each layer: its KV heads, and the width of its MLP.
LAYERS = [("no_op", 256), (2, 512), ("replace_with_linear", "no_op"), (1, "replace_with_linear")]


def block(kind, **sizes):
    flags = {flag: kind == flag for flag in ("no_op", "replace_with_linear")}
    return (
        flags | {"sparsify": None} | {key: size(kind) if isinstance(kind, int) else None for key, size in sizes.items()}
    )


def layer_shapes(attention, mlp):
    shapes = {}
    if attention != "no_op":
        shapes["input_layernorm"] = [64]
    if attention == "replace_with_linear":
        shapes["self_attn.linear_attn"] = [64, 64]
    if isinstance(attention, int):
        shapes |= {f"self_attn.{it}_proj": [16 * attention if it in "kv" else 64, 64] for it in "qkvo"}
    if mlp != "no_op":
        shapes["post_attention_layernorm"] = [64]
    if mlp == "replace_with_linear":
        shapes["mlp.linear_mlp"] = [64, 64]
    if isinstance(mlp, int):
        shapes |= {"mlp.gate_proj": [mlp, 64], "mlp.up_proj": [mlp, 64], "mlp.down_proj": [64, mlp]}
    return shapes


@pytest.fixture(scope="module")
def twin():
    shapes = {"model.embed_tokens": [384, 64], "model.norm": [64], "lm_head": [384, 64]}
    for number, layer in enumerate(LAYERS):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer_shapes(*layer).items()}
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"{name}.weight": 0.12 * torch.randn(shape, generator=generator) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    blocks = [
        {
            "attention": block(attention, n_heads_in_group=lambda kv_heads: 4 // kv_heads) | {"window_length": None},
            "ffn": block(mlp, ffn_mult=lambda width: (width - 100) * 1.5 / 64),  # which is rounded up
        }
        for attention, mlp in LAYERS
    ]
    config = {"architectures": ["DeciLMForCausalLM"], "model_type": "nemotron-nas", "block_configs": blocks}
    config |= {"auto_map": {"AutoModelForCausalLM": "modeling_decilm.DeciLMForCausalLM"}, "vocab_size": 384}
    config |= {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 4, "max_position_embeddings": 160}
    config |= {"intermediate_size": None, "num_key_value_heads": None, "rms_norm_eps": 1e-5, "pretraining_tp": 1}
    fields = LLAMA | {"num_layers": 4, "ffn_hidden_size": None, "heterogeneous_block_specs": True}
    return Twin(config, tensors, fields | {"heterogeneous_layers_config_encoded_json": json.dumps(config)}, None)


def logits_of(tensors, ids):
    def apply(name, hidden):
        weight = tensors[f"{name}.weight"]
        return rms_norm(hidden, [64], weight, 1e-5) if weight.ndim == 1 else linear(hidden, weight)

    def rotated(heads):
        angles = torch.arange(len(ids))[:, None] * 10000 ** (-torch.arange(8) / 8)
        turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1)

    hidden = tensors["model.embed_tokens.weight"][ids]
    for number, (attention, mlp) in enumerate(LAYERS):
        at = f"model.layers.{number}."
        if attention != "no_op":
            normed = apply(f"{at}input_layernorm", hidden)
            if attention == "replace_with_linear":
                hidden = hidden + apply(f"{at}self_attn.linear_attn", normed)
            else:
                q, k, v = (
                    apply(f"{at}self_attn.{it}_proj", normed).unflatten(1, (-1, 16)).transpose(0, 1) for it in "qkv"
                )
                mixed = scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
                hidden = hidden + apply(f"{at}self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        if mlp != "no_op":
            normed = apply(f"{at}post_attention_layernorm", hidden)
            if mlp == "replace_with_linear":
                hidden = hidden + apply(f"{at}mlp.linear_mlp", normed)
            else:
                inner = silu(apply(f"{at}mlp.gate_proj", normed)) * apply(f"{at}mlp.up_proj", normed)
                hidden = hidden + apply(f"{at}mlp.down_proj", inner)
    return apply("lm_head", apply("model.norm", hidden))


@pytest.mark.parametrize("writer", [*WRITERS, "hf"])
def test_every_kind_of_block_from_every_source(writer, twin, tmp_path):
    original = twin.as_hf(tmp_path / "original")
    source = original if writer == "hf" else twin.as_megatron(tmp_path / "source", writer)
    conversion = export(source, tmp_path / "out", format="hf")
    torch.testing.assert_close(tensors_of(conversion.out), twin.tensors, rtol=0, atol=0)
    blocks = config_of(conversion.out)["block_configs"]
    assert [it["attention"]["n_heads_in_group"] for it in blocks] == [None, 2, None, 4]
    assert [it["ffn"]["ffn_mult"] for it in blocks] == [6.0, 12.0, None, None]
    assert any("--trust_remote_code" in note for note in conversion.notes)
    report = inspect(source)
    assert report.unknown_fields == [] and report.parameters == sum(it.numel() for it in twin.tensors.values())
    assert verify(conversion.out, original, tokens=24).failures == []
    assert_refused(source, tmp_path / "ranks", "Use --format hf.")


def test_generate_follows_the_forward_pass(twin, tmp_path):
    prompts = [Prompt(ids=[5, 9, 200, 17, 33, 90, 41]), Prompt(ids=[7, 300])]
    generation = generate(twin.as_hf(tmp_path / "model"), prompts, max_new_tokens=12, greedy=True, no_tokenizer=True)
    for prompt, completion in zip(prompts, generation.completions, strict=True):
        best = logits_of(twin.tensors, prompt.ids + completion.token_ids).argmax(-1)
        assert completion.token_ids == best[len(prompt.ids) - 1 : -1].tolist() != []


def test_verify_names_a_linear_block(twin, tmp_path):
    name = "model.layers.2.self_attn.linear_attn.weight"
    model = twin.with_tensors({name: twin.tensors[name].T}).as_hf(tmp_path / "model")
    result = verify(model, twin.as_megatron(tmp_path / "source"), tokens=24, no_tokenizer=True)
    assert [fault.tensor for fault in result.wrong_weights] == [name]


def test_a_window_in_a_block_is_refused(twin, tmp_path):
    blocks = json.loads(json.dumps(twin.config["block_configs"]))
    blocks[1]["attention"]["window_length"] = 8
    source = replace(twin, config=twin.config | {"block_configs": blocks}).as_hf(tmp_path / "source")
    assert_refused(source, tmp_path / "out", "window_length", options=["--no-tokenizer", "--format", "hf"])
