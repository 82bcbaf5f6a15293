"""Megatron-LM: one iteration's folder, whose config is the run's `args`, saved with the weights."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from trtllm_export.base.errors import ExportError
from trtllm_export.model.spec import Positive
from trtllm_export.model.tables.schema import Architecture
from trtllm_export.sources.fields import Fields, unlisted
from trtllm_export.sources.megatron.arguments import in_core_names
from trtllm_export.sources.megatron.base import MegatronSource
from trtllm_export.sources.megatron.bridge import Bridge
from trtllm_export.sources.megatron.core_fields import describe_core
from trtllm_export.sources.megatron.expert_fields import Shapes
from trtllm_export.sources.megatron.fsdp import with_fsdp_undone
from trtllm_export.sources.megatron.lightning_config import plain_values
from trtllm_export.sources.megatron.lm_rank_files import first_rank_file, read_lm_rank_files
from trtllm_export.sources.megatron.weights import SavedWeights, read_distributed
from trtllm_export.sources.source import Contents, Description, Document
from trtllm_export.sources.tokenizers import Tokenizer
from trtllm_export.sources.tokenizers.checkpoints import find_named_tokenizer
from trtllm_export.sources.tokenizers.nemo_section import read_bridge_section, section_from_args
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.pickles import parsing
from trtllm_export.storage.torch_zip import TorchFile

_MODEL_CLASS = "megatron.core.models.gpt.gpt_model.GPTModel"
_ITERATION = re.compile(r"iter_\d+|release")
_STATE_ENTRIES = ("args", "common_state/shard_0_1")  # FSDP's, and that of torch_dist once it had no common.pt
_PICKLED_ENTRY = re.compile(rb"\x04(\0\0\0)?args|common_state/")
_OTHER_MODELS = {"encoder.": "BERT or T5", "vision_model.": "multimodal", "language_model.": "multimodal"}
_MODELOPT_YARN = (
    "--set position_embedding_type=yarn --set yarn_rotary_scaling_factor=32 --set yarn_beta_fast=32 "
    "--set yarn_beta_slow=1 --set yarn_original_max_position_embeddings=131072 "
    "--set yarn_correction_range_round_to_int=false"
)


class MegatronLM(MegatronSource):
    format = "megatron"
    title = "Megatron-LM"
    config_name = Bridge.config_name  # which only the newest releases save
    weight_names = r"\.metadata|metadata\.json|mp_rank_.*"
    model_section = "args"

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        if run_config := folder.file(cls.config_name):
            return run_config.peek(64).startswith(b"_target_: megatron.training.")
        if common := folder.file("common.pt"):
            with suppress(ExportError):  # damage is reported by the kind that takes it instead
                saved = TorchFile(common).value
                return isinstance(saved, dict) and "args" in saved
            return False
        if index := folder.file(".metadata"):
            name = os.path.basename(os.path.abspath(folder.label))
            if name.endswith("weights"):  # a part of another kind of source
                return False
            return bool(_ITERATION.fullmatch(name) or _PICKLED_ENTRY.search(index.peek(1 << 20)))
        return first_rank_file(folder) is not None

    @cached_property
    def _distributed(self) -> SavedWeights:
        """Kept, since `args` may lie among the weights, whose index is slow to read."""
        return read_distributed(self.folder, _STATE_ENTRIES)

    def read_document(self) -> tuple[File, Document]:
        file = first_rank_file(self.folder) or self.folder.file("common.pt") or self._state_entry()
        args = _read_args(file) if file else {}
        if self.folder.file(self.config_name):
            run_config, document = Bridge(self.folder).read_document()
            return run_config, document | {"args": args}
        if file is None or not args:
            raise ExportError(
                f"{self} has weights but no config",
                "Expected Megatron-LM's args among them, or run_config.yaml. Copy the whole checkpoint again.",
            )
        return file, {"args": args}

    def _state_entry(self) -> File | None:
        return next(filter(None, map(self._distributed.weights.extra_state.get, _STATE_ENTRIES)), None)

    def read_contents(self, fields: Fields, document: Document, tables: Sequence[Architecture]) -> Contents:
        built = dict(Fields(document, fields.what).section("model").values)
        if "seq_length" in fields.values:
            built.pop("seq_length", None)  # there it is max_position_embeddings
        return super().read_contents(in_core_names(fields, built), document, tables)

    def refuse_other_models(self, fields: Fields, document: Document) -> None:
        for flag, cause in (
            ("use_legacy_models", "Only Megatron-Core's models are read."),
            ("retro_add_retriever", "Retro models are not supported."),
        ):
            if fields.get(flag, bool, False):
                raise fields.unsupported(flag, cause)
        if fields.get("yaml_cfg", str, "") and "model" not in document:
            raise fields.unsupported("yaml_cfg", "The model was built from that file, which it does not hold.")
        fields.require_plain({"wide_residual_num_streams": ()})
        fields.require_plain(dict.fromkeys(("export_qk_l2_norm", "export_moe_apply_probs_on_input"), (False,)))
        if fields.get("enable_gpt_oss", bool, False):
            raise fields.unsupported(
                "enable_gpt_oss",
                "With it ModelOpt's builder uses YaRN, whatever the other flags say, and Megatron's own ignores it. "
                f"Pass --set enable_gpt_oss=false and, if ModelOpt built this model, {_MODELOPT_YARN}.",
            )
        for flag in ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"):
            if fields.get(flag, int, 0):
                raise fields.unsupported(
                    flag,
                    "Megatron-LM before 0.21 saved gate and up rows interleaved, and nothing says which release this "
                    f"was. If it was 0.21 or later, pass --set {flag}=null.",
                )

    def read_weights(self, fields: Fields) -> SavedWeights:
        if first_rank_file(self.folder):
            return SavedWeights(read_lm_rank_files(self.folder, fields), 1)
        return with_fsdp_undone(self._distributed, self.folder, fields)

    def describe(self, fields: Fields, document: Document, shapes: Shapes) -> Description:
        for prefix, kind in _OTHER_MODELS.items():
            if name := next((name for name in shapes if name.startswith(prefix)), None):
                raise ExportError(
                    f"{self} holds a {kind} model, which is not supported",
                    f"It has {name}. docs/models.md lists what can be exported.",
                )
        description = describe_core(fields, [_MODEL_CLASS], shapes)
        description.unknown = unlisted(description.unknown, "megatron_args")
        if "model" not in document:  # which is the config that the model was built from
            description.notes += _notes_on_ignored_flags(fields)
        return description

    def find_tokenizer(self, document: Document, override: Tokenizer | None) -> Tokenizer:
        if "tokenizer_type" in document["args"]:
            document = {"tokenizer": section_from_args(document["args"])}
        return find_named_tokenizer(read_bridge_section(document, self.folder), document, self.folder, override)

    def find_generation(self, document: Document) -> Document:
        return {}

    def training_length(self, document: Document) -> int | None:
        length: int | None = Fields(document["args"], self).get("seq_length", int, None)
        return length


def _notes_on_ignored_flags(fields: Fields) -> list[str]:
    used_instead = {"seq_len_interpolation_factor": 1}
    if fields.get("rope_scaling", bool, False):
        used_instead["rope_scaling_factor"] = 8
    return [
        f"{name} is {value:g}, but the scripts of older Megatron-LM releases ignored that flag and used {used}. "
        f"If they trained this model, pass --set {name}={used}."
        for name, used in used_instead.items()
        if (value := fields.get(name, Positive, used)) != used
    ]


def _read_args(file: File) -> Document:
    saved: Any = TorchFile(file).value
    with parsing(file, "Megatron-LM's training state"):
        saved = saved[0] if isinstance(saved, list) else saved
        args = saved.get("args") if isinstance(saved, dict) else saved
        return dict(plain_values(getattr(args, "state", args) or {}, file))
