"""What a quantised export is to hold, and where the values that take work to find will lie.

Those lie in a store, with a safetensors file for each layer. Its layout follows from shapes alone, so a plan can point
into it before calibration has written any of it.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from trtllm_export.base.dtypes import DTYPES
from trtllm_export.model.sites import Site
from trtllm_export.model.stacks import Stack
from trtllm_export.model.tables.slots import Slot
from trtllm_export.model.views import View
from trtllm_export.quant.schemes import Matrix, Scheme
from trtllm_export.storage.blobs import DiskBlob
from trtllm_export.storage.files import File
from trtllm_export.storage.safetensors import lay_out
from trtllm_export.storage.tensors import Placement, Storage, StoredTensor, dense_strides

SCALAR = (1, 1)


class Item(NamedTuple):
    """One tensor of the store."""

    kind: str  # "codes", "scales", "tensor_scale", "input_scale", "pre_scale", "cache_scale" or "smoothed"
    layer: int
    owner: str = ""  # a site, or a role's parameter
    expert: int | None = None

    @staticmethod
    def of(kind: str, slot: Slot) -> "Item":
        return Item(kind, slot.layer or 0, f"{slot.role}.{slot.parameter}", slot.expert)

    def __str__(self) -> str:
        return ".".join(str(part) for part in (self.owner, self.expert, self.kind) if part not in ("", None))


class LayerFile(NamedTuple):
    path: Path
    header: bytes
    size: int
    offsets: dict[Item, int]
    tensors: dict[Item, StoredTensor]


@dataclass(eq=False)
class Recipe:
    stack: Stack = field(repr=False)
    format: str
    dtype: str
    folder: Path  # of the store
    scheme: Scheme | None  # None if the files stay 16-bit
    compensated: bool  # by GPTQ, so the codes are in the store. Otherwise they are rounded as they are written
    kv_cache: bool
    sites: list[Site] = field(repr=False)  # those to be quantised
    stacked: frozenset[str] = frozenset()  # the sites of which one tensor, with one scale, holds all experts

    @cached_property
    def site_of(self) -> dict[Slot, Site]:
        return {slot: site for site in self.sites for slot in site.slots}

    @property
    def needs_inputs(self) -> bool:
        """Whether the linears' inputs on a text decide anything."""
        return self.compensated or bool(self.scheme and self.scheme.has_input_scale)

    def tensor_scale(self, site: Site) -> Item:
        return Item("tensor_scale", site.layer, site.name, None if site.name in self.stacked else site.expert)

    def input_scale(self, site: Site) -> Item:
        """A layer's experts share it."""
        return Item("input_scale", site.layer, site.name)

    def pre_scale(self, site: Site) -> Item | None:
        """The PyTorch backend requires one of a linear that stands alone, and ignores it on those that it fuses."""
        wanted = self.scheme and self.scheme.has_pre_scale and (self.format == "trtllm" or not site.is_fused)
        return Item("pre_scale", site.layer, site.name, site.expert) if wanted else None

    def folds_into(self, site: Site) -> Slot | None:
        """What takes the factors that even out the site's input channels, if no stored vector is to."""
        if not self.smooths or not site.feeder or (self.pre_scale(site) and not site.is_fused):
            return None
        if self.stack.architecture.roles[site.feeder.role].norm:
            return site.feeder
        return site.feeder if site.feeder in self.site_of and site.name not in self.stacked else None

    @property
    def smooths(self) -> bool:
        """FP8's steps grow with its values, so it gains nothing from even channels."""
        return self.compensated and self.scheme is not None and self.scheme.grid.bits == 4

    def smoothed_vectors(self, site: Site) -> list[Slot]:
        """The norm's weight and any bias that change with `folds_into`."""
        if (feeder := self.folds_into(site)) is None:
            return []
        slots = (feeder, feeder._replace(parameter="bias"))
        return [slot for slot in slots if slot in self.stack.views and slot not in self.site_of]

    def _items(self) -> Iterator[tuple[Item, str, Matrix]]:
        for layer in range(self.stack.spec.layers) if self.kv_cache else ():
            yield Item("cache_scale", layer), "float32", SCALAR
        if (scheme := self.scheme) is None:
            return
        for site in self.sites:
            if scheme.tensor_scale_name:
                yield self.tensor_scale(site), "float32", SCALAR
            if scheme.has_input_scale:
                yield self.input_scale(site), "float32", SCALAR
            if pre_scale := self.pre_scale(site):
                yield pre_scale, "float32", (site.width, 1)
            for slot in self.smoothed_vectors(site):
                yield Item.of("smoothed", slot), "float32", (self.stack.views[slot].height, 1)
            for slot in site.slots if self.compensated else ():
                size = self.stack.views[slot].height, site.width
                yield Item.of("codes", slot), scheme.codes_dtype, scheme.codes_shape(*size)
                if scheme.scales_name:
                    yield Item.of("scales", slot), scheme.scales_dtype, scheme.scales_shape(*size)

    @cached_property
    def files(self) -> dict[int, LayerFile]:
        """By layer. There are none if the writer can find everything by itself."""
        by_layer: dict[int, dict[Item, tuple[str, Matrix]]] = defaultdict(dict)
        for item, dtype, shape in self._items():
            by_layer[item.layer][item] = dtype, shape
        return {
            layer: _lay_out(self.folder / f"layer{layer}.safetensors", by_layer[layer]) for layer in sorted(by_layer)
        }

    def stored(self, item: Item | None) -> View | None:
        tensor = self.files[item.layer].tensors.get(item) if item and item.layer in self.files else None
        return View.of(tensor) if tensor else None


def _lay_out(path: Path, items: dict[Item, tuple[str, Matrix]]) -> LayerFile:
    header, starts = lay_out((str(item), dtype, shape) for item, (dtype, shape) in items.items())
    offsets, tensors = {item: starts[str(item)] for item in items}, {}
    for item, (dtype, shape) in items.items():
        file = File(str(path), DiskBlob(str(path), None), offsets[item], shape[0] * shape[1] * DTYPES[dtype].size)
        tensors[item] = StoredTensor.whole(
            str(item), shape, dtype, Placement(Storage(file), 0, dense_strides(shape)), path
        )
    return LayerFile(path, header, len(header) + sum(it.size for it in tensors.values()), offsets, tensors)
