"""A plan's tensors in memory instead of in files."""

from trtllm_export.model.views import View
from trtllm_export.storage.reading import Array
from trtllm_export.stream.bands import BandReader, assemble
from trtllm_export.stream.casts import largest_magnitude
from trtllm_export.targets.plan import PlannedTensor


def read_planned_bits(tensor: PlannedTensor, rows: range | None = None) -> Array:
    """The tensor, or a range of its first axis, as unsigned integers of its width."""
    rows = range(tensor.shape[0]) if rows is None else range(rows.start, min(rows.stop, tensor.shape[0]))
    each = tensor.content.height // tensor.shape[0]  # stacked experts have many rows each
    view = tensor.content.take_rows(range(rows.start * each, rows.stop * each))
    return assemble(view, tensor.dtype).reshape(len(rows), *tensor.shape[1:])


def largest_in(view: View) -> float:
    """The largest magnitude in the view."""
    largest = 0.0
    with BandReader() as reader:
        for part in view.parts:
            dtype = "float32" if part.update else part.tensor.dtype
            for band in reader.bands(part.tensor, [part], part.rows):
                largest = max(largest, largest_magnitude(reader.render(band, part, band.rows, dtype)[0], dtype))
        reader.verify(view.parts[0].tensor.name)  # so that the writer need not
    return largest
