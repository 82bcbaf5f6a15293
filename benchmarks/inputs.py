"""python -m benchmarks.inputs NAME PATH: write one of the benchmarks' inputs."""

import random
import shutil
import string
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
from sentencepiece import sentencepiece_model_pb2

from benchmarks import families, megatron_lm, synthetic
from benchmarks.synthetic import Model

LLAMA_1B = Model(layers=16, hidden=2048, heads=32, kv_heads=8, head_size=64, ffn=8192, vocab=128256)
MODELS = {
    "1b": LLAMA_1B,
    "3b": replace(LLAMA_1B, layers=28, hidden=3072, heads=24, head_size=128),
    "8b": replace(LLAMA_1B, layers=32, hidden=4096, head_size=128, ffn=14336),
    "160-layers": replace(LLAMA_1B, layers=160),
    "64-layers": replace(LLAMA_1B, layers=64),
    "float32": replace(LLAMA_1B, layers=8, vocab=64000, dtype=torch.float32),
    "moe": replace(LLAMA_1B, layers=12, hidden=1024, heads=16, ffn=512, experts=64),
    "wide-vocabulary": Model(vocab=250_000),
}
INDEXES = {  # the model, and the TP at which it was saved
    "405b": (replace(LLAMA_1B, layers=126, hidden=16384, heads=128, head_size=128, ffn=53248), 8),
    "100k-chunks": (replace(LLAMA_1B, layers=65, hidden=4096, head_size=128, ffn=1536, experts=128), 4),
}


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
    if name == "lora":
        return synthetic.write_lora(path, LLAMA_1B, rank=16, alpha=32)
    if name == "kimi-k2":
        return megatron_lm.write_torch_dist(path, megatron_lm.KIMI_K2, optimizer=True, common_file=False)
    if name in families.FAMILIES:
        return families.write_bridge(path, families.FAMILIES[name])
    if name.startswith("20k-"):
        return write_many_chunks(name, path)
    if name in INDEXES:
        model, tp = INDEXES[name]
        return synthetic.write_torch_dist(path, model.config(), model.noise_tensors(), tp, sparse=True)
    model, folder = MODELS.get(name, LLAMA_1B), path.with_name("unpacked")
    arguments = (folder, model.config(), model.noise_tensors(), 2)
    if name == "zarr":
        synthetic.write_zarr(*arguments)
    elif name == "rank-files":
        synthetic.write_rank_files(*arguments, pp=2)
    else:
        state = synthetic.fp8_state(model, 8.0, 0.125) if name == "fp8" else None
        synthetic.write_torch_dist(*arguments, extra_state=state)
    return archive(folder, path, *["-I", "gzip -1"] * (name == "gzip"))


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
