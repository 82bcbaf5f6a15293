"""mistral.rs is a real inference engine. It shares no code with transformers, nor its defaults for missing keys."""

import json
import re
import shutil

import pytest
import torch
import transformers

from tests.support import LLAMA_NEMO2
from tests.zoo import TOKENIZER, random_model
from trtllm_export import convert

mistralrs = pytest.importorskip("mistralrs", reason="mistralrs is not installed; it has no wheel for some platforms")

PROMPT = "The quick brown fox jumps over the lazy dog"
NEW_TOKENS = 8
# With what each changes in the zoo's model. mistral.rs has no partial rotation, and scales Gemma's scores by head_dim.
# It cannot load GPT-OSS's 16-bit experts in the form that transformers gives them.
FAMILIES = {
    "wide": {},
    "mistral": {},
    "mixtral": {},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"norm_topk_prob": True},
    "gemma": {},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": {"query_pre_attn_scalar": 32},
    "phi3": {"partial_rotary_factor": 1.0, "original_max_position_embeddings": 4096},
    "starcoder2": {},
    "deepseek_v3": {"v_head_dim": 24},  # on a CPU it takes values to be as wide as keys
    "glm4_moe": {"n_shared_experts": 1},
    "qwen3_next": {},
}


def candidate(name, seed):
    model = random_model(name, seed, max_position_embeddings=4096, **FAMILIES[name])
    with torch.no_grad():  # a small embedding lets the layers decide the next token, even under a tied head
        model.get_input_embeddings().weight.mul_(0.1)
    return model


def readable(text):
    """Decoders differ on how many marks stand for bytes that are not UTF-8."""
    return re.sub("\ufffd+", "\ufffd", text.strip())


def clear_continuation(model, prompt=PROMPT, tokenizer_folder=TOKENIZER):
    """transformers' greedy text; None if it repeats itself, or a near tie leaves a token to rounding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    output = model.generate(
        ids, max_new_tokens=NEW_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    new, (best, second) = output.sequences[0, ids.shape[1] :], torch.cat(output.logits).topk(2).values.T
    is_clear = len(set(new.tolist())) > NEW_TOKENS // 2 and (second < 0.98 * best).all()
    return readable(tokenizer.decode(new, skip_special_tokens=True)) if is_clear else None


def continued_by_mistralrs(folder, prompt=PROMPT):
    options = {"model_id": str(folder), "dtype": mistralrs.ModelDType.F32}
    if json.loads((folder / "config.json").read_text())["model_type"] == "gemma3_text":
        model = mistralrs.Which.MultimodalPlain(arch=mistralrs.MultimodalArchitecture.Gemma3, **options)
    else:
        model = mistralrs.Which.Plain(**options)
    request = mistralrs.CompletionRequest(prompt=prompt, model="default", max_tokens=NEW_TOKENS, top_k=1, temperature=0)
    return readable(mistralrs.Runner(model, token_source="none").send_completion_request(request).choices[0].text)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_continues_a_prompt_as_the_original_does(name, tmp_path):
    original = shutil.copytree(TOKENIZER, tmp_path / "original")
    if name == "qwen2":  # with another family's tokenizer it would be written as a Llama
        transformers.Qwen2TokenizerFast.from_pretrained(TOKENIZER).save_pretrained(original)
    candidates = (candidate(name, seed) for seed in range(50))
    model = next(model for model in candidates if clear_continuation(model, PROMPT, original))
    model.save_pretrained(original)
    out = convert(original, tmp_path / "out", format="hf").out
    assert json.loads((out / "config.json").read_text())["model_type"] == model.config.model_type
    assert continued_by_mistralrs(out) == clear_continuation(model, PROMPT, original)


def test_a_nemo_checkpoint_with_llama_3s_rope_runs(tmp_path):
    out = convert(LLAMA_NEMO2, tmp_path / "out", format="hf").out
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    prompt = next(text for text in (f"{PROMPT} {number}" for number in range(50)) if clear_continuation(model, text))
    assert continued_by_mistralrs(out, prompt) == clear_continuation(model, prompt)
