"""What a checkpoint's config says of its quantisation, in TensorRT-LLM's terms. Importing this costs nothing."""

from __future__ import annotations

from fnmatch import fnmatchcase

from msgspec import Struct


class Quantization(Struct, frozen=True):
    quant_algo: str | None = None
    kv_cache_quant_algo: str | None = None
    exclude_modules: list[str] | None = None
    group_size: int | None = None
    quantized_layers: dict[str, Quantization] = {}  # by module, for MIXED_PRECISION

    def __post_init__(self) -> None:
        if self.group_size is not None and self.group_size < 0:
            raise ValueError("group_size is negative")

    def __str__(self) -> str:
        parts = sorted({str(layer) for layer in self.quantized_layers.values()})
        cache = self.kv_cache_quant_algo and f"{self.kv_cache_quant_algo} KV cache"
        return " with ".join(filter(None, [" and ".join(parts) or self.quant_algo, cache]))

    def of(self, module: str) -> Quantization:
        if self.quantized_layers:  # which lists a layer's experts once
            listed = (
                self.quantized_layers.get(name) for name in (module, module.partition(".experts")[0] + ".experts")
            )
            return next(filter(None, listed), Quantization())
        patterns = ["lm_head"] if self.exclude_modules is None else self.exclude_modules
        excluded = any(fnmatchcase(module, name) or fnmatchcase(module, f"{name}.*") for name in patterns)
        return Quantization() if excluded else self
