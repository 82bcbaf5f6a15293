"""Every kind of source. Where a folder would do for two, the first wins."""

from trtllm_export.sources.hf.automodel import Automodel, NemoRL
from trtllm_export.sources.hf.folder import HuggingFace
from trtllm_export.sources.hf.peft_folder import Peft
from trtllm_export.sources.megatron.bridge import Bridge
from trtllm_export.sources.megatron.lightning import Lightning
from trtllm_export.sources.megatron.megatron_lm import MegatronLM
from trtllm_export.sources.megatron.nemo1 import Nemo1
from trtllm_export.sources.megatron.nemo2 import Nemo2
from trtllm_export.sources.source import Source
from trtllm_export.sources.trtllm.source import Trtllm

KINDS: tuple[type[Source], ...] = (
    Nemo1,
    Nemo2,
    NemoRL,
    Automodel,
    MegatronLM,
    Bridge,
    Trtllm,
    HuggingFace,
    Peft,
    Lightning,
)
