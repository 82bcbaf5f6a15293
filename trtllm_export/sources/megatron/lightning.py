"""A training checkpoint of NeMo 1: Lightning's file, one for each rank, or a distributed folder."""

import os

from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron.lightning_config import read_lightning_config
from trtllm_export.sources.megatron.nemo1 import Nemo1
from trtllm_export.sources.megatron.rank_files import RANK_FOLDER
from trtllm_export.sources.megatron.weights import SavedWeights, read_distributed, read_ranks
from trtllm_export.sources.source import Document
from trtllm_export.storage.files import File, Folder


class Lightning(Nemo1):
    format = "lightning"
    title = "Lightning checkpoint"
    config_name = "common.pt"
    weight_names = r"metadata\.json"

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        """The distributed form. In weights/ and model_weights/, the same files belong to another kind of source."""
        is_part = os.path.abspath(folder.label).endswith("weights")
        return super().detect(folder) and bool(folder.file("metadata.json")) and not is_part

    def read_document(self) -> tuple[File, Document]:
        name = self.name or self.config_name
        first_rank = next(filter(RANK_FOLDER.fullmatch, self.folder.names()), ".")
        file = self.folder.file(name) or self.folder.require(f"{first_rank}/{name}")
        return file, read_lightning_config(file)

    def read_weights(self, fields: Fields) -> SavedWeights:
        return read_ranks(self.folder, self.name, fields) if self.name else read_distributed(self.folder)

    def training_length(self, document: Document) -> int | None:
        return super().training_length(document) or self.sequence_length(document)  # only a trainer writes one
