"""Hugging Face tokenizer folders of each class, and all that AutoTokenizer shows of one."""

import json
import tempfile
from functools import cache
from pathlib import Path

from tests.tokenization import makers
from tests.tokenization.makers import (
    LLAMA_LIKE,
    byte_level_json,
    sentencepiece_model,
    source_in,
    vocab_and_merges,
    write,
)
from trtllm_export.sources.tokenizers import open_tokenizer
from trtllm_export.sources.tokenizers.tokenizer import ROLES
from trtllm_export.sources.tokenizers.vocabulary import QWEN2_PATTERN, split_stage

END = "<|endoftext|>"
TEXTS = ["The river", "naïve  café\ndef x(7): it's 2048 河", "cafe\u0301 The"]
EDGES = [" the river", f"the {END} river{END}x", "the</s>river", "the<eos> river", "x<turn>the", "the[PAD]"]
SETTINGS = ("padding_side", "truncation_side", "model_max_length", "clean_up_tokenization_spaces", "chat_template")
GEMMA_PIECES = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}


def byte_level(**changes):
    return {"tokenizer.json": json.loads(byte_level_json(END, "<|padding|>")) | changes}


def qwen(pattern=QWEN2_PATTERN, **changes):
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splitter = {"type": "Sequence", "pretokenizers": [split_stage(pattern), to_bytes]}
    return byte_level(**{"normalizer": {"type": "NFC"}, "pre_tokenizer": splitter} | changes)


def llama(**options):
    return {"tokenizer.model": sentencepiece_model(**LLAMA_LIKE | options)}


def gemma():
    return llama(**GEMMA_PIECES, add_dummy_prefix=False, user_defined_symbols=("<mask>", "<turn>"))


def t5():
    return {"spiece.model": sentencepiece_model("unigram", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)}


def bert():
    words = [*makers.WORDS, "cafe", "naive", *"abcdefghijklmnopqrstuvwxyz():'"]
    return {"vocab.txt": "\n".join(dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))}


def with_json(files, **config):
    """These files beside a tokenizer.json that was made from them."""
    with tempfile.TemporaryDirectory() as folder:
        made = open_tokenizer(write(Path(folder), files | {"tokenizer_config.json": config})).files()
    return files | {"tokenizer.json": made["tokenizer.json"]}


def named(name, **config):
    return {"tokenizer_class": f"{name}Tokenizer", **config}


@cache
def cases():
    """For each: the model's type, the vocabulary's files, and tokenizer_config.json."""
    merges, llama_json = vocab_and_merges(END), with_json(llama(), **named("Llama"))
    infilling = llama(control_symbols=("▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>"))
    padding = {"strategy": "BatchLongest", "direction": "Left", "pad_id": 1, "pad_type_id": 0}
    padding |= {"pad_token": "<|padding|>", "pad_to_multiple_of": None}
    truncation = {"direction": "Left", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    stripping = {"0": {"content": END, "lstrip": True, "rstrip": True, "normalized": False, "special": True}}
    stated = {"padding_side": "left", "truncation_side": "left", "max_len": 77, "chat_template": "{{ eos_token }}"}
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    return {
        "gpt2 with no config": ("gpt2", byte_level(), None),
        "gpt2 with no class": ("gpt2", byte_level(), {"model_max_length": 1024}),
        "gpt2 prefix space": ("gpt2", byte_level(), named("GPT2", add_prefix_space=True)),
        "gpt2 prefix space, no class": ("gpt2", byte_level(), {"add_prefix_space": True}),
        "gpt2 ignores add_bos_token": ("gpt2", byte_level(), named("GPT2", add_bos_token=True)),
        "gpt2 without bos": ("gpt2", byte_level(), named("GPT2", bos_token=None)),
        "gpt2 new pad token": ("gpt2", byte_level(), named("GPT2", pad_token="[PAD]")),
        "gpt2 stripping token": ("gpt2", byte_level(), named("GPT2", added_tokens_decoder=stripping)),
        "gpt2 stated settings": ("gpt2", byte_level(), named("GPT2", clean_up_tokenization_spaces=True, **stated)),
        "gpt2 merges": ("gpt2", vocab_and_merges(END, "<turn>"), None),
        "gpt2 merges with bos": ("gpt2", merges, named("GPT2", add_bos_token=True, add_prefix_space=True)),
        "gpt2 class on llama": ("llama", byte_level(), named("GPT2")),
        "starcoder2": ("starcoder2", byte_level(), None),
        "neox": ("llama", byte_level(normalizer={"type": "NFC"}), named("GPTNeoX", pad_token="<|padding|>")),
        "qwen2": ("qwen2", qwen(), None),
        "qwen3 merges": ("qwen3", merges, named("Qwen2")),
        "generic": ("llama", byte_level(), generic),
        "generic prefix space": ("llama", byte_level(), generic | {"add_prefix_space": True}),
        "generic stored padding": ("llama", byte_level(padding=padding, truncation=truncation), generic),
        "llama": ("llama", with_json(llama(), **named("Llama", legacy=False)), named("Llama", legacy=False)),
        "llama padded right": ("llama", llama_json, named("Llama", add_prefix_space=False, padding_side="right")),
        "llama no prefix": ("llama", llama_json, named("Llama", add_prefix_space=False)),
        "llama prefix": ("llama", llama_json, named("Llama", add_prefix_space=True, legacy=False)),
        "llama pieces": ("llama", llama(), named("Llama", legacy=False, add_bos_token=True, add_eos_token=True)),
        "llama odd pieces": (
            "llama",
            llama(
                normalization_rule_name="nmt_nfkc", add_dummy_prefix=False, pad_id=3, user_defined_symbols=("<turn>",)
            ),
            named("Llama", legacy=False, add_bos_token=False),
        ),
        "gemma": ("gemma", with_json(gemma(), **named("Gemma")), {"mask_token": "<mask>"}),
        "gemma pieces": ("gemma2", gemma(), named("Gemma", add_bos_token=True, mask_token="<mask>")),
        "t5 pieces": ("t5", t5(), named("T5", extra_ids=3)),
        "bert": ("llama", bert(), named("Bert", strip_accents=False, clean_up_tokenization_spaces=True)),
        "bert cased": ("llama", with_json(bert(), **named("Bert")), named("Bert", do_lower_case=False)),
        # transformers 4.57 and 5 disagree about the rest.
        "disputed: llama 2": ("llama", llama_json, named("Llama", legacy=False)),
        "disputed: llama with no config": ("llama", llama_json, None),
        "disputed: llama pieces alone": ("llama", llama(), None),
        "disputed: mistral with eos": ("mistral", llama_json, named("Llama", add_eos_token=True)),
        "disputed: code llama": ("llama", with_json(infilling, **named("Llama")), named("CodeLlama")),
        "disputed: neox with bos": ("stablelm", byte_level(), named("GPTNeoX", add_bos_token=True)),
        "disputed: gpt2 class, other split": ("llama", qwen(), named("GPT2")),
        "disputed: bigcode with no class": ("gpt_bigcode", byte_level(), None),
    }


def save_case(name, folder):
    model_type, files, config = cases()[name]
    settings = {} if config is None else {"tokenizer_config.json": config}
    return write(folder, files | settings | {"config.json": {"model_type": model_type, "vocab_size": 512}})


def export(source, folder):
    config = json.loads((source / "config.json").read_text())
    return write(folder, source_in(source, "hf").tokenizer(config).files() | {"config.json": config})


def behaviour(folder):
    from transformers import AutoTokenizer

    auto = AutoTokenizer.from_pretrained(folder)
    plain = {text: auto.encode(text, add_special_tokens=False) for text in TEXTS + EDGES}
    return {
        **{f"ids of {text!r}": ids for text, ids in plain.items()},
        **{f"{text!r} decoded": auto.decode(plain[text], skip_special_tokens=True) for text in TEXTS},
        **{name: getattr(auto, name) for name in SETTINGS},
        **{role: auto.special_tokens_map.get(role) for role in ROLES},
        "with special tokens": auto.encode("the"),
        "a pair": auto.encode("the", "river"),
        "special ids": sorted(set(auto.all_special_ids)),
        "size": len(auto),
    }
