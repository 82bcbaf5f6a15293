# With RoPE, NeMo's Baichuan 2 computes Llama, and uses its head as stored. It is exported to the Llama classes: they
# need no remote code, and TensorRT-LLM's own Baichuan class has neither pipeline stages nor LoRA.
baichuan2:
  extends: llama
  hints: [baichuan]
  trtllm: {other_types: [BaichuanForCausalLM]}
