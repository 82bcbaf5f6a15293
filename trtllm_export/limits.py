"""Bounds on what a checkpoint may ask of us. Each is far above real use; docs/reliability.md lists them."""

from trtllm_export.errors import ExportError

CONFIG_BYTES = 16 << 20
CONFIG_DEPTH = 64
CONFIG_VALUES = 200_000  # with YAML aliases expanded
INDEX_BYTES = 1 << 30
TOKENIZER_BYTES = 256 << 20
ARCHIVE_MEMBERS = 1_000_000
DECOMPRESSION_RATIO = 100  # weights shrink by a quarter at best
LAYERS = 10_000
EXPERTS = 4096


def check_limit(what: object, found: int, limit: int, unit: str) -> None:
    if found > limit:
        raise ExportError(
            f"{what} is over the limit of {limit:,} {unit}",
            f"It has at least {found:,}, far more than any real checkpoint. Check that this is the right file.",
        )
