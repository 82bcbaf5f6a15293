"""Bounds on what an input may ask of us. Each is far above real use; docs/reliability.md lists them."""

from trtllm_export.base.errors import ExportError

CONFIG_BYTES = 16 << 20
CONFIG_DEPTH = 64
CONFIG_VALUES = 200_000  # with YAML aliases expanded
INDEX_BYTES = 1 << 30
JSON_INDEX_BYTES = 100_000_000  # safetensors' own limit on a header
JSON_INDEX_VALUES = 4_000_000  # also for tokenizers' files, which list every token
TOKENIZER_BYTES = 256 << 20
ARCHIVE_MEMBERS = 500_000
ARCHIVE_NAME_CHARACTERS = 100_000_000  # of all members together
ARCHIVE_HEADER_BYTES = 1 << 20  # a member's long name and attributes
DECOMPRESSION_RATIO = 100  # weights shrink by a quarter at best
LAYERS = 10_000
EXPERTS = 4096
TEXT_FILE_CHARACTERS = 256 << 20
TEXT_FILE_ENTRIES = 500_000  # prompts or paragraphs
PROMPT_CHARACTERS = 5_000_000  # more than a million tokens of English
PROMPT_MESSAGES = 10_000
TEXT_TOKENS = 8192  # that `verify` runs of a file, unless it is asked for more
MAX_KL = 0.3  # in nats for each token: the most that a quantised model may lose, by default
CALIBRATION_CHARACTERS = 16_000_000
STOP_CHARACTERS = 1000


def check_limit(what: object, found: int, limit: int, unit: str) -> None:
    if found > limit:
        raise ExportError(
            f"{what} is over the limit of {limit:,} {unit}",
            f"It has at least {found:,}, far more than real use needs. Check that this is the right input.",
        )


def values_in_text(text: str) -> int:
    """What a string counts towards CONFIG_VALUES. A long one counts as many, since a config can refer to it often."""
    return 1 + len(text) // 128
