"""`TensorRTLLM`, the class of NVIDIA's withdrawn exporter, on top of `export`, `convert` and the engine runner."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtllm_export.conversion import convert
from trtllm_export.engine.flags import NEEDS_PAGING, has_paged_runtime
from trtllm_export.engine.runner import EngineRunner, is_engine
from trtllm_export.errors import ExportError
from trtllm_export.options import PathArg
from trtllm_export.pipeline import export
from trtllm_export.runtime.codec import Codec, TextStream
from trtllm_export.sources.tokenizers import open_tokenizer
from trtllm_export.storage.documents import as_list

ENGINE_FOLDER = "trtllm_engine"
OLD_LENGTH = 256  # of a prompt, and of the output

_RENAMED = {
    "tensor_parallelism_size": "tp",
    "pipeline_parallelism_size": "pp",
    "use_parallel_embedding": "parallel_embedding",
    **{name: name for name in ("dtype", "max_batch_size", "max_input_len", "max_seq_len", "max_num_tokens")},
}
_BUILD_FLAGS = {
    "paged_context_fmha": "use_paged_context_fmha",
    "use_lora_plugin": "lora_plugin",
    **{name: name for name in ("use_paged_context_fmha", "remove_input_padding", "multiple_profiles", "reduce_fusion")},
    **{name: name for name in ("gpt_attention_plugin", "gemm_plugin", "lora_target_modules", "max_lora_rank")},
    **{name: name for name in ("opt_num_tokens", "max_prompt_embedding_table_size")},
}
_WHEN_TRUE: dict[str, dict[str, Any]] = {"fp8_quantized": {"quantize": "fp8"}, "fp8_kvcache": {"kv_cache": "fp8"}}
_WITHOUT_EFFECT = ("model_type", "use_embedding_sharing", "use_mcore_path")  # the checkpoint, or the build, decides
_log = logging.getLogger(__name__)


def translate(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `export` that mean what these of the old `TensorRTLLM.export` did."""
    given = {name: value for name, value in arguments.items() if value is not None}
    options: dict[str, Any] = {}
    flags: list[str] = []
    for name, value in given.items():
        if name in _RENAMED:
            options[_RENAMED[name]] = value
        elif name in _BUILD_FLAGS:
            words = ("enable" if value else "disable") if isinstance(value, bool) else value
            flags += [f"--{_BUILD_FLAGS[name]}", *map(str, words if isinstance(words, list | tuple) else [words])]
        elif name in _WHEN_TRUE:
            options |= _WHEN_TRUE[name] if value else {}
        elif name in ("gather_context_logits", "gather_generation_logits"):
            flags += [f"--{name}"] if value else []
        elif name == "paged_kv_cache":
            flags += [] if value else ["--kv_cache_type", "continuous", "--use_paged_context_fmha", "disable"]
        elif name == "gpus_per_node":
            ranks = given.get("tensor_parallelism_size", 1) * given.get("pipeline_parallelism_size", 1)
            if min(value, ranks) != min(8, ranks):
                raise _refusal(name, value, "Ranks are placed as TensorRT-LLM does by default, eight to a node.")
        elif name == "build_rank":
            if value != 0:
                raise _refusal(name, value, "Call export from one process; it builds every rank.")
        elif name not in (*_WITHOUT_EFFECT, "max_output_len"):
            raise _refusal(name, value, "It has no counterpart in trtllm-export. Remove it.")
    if "max_output_len" in given:
        options.setdefault("max_seq_len", given.get("max_input_len", OLD_LENGTH) + given["max_output_len"])
    return options | {"flags": flags}


def _refusal(name: str, value: object, reason: str) -> ExportError:
    return ExportError(f"{name}={value!r} cannot be honoured", reason)


class TensorRTLLM:
    """The engine goes to `model_dir/trtllm_engine`. docs/migrating.md lists what differs from the original."""

    def __init__(
        self,
        model_dir: PathArg,
        lora_ckpt_list: Sequence[PathArg] | None = None,
        load_model: bool = True,
        use_python_runtime: bool = True,  # both runtimes give the same tokens; ours is always the C++ one
        enable_chunked_context: bool | None = None,
        max_tokens_in_paged_kv_cache: int | None = None,
        multi_block_mode: bool = False,
    ) -> None:
        self.model_dir = Path(model_dir)
        self.engine_dir = self.model_dir / ENGINE_FOLDER
        self.lora_ckpt_list = list(lora_ckpt_list or ())
        self._runner: EngineRunner | None = None
        self._runner_options = {
            "enable_chunked_context": bool(enable_chunked_context),
            "max_tokens_in_paged_kv_cache": max_tokens_in_paged_kv_cache,
            "multi_block_mode": multi_block_mode,
        }
        if load_model and is_engine(self.engine_dir):
            self._load()

    def export(
        self,
        nemo_checkpoint_path: PathArg,
        model_type: str | None = None,
        delete_existing_files: bool = True,
        *,
        load_model: bool = True,
        **arguments: Any,
    ) -> None:
        """Convert, verify and build. Only an earlier export is ever replaced, and only by a complete one."""
        options = translate(arguments)
        if load_model and not has_paged_runtime(options["flags"]):
            name = "remove_input_padding" if arguments.get("remove_input_padding") is False else "paged_kv_cache"
            raise _refusal(name, False, f"{NEEDS_PAGING}. Leave it out, or pass load_model=False to build only.")
        adapters = [self.model_dir / "adapters" / str(number) for number in range(len(self.lora_ckpt_list))]
        for source, adapter in zip(self.lora_ckpt_list, adapters, strict=True):
            convert(source, adapter, format="hf", overwrite=True)
        self.unload_engine()
        result = export(
            nemo_checkpoint_path,
            self.model_dir,
            overwrite=delete_existing_files,
            engine_folder=ENGINE_FOLDER,
            adapters=adapters,
            status=_log.info,
            **options,
        )
        for note in result.notes:
            _log.warning(note)
        if load_model:
            self._load()

    def convert_to_safe_tensors(
        self,
        nemo_checkpoint_path: PathArg,
        model_type: str | None = None,
        delete_existing_files: bool = True,
        **arguments: Any,
    ) -> None:
        """Write the TensorRT-LLM checkpoint into `model_dir`, with no engine."""
        for name, value in arguments.items():
            if name.startswith("max_") or translate({name: value})["flags"]:
                raise _refusal(name, value, "It is an option of an engine, and this builds none. Use export.")
        options = translate(arguments)
        del options["flags"]
        for note in convert(nemo_checkpoint_path, self.model_dir, overwrite=delete_existing_files, **options).notes:
            _log.warning(note)

    def forward(
        self,
        input_texts: Sequence[str],
        max_output_len: int = 64,
        top_k: int = 1,
        top_p: float = 0.0,
        temperature: float = 1.0,
        stop_words_list: Sequence[str] | None = None,
        bad_words_list: Sequence[str] | None = None,
        no_repeat_ngram_size: int | None = None,
        *,
        lora_uids: Sequence[str] | None = None,
        repetition_penalty: float = 1.0,
        random_seed: int = 0,
        **arguments: Any,
    ) -> list[list[str]]:
        """For each text, a list that holds its continuation. The `lora_uids` count from "0"; "-1" is the base model."""
        for name, value in arguments.items():
            if value not in (None, False):
                raise _refusal(name, value, "forward returns text alone. For more, use `serve` or `triton`.")
        if isinstance(input_texts, str):
            raise _refusal("input_texts", input_texts, "Expected a list of texts.")
        if lora_uids and len(lora_uids) != len(input_texts):
            raise _refusal("lora_uids", lora_uids, f"Expected one for each of the {len(input_texts)} texts.")
        if not all(re.fullmatch(r"-?\d+", str(uid)) for uid in lora_uids or ()):
            raise _refusal("lora_uids", lora_uids, 'Expected places in lora_ckpt_list, such as "0", or "-1" for none.')
        runner = self._runner or self._load()
        tokenizer = open_tokenizer(self.engine_dir)
        codec = Codec(tokenizer, str(self.engine_dir))
        request: dict[str, Any] = {"no_repeat_ngram_size": no_repeat_ngram_size} if no_repeat_ngram_size else {}
        for name, words in (("stop_words_list", stop_words_list), ("bad_words_list", bad_words_list)):
            if words:
                request[name] = [[codec.encode(word, special_tokens=False) for word in words]]
        outputs = []
        for text, uid in zip(input_texts, lora_uids or ["-1"] * len(input_texts), strict=True):
            if int(uid) >= 0 and not runner.engine.adapters:
                raise _refusal("lora_uids", lora_uids, "The engine has no adapter. Export it with lora_ckpt_list.")
            prompt = codec.encode(text)
            tokens = runner.generate(
                prompt,
                max_output_len,
                end_ids=as_list(tokenizer.generation.get("eos_token_id")),
                temperature=0.0 if top_k == 1 or not (top_k or top_p) else temperature,
                top_k=top_k,
                top_p=top_p or 1.0,
                repetition_penalty=repetition_penalty,
                seed=random_seed,
                adapter=int(uid) if int(uid) >= 0 else None,
                **request,
            )
            stream = TextStream(codec, [] if runner.engine.encoder_limits else prompt, stop_words_list or ())
            outputs.append(["".join(map(stream.push, tokens)) + stream.finish()])
        return outputs

    def unload_engine(self) -> None:
        if self._runner:
            self._runner.close()
            self._runner = None

    def _load(self) -> EngineRunner:
        self._runner = EngineRunner(self.engine_dir, **self._runner_options)
        return self._runner
