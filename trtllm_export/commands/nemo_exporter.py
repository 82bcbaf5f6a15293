"""`TensorRTLLM`, the class of NVIDIA's withdrawn exporter, on top of `export`, `convert` and the engine runner."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from trtllm_export.base.arguments import normalised_path
from trtllm_export.base.options import PathArg
from trtllm_export.commands.convert import convert
from trtllm_export.commands.export import export
from trtllm_export.commands.nemo_arguments import ENGINE_FOLDER, in_last_spelling, refusal, translate
from trtllm_export.deploy.building.flags import NEEDS_PAGING, has_paged_runtime
from trtllm_export.generation.sampling import Sampling, check_settings
from trtllm_export.output.places import local_output
from trtllm_export.runtime.engines.folder import is_engine
from trtllm_export.runtime.engines.runner import EngineRunner
from trtllm_export.runtime.text.prompts import Prompt

_log = logging.getLogger(__name__)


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
        self.model_dir = local_output(normalised_path("out", model_dir), "model_dir")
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
        enable_multi_block_mode: bool = False,  # where the first releases had the constructor's multi_block_mode
        **arguments: Any,
    ) -> None:
        """Convert, verify and build. Only an earlier export is ever replaced, and only by a complete one."""
        options = translate(arguments)
        if load_model and not has_paged_runtime(options["flags"]):
            name = "remove_input_padding" if arguments.get("remove_input_padding") is False else "paged_kv_cache"
            raise refusal(name, False, f"{NEEDS_PAGING}. Leave it out, or pass load_model=False to build only.")
        adapters = [self.model_dir / "adapters" / str(number) for number in range(len(self.lora_ckpt_list))]
        for source, adapter in zip(self.lora_ckpt_list, adapters, strict=True):
            convert(source, adapter, format="hf", overwrite=True)
        self.unload_engine()
        if enable_multi_block_mode:
            self._runner_options["multi_block_mode"] = True
        result = export(
            nemo_checkpoint_path,
            self.model_dir,
            format="trtllm",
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
                raise refusal(name, value, "It is an option of an engine, and this builds none. Use export.")
        options = translate(arguments)
        del options["flags"]
        options["format"] = "trtllm"  # whatever model_dir is named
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
        arguments = in_last_spelling(arguments)
        max_output_len = arguments.pop("max_output_len", max_output_len)  # passed as max_output_token
        for name, value in arguments.items():
            if value not in (None, False):
                raise refusal(name, value, "forward returns text alone. For more, use `serve` or `triton`.")
        if isinstance(input_texts, str):
            raise refusal("input_texts", input_texts, "Expected a list of texts.")
        if lora_uids and len(lora_uids) != len(input_texts):
            raise refusal("lora_uids", lora_uids, f"Expected one for each of the {len(input_texts)} texts.")
        if not all(re.fullmatch(r"-?\d+", str(uid)) for uid in lora_uids or ()):
            raise refusal("lora_uids", lora_uids, 'Expected places in lora_ckpt_list, such as "0", or "-1" for none.')
        runner = self._runner or self._load()
        adapters = [int(uid) if int(uid) >= 0 else None for uid in lora_uids or ["-1"] * len(input_texts)]
        if set(adapters) - {None} and not runner.engine.adapters:
            raise refusal("lora_uids", lora_uids, "The engine has no adapter. Export it with lora_ckpt_list.")
        is_greedy = top_k == 1 or not (top_k or top_p)
        settings = {
            "temperature": 0.0 if is_greedy else temperature,
            "top_k": top_k or 0,
            "top_p": top_p or 1.0,
            "repetition_penalty": repetition_penalty,
            "max_new_tokens": max_output_len,
        }
        check_settings(settings | {"seed": random_seed})
        sampling = Sampling.resolve(settings, is_greedy, {}, str(self.engine_dir))

        from trtllm_export.generation.decoding import complete_on_engine, open_decoder  # it imports torch

        decoder, stops = open_decoder(self.engine_dir, {}, None, "cpu"), list(stop_words_list or ())
        sequences = [
            decoder.sequence(Prompt(text, origin=f"text {number}"), False, None, sampling, random_seed, stops)
            for number, text in enumerate(input_texts, 1)
        ]
        for sequence in sequences:  # `generate` cuts a text short with a note, for which there is no place here
            runner.engine.check_request(len(sequence.ids), sequence.wanted)
        request: dict[str, Any] = {"no_repeat_ngram_size": no_repeat_ngram_size} if no_repeat_ngram_size else {}
        for name, words in (("stop_words_list", stop_words_list), ("bad_words_list", bad_words_list)):
            if words and decoder.codec:
                request[name] = [[decoder.codec.encode(word, special_tokens=False) for word in words]]
        for sequence, adapter in zip(sequences, adapters, strict=True):
            complete_on_engine(runner, sequence, adapter=adapter, **request)
        return [[sequence.completion().text] for sequence in sequences]

    def unload_engine(self) -> None:
        if self._runner:
            self._runner.close()
            self._runner = None

    def _load(self) -> EngineRunner:
        self._runner = EngineRunner(self.engine_dir, **self._runner_options)
        return self._runner
