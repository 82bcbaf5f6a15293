"""Small tokenizers, trained when a test first needs them."""

import base64
import io
import json
import random
from functools import cache

import sentencepiece
import tokenizers
from hypothesis import strategies as st

from trtllm_export.sources.kinds import KINDS
from trtllm_export.sources.tokenizers import open_tokenizer
from trtllm_export.storage.files import DiskFolder

WORDS = ["the", "The", "river", "ferry", "leaves", "seven", "naïve", "café", "it's", "河", "2048", "def", "return", "x"]
GAPS = [" ", " ", " ", "  ", "    ", ", ", ". ", "(", "):"]
ODDITIES = [
    "\n",
    "\r\n",
    "\t",
    "日本語",
    "😀",
    "👩‍🚀",
    "e\u0301",
    "e\u0323\u0302",
    "ｆｕｌｌ",
    "ﬁ",
    "\u00a0",
    "▁",
    "7",
    "<0x41>",
]
SAMPLE_TEXTS = ["The river", " naïve café\n  def x(7): return", "2048 河 😀  ", "it's   seven\r\n"]
LLAMA_LIKE = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
MEMBER_PREFIX = "0123456789abcdef" * 2 + "_"


def texts(*more):
    return st.lists(st.sampled_from([*WORDS, *GAPS, *ODDITIES, *more]), max_size=30).map("".join)


def sentences():
    choose = random.Random(0).choice
    return ["".join(choose(WORDS) + choose(GAPS) for _ in range(8)) for _ in range(200)]


@cache
def sentencepiece_model(model_type="bpe", **options):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences()),
        model_writer=written,
        model_type=model_type,
        vocab_size=350 if options.get("byte_fallback") else 90,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **{name: list(value) if isinstance(value, tuple) else value for name, value in options.items()},
    )
    return written.getvalue()


def processor(model):
    return sentencepiece.SentencePieceProcessor(model_proto=model)


@cache
def byte_level_json(*special_tokens):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=list(special_tokens),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sentences(), trainer)
    return tokenizer.to_str()


def vocab_and_merges(*special_tokens):
    model = json.loads(byte_level_json(*special_tokens))["model"]
    merges = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"])
    return {"vocab.json": model["vocab"], "merges.txt": merges}


def tiktoken_ranks():
    """Every short part of the common words, so that most tokens can be made in several ways."""
    words = [text.encode() for word in WORDS for text in (word, f" {word}")] + [b"    ", b"\r\n"]
    parts = {word[start:stop] for word in words for start in range(len(word)) for stop in range(start + 2, start + 6)}
    longer = sorted(part for part in parts if len(part) > 1)
    random.Random(0).shuffle(longer)
    return {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + longer)}


def tekken_list():
    return [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for token, rank in tiktoken_ranks().items()
    ]


def write(folder, files):
    for name, content in files.items():
        text = content if isinstance(content, bytes | str) else json.dumps(content)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def find(folder, section, format="nemo1", override=None, **document):
    return source_in(folder, format).tokenizer(
        {"tokenizer": section, **document}, override and open_tokenizer(override)
    )


def plain_ids(loaded, text):
    return loaded.encode(text, add_special_tokens=False).ids


def in_transformers(tokenizer, folder, model_type=None):
    from transformers import AutoTokenizer

    config = {"config.json": {"model_type": model_type}} if model_type else {}
    return AutoTokenizer.from_pretrained(write(folder, tokenizer.files() | config))


def source_in(folder, format):
    return next(kind for kind in KINDS if kind.format == format)(DiskFolder(folder))
