"""The one exception that the package raises on purpose, and the wording that messages share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ExportError(Exception):
    """A refusal. The summary names the file and what failed; each detail gives a cause or the next step."""

    def __init__(self, summary: str, *details: str) -> None:
        super().__init__(summary, *details)
        self.summary = summary
        self.details = details

    def __str__(self) -> str:
        return "\n  ".join((self.summary, *self.details))


class TransientError(ExportError):
    """It says nothing about the source, so finished work is kept for the next run."""


def damaged(what: object, cause: str) -> ExportError:
    return ExportError(f"{what} is damaged", f"{cause}. Copy or download the checkpoint again.")


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the import of an optional dependency."""
    try:
        yield
    except ImportError as error:
        from trtllm_export.base.extras import install_command  # importlib.metadata would slow every start

        command = install_command(extra)
        if isinstance(error, ModuleNotFoundError) and error.name:
            raise ExportError(
                f"{purpose} needs {error.name}, which is not installed", f"It is in the {extra} extra. Run: {command}"
            ) from error
        raise ExportError(
            f"{purpose} needs the {extra} extra, which does not load",
            str(error).partition("\n")[0],
            f"If the versions of its packages do not fit, run: {command}",
        ) from error


def listing(items: Iterable[object], last: str = "or", most: int = 12) -> str:
    """'1, 2 or 4'."""
    words = [str(item) for item in items]
    if len(words) > most:
        return f"{', '.join(words[:most])} {last} {len(words) - most} more"
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
