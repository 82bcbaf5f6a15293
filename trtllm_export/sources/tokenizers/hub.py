"""A repository's tokenizer files, through the Hugging Face client and its cache. No code is ever fetched."""

import re
from collections.abc import Iterable
from pathlib import Path

from trtllm_export.storage.files import DiskFolder, Folder

SETTINGS_FILES = (
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json"),
    *("generation_config.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)


class Unavailable(Exception):
    """The message is a sentence for the user."""


def is_hub_name(name: str) -> bool:
    shaped = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)
    return bool(shaped) and not name.endswith((".json", ".model", ".txt", ".nemo"))


def fetch_tokenizer_files(name: str, vocabulary_files: Iterable[str]) -> Folder:
    from huggingface_hub import errors, snapshot_download

    try:
        return DiskFolder(Path(snapshot_download(name, allow_patterns=[*vocabulary_files, *SETTINGS_FILES])))
    except errors.GatedRepoError as error:
        raise Unavailable(f"{name} is gated: accept its terms on the hub, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Unavailable(f"The hub has no {name}. If it is private, run `hf auth login`.") from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise Unavailable(f"{name} is not in the cache, and the hub is offline or does not serve it.") from error
    except Exception as error:  # the client's versions use different HTTP libraries, and let their errors through
        raise Unavailable(f"{name} could not be fetched from the hub: {' '.join(str(error).split())}") from error
