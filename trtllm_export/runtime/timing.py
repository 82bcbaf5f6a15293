"""Timing token generation in torch, with no tokenizer or sampling in the way."""

import time

from trtllm_export.base.errors import needs_extra
from trtllm_export.base.options import DtypeName, PathArg


class Timer:
    def __init__(self, model: PathArg, device: str = "cpu", dtype: DtypeName | None = None) -> None:
        with needs_extra("runtime", "running a checkpoint"):
            from trtllm_export.runtime.opening import open_model
            from trtllm_export.runtime.tensors import find_device

        self._backend = open_model(model, {}, dtype).backend
        self._device, self._dtype = find_device(device), dtype
        self.vocab, self.context, _ = self._backend.sizes()

    def load(self) -> None:
        """Apart from opening, so that the memory of the weights can be told from that of the imports."""
        self._runner = self._backend.runner(self._device, self._dtype)

    def token_times(self, prompt_ids: list[list[int]], new_tokens: int) -> list[float]:
        """Seconds from the start until each step's greedy tokens, for the prompts as one batch. Nothing ends early."""
        import torch

        started, times = time.perf_counter(), []
        with torch.inference_mode():
            logits, advance = self._runner.start(prompt_ids)
            while True:
                tokens = logits.argmax(-1)
                tokens.tolist()  # waits for the device
                times.append(time.perf_counter() - started)
                if len(times) >= new_tokens:
                    return times
                logits = advance(tokens)
