"""What --tokenizer names: a tokenizer's own files, or a model that holds one."""

from trtllm_export.base.options import PathArg
from trtllm_export.sources.export_folder import checkpoint_in
from trtllm_export.sources.locate import locate
from trtllm_export.sources.runs import choose_checkpoint
from trtllm_export.sources.tokenizers import NoTokenizer, Tokenizer, open_tokenizer
from trtllm_export.storage.archive import GZIP_MAGIC
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.places import as_place, entry_at
from trtllm_export.storage.torch_zip import ZIP_MAGIC

_TAR_MAGIC, _TAR_MAGIC_AT = b"ustar", 257


def given_tokenizer(path: PathArg) -> Tokenizer:
    entry = entry_at(as_place(path))
    if isinstance(entry, File) and _is_archive(entry):
        return _of_checkpoint(path)
    try:
        return open_tokenizer(path)
    except NoTokenizer:
        if isinstance(entry, Folder) and choose_checkpoint(entry):
            return _of_checkpoint(path)
        raise


def _is_archive(file: File) -> bool:
    start = bytes(file.peek(_TAR_MAGIC_AT + len(_TAR_MAGIC)))
    is_tar = start[_TAR_MAGIC_AT:] == _TAR_MAGIC or file.label.endswith((".nemo", ".qnemo"))
    return is_tar or start.startswith((GZIP_MAGIC, ZIP_MAGIC))


def _of_checkpoint(path: PathArg) -> Tokenizer:
    """Its model is not read, so it may be one that could not be exported."""
    location = locate(checkpoint_in(path))
    assert location.kind is not None
    source = location.kind(location.folder, location.name)
    _, document = source.read_document()
    return source.tokenizer(document if source.model_section else source.resolved(document))
