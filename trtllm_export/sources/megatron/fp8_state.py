"""The scales that Transformer Engine keeps in `_extra_state`, read without running either encoding's pickle."""

import io
import math
import re
import zipfile
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from trtllm_export.base.dtypes import FP8_MAX
from trtllm_export.model.tables.slots import LinearKey
from trtllm_export.sources.megatron.weights import bare_name
from trtllm_export.storage.files import File
from trtllm_export.storage.pickles import is_inert, load_pickle, parsing
from trtllm_export.storage.remote import prefetched
from trtllm_export.storage.torch_zip import TorchFile, is_tensor

_PREFETCH_BYTES = 128 << 20
_SITES = {
    "self_attention.linear_qkv": "qkv",
    "self_attention.linear_proj": "dense",
    "mlp.linear_fc1": "fc",
    "mlp.linear_fc2": "proj",
}
_KEY = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.*)\._extra_state/shard_([\d.]+)_[\d.]+")


class StoredScales(NamedTuple):
    """Factors that lead back from FP8: the reciprocals of Transformer Engine's."""

    input: float
    weight: float


def read_stored_scales(extra_state: dict[str, File]) -> dict[LinearKey, StoredScales]:
    """Linears that never ran in FP8 are left out."""
    with prefetched(extra_state.values(), _PREFETCH_BYTES):
        return _read_scales(extra_state)


def _read_scales(extra_state: dict[str, File]) -> dict[LinearKey, StoredScales]:
    scales = {}
    for name, file in extra_state.items():
        match = _KEY.fullmatch(bare_name(name))
        if not match or (site := _SITES.get(match[2].replace("experts.experts.", ""))) is None:
            continue
        with parsing(file, "Transformer Engine's FP8 state"):
            indices = [int(index) for index in [*filter(None, [match[1]]), *match[3].split(".")]]
            if found := _scales(TorchFile(file)):
                scales[indices[0], site, indices[1] if "experts" in match[2] else None] = found
    return scales


def _scales(saved: TorchFile) -> StoredScales | None:
    state, storage_bytes = _decode(saved)
    if not isinstance(state, dict) or "scale_fwd" not in state:
        return None

    def floats(record: Any) -> list[float]:
        storage, start, shape = record.args[:3]
        return array("f", storage_bytes(storage)).tolist()[start : start + math.prod(shape)]

    forward = floats(state["scale_fwd"])
    # The history may hold a larger input than the one that the scale was last set from.
    largest_input = max(floats(state["amax_history_fwd"])[:: len(forward)])
    never_updated = forward[0] == 1 and not largest_input
    if never_updated or not all(0 < value < math.inf for value in forward[:2]) or not largest_input < math.inf:
        return None
    stale = largest_input * forward[0] > FP8_MAX * 1.001
    return StoredScales(largest_input / FP8_MAX if stale else 1 / forward[0], 1 / forward[1])


def _decode(saved: TorchFile) -> tuple[Any, Callable[[Any], bytes]]:
    """The state, and how to get the bytes of a storage that it refers to."""
    value = saved.value[0] if isinstance(saved.value, list) else saved.value
    if is_inert(value, "BytesIO"):  # Transformer Engine 1: a second torch.save file
        payload = value.state[0]
        payload = payload if isinstance(payload, bytes) else payload.args[0].encode("latin-1")
        try:
            inner = zipfile.ZipFile(io.BytesIO(payload))
            members = {it.filename.partition("/")[2]: inner.read(it) for it in inner.infolist() if not it.compress_type}
        except zipfile.BadZipFile as error:
            raise ValueError(error) from error
        return load_pickle(members["data.pkl"])[0], lambda storage: members["data/" + storage[2]]
    if is_tensor(value) and (payload := saved.read("data/" + value.args[0][2])):  # version 2: a bare pickle
        return load_pickle(payload)[0], lambda storage: _legacy_storage(storage.args[0])
    return None, bytes


def _legacy_storage(data: bytes) -> bytes:
    """torch's format before zip: five pickles, an element count, then the data."""
    position = 0
    for _ in range(5):
        position = load_pickle(data, position)[1]
    return data[position + 8 :]
