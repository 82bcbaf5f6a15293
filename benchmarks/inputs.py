"""python -m benchmarks.inputs NAME PATH: write one of the benchmarks' inputs. NAME may be MODEL/FORM."""

import random
import shutil
import string
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import torch
from sentencepiece import sentencepiece_model_pb2

from benchmarks import families, megatron_lm, synthetic
from benchmarks.synthetic import Model

LLAMA_1B = Model(layers=16, hidden=2048, heads=32, kv_heads=8, head_size=64, ffn=8192, vocab=128256)
MODELS = {
    "1b": LLAMA_1B,
    "8b": replace(LLAMA_1B, layers=32, hidden=4096, head_size=128, ffn=14336),
    "64-layers": replace(LLAMA_1B, layers=64),
    "small": Model(layers=16, hidden=2304, heads=36, kv_heads=4, head_size=64, ffn=8064, vocab=72_000),
    "large": Model(layers=12, hidden=3584, heads=28, kv_heads=4, head_size=128, ffn=11008, vocab=72_000),
    "wide-vocabulary": Model(vocab=250_000),
}
INDEXES = {  # the model, and the TP at which it was saved
    "405b": (replace(LLAMA_1B, layers=126, hidden=16384, heads=128, head_size=128, ffn=53248), 8),
    "100k-chunks": (replace(LLAMA_1B, layers=65, hidden=4096, head_size=128, ffn=1536, experts=128), 4),
}


class Gpt(Model):
    """GPT-2's layers, whose linears a Hugging Face folder holds transposed."""

    def config(self):
        return super().config(activation="gelu", position_embedding_type="learned_absolute", openai_gelu=True)

    def shapes(self):
        shapes = super().shapes() | {"model.embedding.position_embeddings.weight": (8192, self.hidden)}
        for name in (f"{synthetic.LAYERS}mlp.linear_fc1.{it}" for it in ("weight", "bias")):
            shapes[name] = self.layers, self.ffn, *shapes[name][2:]
        return shapes


def in_form(model, form):
    """Of about the same size."""
    if form == "float32":
        return replace(model, layers=model.layers // 2, vocab=model.vocab // 2, dtype=torch.float32)
    if form == "gpt":
        changes = {"kv_heads": model.heads, "ffn": 4 * model.hidden, "bias": True, "tied": True, "vocab": 50304}
        return Gpt(**asdict(model) | changes | {"layers": model.layers * 5 // 4})
    if form == "moe":
        return replace(model, ffn=model.ffn // 16, experts=16)
    return model


def archive(folder, path, *flags):
    subprocess.run(["tar", *flags, "-cf", path, "-C", folder, "."], check=True)
    shutil.rmtree(folder)


def write_sentencepiece(path, size=250_000):
    """A BPE model in which every piece is a merge of two earlier ones."""
    model, generator = sentencepiece_model_pb2.ModelProto(), random.Random(0)
    model.trainer_spec.model_type, model.normalizer_spec.name = model.trainer_spec.BPE, "identity"
    for piece, kind in (("<unk>", "UNKNOWN"), ("<s>", "CONTROL"), ("</s>", "CONTROL")):
        model.pieces.add(piece=piece, type=kind)
    pieces = list("▁" + string.ascii_letters)
    known = set(pieces)
    while len(pieces) < size - 3:
        piece = "".join(pieces[int(len(pieces) * generator.random() ** 6)] for _ in range(2))
        if len(piece) <= 16 and "▁" not in piece[1:] and piece not in known:
            pieces.append(piece)
            known.add(piece)
    for rank, piece in enumerate(pieces):
        model.pieces.add(piece=piece, score=-rank)
    path.write_bytes(model.SerializeToString())


def write_many_chunks(name, path):
    """20,000 chunks of 64 kB, as torch_dist or zarr, in a folder or an archive."""
    model = replace(LLAMA_1B, layers=26, hidden=512, heads=8, ffn=128, experts=128, vocab=8000)
    folder = path.with_name("unpacked") if name.endswith("archive") else path
    write = synthetic.write_zarr if "zarr" in name else synthetic.write_torch_dist
    write(folder, model.config(), model.random_tensors(), 2)
    if folder != path:
        archive(folder, path, "--sort=name")


def write(name, path):
    if name == "sentencepiece":
        return write_sentencepiece(path)
    if name == "kimi-k2":
        return megatron_lm.write_torch_dist(path, megatron_lm.KIMI_K2, optimizer=True, common_file=False)
    if name in families.FAMILIES:
        return families.write_bridge(path, families.FAMILIES[name])
    if name.startswith("20k-"):
        return write_many_chunks(name, path)
    if name in INDEXES:
        model, tp = INDEXES[name]
        return synthetic.write_torch_dist(path, model.config(), model.noise_tensors(), tp, sparse=True)
    size, _, form = name.partition("/")
    model, folder = in_form(MODELS[size], form), path.with_name("unpacked")
    if form == "lora":
        return synthetic.write_lora(path, model, rank=16, alpha=32)
    arguments = (folder, model.config(), model.noise_tensors(), 2)
    if form == "zarr":
        synthetic.write_zarr(*arguments)
    elif form == "rank-files":
        synthetic.write_rank_files(*arguments, pp=2)
    else:
        state = synthetic.fp8_state(model, 8.0, 0.125) if form == "fp8" else None
        synthetic.write_torch_dist(*arguments, extra_state=state)
    return archive(folder, path, *["-I", "gzip -1"] * (form == "gzip"))


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
