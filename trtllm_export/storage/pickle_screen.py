"""A pass over a pickle's opcodes, after which Python's own unpickler takes time and memory in step with its size."""

import re
from pickle import BINPERSID, UnpicklingError

_NUMBER = rb"(?:K.|M..|J....)"
# A tuple of a few numbers, perhaps as the one argument of torch.Size. An index has several for each chunk.
_SHAPE_END = rb"(?:(?:\x94|q.)\x85)?"
_NUMBER_OR_SHORT_SHAPE = rb"%b(?:(?:\x85|%b(?:\x86|%b\x87))%b)?" % (_NUMBER, _NUMBER, _NUMBER, _SHAPE_END)
_MARK_OR_LONG_SHAPE = rb"\((?:%b{1,8}t%b)?" % (_NUMBER, _SHAPE_END)
_WITHOUT_OPERAND = rb"[)012NQR\]abdelosu}\x81\x88\x89\x8f\x90\x92-\x94]"
_WITH_OPERAND = (
    rb"h.|%b|%b|j....|[q\x80].|G.{8}" % (_NUMBER_OR_SHORT_SHAPE, _MARK_OR_LONG_SHAPE)
    + rb"|r..[\x00-\x03]\x00"  # a memo index too small to need a check
    + rb"|[FILPSVg][^\n]*\n|[ci][^\n]*\n[^\n]*\n"
)
# Harmless opcodes whose operand has a fixed size or ends with the line. A run of them is skipped at the speed of `re`.
_PLAIN_RUN = re.compile(rb"%b*(?:(?:%b)%b*){0,1000}" % (_WITHOUT_OPERAND, _WITH_OPERAND, _WITHOUT_OPERAND), re.DOTALL)
_LENGTH_BYTES = dict.fromkeys(b"CU\x8a\x8c", 1) | dict.fromkeys(b"BTX", 4) | dict.fromkeys(b"\x8d\x8e\x96", 8)
_STOP, _LONG_BINPUT, _FRAME = b".r\x95"
_MAKES_HASHABLE = b"t\x85\x86\x87\x91"  # a tuple or a frozenset
_MAKES_CONTAINER = b"(]}R\x81\x8f\x92"
_FREE_CONTAINERS = 250_000
_BYTES_PER_CONTAINER = 4  # beyond the free ones; a real index has about 9
_BYTES_PER_CHECKED_TUPLE = 16  # likewise; a real state dict has about 40


def screen(data: bytes, start: int) -> tuple[bytearray, int]:
    """The pickle at `start`, made safe to load, and where it ends in `data`.

    The unpickler allocates whatever a length or memo index says, so each is checked against the data. It hashes a tuple
    of tuples without any limit, so each tuple that is not a plain shape gets a BINPERSID after it, which hands it to
    `persistent_load` for a check. Frames would then have the wrong lengths. They are optional, and are left out.
    """
    containers = len(data) - len(data.translate(None, _MAKES_CONTAINER))  # with operands that look like them
    _check_density(containers, data, _BYTES_PER_CONTAINER)
    screened, view = bytearray(), memoryview(data)
    position = copied = start
    tuples = 0
    while True:
        run = _PLAIN_RUN.match(data, position)
        assert run is not None
        moved, position = run.end() > position, run.end()
        opcode = data[position]
        if opcode == _LONG_BINPUT or opcode in _LENGTH_BYTES:
            width = _LENGTH_BYTES.get(opcode, 4)
            number = _size_at(data, position, width)
            position += 1 + width + (0 if opcode == _LONG_BINPUT else number)
        elif opcode in _MAKES_HASHABLE:
            tuples += 1
            _check_density(tuples, data, _BYTES_PER_CHECKED_TUPLE)
            screened += data[copied : position + 1] + BINPERSID
            position = copied = position + 1
        elif opcode == _FRAME:
            _size_at(data, position, 8)
            screened += view[copied:position]
            position = copied = position + 9
        elif opcode == _STOP:
            screened += view[copied : position + 1]
            return screened, position + 1
        elif not moved:
            raise UnpicklingError(f"unexpected opcode {opcode:#x} at byte {position}")


def _size_at(data: bytes, position: int, width: int) -> int:
    size = int.from_bytes(data[position + 1 : position + 1 + width], "little")
    if size > len(data):
        raise UnpicklingError(f"a size at byte {position} is beyond the data")
    return size


def _check_density(count: int, data: bytes, bytes_each: int) -> None:
    """One byte can make a container of a hundred, so a pickle of little else would fill the memory."""
    if count > _FREE_CONTAINERS + len(data) // bytes_each:
        raise UnpicklingError("it is over the limit on nested or empty containers")
