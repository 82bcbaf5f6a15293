"""Lets a command take the folder that `export` wrote, in place of the checkpoint inside it."""

import os
from pathlib import Path

from trtllm_export.base.options import PathArg
from trtllm_export.sources.runs import holds_only_exports
from trtllm_export.storage.files import DiskFolder

STEPS_NAME = "steps.json"


def checkpoint_in(path: PathArg) -> PathArg:
    """`path` itself, unless `export` wrote it."""
    checkpoint = Path(path, "checkpoint")
    is_ours = os.path.isfile(Path(path, STEPS_NAME)) and os.path.isdir(checkpoint)
    return checkpoint if is_ours and not holds_a_source(Path(path)) else path


def holds_a_source(path: Path) -> bool:
    """An export may have been written into a training run's folder, which still stands for the run."""
    return not holds_only_exports(DiskFolder(path))
