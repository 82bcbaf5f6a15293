"""Run an engine on token ids, through tensorrt_llm's C++ runner."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg
from trtllm_export.runtime.engines.folder import open_engine

NO_TOKEN = -1  # the runner pads its output with the end token, so it needs a number even when there is none


class EngineRunner:
    """`runner_options` go to `ModelRunnerCpp.from_dir`. Use it as a context manager, or call `close`.

    Under mpirun only rank 0 gets a runner. The other ranks compute for it until it closes, and then exit.
    """

    def __init__(self, path: PathArg, **runner_options: Any) -> None:
        self.engine = engine = open_engine(path)
        self.config = engine.config
        with self._upstream("loaded"):
            import tensorrt_llm

            engine.check_version(tensorrt_llm.__version__)
            from tensorrt_llm.runtime import ModelRunnerCpp

            ranks = engine.model.mapping.world_size
            spawns_ranks = ranks != tensorrt_llm.mpi_world_size()
            if engine.encoder_limits:
                if spawns_ranks:
                    raise ExportError(
                        f"{path} is an encoder-decoder engine of {ranks} ranks, which cannot start its own workers",
                        f"Put `mpirun -n {ranks}` before the command.",
                    )
                runner_options = {"is_enc_dec": True, "cross_kv_cache_fraction": 0.5, **runner_options}
            self._runner = ModelRunnerCpp.from_dir(
                str(engine.path),
                rank=tensorrt_llm.mpi_rank(),
                max_attention_window_size=engine.windows,
                is_orchestrator_mode=spawns_ranks,
                **runner_options,
            )
        if not self._runner.session.can_enqueue_requests():
            self.close()  # returns once rank 0 has closed too
            raise SystemExit(0)

    def __enter__(self) -> "EngineRunner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def has_logits(self) -> bool:
        return self.engine.limits.gather_context_logits

    def generate(
        self,
        prompt_ids: Sequence[int],
        max_new_tokens: int,
        *,
        end_ids: Sequence[int] = (),
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int = 0,
        adapter: int | None = 0,
        **request: Any,
    ) -> list[int]:
        """The new tokens, without the one that ended them. For T5 the prompt goes to the encoder.

        Temperature 0 is greedy, and top_k 0 is no limit. `adapter` counts the adapters built into the engine, if it
        has any; None runs the base model. `request` goes to `ModelRunnerCpp.generate`.
        """
        self.engine.check_request(len(prompt_ids), max_new_tokens)
        if temperature:
            request |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "random_seed": seed}
        else:
            request["top_k"] = 1
        if stops := [*([token] for token in end_ids[1:]), *request.pop("stop_words_list", [[]])[0]]:
            request["stop_words_list"] = [stops]
        ids, encoder_ids = ([self._start_token()], prompt_ids) if self.engine.encoder_limits else (prompt_ids, None)
        output = self._run(
            ids,
            encoder_ids,
            adapter,
            max_new_tokens=max_new_tokens,
            end_id=end_ids[0] if end_ids else NO_TOKEN,
            repetition_penalty=repetition_penalty,
            **request,
        )
        tokens: list[int] = output["output_ids"][0][0][len(ids) : int(output["sequence_lengths"][0][0])].tolist()
        return tokens[:-1] if tokens and tokens[-1] in end_ids else tokens

    def logits(
        self, ids: Sequence[int], *, encoder_ids: Sequence[int] | None = None, adapter: int | None = 0
    ) -> NDArray[np.float32]:
        """One row of the vocabulary's size for each of `ids`. For T5 those are the decoder's."""
        if not self.has_logits:
            raise ExportError(
                f"{self.engine.path} returns no logits", "Build it again with `-- --gather_context_logits`."
            )
        if encoder_ids is None:
            self.engine.check_request(len(ids), 1)
        else:
            self.engine.check_request(len(encoder_ids), len(ids))
        output = self._run(ids, encoder_ids, adapter, max_new_tokens=1, end_id=NO_TOKEN, top_k=1)
        logits = output["context_logits"][0][: len(ids), : self.engine.model.vocab_size]  # TP pads the vocabulary
        return np.asarray(logits.float().cpu(), np.float32)

    def close(self) -> None:
        if self._runner is not None:
            with self._upstream("shut down"):
                self._runner.session.shutdown()
            self._runner = None

    def _start_token(self) -> int:
        token = self.engine.model.decoder_start_token_id
        if token is None:
            raise ExportError(f"{self.engine.path} names no decoder_start_token_id", "Add it to decoder/config.json.")
        return token

    def _run(self, ids: Sequence[int], encoder_ids: Sequence[int] | None, adapter: int | None, **request: Any) -> Any:
        import torch  # the runner takes nothing but tensors

        if self._runner is None:
            raise ExportError(f"{self.engine.path} has been closed")
        if self.engine.adapters and adapter is not None:
            if not 0 <= adapter < self.engine.adapters:
                raise ExportError(
                    f"{self.engine.path} has no adapter {adapter}", f"It has {self.engine.adapters}, counted from 0."
                )
            request["lora_uids"] = [str(adapter)]
        if encoder_ids is not None:
            request["encoder_input_ids"] = [torch.tensor(encoder_ids, dtype=torch.int32)]
        with self._upstream("run"):
            batch = [torch.tensor(ids, dtype=torch.int32)]
            return self._runner.generate(batch, return_dict=True, output_sequence_lengths=True, **request)

    @contextmanager
    def _upstream(self, action: str) -> Iterator[None]:
        engine = self.engine
        try:
            with _stdout_to_stderr():
                yield
        except ImportError as error:
            raise ExportError(
                f"{engine.path} is an engine, and tensorrt_llm cannot be imported",
                f"{error}.",
                f"Run this where TensorRT-LLM {engine.version} is installed, or pass the checkpoint instead.",
            ) from error
        except (RuntimeError, AssertionError) as error:
            built = [f"It was built on {engine.record.gpu}, and needs that kind of GPU."] if engine.record else []
            raise ExportError(f"{engine.path} could not be {action}", f"TensorRT-LLM says: {error}", *built) from error


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """tensorrt_llm logs to stdout, from Python and from C++, where it would mix with our results."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
