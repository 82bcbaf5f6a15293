"""What transformers' tokenizer classes assume where a folder's files are silent.

An export names the generic class, so it has to spell all of this out. The values are those of transformers 4.57.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

GENERIC_CLASS = "PreTrainedTokenizerFast"


@dataclass(frozen=True, eq=False)
class TokenizerClass:
    roles: Mapping[str, str] = field(default_factory=dict)
    padding_side: str | None = None
    # The default of add_bos_token, in a class that lets it and add_eos_token overrule tokenizer.json.
    adds_bos: bool | None = None
    imposes_prefix_space: bool = False  # whether add_prefix_space overrules a byte-level tokenizer.json


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


_END = "<|endoftext|>"
_LLAMA_ROLES = _roles(bos="<s>", eos="</s>", unk="<unk>")
INFILLING_TOKENS = _roles(prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>")  # Code Llama's

GENERIC = TokenizerClass()
GPT2 = TokenizerClass(_roles(bos=_END, eos=_END, unk=_END), imposes_prefix_space=True)
GPT_NEOX = TokenizerClass(GPT2.roles, adds_bos=False, imposes_prefix_space=True)
QWEN2 = TokenizerClass(_roles(eos=_END, unk=_END, pad=_END), imposes_prefix_space=True)
LLAMA = TokenizerClass(_LLAMA_ROLES, "left", adds_bos=True)
CODE_LLAMA = TokenizerClass(_LLAMA_ROLES, "left", adds_bos=True)
GEMMA = TokenizerClass(_roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>"), "left", adds_bos=True)
T5 = TokenizerClass(_roles(eos="</s>", unk="<unk>", pad="<pad>"))
BERT = TokenizerClass(_roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]"))

_BY_NAME = {
    "PreTrainedTokenizer": GENERIC,
    "TokenizersBackend": GENERIC,
    "GPT2Tokenizer": GPT2,
    "CodeGenTokenizer": GPT2,
    "GPTNeoXTokenizer": GPT_NEOX,
    "Qwen2Tokenizer": QWEN2,
    "Qwen3_5Tokenizer": QWEN2,
    "LlamaTokenizer": LLAMA,
    "CodeLlamaTokenizer": CODE_LLAMA,
    "GemmaTokenizer": GEMMA,
    "T5Tokenizer": T5,
    "MT5Tokenizer": T5,
    "BertTokenizer": BERT,
}
_BY_MODEL_TYPE = {
    **dict.fromkeys(("gpt2", "gpt_bigcode", "starcoder2", "granite", "gptj", "phi"), GPT2),
    **dict.fromkeys(("gpt_neox", "stablelm", "olmo", "olmo2", "olmoe"), GPT_NEOX),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"), QWEN2),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"), QWEN2),
    **dict.fromkeys(("llama", "mistral", "ministral", "mixtral", "phi3"), LLAMA),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), GEMMA),
    **dict.fromkeys(("t5", "mt5"), T5),
    "bert": BERT,
}
UNKNOWN = TokenizerClass()  # such as remote code, of which only the files can be known


def find_class(name: str, model_type: str) -> TokenizerClass:
    """As AutoTokenizer chooses: the model type decides only if no class is named."""
    if name:
        return _BY_NAME.get(name.removesuffix("Fast"), UNKNOWN)
    return _BY_MODEL_TYPE.get(model_type, GENERIC)
