"""Read a stranger's pickle as plain data. Nothing that it names is imported or called."""

from __future__ import annotations

import gc
import io
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from trtllm_export.errors import damaged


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
        """As __setitem__."""


class _Dict(dict[Any, Any]):
    def __init__(self, *args: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        """A state dict's version notes are not needed."""


_CONTAINERS = {("collections", "OrderedDict"): _Dict, ("collections", "defaultdict"): _Dict, ("torch", "Size"): tuple}


@lru_cache(maxsize=256)
def _stand_in(name: str) -> type:
    return type("Inert", (Inert,), {"name": name, "__slots__": ()})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _CONTAINERS.get((module, name)) or _stand_in(name)

    def persistent_load(self, identifier: Any) -> Any:
        return identifier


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
    end = _screen(data, start)
    stream = io.BytesIO(data)
    stream.seek(start)
    return _Unpickler(io.BufferedReader(stream)).load(), end


# Opcodes whose operand has a fixed size or ends with the line. A run of them is skipped at the speed of `re`.
_PLAIN_RUN = re.compile(
    rb"(?:[()012NQR\]abdelostu}\x81\x85-\x89\x8f-\x94]+|[Khq\x80].|M..|[Jj]....|G.{8}"
    rb"|[FILPSVg][^\n]*\n|[ci][^\n]*\n[^\n]*\n){0,1000}",
    re.DOTALL,
)
_LENGTH_BYTES = dict.fromkeys(b"CU\x8a\x8c", 1) | dict.fromkeys(b"BTX\x8b", 4) | dict.fromkeys(b"\x8d\x8e\x96", 8)
_STOP, _LONG_BINPUT, _FRAME = b".r\x95"


def _screen(data: bytes, position: int) -> int:
    """The unpickler allocates whatever a length or memo index says. Check each against the data first."""
    while True:
        run = _PLAIN_RUN.match(data, position)
        assert run is not None
        moved, position = run.end() > position, run.end()
        opcode = data[position]
        if opcode == _STOP:
            return position + 1
        width = 4 if opcode == _LONG_BINPUT else 8 if opcode == _FRAME else _LENGTH_BYTES.get(opcode)
        if width:
            number = int.from_bytes(data[position + 1 : position + 1 + width], "little")
            if number > len(data):
                raise pickle.UnpicklingError(f"a size at byte {position} is beyond the data")
            position += 1 + width + (number if opcode in _LENGTH_BYTES else 0)
        elif not moved:
            raise pickle.UnpicklingError(f"unexpected opcode {opcode:#x} at byte {position}")
