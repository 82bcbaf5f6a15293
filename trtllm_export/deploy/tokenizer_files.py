"""The tokenizer that travels with an engine."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trtllm_export.base import limits
from trtllm_export.base.options import PathArg
from trtllm_export.sources.given_tokenizer import given_tokenizer
from trtllm_export.sources.tokenizers import Tokenizer
from trtllm_export.sources.trtllm.checkpoint import TrtllmCheckpoint
from trtllm_export.sources.trtllm.tokenizer import stored_tokenizer
from trtllm_export.storage.files import File, Folder

COPY_BYTES = 8 << 20


class TokenizerFiles(NamedTuple):
    files: dict[str, bytes]
    notes: list[str]


def checkpoint_tokenizer(
    checkpoint: TrtllmCheckpoint, given: PathArg | None = None, without: bool = False
) -> TokenizerFiles:
    ours = checkpoint.root.file("export.json") is not None
    folder = checkpoint.root.folder("tokenizer")
    if given is None and (without or (ours and folder is None)):
        return TokenizerFiles({}, ["The engine has no tokenizer, so serving it will need --tokenizer."])
    if given is None and ours and folder:
        return TokenizerFiles(read_files(folder), [])
    tokenizer = stored_tokenizer(checkpoint) if given is None else given_tokenizer(given)
    return fitted(tokenizer, checkpoint.path, checkpoint.model.vocab_size)


def fitted(tokenizer: Tokenizer, model: object, vocab: int) -> TokenizerFiles:
    tokenizer.append_unlisted(vocab)
    notes = tokenizer.check_fit(vocab, model)
    return TokenizerFiles(tokenizer.files(), [*tokenizer.notes, *notes])


def read_files(folder: Folder) -> dict[str, bytes]:
    return {name: file.read(limits.TOKENIZER_BYTES) for name in folder.names() if (file := folder.file(name))}


def write_files(folder: Path, files: Mapping[str, bytes | File]) -> None:
    for name, content in files.items():
        folder.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
            continue
        with (folder / name).open("wb") as copy:
            for start in range(0, content.size, COPY_BYTES):
                copy.write(content.part(start, content.size - start).peek(COPY_BYTES))
