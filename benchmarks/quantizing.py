"""python -m benchmarks.quantizing FOLDER...: time each quantisation beside a peer, as whole processes."""

import argparse
import shlex
import tempfile
from pathlib import Path

from benchmarks.timing import TOOL, Run, alternate, remove, table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", help="Hugging Face folders; without --peer, any source")
    parser.add_argument("--modes", nargs="+", default=["fp8", "nvfp4", "int4"])
    parser.add_argument("--peer", help="a command, in which {source}, {out} and {mode} are filled in")
    parser.add_argument("--work", type=Path, help="a folder on the disk to measure")
    arguments = parser.parse_args()
    row = table("Seconds and peak memory", "Source", "Mode", "Ours", "Beside", "Ratio")
    with tempfile.TemporaryDirectory(dir=arguments.work) as work:
        out = Path(work, "out")
        for source in arguments.sources:
            plain = [*TOOL, "convert", source, "-o", out, "--format", "hf"]
            for mode in arguments.modes:
                commands = [[*plain, "--quantize", mode]]
                if mode == "fp8-block":  # which is measured against the plain export
                    runs = alternate([*commands, plain], 5, out)
                else:
                    if arguments.peer:
                        commands.append(shlex.split(arguments.peer.format(source=source, out=out, mode=mode)))
                    runs = list(map(Run, commands))
                    for run in runs:
                        run.once()
                        remove(out)
                ours, *beside = (f"{run.median:.1f} s, {run.peak:,} MiB" for run in runs)
                row(source, mode, ours, *beside or [""], f"{runs[0].median / runs[1].median:.2f}" if beside else "")


if __name__ == "__main__":
    main()
