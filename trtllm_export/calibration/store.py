"""The folder in which calibration leaves each finished layer, for the writer, for a later run and for other jobs."""

import fcntl
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from trtllm_export.base.errors import ExportError
from trtllm_export.output.records import FileRecord, records_of
from trtllm_export.storage.files import File
from trtllm_export.storage.reading import Array
from trtllm_export.targets.recipe import Item, Recipe

Values = Iterable[tuple[Item, Array | float]]


class _State(msgspec.Struct):
    inputs: str  # a digest of all that the layers' values follow from
    is_private: bool  # it knows the source only by its stamp, since finding it anew costs no more than a checksum
    layers: dict[int, FileRecord] = {}  # the finished ones
    hidden: FileRecord | None = None  # the text's hidden states after the last of them
    counts: dict[str, int] = {}  # for the report


def _record(path: Path) -> FileRecord | None:
    return records_of([File.at(path)])[0] if path.exists() else None


class Store:
    def __init__(self, recipe: Recipe, inputs: str, is_private: bool) -> None:
        self.recipe, self.state = recipe, _State(inputs, is_private)
        self._state_path = recipe.folder / "state.json"

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self.state)).hexdigest()[:32]

    @property
    def hidden_path(self) -> Path:
        return self.recipe.folder / f"hidden{len(self.state.layers)}.pt"

    @contextmanager
    def opened(self, shared: bool) -> Iterator[None]:
        """One job at a time, so that the others wait for its work and then find it finished."""
        self.recipe.folder.mkdir(parents=True, exist_ok=True)
        with open(self.recipe.folder / "lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._take_up(shared)
            yield

    def _take_up(self, shared: bool) -> None:
        try:
            earlier = msgspec.json.decode(self._state_path.read_bytes(), type=_State)
        except (FileNotFoundError, msgspec.DecodeError):
            return
        if earlier.inputs == self.state.inputs:
            self.state = earlier
            if not self._is_intact():  # files are not synced to disk, so a power cut may leave them short
                self.state = _State(earlier.inputs, earlier.is_private)
        elif shared and not earlier.is_private:
            raise ExportError(
                "this export is being calibrated from another source, on another text or with other options",
                f"Every job needs the same ones. To start afresh, remove {self.recipe.folder} and the output.",
            )

    def _is_intact(self) -> bool:
        files, state = self.recipe.files, self.state
        is_whole = all(_record(files[layer].path) == record for layer, record in state.layers.items())
        return is_whole and _record(self.hidden_path) == state.hidden

    def write(self, layer: int, values: Values) -> None:
        """Each as it comes, so that memory need not hold a layer of experts."""
        file = self.recipe.files[layer]
        unwritten = set(file.offsets)
        with open(file.path, "wb") as stream:
            stream.write(file.header)
            for item, value in values:
                data = np.float32(value).tobytes() if isinstance(value, float) else value.tobytes()
                assert len(data) == file.tensors[item].size, item
                stream.seek(file.offsets[item])
                stream.write(data)
                unwritten.remove(item)
        assert not unwritten, unwritten

    def finish(self, layer: int, counts: Counter[str], hidden: Path) -> None:
        """`hidden` is the file of the hidden states after this layer, if there is one."""
        state, earlier = self.state, self.hidden_path
        (state.layers[layer],) = records_of([File.at(self.recipe.files[layer].path)])
        if hidden.exists():
            hidden.replace(self.hidden_path)
        state.hidden, state.counts = _record(self.hidden_path), dict(Counter(state.counts) + counts)
        scratch = self._state_path.with_suffix(".tmp")
        scratch.write_bytes(msgspec.json.encode(state))
        scratch.replace(self._state_path)
        earlier.unlink(missing_ok=True)
