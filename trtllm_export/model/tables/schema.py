"""The schema of a mapping table. docs/model-maps.md explains it with an example."""

from typing import Any, Literal

from msgspec import Struct

from trtllm_export.model.tables.config_values import is_reference

Names = str | list[str] | None  # a source may use any of them; a target gets the first
Conditions = dict[str, Any]  # for each fact, its value or a list of the values allowed
Split = Literal["rows", "columns", "kv_heads", "vocabulary", "table"]
Layout = Literal[
    "in_order", "reversed", "by_head", "by_kv_head", "by_key_head", "by_head_if_normed", "alternating", "transposed"
]
HF_CLASS_KEYS = ("architectures", "model_type")


class Role(Struct, frozen=True, forbid_unknown_fields=True):
    """One weight of the model, with its bias, and its name in each format."""

    # Each size is a number, a fact, or a product such as 2*ffn; a|b is b unless a is set. A size of 0 leaves it out.
    shape: list[str | int]
    at: Literal["start", "layer", "expert", "end", "predictor_start", "predictor_end"] = "layer"
    block: str | list[str] | None = None  # the kinds of block that have it; None for every layer
    when: Conditions = {}
    bias: str | None = None  # the fact that gives it one
    split: Split | None = None  # None: every rank has a copy
    site: str | None = None  # linears of one site share their input, and so their FP8 scales
    norm: bool = False
    keeps_float32: bool = False  # it steers routing or state, so it is not rounded if the source has it in float32
    copy_of: str | None = None  # the role whose values it takes where a source lacks it
    times_layer: str | None = None  # the fact that has it multiplied by its layer's number
    mcore: Names = None
    legacy: Names = None
    hf: Names = None
    trtllm: Names = None


class Naming(Struct, frozen=True, forbid_unknown_fields=True):
    """How one format stores the roles."""

    layer: str  # the prefix of a layer's names
    predictor_layer: str | None = None  # the same in a prediction module, where {index} counts from the first of them
    layouts: dict[str, Layout | list[Layout]] = {}  # by name; roles that share one are otherwise joined in order
    ignore: dict[str, str] = {}  # a pattern of names: why they are not needed
    optional_prefix: str = ""
    other_prefix: str | None = None  # that some savers write in its place
    zero_centered: bool = False  # a norm stores its weight minus one
    uncentered: list[str] = []  # the norms that do not, even so
    stores_tied_head: bool = False  # a loader would not tie it


class Target(Naming, frozen=True, forbid_unknown_fields=True):
    """A format whose config the table describes as well."""

    config: dict[str, Any] = {}  # $names of what the spec supplies, and literals that the model depends on
    plain: dict[str, Any] = {}  # literals that switch off what the spec lacks, and so concern no other target
    harmless: dict[str, Any] = {}  # keys that loaders expect, whose value in a source does not matter
    reads: dict[str, str] = {}  # further keys that the class reads, as $names
    allows: Conditions = {}  # what the class computes without being told
    defaults: dict[str, Any] = {}  # what the class assumes for an absent key
    aliases: dict[str, str] = {}  # hf: another spelling, and the key that it stands for
    other_types: list[str] = []  # further values of model_type, or of trtllm's architecture, that stand for this class
    pipeline: Literal["yes", "untested", "even", "no"] = "yes"  # trtllm
    always_parallel_embedding: bool = False  # trtllm
    float32: list[str] = []  # roles that stay in float32

    @property
    def meanings(self) -> dict[str, str]:
        """The $name behind each key that the spec is read from."""
        return self.reads | {key: value for key, value in self.config.items() if is_reference(value)}

    @property
    def literals(self) -> dict[str, Any]:
        return {key: value for key, value in self.config.items() if not is_reference(value)}


class Architecture(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    family: str
    when: Conditions
    roles: dict[str, Role]
    mcore: Naming | None = None
    legacy: Naming | None = None
    hf: Target | None = None
    trtllm: Target | None = None
    nemo: bool = False  # it may be written as a .nemo
    hints: list[str] = []  # words in NeMo's class name, which break a tie between equal mathematics
    # By format, the roles of the first table that named the same class. The loader fills it in.
    class_roles: dict[str, dict[str, Role]] = {}

    def naming(self, format: str) -> Naming | None:
        naming: Naming | None = getattr(self, format)
        return naming

    def target(self, format: str) -> Target | None:
        return self.hf if format == "hf" else self.trtllm
