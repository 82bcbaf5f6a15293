"""Write a plan's files on a Ray cluster, which schedules the tasks and retries them."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from trtllm_export.base.errors import ExportError, TransientError, needs_extra
from trtllm_export.base.options import Progress
from trtllm_export.storage.blobs import FileChanged
from trtllm_export.stream.sinks import Sink
from trtllm_export.stream.writer import write_weights
from trtllm_export.targets.plan import WeightFile


def _write_one(file: WeightFile, place: Path | Sink) -> int:
    """A retry writes the same bytes at the same places, so it needs no tidying up first."""
    checksums: list[int] = []
    write_weights([file], [place], lambda _, crc: checksums.append(crc))
    return checksums[0]


def write_weights_on_ray(
    address: str,
    files: Sequence[WeightFile],
    places: Sequence[Path | Sink],
    on_finished: Callable[[WeightFile, int], None],
    progress: Progress | None = None,
) -> None:
    with needs_extra("ray", "--ray"):
        import ray
        from ray.exceptions import RayError, RayTaskError

    is_ours = not ray.is_initialized()
    try:
        if is_ours:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise TransientError(
            f"there is no Ray cluster at {address}", f"{error}", "`ray start --head` prints the address."
        ) from error
    task = ray.remote(_write_one).options(scheduling_strategy="SPREAD")
    pending = {task.remote(file, place): file for file, place in zip(files, places, strict=True)}
    done, total = 0, sum(file.size for file in files)
    try:
        while pending:
            if progress:
                progress(done, total)
            for result in ray.wait(list(pending), timeout=1)[0]:
                file = pending.pop(result)
                on_finished(file, ray.get(result))
                done += file.size
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, FileChanged):
            advice = "Or a Ray worker sees another file there: every node needs the source on a shared file system."
            raise FileChanged(cause.summary, *cause.details, advice) from None
        if isinstance(cause, ExportError | OSError) and not isinstance(cause, FileNotFoundError):
            raise cause from None
        raise TransientError(
            "a Ray task failed",
            str(cause).strip().splitlines()[0],
            "Every node needs this release of trtllm-export, and the source and output at the same paths or URLs.",
        ) from error
    finally:
        for result in pending:
            ray.cancel(result, force=True)
        if is_ours:
            ray.shutdown()
