"""Read a stored tensor in bands of rows, and turn each band into the blocks that a plan wants, checked and cast."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from isal.isal_zlib import crc32
from msgspec.structs import replace

from trtllm_export.base.dtypes import DTYPES, bits_of
from trtllm_export.base.errors import ExportError
from trtllm_export.model.views import Arithmetic, LowRank, Magnitudes, Part, Update, View
from trtllm_export.storage.checksums import Span, add_span, verify_storage
from trtllm_export.storage.reading import Array, Reader
from trtllm_export.storage.tensors import Storage, StoredTensor, overlap
from trtllm_export.stream.buffers import buffer
from trtllm_export.stream.casts import convert_bits, every_value, is_copy, largest_magnitude, look_up
from trtllm_export.targets.plan import EncodedTensor

if TYPE_CHECKING:
    from trtllm_export.quant.schemes import Scheme

# Each band of each part, as it is stored, with the number of its first row within the part.
_Rendered = Iterator[tuple[Part, int, Array]]
BAND_BYTES = 2 << 20
_MERGE_STEP = 1 << 18  # values, whose float32 copies must fit the cache
_CLASHING_STRIDE = 512  # bytes
# The smallest magnitudes that round to infinity.
_OVERFLOW = {"float16": 65520.0, "bfloat16": 2.0**128 - 2.0**119, "float32": 2.0**128}


class BandTile(NamedTuple):
    columns: range
    bits: Array
    crc: int | None


class Band(NamedTuple):
    rows: range
    blocks: list[BandTile]


_known_scales: WeakKeyDictionary[Magnitudes, Array] = WeakKeyDictionary()


class BandReader(Reader):
    """An array that it hands out is good until the thread's next call of the same method."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[Storage, list[Span]] = defaultdict(list)  # the checksums of what was read
        self._factors: dict[LowRank, tuple[Array, Array]] = {}

    def bands(self, tensor: StoredTensor, parts: Sequence[Part], within: range) -> Iterator[Band]:
        """Only tiles that a part needs are read, and only the rows that one needs."""
        runs = _united(overlap(part.rows, within) for part in parts)
        if isinstance(tensor, EncodedTensor):
            yield from (band for run in runs for band in _encoded_bands(self, tensor, run))
            return
        for part in parts:
            if part.update:
                self._prepare(part.update)  # now, while the buffers are free
        itemsize, columns = DTYPES[tensor.dtype].size, {part.columns for part in parts}
        band_bytes = BAND_BYTES * min(len(columns), 2)  # if it is cut into columns, each write is still of a good size
        if any(part.transposed or part.update for part in parts):  # it passes through more buffers
            band_bytes = BAND_BYTES // 2
        height = max(1, band_bytes // (tensor.matrix_shape[1] * itemsize))
        for strip in tensor.strips:
            tiles = [tile for tile in strip.tiles if any(overlap(tile.columns, wanted) for wanted in columns)]
            for rows in (piece for run in runs for piece in cut(overlap(run, strip.rows), height)):
                room = buffer("read", (len(rows) * tensor.matrix_shape[1],), tensor.dtype)
                blocks = []
                for tile in tiles:
                    bits = room[len(rows) * tile.columns.start : len(rows) * tile.columns.stop].reshape(len(rows), -1)
                    storage, start = self.read_tile(tile, rows.start, bits)
                    blocks.append(BandTile(tile.columns, bits, self._note_checksum(storage, start, bits)))
                yield Band(rows, blocks)

    def _note_checksum(self, storage: Storage, start: int | None, bits: Array) -> int | None:
        """Returns the CRC-32 of `bits`, if it is needed to verify their storage."""
        if storage.crc is None or storage.verified:
            return None
        spans = self.seen[storage]  # one that stays empty has the storage read again, to be verified
        if start is None:
            return None
        add_span(spans, start, bits.nbytes, crc := crc32(bits.data))
        if spans[-1] == (0, storage.file.size, storage.crc):
            storage.verified = True
        return crc

    def _prepare(self, update: Update) -> None:
        low_rank, magnitudes = update.low_rank, update.magnitudes
        if low_rank not in self._factors:
            b, a = (read_values(view) for view in (low_rank.left, low_rank.right))
            self._factors[low_rank] = b * np.float32(low_rank.factor), a
        if magnitudes and magnitudes not in _known_scales:
            _known_scales[magnitudes] = _row_scales(magnitudes)

    def render(self, band: Band, part: Part, rows: range, dtype: str) -> tuple[Array, int | None]:
        """The part's share of `rows`, as contiguous bits of `dtype`, with their CRC-32 if it is known."""
        source, arithmetic = part.tensor.dtype, part.arithmetic
        blocks = [block for block in band.blocks if overlap(block.columns, part.columns)]
        pieces = [
            block.bits[
                rows.start - band.rows.start : rows.stop - band.rows.start,
                max(0, part.columns.start - block.columns.start) : part.columns.stop - block.columns.start,
            ]
            for block in blocks
        ]
        bits = pieces[0]
        if len(pieces) > 1 or not bits.flags.c_contiguous:
            bits = np.concatenate(pieces, 1, out=buffer("gather", (len(rows), len(part.columns)), source))
        if part.update:
            return self._merged(bits, part, rows, dtype), None
        if not isinstance(part.tensor, EncodedTensor):  # whose values were checked as they were read
            self._check(largest_magnitude(bits, source), part, dtype)
        if is_copy(source, dtype, arithmetic):
            return bits, blocks[0].crc if len(blocks) == 1 and bits.shape == blocks[0].bits.shape else None
        out = buffer("cast", bits.shape, dtype)
        convert_bits(bits, source, dtype, arithmetic, out)
        return out, None

    def _merged(self, bits: Array, part: Part, rows: range, dtype: str) -> Array:
        out = buffer("cast", bits.shape, dtype)
        for step in cut(range(len(rows)), max(1, _MERGE_STEP // bits.shape[1])):
            here = slice(step.start, step.stop)
            sums = self._with_update(bits[here], part, rows[here])
            self._check(largest_magnitude(sums, "float32"), part, dtype)
            convert_bits(sums, "float32", dtype, part.arithmetic, out[here])
        return out

    def _with_update(self, bits: Array, part: Part, rows: range) -> Array:
        """As the bits of float32."""
        assert part.update is not None
        low_rank, top, left, magnitudes, by_column = part.update
        b, a = self._factors[low_rank]
        own_rows = slice(rows.start - top, rows.stop - top)
        own_columns = slice(part.columns.start - left, part.columns.stop - left)
        merged = buffer("merged", bits.shape, "float32")
        convert_bits(bits, part.tensor.dtype, "float32", Arithmetic(), merged)
        values, product = merged.view(np.float32), buffer("product", bits.shape, "float32").view(np.float32)
        with np.errstate(all="ignore"):
            values += np.matmul(b[own_rows], a[:, own_columns], out=product)
            if magnitudes:
                scales = _known_scales[magnitudes]
                values *= scales[own_columns] if by_column else scales[own_rows, None]
        return merged

    def _check(self, peak: float, part: Part, dtype: str) -> None:
        if (peak + abs(part.arithmetic.shift)) * part.arithmetic.scale < _OVERFLOW.get(dtype, math.inf):
            return
        self.verify(part.tensor.name)  # a flipped bit is the likelier cause, and has another remedy
        if not math.isfinite(peak):
            raise ExportError(
                f"{part.tensor} holds {'NaN' if math.isnan(peak) else 'infinity'}",
                "The training run diverged, or the file is damaged. Use an earlier checkpoint or another copy.",
            )
        raise ExportError(
            f"{part.tensor} does not fit in {dtype}",
            f"It holds a value of magnitude {peak:.6g}, and {dtype} ends below {_OVERFLOW[dtype]:.6g}.",
            f"Use --dtype {'bfloat16' if dtype == 'float16' else 'float32'}.",
        )

    def verify(self, name: str) -> None:
        for storage, spans in self.seen.items():
            verify_storage(storage, name, spans)


def _encoded_bands(reader: BandReader, tensor: EncodedTensor, wanted: range) -> Iterator[Band]:
    tensor_scale = float(read_values(tensor.tensor_scale).item()) if tensor.tensor_scale else 1.0
    whole = tensor.scheme.rows_together
    for rows in cut(tensor.view_rows(wanted), max(1, BAND_BYTES // (4 * tensor.view.width * whole)) * whole):
        made = range(rows.start // tensor.rows_each, -(-rows.stop // tensor.rows_each))
        kept = overlap(made, wanted)
        bits = _encode(reader, tensor, rows, tensor_scale)[kept.start - made.start : kept.stop - made.start]
        yield Band(kept, [BandTile(range(bits.shape[1]), bits.view(bits_of(tensor.dtype)), None)])


def _encode(reader: BandReader, tensor: EncodedTensor, rows: range, tensor_scale: float) -> Array:
    """Of these rows of its view."""
    scheme, height = tensor.scheme, tensor.scheme.block[0]
    blocks = range(rows.start // height, -(-rows.stop // height))
    found: list[Any] = [tensor.found.pop(block, None) for block in blocks] if tensor.of_scales else [None]
    if all(scales is not None for scales in found):
        return np.stack(found)
    view = tensor.view.take_rows(rows)
    if not scheme.scales_name and (dtype := _narrow_dtype(view)):
        return look_up(_codes_by_bits(scheme, dtype, tensor_scale), _gathered(reader, view, dtype))
    values = _gathered(reader, view, "float32").view(np.float32)
    scales = scheme.scales(values, tensor_scale)
    if scales is not None and tensor.of_scales:
        return scales
    if scales is not None and height > 1:  # any others are too many to hold
        tensor.found.update(zip(blocks, scales, strict=True))
    return scheme.encode(values, scales, tensor_scale)


def _row_scales(magnitudes: Magnitudes) -> Array:
    """A row may lie in many bands, or in several ranks' files, so its length takes a pass of its own."""
    squares = np.zeros(magnitudes.directions.height)
    for part, top, bits in _rendered(magnitudes.directions, "float32"):
        values = bits.view(np.float32)
        sums = np.einsum("ij,ij->j" if part.transposed else "ij,ij->i", values, values)
        first = part.top if part.transposed else part.top + top
        squares[first : first + len(sums)] += sums
    lengths = read_values(magnitudes.lengths).reshape(-1)
    return np.divide(lengths, np.sqrt(squares), out=squares, where=squares > 0).astype(np.float32)


def _narrow_dtype(view: View) -> str | None:
    """The 16-bit type that holds all of its values exactly, if one does."""
    dtype = view.parts[0].tensor.dtype
    is_plain = all((it.tensor.dtype, it.arithmetic, it.update) == (dtype, Arithmetic(), None) for it in view.parts)
    return dtype if is_plain and DTYPES[dtype].size == 2 else None


@lru_cache(maxsize=32)
def _codes_by_bits(scheme: Scheme, dtype: str, tensor_scale: float) -> Array:
    with np.errstate(all="ignore"):
        return scheme.encode(every_value(dtype), None, tensor_scale)


def _gathered(reader: BandReader, view: View, dtype: str) -> Array:
    """In a buffer. Checksums are left to the reader's owner, since a band is only a small part of a storage."""
    out = buffer("unencoded", (view.height, view.width), dtype)
    rendered = (it for tensor, parts in _by_tensor(view).items() for it in _rendered_by(reader, tensor, parts, dtype))
    return _placed(rendered, view, out)


def cut(whole: range, length: int) -> Iterator[range]:
    return (whole[start : start + length] for start in range(0, len(whole), length))


def _united(ranges: Iterable[range]) -> list[range]:
    runs: list[range] = []
    for rows in sorted(filter(None, ranges), key=lambda rows: rows.start):
        if runs and rows.start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, rows.stop))
        else:
            runs.append(rows)
    return runs


def read_values(view: View) -> Array:
    return assemble(view, "float32").view(np.float32)


def _by_tensor(view: View) -> dict[StoredTensor, list[Part]]:
    by_tensor: dict[StoredTensor, list[Part]] = defaultdict(list)
    for part in view.parts:
        by_tensor[part.tensor].append(part)
    return by_tensor


def _rendered_by(reader: BandReader, tensor: StoredTensor, parts: list[Part], dtype: str) -> _Rendered:
    runs = _side_by_side(parts)
    for band in reader.bands(tensor, [whole for whole, _ in runs], range(tensor.matrix_shape[0])):
        for whole, members in runs:
            if rows := overlap(band.rows, whole.rows):
                bits, left = reader.render(band, whole, rows, dtype)[0], whole.columns.start
                bits = _for_reading_by_columns(bits, dtype) if whole.transposed else bits
                for part in members:
                    own = bits[:, part.columns.start - left : part.columns.stop - left]
                    yield part, rows.start - part.rows.start, own


def _side_by_side(parts: list[Part]) -> list[tuple[Part, list[Part]]]:
    """Those that adjoin in the source, as a transposed tensor's heads do, with the one part that they make there."""
    runs: list[tuple[Part, list[Part]]] = []
    for part in sorted(parts, key=lambda part: (part.rows.start, part.columns.start)):
        whole, members = runs[-1] if runs else (part, [])
        is_alike = replace(whole, columns=part.columns, top=part.top, left=part.left) == part
        if is_alike and whole.columns.stop == part.columns.start:
            runs[-1] = replace(whole, columns=range(whole.columns.start, part.columns.stop)), [*members, part]
        else:
            runs.append((part, [part]))
    return runs


def _rendered(view: View, dtype: str) -> _Rendered:
    for tensor, parts in _by_tensor(view).items():
        with BandReader() as reader:
            yield from _rendered_by(reader, tensor, parts, dtype)
            reader.verify(tensor.name)


def assemble(view: View, dtype: str, out: Array | None = None) -> Array:
    """The whole view in memory, as bits of `dtype`, with its sources' checksums verified."""
    out = np.empty((view.height, view.width), bits_of(dtype)) if out is None else out
    return _placed(_rendered(view, dtype), view, out)


def _placed(rendered: _Rendered, view: View, out: Array) -> Array:
    if sum(len(part.rows) * len(part.columns) for part in view.parts) < out.size:
        out.fill(0)
    for part, top, bits in rendered:
        place = out[part.top :: part.spacing[0], part.left :: part.spacing[1]]
        place = place.T if part.transposed else place
        place[top : top + len(bits), : len(part.columns)] = bits
    return out


def _for_reading_by_columns(bits: Array, dtype: str) -> Array:
    """Rows that lie a large power of two apart all want the same few lines of the CPU's cache. Padding parts them."""
    if bits.strides[0] % _CLASHING_STRIDE:
        return bits
    padded = buffer("padded", (len(bits), bits.shape[1] + 32), dtype)[:, : bits.shape[1]]
    padded[...] = bits
    return padded
