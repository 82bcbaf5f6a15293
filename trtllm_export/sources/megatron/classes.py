"""What the class names in a NeMo 2 or Bridge config say. A user's own class says nothing, whatever it is called."""

import re
from collections.abc import Sequence

from trtllm_export.base.errors import ExportError
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron.plain_fields import layer_spec_names

_NVIDIA = ("nemo.collections.", "megatron.")
_UNSUPPORTED = {
    "Hyena": "hyena",
    "multimodal": r"\.vlm\.|\.speechlm|\.avlm\.|\.diffusion\.|_(vl|omni|audio|asr|mimo)\b|vlmodel|neva|llava|mllama",
    "BERT": r"\.bert\.",
    "NeMo 2 T5": r"\.t5[._]",
    "embedding or reranker": "embedding|rerank",
}
# Bridge's families whose own code has mathematics that neither a field nor a tensor shows. LLaDA has Llama's
# config and weights, but its layer spec attends both ways.
_OTHER_FAMILY = re.compile(
    r"megatron\.bridge\.(?:diffusion\.)?models\.(?:\w+\.)?(?:modeling_)?"
    r"(bagel|beam|deepseek_v4|diffusion_gemma|ernie|exaone|falcon_h1|gemma4|glm5next|glm_moe_dsa|inkling|kimi_k3"
    r"|llada|mimo_v2_flash|minicpmo|minimax_m[23]|ministral3|muse|nemotron_labs_diffusion|qwen4|stepfun)"
)
_GEMMA = re.compile(
    r"nemo\.collections\.llm\.gpt\.model\.gemma[23]?\.(Code)?Gemma[23]?(Model|Config(\d+B)?)"
    r"|megatron\.bridge\.models\.gemma\.gemma[23]?_provider\.(Code)?Gemma[23]?ModelProvider(\d+B)?"
)
# A fork may add classes of its own to NVIDIA's packages, so only these are known to leave the embedding as it is.
_NOT_GEMMA = re.compile(
    r"nemo\.collections\.llm\.gpt\.model\.(base\.GPT|llama\.(Code)?Llama\d*|nemotron\.Nemotron\d*)(Model|Config(\d+[BM])?)"
    r"|megatron\.bridge\.models\.gpt_provider\.GPTModelProvider"
)
_NEMOTRON_H_ACTIVATION = "nemo.collections.llm.gpt.model.ssm.NemotronHConfigBase.<lambda>"
_IMPORTER_DROPS = {
    "nemo.collections.llm.gpt.model.starcoder2": "the sliding window",
    "nemo.collections.llm.gpt.model.phi3mini": "the sliding window and any RoPE scaling",
}


def refuse_other_models(fields: Fields, names: Sequence[str]) -> None:
    for name in (name for name in names if name.startswith(_NVIDIA)):
        for kind, pattern in _UNSUPPORTED.items():
            if re.search(pattern, name.lower()):
                raise ExportError(
                    f"{fields.what} holds a {kind} model, which is not supported",
                    f"Its class is {name}. docs/models.md lists what can be exported.",
                )
    for name in (*names, *layer_spec_names(fields).values()):
        if family := _OTHER_FAMILY.match(name):
            raise ExportError(
                f"{fields.what} holds a model of the {family[1]} family, which is not supported",
                f"It is built by {name}. docs/models.md lists what can be exported.",
            )
    if fields.get("num_hard_negatives", int, None) is not None:  # whatever its class is called
        raise fields.unsupported("num_hard_negatives", "It is an embedding or reranker model, which attends both ways.")


def scales_embedding(names: Sequence[str], looks_like_gemma: bool) -> bool | None:
    """Gemma's model class multiplies the embedding by sqrt(hidden), and no field says so. None if it is left open.

    `names` are the model's class, then its config's.
    """
    if names and _GEMMA.fullmatch(names[0]):
        return True
    all_known = bool(names) and all(map(_NOT_GEMMA.fullmatch, names))
    may_be_gemma = looks_like_gemma or any(map(_GEMMA.fullmatch, names))
    return None if may_be_gemma and not all_known else False


def is_nemotron_h_activation(value: object) -> bool:
    """NeMo 2 records a lambda, which in that one class is the squared ReLU."""
    return isinstance(value, dict) and value.get("_target_") == _NEMOTRON_H_ACTIVATION


def dropped_on_import(names: Sequence[str]) -> str | None:
    return next(filter(None, (_IMPORTER_DROPS.get(name.rpartition(".")[0]) for name in names)), None)
