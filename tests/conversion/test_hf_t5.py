"""Hugging Face's T5 and Flan-T5 as sources. transformers' own class is the oracle."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

from tests.conversion.helpers import assert_refused, config_of, export
from tests.conversion.test_peft_adapters import train
from tests.runtime.models import layered_logits
from tests.zoo import TOKENIZER
from trtllm_export import convert, generate, inspect, verify

SIZES = {"vocab_size": 384, "d_model": 48, "d_kv": 8, "d_ff": 64, "num_heads": 4, "num_layers": 2}
SIZES |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20, "decoder_start_token_id": 0}
KINDS = {
    "t5": {},
    "flan": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 4},
}
IDS = torch.randint(3, 384, (2, 30), generator=torch.Generator().manual_seed(0))


def saved(folder, kind):
    """With the config as it is published, which has none of the keys that transformers derives."""
    torch.manual_seed(0)
    model = T5ForConditionalGeneration(T5Config(**SIZES | KINDS[kind])).eval()
    if kind == "flan":
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(0.12 * torch.randn_like(parameter) + (parameter.ndim == 1))
    folder.mkdir()
    save_file({name: it.clone() for name, it in model.state_dict().items()}, folder / "model.safetensors")
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "eos_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config | SIZES | KINDS[kind]))
    return model


def assert_same_logits(checkpoint, model):
    expected = model(input_ids=IDS, decoder_input_ids=IDS.flip(1)).logits
    torch.testing.assert_close(layered_logits(checkpoint, IDS, IDS.flip(1)), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_gives_transformers_logits_at_any_split(tmp_path, kind):
    model = saved(tmp_path / "source", kind)
    split = export(tmp_path / "source", tmp_path / "split", tp=2, pp=2).out
    assert_same_logits(split, model)
    assert_same_logits(export(split, tmp_path / "joined").out, model)
    assert verify(split, against=tmp_path / "source").passed
    assert config_of(split / "decoder")["decoder_start_token_id"] == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_that_transformers_saved_is_read_in_full(tmp_path, kind):
    model = saved(tmp_path / "source", kind)
    model.save_pretrained(tmp_path / "saved")
    report = inspect(tmp_path / "saved", no_tokenizer=True)
    assert (report.model_type, report.unknown_fields, report.problems) == ("t5", [], [])
    assert report.parameters == pytest.approx(model.num_parameters(), rel=0.01)  # each layer counts the bias table
    assert_same_logits(export(tmp_path / "saved", tmp_path / "out").out, model)


@pytest.mark.parametrize("kind", KINDS)
def test_a_peft_adapter_is_merged_into_both_stacks(tmp_path, kind):
    linears = ["q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo"]
    settings = {"target_modules": linears, "use_dora": True, "modules_to_save": ["final_layer_norm"]}
    adapted = train(saved(tmp_path / "source", kind), tmp_path / "lora", rank_pattern={"v": 3}, **settings)
    out = export(tmp_path / "source", tmp_path / "out", lora=tmp_path / "lora", tp=2).out
    assert_same_logits(out, adapted)
    assert verify(out, against=tmp_path / "source").passed


@pytest.mark.parametrize("module", ["relative_attention_bias", "lm_head"])
def test_an_adapter_on_a_shared_table_is_refused(tmp_path, module):
    train(saved(tmp_path / "source", "t5"), tmp_path / "lora", target_modules=[module])
    options = ["--no-tokenizer", "--lora", tmp_path / "lora"]
    assert_refused(tmp_path / "source", tmp_path / "out", module, "merge_and_unload", options=options)


def test_generation_is_transformers(tmp_path):
    model = saved(tmp_path / "source", "flan")
    out = convert(tmp_path / "source", tmp_path / "out", tokenizer=TOKENIZER).out
    text = "The ferry leaves at seven."
    [completion] = generate(out, [text], max_new_tokens=8, greedy=True).completions
    ids = AutoTokenizer.from_pretrained(TOKENIZER)(text, return_tensors="pt").input_ids
    # transformers 5 sizes the decoder's cache by the encoder's layers.
    expected = model.generate(ids, max_new_tokens=8, do_sample=False, use_cache=False)
    assert completion.token_ids == expected[0, 1:].tolist()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--format", "hf"], ["T5", "Use --format trtllm"]),
        (["--set", "feed_forward_proj=gated-mish"], ["feed_forward_proj"]),
        (["--set", "architectures=[T5EncoderModel]"], ["T5EncoderModel"]),
        (["--set", "d_ff=32"], ["DenseReluDense.wi.weight", "d_ff"]),
    ],
)
def test_refusals(tmp_path, options, words):
    saved(tmp_path / "source", "t5")
    assert_refused(tmp_path / "source", tmp_path / "out", *words, options=["--no-tokenizer", *options])
