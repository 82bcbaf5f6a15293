"""`fsdp_dtensor` checkpoints, which Megatron-LM and Bridge save alike."""

from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron.module_names import as_in_torch_dist, respelled
from trtllm_export.sources.megatron.weights import SavedWeights, bare_name
from trtllm_export.storage.files import Folder


def with_fsdp_undone(saved: SavedWeights, folder: Folder, fields: Fields) -> SavedWeights:
    """FSDP saves the modules' own tensors under `model`, with torch's writer, which leaves no metadata.json."""
    weights = saved.weights
    if not folder.file("metadata.json") and any(name.startswith("model.") for name in weights.tensors):
        weights.storage = "fsdp_dtensor"
        tensors = {}
        for name, tensor in weights.tensors.items():
            if "_extra_state" in name or not name.startswith("model"):
                weights.ignored[name] = "training state"
            else:
                tensors[respelled(bare_name(name))] = tensor
        weights.tensors = as_in_torch_dist(tensors, fields)
    return saved
