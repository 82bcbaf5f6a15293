# Llama 2 to 3.3, and whatever else has RMSNorm, RoPE and a gated MLP.
llama:
  when: {norm: rms, positions: rope, gated: true, dense: true}
  hf:
    pytorch_backend: true
    config:
      architectures: [LlamaForCausalLM]
      model_type: llama
      attention_bias: $qkv_bias=out_bias
      mlp_bias: $mlp_bias
    harmless: {pretraining_tp: 1}
    defaults: {max_position_embeddings: 2048}
  trtllm:
    config:
      architecture: LlamaForCausalLM
      attn_bias: $qkv_bias=out_bias
      mlp_bias: $mlp_bias

# Llama with a sliding window on every layer.
mistral:
  extends: llama
  hints: [mistral]
  hf:
    config:
      architectures: [MistralForCausalLM]
      model_type: mistral
      sliding_window: $window
      attention_bias: $drop
      mlp_bias: $drop
    defaults: {sliding_window: 4096, num_key_value_heads: 8, max_position_embeddings: 131072}
  trtllm:
    config: {architecture: MistralForCausalLM}
