"""Opening a model in any form, and choosing what runs it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.base.options import DtypeName, PathArg, SourceOptions
from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.tables.loading import built_in_architectures, load_model_map
from trtllm_export.model.tables.matching import inexpressible
from trtllm_export.model.tables.schema import Architecture
from trtllm_export.quant.declared import Quantization
from trtllm_export.runtime.hf.config import context_length, has_causal_class, load_config
from trtllm_export.runtime.hf.model import HfModel
from trtllm_export.runtime.hf.runner import HfRunner
from trtllm_export.runtime.hf.stack import HfStack
from trtllm_export.runtime.interface import Runner
from trtllm_export.runtime.reference.graph import QK_NORM_EPS, Graph, check_cache_and_head, read_graph
from trtllm_export.runtime.reference.stack import ReferenceRunner, ReferenceStack
from trtllm_export.runtime.tensors import Tensors, file_tensors, planned_tensors, stored_tensors
from trtllm_export.sources import hub
from trtllm_export.sources.checkpoint import Checkpoint, open_checkpoint
from trtllm_export.sources.given_tokenizer import given_tokenizer
from trtllm_export.sources.hf.peft_folder import Peft
from trtllm_export.sources.hf.quantization import read_quantization
from trtllm_export.sources.hf.weights import read_hf_weights
from trtllm_export.sources.quantized import find_quantized
from trtllm_export.sources.tokenizers import NoTokenizer, Tokenizer, open_tokenizer
from trtllm_export.sources.trtllm.checkpoint import TrtllmCheckpoint, open_trtllm_checkpoint
from trtllm_export.sources.trtllm.tokenizer import stored_tokenizer
from trtllm_export.storage.documents import read_json
from trtllm_export.storage.files import Folder
from trtllm_export.storage.places import Place, as_place, folder_at, inside
from trtllm_export.targets.plan import Plan
from trtllm_export.targets.planning import plan_export

TOKENIZER_OPTIONS = ("tokenizer", "no_tokenizer")


class TokenLimits(NamedTuple):
    vocab: int
    context: int
    encoder_context: int | None


@dataclass
class ReferenceBackend:
    """Runs in the reference runtime. T5 has the parts "encoder" and "decoder"; any other model has only ""."""

    parts: dict[str, tuple[Graph, list[Tensors]]]

    @staticmethod
    def of_plan(plan: Plan, label: str, exact: bool = False) -> "ReferenceBackend":
        parts = {}
        for path, config in plan.documents.items():
            part, _, name = path.rpartition("/")
            if name == "config.json":
                files = [planned_tensors(label, [file], exact) for file in plan.files if file.path.startswith(part)]
                parts[part] = read_graph(config, label), files
        return ReferenceBackend(parts)

    @staticmethod
    def of_files(checkpoint: TrtllmCheckpoint) -> "ReferenceBackend":
        parts = {}
        for name, part in checkpoint.parts.items():
            graph = read_graph(part.config, inside(inside(checkpoint.path, name), "config.json"))
            paths = (str(Path(name, f"rank{rank}.safetensors")) for rank in range(graph.tp * graph.pp))
            parts[name] = (
                graph,
                [
                    file_tensors(checkpoint.root, path, rank, graph.stored_quantization)
                    for rank, path in enumerate(paths)
                ],
            )
        return ReferenceBackend(parts)

    def sizes(self) -> TokenLimits:
        specs = {name: graph.spec for name, (graph, _) in self.parts.items()}
        main = specs.get("decoder") or specs[""]
        return TokenLimits(main.vocab, main.context, specs["encoder"].context if "encoder" in specs else None)

    def stacks(
        self, device: torch.device, deferred: bool = False, dtype: torch.dtype = torch.float32
    ) -> dict[str, ReferenceStack]:
        names = sorted(self.parts, reverse=True)  # the encoder first
        return {name: ReferenceStack(*self.parts[name], device, dtype, deferred) for name in names}

    def runner(self, device: torch.device, dtype: DtypeName | None) -> Runner:
        stacks = {
            name: ReferenceStack(graph, files, device, getattr(torch, dtype or graph.dtype))
            for name, (graph, files) in self.parts.items()
        }
        return ReferenceRunner(stacks.get("decoder") or stacks[""], stacks.get("encoder"))


@dataclass
class TransformersBackend:
    """Runs in transformers' own classes."""

    config: Any
    tensors: Tensors
    quantization: Quantization
    tables: Sequence[Architecture]

    @staticmethod
    def of_plan(plan: Plan, label: str, tables: Sequence[Architecture], exact: bool) -> "TransformersBackend":
        config = load_config(plan.documents["config.json"], label)
        return TransformersBackend(config, planned_tensors(label, plan.files, exact), Quantization(), tables)

    @staticmethod
    def of_files(folder: Folder, document: dict[str, Any], tables: Sequence[Architecture]) -> "TransformersBackend":
        config, quantization = (
            load_config(document, folder),
            read_quantization(folder, document.get("quantization_config")),
        )
        check_cache_and_head(folder, quantization)
        weights = read_hf_weights(folder, document.get("transformers_weights"))
        quantized = find_quantized(weights.tensors, quantization.of)
        return TransformersBackend(
            config, stored_tensors(folder.label, weights.tensors, quantized), quantization, tables
        )

    def sizes(self) -> TokenLimits:
        return TokenLimits(self.config.get_text_config().vocab_size, context_length(self.config), None)

    def _model(self, device: torch.device, dtype: torch.dtype, plain_experts: bool, plain_attention: bool) -> HfModel:
        options = {"attn_implementation": "eager"} if plain_attention else {}
        if plain_experts and hasattr(self.config, "_experts_implementation"):  # transformers 5 would fuse them
            options["experts_implementation"] = "eager"
        return HfModel(self.config, self.tensors, self.quantization, self.tables, device, dtype, **options)

    def stacks(
        self, device: torch.device, deferred: bool = True, dtype: torch.dtype = torch.float32
    ) -> dict[str, HfStack]:
        """Their parameters are always deferred."""
        return {"": HfStack(self._model(device, dtype, plain_experts=True, plain_attention=True))}

    def runner(self, device: torch.device, dtype: DtypeName | None) -> Runner:
        floats = [it for it in self.tensors.by_name.values() if it.dtype.is_floating_point and it.dtype.itemsize > 1]
        stored = max(floats, key=lambda tensor: len(tensor.rows)).dtype if floats else torch.float32
        capped = bool(getattr(self.config, "attn_logit_softcapping", None))  # the faster kinds leave the cap out
        plain_experts = bool(self.quantization.quant_algo) or not self._experts_are_aligned()
        return HfRunner(self._model(device, getattr(torch, dtype) if dtype else stored, plain_experts, capped))

    def _experts_are_aligned(self) -> bool:
        """torch's grouped product takes only rows that are a multiple of 16 bytes long."""
        experts = (it for name, it in self.tensors.by_name.items() if ".experts." in name and "bias" not in name)
        return not any(size % 8 for tensor in experts for size in tensor.shape[-2:])


@dataclass
class OpenModel:
    label: str
    backend: ReferenceBackend | TransformersBackend
    find_tokenizer: Callable[[], Tokenizer | None]
    source: Checkpoint | None = None  # set when the weights come through this package's readers and tables

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self.find_tokenizer()

    @property
    def is_nemo(self) -> bool:
        return self.source is not None and self.source.format != "hf"


def folder_tokenizer(path: Place, options: SourceOptions) -> Tokenizer | None:
    if options.get("no_tokenizer"):
        return None
    if override := options.get("tokenizer"):
        return given_tokenizer(override)
    try:
        checkpoint = open_trtllm_checkpoint(path)  # a .qnemo keeps its tokenizer in one of NeMo's ways
        return stored_tokenizer(checkpoint) if checkpoint and checkpoint.format == "qnemo" else open_tokenizer(path)
    except NoTokenizer:
        return None


def weight_options(options: SourceOptions) -> list[str]:
    """The flags that were given and that change a model, as opposed to its tokenizer."""
    given = (name for name, value in options.items() if value and name not in TOKENIZER_OPTIONS)
    return ["--set" if name == "overrides" else "--" + name.replace("_", "-") for name in given]


def refuse_weight_options(path: PathArg, options: SourceOptions) -> None:
    if flags := weight_options(options):
        raise ExportError(
            f"{listing(flags, 'and')} cannot be applied to {path}", "It is already converted. Pass its source."
        )


def _runnable_hf_config(path: Place, options: SourceOptions, tables: Sequence[Architecture]) -> dict[str, Any] | None:
    """The config of a folder that goes to transformers as it lies, and not through this package's reader."""
    file = folder_at(path).file("config.json")
    if file is None or weight_options(options | {"model_map": None}) or Peft.detect(folder_at(path)):
        return None
    document = read_json(file)
    model_type = document.get("model_type")
    has_table = any(
        table.hf and model_type in (table.hf.config.get("model_type"), *table.hf.other_types) for table in tables
    )
    return document if has_causal_class(model_type) or (model_type and not has_table) else None


def approximated_by_trtllm(spec: ModelSpec) -> bool:
    """TensorRT-LLM has only the tanh GELU, and a fixed epsilon in its QK norm."""
    return spec.activation == "gelu" or (spec.qk_norm and spec.norm_eps != QK_NORM_EPS)


def _source_format(source: Checkpoint, preferred: Literal["hf", "trtllm"]) -> Literal["hf", "trtllm"]:
    if source.adapter:
        return "hf"  # planning refuses it
    table, spec = source.last_stack.architecture, source.spec
    has_class = inexpressible(table, "hf", spec) == [] and table.hf and has_causal_class(table.hf.config["model_type"])
    if inexpressible(table, "trtllm", spec) != []:
        return "hf"
    return "trtllm" if not has_class or (preferred == "trtllm" and not approximated_by_trtllm(spec)) else "hf"


def local_path(location: PathArg) -> Place:
    """A hub model is fetched, so that transformers can run its own files. A URL of a store is read where it is."""
    place = as_place(location)
    return place if os.path.exists(place) or not hub.is_hub_name(str(location)) else hub.download(str(location))


def open_model(
    location: PathArg,
    options: SourceOptions,
    dtype: DtypeName | None = None,
    preferred: Literal["hf", "trtllm"] = "hf",
) -> OpenModel:
    """A source is seen through a plan of its export in `dtype`, so nothing is copied to disk.

    That export has the `preferred` format if the source can take either. In float32 nothing is rounded.
    """
    path, label = local_path(location), str(location)
    tokenizer = partial(folder_tokenizer, path, options)
    # With options that change it, it is read as a source.
    if not weight_options(options) and (checkpoint := open_trtllm_checkpoint(path)):
        return OpenModel(label, ReferenceBackend.of_files(checkpoint), tokenizer)
    own = load_model_map(model_map) if (model_map := options.get("model_map")) else []
    tables = [*own, *built_in_architectures()]
    if document := _runnable_hf_config(path, options, tables):
        return OpenModel(label, TransformersBackend.of_files(folder_at(path), document, tables), tokenizer)

    source = open_checkpoint(location, **options)
    return OpenModel(label, backend_of(source, label, dtype, preferred, tables), lambda: source.tokenizer, source)


def backend_of(
    source: Checkpoint,
    label: str,
    dtype: DtypeName | None,
    preferred: Literal["hf", "trtllm"],
    tables: Sequence[Architecture] = (),
) -> ReferenceBackend | TransformersBackend:
    plan, exact = plan_export(source, format=_source_format(source, preferred), dtype=dtype), dtype == "float32"
    if plan.format == "hf":
        return TransformersBackend.of_plan(plan, label, [source.last_stack.architecture, *tables], exact)
    return ReferenceBackend.of_plan(plan, label, exact)
