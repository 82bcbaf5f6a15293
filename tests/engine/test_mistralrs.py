"""mistral.rs is a real inference engine. It shares no code with transformers, nor its defaults for missing keys."""

import json
import shutil

import pytest
import torch
import transformers

from tests.support import LLAMA_NEMO2
from trtllm_export import convert

mistralrs = pytest.importorskip("mistralrs", reason="mistralrs is not installed; it has no wheel for some platforms")

PROMPT = "The quick brown fox jumps over the lazy dog"
NEW_TOKENS = 12
SIZES = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"head_dim": 32, "sliding_window": 8},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "gemma": {"head_dim": 32},
    "gemma2": {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8},
    "gemma3_text": {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "sliding_window_pattern": 2},
    "phi3": {},
    "starcoder2": {"sliding_window": 8},
}


def save_random_model(model_type, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **FAMILIES[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn_like(parameter)
            # A small embedding lets the layers decide the next token, even under a tied head.
            spread = 0.02 if "embed" in name else 0.2
            parameter.copy_(parameter + spread * noise if parameter.ndim == 1 else spread * noise)
    model.save_pretrained(folder)
    shutil.copytree(LLAMA_NEMO2 / "context/nemo_tokenizer", folder, dirs_exist_ok=True)


def continued_by_transformers(folder, tokenizer_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    new = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, prompt.shape[1] :]
    assert len(set(new.tolist())) > 3, "a model that repeats itself would prove little"
    return tokenizer.decode(new, skip_special_tokens=True)


def continued_by_mistralrs(folder):
    options = {"model_id": str(folder), "dtype": mistralrs.ModelDType.F32}
    if json.loads((folder / "config.json").read_text())["model_type"] == "gemma3_text":
        model = mistralrs.Which.MultimodalPlain(arch=mistralrs.MultimodalArchitecture.Gemma3, **options)
    else:
        model = mistralrs.Which.Plain(**options)
    request = mistralrs.CompletionRequest(prompt=PROMPT, model="default", max_tokens=NEW_TOKENS, top_k=1, temperature=0)
    return mistralrs.Runner(model, token_source="none").send_completion_request(request).choices[0].text


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_family_continues_a_prompt_as_the_original_does(model_type, tmp_path):
    save_random_model(model_type, tmp_path / "original")
    out = convert(tmp_path / "original", tmp_path / "out", format="hf").out
    assert continued_by_mistralrs(out).strip() == continued_by_transformers(tmp_path / "original", out).strip()


def test_a_nemo_checkpoint_with_llama_3s_rope_runs(tmp_path):
    out = convert(LLAMA_NEMO2, tmp_path / "out", format="hf").out
    assert continued_by_mistralrs(out).strip() == continued_by_transformers(out, out).strip()
