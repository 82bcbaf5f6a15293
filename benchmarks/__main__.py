"""Time trtllm-export as whole processes, in alternating rounds beside cp and a peer."""

import argparse
import compileall
import tempfile
from pathlib import Path

from benchmarks.suites import Suites

ROOT = Path(__file__).parent.parent
NAMES = ["convert", "paths", "families", "planning", "verify", "quantize", "generate", "interfaces", "scale"]


def main():
    epilog = "suites:\n" + "\n".join(f"  {name:12}{getattr(Suites, name).__doc__}" for name in NAMES)
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", default=["convert"], metavar="SUITE", help="convert by default")
    parser.add_argument("--source", nargs="+", type=Path, default=[], help="by default, a 3 GB archive is made")
    parser.add_argument("--tp", nargs="+", type=int, default=[2])
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float16"])
    parser.add_argument("--peer", help="a command that takes SOURCE OUT --tp N --dtype NAME")
    parser.add_argument("--quantize-peer", help="a command that takes FOLDER OUT MODE --group N")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=ROOT / "out", help="a folder on the disk to measure")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(NAMES):
        parser.error(f"there is no suite {unknown.pop()}")
    options.sample = ROOT / "tests/samples/llama2/nemo1.nemo"
    compileall.compile_dir(ROOT / "trtllm_export", quiet=1)  # as pip does when it installs
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as work:
        options.work = Path(work).resolve()
        for name in options.suites:
            getattr(Suites(options), name)()


if __name__ == "__main__":
    main()
