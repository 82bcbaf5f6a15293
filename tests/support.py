"""Helpers that several test files share."""

import subprocess
import sys
from pathlib import Path

SAMPLES = Path(__file__).parent / "samples"
LLAMA_NEMO1 = SAMPLES / "llama2/nemo1.nemo"
LLAMA_NEMO2 = SAMPLES / "llama31/nemo2-fp8-pickle"
COMMAND = [sys.executable, "-m", "trtllm_export"]


def run_cli(*arguments, **options):
    """Run the command in a process of its own."""
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
