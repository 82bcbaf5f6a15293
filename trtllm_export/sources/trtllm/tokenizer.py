"""The tokenizer beside a TensorRT-LLM checkpoint, in any of the ways that NeMo and this package leave it."""

from trtllm_export.sources.hf.folder import HuggingFace
from trtllm_export.sources.megatron.nemo1 import Nemo1
from trtllm_export.sources.megatron.nemo2 import Nemo2
from trtllm_export.sources.tokenizers import NoTokenizer, Tokenizer
from trtllm_export.sources.trtllm.checkpoint import TrtllmCheckpoint
from trtllm_export.storage.documents import read_yaml


def stored_tokenizer(checkpoint: TrtllmCheckpoint) -> Tokenizer:
    root, origin = checkpoint.root, checkpoint.tokenizer_origin
    if origin is None:
        raise NoTokenizer.because(root)
    folder = root.folder(origin) or root
    if origin == "nemo_context":
        return Nemo2(folder).tokenizer(read_yaml(folder.require("model.yaml")))
    if origin == "tokenizer_config.yaml":
        return Nemo1(root).tokenizer({"tokenizer": read_yaml(root.require(origin))})
    return HuggingFace(folder).tokenizer({})
