"""docker run: runs the stand-in named after the image, once every path that it will use proves to be mounted."""

import argparse
import csv
import os
import sys
from pathlib import Path

import tensorrt_llm

parser = argparse.ArgumentParser(prog="docker", allow_abbrev=False)
parser.add_argument("verb", choices=["run"])
for name in ("rm", "init"):
    parser.add_argument(f"--{name}", action="store_true")
for name in ("gpus", "ipc", "user"):
    parser.add_argument(f"--{name}", required=True)
for name in ("env", "mount"):
    parser.add_argument(f"--{name}", action="append", default=[])
parser.add_argument("image")
parser.add_argument("command", nargs=argparse.REMAINDER)
args = parser.parse_args()

writable = {}
for row in csv.reader(args.mount):
    mount = dict(field.partition("=")[::2] for field in row)
    assert set(mount) - {"readonly"} == {"type", "source", "target"} and mount["source"] == mount["target"]
    assert os.path.isabs(mount["source"]) and os.path.exists(mount["source"])
    writable[mount["source"]] = "readonly" not in mount
tensorrt_llm.record("docker", image=args.image, user=args.user, writable=writable)

program, *words = args.command
for flag, word in zip(args.command, words, strict=False):
    if flag.endswith(("_dir", "_cache")):
        for path in [Path(word), *(Path(word).iterdir() if flag in ("--checkpoint_dir", "--lora_dir") else ())]:
            mounts = [can_write for source, can_write in writable.items() if path.resolve().is_relative_to(source)]
            assert any(mounts) if flag.startswith("--output") else mounts, f"{path} is out of the container's reach"
os.execv(sys.executable, [sys.executable, Path(__file__).with_name(f"{program.replace('-', '_')}.py"), *words])
