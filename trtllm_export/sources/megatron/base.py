"""What the kinds of Megatron checkpoint do alike."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from trtllm_export.model.tables.schema import Architecture
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron.expert_fields import Shapes
from trtllm_export.sources.megatron.fused_rows import split_adapter_pieces
from trtllm_export.sources.megatron.gated_rows import join_halves, mend_adapter_rows, put_gates_first
from trtllm_export.sources.megatron.paired_layers import in_paired_layers, with_blocks_paired
from trtllm_export.sources.megatron.shared_fields import WINDOW_ORDERS
from trtllm_export.sources.megatron.weights import SavedWeights, bare_name, by_layer_and_expert
from trtllm_export.sources.source import Contents, Description, Document, Source
from trtllm_export.storage.files import File
from trtllm_export.storage.torch_zip import TorchFile


class MegatronSource(Source):
    tying_field = "share_embeddings_and_output_weights"
    window_order_field = "window_order"
    window_orders = WINDOW_ORDERS

    @abstractmethod
    def refuse_other_models(self, fields: Fields, document: Document) -> None:
        """Before the weights are read, since another kind of model may store them in another way."""

    @abstractmethod
    def read_weights(self, fields: Fields) -> SavedWeights: ...

    @abstractmethod
    def describe(self, fields: Fields, document: Document, shapes: Shapes) -> Description:
        """`shapes` are those of the tensors."""

    def read_contents(self, fields: Fields, document: Document, tables: Sequence[Architecture]) -> Contents:
        self.refuse_other_models(fields, document)
        weights, saved_tp = self.read_weights(fields)
        shapes = {bare_name(name): tensor.shape for name, tensor in weights.tensors.items()}
        paired = with_blocks_paired(fields)
        description = self.describe(paired or fields, document, shapes)
        gated = any(spec.gated for spec in description.specs.values())
        if saved_tp > 1 and gated:
            put_gates_first(weights.tensors, saved_tp)
        tensors = by_layer_and_expert(weights)
        join_halves(tensors)
        if paired:
            tensors = in_paired_layers(tensors)
        mend_adapter_rows(tensors, gated)
        split_adapter_pieces(tensors, fields)
        is_legacy = predates_mcore(shapes)
        # With megatron_legacy, each saved rank holds all its Q, then all its K, then all its V.
        by_rank = fields.get("megatron_legacy", bool, False) and is_legacy
        return Contents(
            description, weights, tensors, "legacy" if is_legacy else "mcore", saved_tp if by_rank else None
        )


def predates_mcore(names: Iterable[str]) -> bool:
    return any(name.startswith(("language_model.", "enc_dec_model.")) for name in names)


def counts_steps(file: File | None, counter: str) -> bool:
    """Whether a torch file of training state has this counter, above zero."""
    state: Any = TorchFile(file).value if file else None
    return isinstance(state, dict) and isinstance(state.get(counter), int) and state[counter] > 0
