"""`inspect`: what a checkpoint is and what can be made of it, from its config and index alone."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any

import msgspec

from trtllm_export.base.arguments import normalises_arguments
from trtllm_export.base.dtypes import DTYPES
from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg, SourceOptions, check_options
from trtllm_export.model.facts import facts_at, settings_of
from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.split import Split
from trtllm_export.model.split_sizes import legal_tp_sizes, split_sizes
from trtllm_export.model.stacks import Stack
from trtllm_export.model.tables.matching import TARGETS, require_expressible
from trtllm_export.model.tables.slots import EMBEDDING, Slot
from trtllm_export.sources.checkpoint import Checkpoint, open_located
from trtllm_export.sources.export_folder import checkpoint_in
from trtllm_export.sources.hf.peft_folder import Peft, PeftAdapter, read_peft
from trtllm_export.sources.locate import locate
from trtllm_export.sources.tokenizers.folders import VOCABULARY_FILES
from trtllm_export.sources.trtllm.checkpoint import TrtllmCheckpoint
from trtllm_export.sources.trtllm.source import Trtllm
from trtllm_export.storage.pickles import paused_collection
from trtllm_export.storage.tensors import Weights
from trtllm_export.storage.versions import Versions
from trtllm_export.targets.nemo import require_nemo_form

if TYPE_CHECKING:
    from typing_extensions import Unpack


_PARAMETERS = ("weight", "bias")


@dataclass
class Inspection:
    source: str
    format: str  # such as nemo1, nemo2, hf, peft, trtllm or qnemo
    storage: str
    model_type: str
    dtype: str  # that an export has by default
    spec: dict[str, Any]
    family: str | None = None
    encoder_spec: dict[str, Any] | None = None
    parameters: int | None = None  # without those of prediction modules
    active_parameters: int | None = None  # that one token uses
    stored_bytes: dict[str, int] = field(default_factory=dict)  # by dtype
    tokenizer: dict[str, Any] | None = None
    adapter: dict[str, Any] | None = None
    quantization: str | None = None
    bytes_per_rank: dict[int, int] = field(default_factory=dict)  # of weights, for each legal TP size
    kv_bytes_per_token: int | None = None  # over all ranks, before any head is duplicated
    targets: dict[str, str | None] = field(default_factory=dict)  # why each is refused; None if it is not
    ignored_tensors: dict[str, int] = field(default_factory=dict)
    unknown_fields: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # what `convert` would refuse

    @property
    def tp_sizes(self) -> list[int]:
        return list(self.bytes_per_rank)


@normalises_arguments
def inspect(source: PathArg, **options: Unpack[SourceOptions]) -> Inspection:
    check_options(options, SourceOptions)
    source = checkpoint_in(source)
    with paused_collection(), Versions().watching():
        location = locate(source)
        if location.kind is Trtllm:
            return _inspect_converted(Trtllm(location.folder).as_stored())
        if location.kind is Peft:
            return _inspect_peft(read_peft(location.folder))
        checkpoint = open_located(location, source, None, options)
    report = Inspection(
        checkpoint.label,
        checkpoint.format,
        checkpoint.weights.storage,
        checkpoint.model_type,
        checkpoint.dtype,
        _settings(checkpoint.spec),
        family=checkpoint.family,
        encoder_spec=_settings(checkpoint.stacks["encoder"].spec) if "encoder" in checkpoint.stacks else None,
        stored_bytes=_stored_bytes(checkpoint.weights),
        quantization=checkpoint.weights.quantization,
        ignored_tensors=dict(Counter(checkpoint.weights.ignored.values())),
        unknown_fields=checkpoint.unknown_fields,
        notes=list(dict.fromkeys(checkpoint.notes)),
        problems=[str(fault) for fault in checkpoint.faults],
    )
    if tokenizer := checkpoint.tokenizer:
        ids = {name: value for name, value in tokenizer.generation.items() if name.endswith("_token_id")}
        facts = {"kind": tokenizer.kind, "origin": tokenizer.origin, "size": tokenizer.size}
        report.tokenizer = facts | {"chat_template": tokenizer.has_chat_template} | ids
    if adapter := checkpoint.adapter:
        report.adapter = {"rank": adapter.rank, "alpha": adapter.alpha, "base": adapter.base}
        if adapter.method != "LoRA":
            report.adapter["method"] = adapter.method
        report.parameters = sum(prod(tensor.shape) for tensor in checkpoint.weights.tensors.values())
        report.notes.append("Merge this adapter into its base with --lora, or make a PEFT adapter with --format hf.")
    else:
        _add_sizes(report, checkpoint)
        report.targets = {format: _refusal(checkpoint, format) for format in (*TARGETS, "nemo")}
        report.problems += [str(checkpoint.missing_tokenizer)] if checkpoint.missing_tokenizer else []
    return report


def _stored_bytes(weights: Weights) -> dict[str, int]:
    stored: Counter[str] = Counter()
    for tensor in weights.tensors.values():
        stored[tensor.dtype] += tensor.size
    return dict(stored)


def _inspect_peft(adapter: PeftAdapter) -> Inspection:
    config, weights = adapter.config, adapter.weights
    base = config.base_model_name_or_path or None
    return Inspection(
        str(adapter.folder),
        Peft.format,
        weights.storage,
        base or "a model that it does not name",
        weights.main_dtype,
        {},
        parameters=sum(prod(tensor.shape) for tensor in weights.tensors.values()),
        stored_bytes=_stored_bytes(weights),
        tokenizer={"origin": str(adapter.folder)} if any(map(adapter.folder.file, VOCABULARY_FILES)) else None,
        adapter={"rank": config.r, "alpha": config.lora_alpha, "base": base, "method": adapter.method}
        | {"rank_pattern": config.rank_pattern, "alpha_pattern": config.alpha_pattern}
        | {"modules": sorted({module.rpartition(".")[2] for module, _ in adapter.pieces})}
        | {"replaces": sorted({".".join(name.split(".")[-2:]) for name in adapter.whole})},
        unknown_fields=adapter.unknown_fields,
        notes=["Merge this adapter into its base with --lora. `inspect BASE --lora ADAPTER` checks that it fits."],
    )


def _settings(spec: ModelSpec) -> dict[str, Any]:
    """A setting on which the layers differ is a list, with a value for each."""
    settings = {name: list(value) if isinstance(value, tuple) else value for name, value in settings_of(spec).items()}
    return dict(msgspec.json.decode(msgspec.json.encode(settings)))


def _add_sizes(report: Inspection, checkpoint: Checkpoint) -> None:
    stacks, spec, itemsize = list(checkpoint.stacks.values()), checkpoint.spec, DTYPES[checkpoint.dtype].size
    repeated = _repeated_values(checkpoint)
    report.parameters = sum(_values_per_rank(stack, 1) for stack in stacks) - repeated
    report.active_parameters = sum(_values_per_rank(stack, 1, active=True) for stack in stacks) - repeated
    for tp in legal_tp_sizes(split_sizes(*(stack.spec for stack in stacks))):
        report.bytes_per_rank[tp] = itemsize * sum(_values_per_rank(stack, tp) for stack in stacks)
    layers = (facts_at(spec, layer) for layer in range(spec.layers))
    report.kv_bytes_per_token = itemsize * sum(2 * facts["kv_size"] + facts["cached_size"] for facts in layers)


def _repeated_values(checkpoint: Checkpoint) -> int:
    """Of an embedding that serves as the head too, or serves both of T5's stacks."""
    spec, stacks = checkpoint.spec, checkpoint.stacks.values()
    embeddings = {stack.views[EMBEDDING].parts[0].tensor for stack in stacks}
    return spec.vocab * spec.hidden * (len(stacks) - len(embeddings) + spec.tied)


def _values_per_rank(stack: Stack, tp: int, active: bool = False) -> int:
    """Without the prediction modules. The first layer of each kind, and its first expert, stand for the rest."""
    spec, target, roles = stack.spec, stack.architecture.trtllm, stack.architecture.roles
    split = Split(tp, parallel_embedding=bool(target and target.always_parallel_embedding))
    copies: dict[int | None, int] = {
        spec.layer_specs.index(kind): count for kind, count in Counter(spec.layer_specs).items()
    }
    total = 0
    for layer, count in (copies | {None: 1}).items():
        facts = facts_at(spec, layer)
        for slot in (Slot(role, name, layer, expert) for role in roles for name in _PARAMETERS for expert in (None, 0)):
            if view := stack.views.get(slot):
                shard = split.shard(view, roles[slot.role], slot, 0, facts["kv_heads"])
                experts = 1 if slot.expert is None else facts["top_k" if active else "experts"]
                total += shard.height * shard.width * count * experts
    return total


def _refusal(checkpoint: Checkpoint, format: str) -> str | None:
    try:
        if format == "nemo":
            require_nemo_form(checkpoint)
        else:
            for stack in checkpoint.stacks.values():
                require_expressible(stack.architecture, format, stack.spec, checkpoint, checkpoint.suspects)
    except ExportError as error:
        return error.details[0]
    return None


def _inspect_converted(checkpoint: TrtllmCheckpoint) -> Inspection:
    config = checkpoint.config
    keys = {
        "layers": "num_hidden_layers",
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "ffn": "intermediate_size",
        "vocab": "vocab_size",
        "context": "max_position_embeddings",
    }
    modes = [checkpoint.quantization, checkpoint.kv_quantization and f"{checkpoint.kv_quantization} KV cache"]
    notes = [f"It is ready for `build`, and fixed at TP {checkpoint.tp} and PP {checkpoint.pp}."]
    if not any(modes):
        notes.append("`convert` makes another split or format of it.")
    return Inspection(
        str(checkpoint.path),
        checkpoint.format,
        "safetensors",
        config["architecture"],
        config["dtype"],
        {name: config[key] for name, key in keys.items() if config.get(key)},
        tokenizer={"origin": origin} if (origin := checkpoint.tokenizer_origin) else None,
        quantization=", ".join(filter(None, modes)) or None,
        bytes_per_rank={checkpoint.tp: max(checkpoint.rank_bytes)},
        notes=notes,
    )
