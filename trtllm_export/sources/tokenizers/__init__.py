"""Every kind of tokenizer that a checkpoint may hold, as the files that transformers and TensorRT-LLM load.

Opening one reads its size and special tokens only. The conversion happens in `Tokenizer.files`.
"""

from trtllm_export.sources.tokenizers.folders import open_tokenizer
from trtllm_export.sources.tokenizers.nemo_writer import nemo1_section
from trtllm_export.sources.tokenizers.tokenizer import NoTokenizer, Tokenizer

__all__ = ["NoTokenizer", "Tokenizer", "nemo1_section", "open_tokenizer"]
