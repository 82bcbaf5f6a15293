"""The schema of a mapping table. docs/model-maps.md explains it with an example."""

from typing import Any, Literal

from msgspec import Struct

Names = str | list[str] | None  # a source may use any of them; a target gets the first
Facts = dict[str, Any]  # a field or property of ModelSpec: its value, or a list of the values allowed
Split = Literal["rows", "columns", "kv_heads", "vocabulary", "table"]
Site = Literal["qkv", "dense", "fc", "proj"]
Layout = Literal["in_order", "reversed", "by_kv_head", "by_head_if_normed", "transposed"]


class Role(Struct, frozen=True, forbid_unknown_fields=True):
    """One weight of the model, with its bias, and its name in each format."""

    shape: list[str]
    at: Literal["start", "layer", "expert", "end"] = "layer"
    when: Facts = {}
    bias: str | None = None  # the fact that gives it one
    split: Split | None = None  # None: every rank has a copy
    site: Site | None = None  # linears of one site share their input, and so their FP8 scales
    norm: bool = False
    times_layer: str | None = None  # the fact that has it multiplied by its layer's number
    mcore: Names = None
    legacy: Names = None
    hf: Names = None
    trtllm: Names = None


class Naming(Struct, frozen=True, forbid_unknown_fields=True):
    """How one format stores the roles."""

    layer: str  # the prefix of a layer's names
    layouts: dict[str, Layout] = {}  # by name; roles that share a name are otherwise fused in the table's order
    ignore: dict[str, str] = {}  # a pattern of names: why they are not needed
    optional_prefix: str = ""
    zero_centered: bool = False  # a norm stores its weight minus one


class Target(Naming, frozen=True, forbid_unknown_fields=True):
    """A format whose config the table describes as well."""

    config: dict[str, Any] = {}  # literals, and $names of what the spec supplies
    allows: Facts = {}  # what the format's class can compute without being told
    harmless: dict[str, Any] = {}  # hf: keys that loaders expect, and that do not bear on the mathematics
    defaults: dict[str, Any] = {}  # hf: what transformers assumes for an absent key
    pytorch_backend: bool = False  # hf: TensorRT-LLM 1.3 has the class
    pipeline: Literal["yes", "untested", "even", "no"] = "yes"  # trtllm
    always_parallel_embedding: bool = False  # trtllm
    float32: list[str] = []  # trtllm: roles that stay in float32


class Architecture(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    family: str
    when: Facts
    roles: dict[str, Role]
    mcore: Naming | None = None
    legacy: Naming | None = None
    hf: Target | None = None
    trtllm: Target | None = None
    hints: list[str] = []  # NeMo module names that break a tie between architectures of equal mathematics

    def naming(self, format: str) -> Naming | None:
        naming: Naming | None = getattr(self, format)
        return naming

    def target(self, format: str) -> Target | None:
        return self.hf if format == "hf" else self.trtllm
