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
TOKENIZER = LLAMA_NEMO2 / "context/nemo_tokenizer"
NEW_TOKENS = 8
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


def random_model(model_type, seed):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **FAMILIES[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn_like(parameter)
            # A small embedding lets the layers decide the next token, even under a tied head.
            spread = 0.02 if "embed" in name else 0.2
            parameter.copy_(parameter + spread * noise if parameter.ndim == 1 else spread * noise)
    return model


def clear_continuation(model, prompt=PROMPT):
    """transformers' greedy text; None if it repeats itself, or a near tie leaves a token to rounding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    output = model.generate(
        ids, max_new_tokens=NEW_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    new, (best, second) = output.sequences[0, ids.shape[1] :], torch.cat(output.logits).topk(2).values.T
    is_clear = len(set(new.tolist())) > NEW_TOKENS // 2 and (second < 0.98 * best).all()
    return tokenizer.decode(new, skip_special_tokens=True).strip() if is_clear else None


def continued_by_mistralrs(folder, prompt=PROMPT):
    options = {"model_id": str(folder), "dtype": mistralrs.ModelDType.F32}
    if json.loads((folder / "config.json").read_text())["model_type"] == "gemma3_text":
        model = mistralrs.Which.MultimodalPlain(arch=mistralrs.MultimodalArchitecture.Gemma3, **options)
    else:
        model = mistralrs.Which.Plain(**options)
    request = mistralrs.CompletionRequest(prompt=prompt, model="default", max_tokens=NEW_TOKENS, top_k=1, temperature=0)
    return mistralrs.Runner(model, token_source="none").send_completion_request(request).choices[0].text.strip()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_family_continues_a_prompt_as_the_original_does(model_type, tmp_path):
    model = next(filter(clear_continuation, (random_model(model_type, seed) for seed in range(50))))
    model.save_pretrained(tmp_path / "original")
    shutil.copytree(TOKENIZER, tmp_path / "original", dirs_exist_ok=True)
    out = convert(tmp_path / "original", tmp_path / "out", format="hf").out
    assert continued_by_mistralrs(out) == clear_continuation(model)


def test_a_nemo_checkpoint_with_llama_3s_rope_runs(tmp_path):
    out = convert(LLAMA_NEMO2, tmp_path / "out", format="hf").out
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    prompt = next(text for text in (f"{PROMPT} {number}" for number in range(50)) if clear_continuation(model, text))
    assert continued_by_mistralrs(out, prompt) == clear_continuation(model, prompt)
