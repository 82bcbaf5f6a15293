"""Opening a model in any form, and choosing what runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trtllm_export.engine.checkpoint import TrtllmCheckpoint, open_trtllm_checkpoint
from trtllm_export.engine.config import typed
from trtllm_export.engine.tokenizer_files import stored_tokenizer
from trtllm_export.errors import ExportError, listing
from trtllm_export.options import DtypeName, PathArg, SourceOptions
from trtllm_export.plan.plan import Plan
from trtllm_export.runtime.hf_config import MODEL_TYPES, load_config
from trtllm_export.runtime.hf_model import HfRunner, HfStack
from trtllm_export.runtime.hf_weights import HfWeights
from trtllm_export.runtime.interface import Runner, Stack
from trtllm_export.runtime.reference import ReferenceRunner, ReferenceStack
from trtllm_export.runtime.stored import Tensors, file_tensors, planned_tensors
from trtllm_export.runtime.trtllm_config import Graph, read_graph, read_quantization
from trtllm_export.runtime.trtllm_schema import Quantization
from trtllm_export.sources import hub
from trtllm_export.sources.checkpoint import Checkpoint, open_checkpoint
from trtllm_export.sources.tokenizers import NoTokenizer, Tokenizer, open_tokenizer
from trtllm_export.storage.documents import read_json
from trtllm_export.storage.files import DiskFolder
from trtllm_export.targets.planning import plan_export

TOKENIZER_OPTIONS = ("tokenizer", "no_tokenizer")


class Sizes(NamedTuple):
    vocab: int
    context: int
    encoder_context: int | None


@dataclass
class TrtllmForm:
    """Runs in the reference runtime. T5 has the parts "encoder" and "decoder"; any other model has only ""."""

    parts: dict[str, tuple[Graph, list[Tensors]]]

    @staticmethod
    def of_plan(plan: Plan, label: str) -> "TrtllmForm":
        parts = {}
        for path, config in plan.documents.items():
            part, _, name = path.rpartition("/")
            if name == "config.json":
                files = [planned_tensors(label, file) for file in plan.files if file.path.startswith(part)]
                parts[part] = read_graph(config, label), files
        return TrtllmForm(parts)

    @staticmethod
    def of_files(checkpoint: TrtllmCheckpoint) -> "TrtllmForm":
        parts = {}
        for name, part in checkpoint.parts.items():
            graph = read_graph(part.config, checkpoint.path / name / "config.json")
            ranks = (str(Path(name, f"rank{rank}.safetensors")) for rank in range(graph.tp * graph.pp))
            parts[name] = graph, [file_tensors(checkpoint.root, rank) for rank in ranks]
        return TrtllmForm(parts)

    def sizes(self) -> Sizes:
        specs = {name: graph.spec for name, (graph, _) in self.parts.items()}
        main = specs.get("decoder") or specs[""]
        return Sizes(main.vocab, main.context, specs["encoder"].context if "encoder" in specs else None)

    def stacks(self, device: torch.device) -> dict[str, Stack]:
        return {name: ReferenceStack(*self.parts[name], device) for name in sorted(self.parts, reverse=True)}

    def runner(self, device: torch.device, dtype: DtypeName | None) -> Runner:
        stacks = {
            name: ReferenceStack(graph, files, device, getattr(torch, dtype or graph.dtype))
            for name, (graph, files) in self.parts.items()
        }
        return ReferenceRunner(stacks.get("decoder") or stacks[""], stacks.get("encoder"))


@dataclass
class HfForm:
    """Runs in transformers' own classes."""

    document: dict[str, Any]
    weights: HfWeights

    @staticmethod
    def of_plan(plan: Plan, label: str) -> "HfForm":
        tensors = _merged(label, [planned_tensors(label, file) for file in plan.files])
        return HfForm(plan.documents["config.json"], HfWeights(tensors, Quantization()))

    @staticmethod
    def of_files(folder: DiskFolder, document: dict[str, Any]) -> "HfForm":
        index, quantised = folder.file("model.safetensors.index.json"), folder.file("hf_quant_config.json")
        names = {"model.safetensors"}
        if index and not folder.file("model.safetensors"):
            names = set(typed(read_json(index).get("weight_map"), dict[str, str], index).values())
        quantization = Quantization()
        if quantised:
            quantization = typed(read_json(quantised).get("quantization"), Quantization, quantised)
        tensors = _merged(folder.label, [file_tensors(folder, name) for name in sorted(names)])
        return HfForm(document, HfWeights(tensors, read_quantization(quantised, quantization)))

    @cached_property
    def config(self) -> Any:
        return load_config(self.document, self.weights.tensors.label)

    def sizes(self) -> Sizes:
        return Sizes(self.config.vocab_size, self.config.max_position_embeddings, None)

    def stacks(self, device: torch.device) -> dict[str, Stack]:
        return {"": HfStack(self.config, self.weights, device)}

    def runner(self, device: torch.device, dtype: DtypeName | None) -> Runner:
        stored = max(self.weights.tensors.by_name.items(), key=lambda item: "embed" in item[0] or "wte" in item[0])[1]
        return HfRunner(self.config, self.weights, device, getattr(torch, dtype) if dtype else stored.dtype)


def _merged(label: str, files: list[Tensors]) -> Tensors:
    return Tensors(label, {name: stored for file in files for name, stored in file.by_name.items()})


@dataclass
class Model:
    label: str
    form: TrtllmForm | HfForm
    find_tokenizer: Callable[[], Tokenizer | None]
    source: Checkpoint | None = None  # set when the weights come through this package's readers and tables

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self.find_tokenizer()

    @property
    def is_nemo(self) -> bool:
        return self.source is not None and self.source.format != "hf"


def folder_tokenizer(path: Path, options: SourceOptions) -> Tokenizer | None:
    if options.get("no_tokenizer"):
        return None
    if override := options.get("tokenizer"):
        return open_tokenizer(override)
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


def _plain_hf_config(path: Path) -> dict[str, Any] | None:
    """The config of a folder that transformers' classes can run as it lies."""
    folder = DiskFolder(path)
    config = folder.file("config.json")
    if config and (folder.file("model.safetensors") or folder.file("model.safetensors.index.json")):
        document = read_json(config)
        return document if str(document.get("model_type")) in MODEL_TYPES else None
    return None


def local_path(location: PathArg) -> Path:
    """A hub model is fetched, so that transformers can run its own files."""
    path = Path(location).expanduser()
    return path if path.exists() or not hub.is_hub_name(str(location)) else hub.download(str(location))


def open_model(location: PathArg, options: SourceOptions, dtype: DtypeName | None = None) -> Model:
    """A source is seen through a plan of its export in `dtype`, so nothing is copied to disk."""
    path, label = local_path(location), str(location)
    tokenizer = partial(folder_tokenizer, path, options)
    if checkpoint := open_trtllm_checkpoint(path):
        refuse_weight_options(location, options)
        return Model(label, TrtllmForm.of_files(checkpoint), tokenizer)
    if not weight_options(options) and (document := _plain_hf_config(path)):
        return Model(label, HfForm.of_files(DiskFolder(path), document), tokenizer)

    source = open_checkpoint(location, **options)
    form: TrtllmForm | HfForm
    try:
        form = HfForm.of_plan(plan_export(source, format="hf", dtype=dtype), label)
    except ExportError:  # transformers has no class for it
        form = TrtllmForm.of_plan(plan_export(source, format="trtllm", dtype=dtype), label)
    return Model(label, form, lambda: source.tokenizer, source)
