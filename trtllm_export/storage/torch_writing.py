"""Write what torch.save and torch's distributed checkpoints write, without torch."""

import pickle
import struct
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from isal.isal_zlib import crc32

from trtllm_export.base.dtypes import DTYPES
from trtllm_export.storage.tensors import Shape, dense_strides

_METADATA = "torch.distributed.checkpoint.metadata"
_ALIGNMENT = 64  # of a tensor's bytes, as torch has it
_CRC_FOLLOWS = 0x08  # a zip member's flag: its checksum comes after its data
_VERSION, _DATE = 20, 0x21  # of the zip format; 1980-01-01


class _Global(NamedTuple):
    module: str
    name: str


class _Call(NamedTuple):
    function: _Global
    arguments: tuple[Any, ...]


class _Instance(NamedTuple):
    kind: _Global
    state: Any


class _StorageId(NamedTuple):
    value: tuple[Any, ...]


class _Pairs(NamedTuple):
    """A dictionary whose keys need not be hashable here."""

    items: list[tuple[Any, Any]]


def _opcodes(value: Any) -> Iterator[bytes]:
    """`pickle` itself would import the classes that it names."""
    match value:
        case _Global(module, name):
            yield pickle.GLOBAL + f"{module}\n{name}\n".encode()
        case _Call(function, arguments):
            yield from (*_opcodes(function), *_opcodes(arguments), pickle.REDUCE)
        case _Instance(kind, state):
            yield from (*_opcodes(kind), pickle.EMPTY_TUPLE, pickle.NEWOBJ, *_opcodes(state), pickle.BUILD)
        case _StorageId(identity):
            yield from (*_opcodes(identity), pickle.BINPERSID)
        case _Pairs(items):
            yield from (pickle.EMPTY_DICT, *_marked([it for pair in items for it in pair]), pickle.SETITEMS)
        case dict():
            yield from _opcodes(_Pairs(list(value.items())))
        case list():
            yield from (pickle.EMPTY_LIST, *_marked(value), pickle.APPENDS)
        case tuple():
            yield from (*_marked(value), pickle.TUPLE)
        case str():
            yield pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
        case _:  # None, a bool or an int
            yield pickle.dumps(value, 2)[2:-1]


def _marked(values: Any) -> Iterator[bytes]:
    yield pickle.MARK
    for value in values:
        yield from _opcodes(value)


def _pickled(value: Any) -> bytes:
    return b"".join([pickle.PROTO, b"\x02", *_opcodes(value), pickle.STOP])


class TorchZip:
    """The bytes that stand before and after those of one tensor. With no shape, it saves an empty dictionary."""

    def __init__(self, shape: Shape | None = None, dtype: str = "float32") -> None:
        value: Any = {}
        self.data_size = 0 if shape is None else prod(shape) * DTYPES[dtype].size
        if shape is not None:
            storage = _StorageId(
                ("storage", _Global("torch", DTYPES[dtype].torch_storage or ""), "0", "cpu", prod(shape))
            )
            hooks = _Call(_Global("collections", "OrderedDict"), ())
            arguments = storage, 0, shape, dense_strides(shape), False, hooks
            value = _Call(_Global("torch._utils", "_rebuild_tensor_v2"), arguments)
        self.head, self._directory = b"", b""
        for name, data in {"data.pkl": _pickled(value), "byteorder": b"little", "version": b"3\n"}.items():
            self._directory += _directory_entry(name, crc32(data), len(data), len(self.head))
            self.head += _local_header(name, len(self.head)) + data + _descriptor(crc32(data), len(data))
        self._data_header = len(self.head)
        self.head += _local_header("data/0", len(self.head))
        self.size = len(self.head) + self.data_size + len(self.tail(0))

    def tail(self, crc: int) -> bytes:
        descriptor = _descriptor(crc, self.data_size)
        directory = self._directory + _directory_entry("data/0", crc, self.data_size, self._data_header)
        start = len(self.head) + self.data_size + len(descriptor)
        return descriptor + directory + struct.pack("<4s4xHHII2x", b"PK\x05\x06", 4, 4, len(directory), start)


def _local_header(name: str, position: int) -> bytes:
    path = f"archive/{name}".encode()
    padding = -(position + 30 + len(path) + 4) % _ALIGNMENT
    header = struct.pack("<4sHH4xH12xHH", b"PK\x03\x04", _VERSION, _CRC_FOLLOWS, _DATE, len(path), 4 + padding)
    return header + path + struct.pack("<2sH", b"FB", padding) + bytes(padding)


def _descriptor(crc: int, size: int) -> bytes:
    return struct.pack("<4sIII", b"PK\x07\x08", crc, size, size)


def _directory_entry(name: str, crc: int, size: int, position: int) -> bytes:
    path = f"archive/{name}".encode()
    fields = _VERSION, _VERSION, _CRC_FOLLOWS, _DATE, crc, size, size, len(path), position
    return struct.pack("<4sHHH4xHIIIH12xI", b"PK\x01\x02", *fields) + path


class SavedChunk(NamedTuple):
    """A box of a tensor, and where its zip lies in the data file."""

    key: str
    dtype: str
    offsets: Shape
    sizes: Shape
    position: int
    length: int


def torch_dist_index(chunks: list[SavedChunk], data_file: str) -> bytes:
    """The content of `.metadata`."""
    by_key: dict[str, list[SavedChunk]] = {}
    for chunk in chunks:
        by_key.setdefault(chunk.key, []).append(chunk)
    places = [
        (
            _Instance(
                _Global(_METADATA, "MetadataIndex"), {"fqn": key, "offset": _size(chunk.offsets), "index": index}
            ),
            _Instance(
                _Global("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
                {"relative_path": data_file, "offset": chunk.position, "length": chunk.length},
            ),
        )
        for key, own in by_key.items()
        for index, chunk in enumerate(own)
    ]
    state = {
        "state_dict_metadata": {key: _tensor_entry(own) for key, own in by_key.items()},
        "planner_data": {key: (key,) for key in by_key},
        "storage_data": _Pairs(places),
        "storage_meta": None,
    }
    return _pickled(_Instance(_Global(_METADATA, "Metadata"), state))


def _size(shape: Shape) -> _Call:
    return _Call(_Global("torch", "Size"), (shape,))


def _tensor_entry(chunks: list[SavedChunk]) -> _Instance:
    corners = ([offset + size for offset, size in zip(it.offsets, it.sizes, strict=True)] for it in chunks)
    layout = _Call(_Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = _Call(_Global(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))
    properties = _Global("torch", chunks[0].dtype), layout, False, contiguous, False
    boxes = [{"offsets": _size(chunk.offsets), "sizes": _size(chunk.sizes)} for chunk in chunks]
    state = {
        "properties": _Instance(_Global(_METADATA, "TensorProperties"), properties),
        "size": _size(tuple(map(max, zip(*corners, strict=True)))),
        "chunks": [_Instance(_Global(_METADATA, "ChunkStorageMetadata"), box) for box in boxes],
    }
    return _Instance(_Global(_METADATA, "TensorStorageMetadata"), state)
