"""Read a stranger's pickle as plain data. Nothing that it names is imported or called."""

from __future__ import annotations

import gc
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from trtllm_export.base import limits
from trtllm_export.base.errors import damaged
from trtllm_export.storage.pickle_screen import screen


class Inert:
    """Stands for an instance of any class, or the result of any call: it only remembers what it was given."""

    __slots__ = ("args", "state")
    name = ""  # the global's name, without its module, which varies between releases

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> Inert:
        return Inert(*args)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Subclasses of dict and list occur only in training state, which is not needed."""

    def append(self, value: Any) -> None:
        """Drops the items of a subclass of list."""


class _Dict(dict[Any, Any]):
    def __init__(self, *args: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        """A state dict's version notes are not needed."""


class _Record:
    """Stands for one of the three objects that an index has for each chunk, in as little memory as can be."""

    __slots__: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in self.__slots__:
            setattr(self, name, state.get(name))
        state.clear()  # the unpickler holds on to it until it ends


class _Draining(io.RawIOBase):
    """Gives up what has been read, so that a large pickle and all its objects are never in memory together."""

    def __init__(self, data: bytearray) -> None:
        self.data = data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), len(self.data))
        buffer[:size] = self.data[:size]
        del self.data[:size]
        return size


_RECORDS = {
    name: type(name, (_Record,), {"__slots__": fields})
    for name, fields in {
        "ChunkStorageMetadata": ("offsets", "sizes"),
        "MetadataIndex": ("fqn", "offset"),
        "_StorageInfo": ("relative_path", "offset", "length", "transform_descriptors"),
    }.items()
}
_CONTAINERS = {
    ("collections", "OrderedDict"): _Dict,
    ("collections", "defaultdict"): _Dict,
    ("torch", "Size"): ().__add__,  # gives a tuple back as it is; `tuple` would make one, unchecked, from a list
}
_MOST_GLOBALS = 10_000
_LONGEST_TUPLE = 64
_MOST_TUPLE_VALUES = 256  # with those of the tuples inside it


@lru_cache(maxsize=256)
def _stand_in(name: str) -> type:
    return type("Inert", (Inert,), {"name": name, "__slots__": ()})


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytearray) -> None:
        super().__init__(io.BufferedReader(_Draining(data)))
        self.stand_ins: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> Any:
        if name not in self.stand_ins:
            if len(self.stand_ins) == _MOST_GLOBALS:
                raise pickle.UnpicklingError(f"it names more than {_MOST_GLOBALS:,} classes")
            self.stand_ins[name] = _RECORDS.get(name) or _stand_in(name)
        return _CONTAINERS.get((module, name)) or self.stand_ins[name]

    def persistent_load(self, value: Any) -> Any:
        """Sees the ids of torch's storages, and what `screen` sends here: whatever may be costly to hash."""
        if type(value) is frozenset:
            return Inert()
        return _cheap_to_hash(value) if type(value) is tuple else value


def _cheap_to_hash(value: tuple[Any, ...]) -> Any:
    """Hashing a tuple visits all that is in it, however deep or often repeated. So large ones become lists."""
    if len(value) > _LONGEST_TUPLE:
        return list(value)
    level, count = list(value), len(value)
    for _ in range(limits.CONFIG_DEPTH):
        level = [inner for item in level if type(item) is tuple for inner in item]
        count += len(level)
        if not level:
            return value
        if count > _MOST_TUPLE_VALUES:
            return tuple(list(item) if type(item) is tuple else item for item in value)
    raise pickle.UnpicklingError(f"it is over the limit of {limits.CONFIG_DEPTH} levels of nesting")


def is_inert(value: object, name: str) -> bool:
    return isinstance(value, Inert) and value.name == name


@contextmanager
def parsing(what: object, expected: str) -> Iterator[None]:
    """Data of the wrong form fails wherever it is first used. Report that as damage."""
    try:
        yield
    except (
        pickle.UnpicklingError,
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise damaged(what, f"It is not {expected} ({type(error).__name__}: {str(error)[:120]})") from error


@contextmanager
def paused_collection() -> Iterator[None]:
    """An index or a plan is millions of small objects and no garbage. Searching them for cycles triples the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load_pickle(data: bytes, start: int = 0) -> tuple[Any, int]:
    """The value, and where its pickle ends. Call it within `parsing`."""
    screened, end = screen(data, start)
    del data  # the screened copy is enough
    return _Unpickler(screened).load(), end
