# Llama 2 to 3.3, and whatever else has RMSNorm, RoPE and a gated MLP.
llama:
  when: {norm: rms, positions: rope, gated: true, dense: true}
  nemo: true
  hf:
    config:
      architectures: [LlamaForCausalLM]
      model_type: llama
      attention_bias: $qkv_bias=out_bias
      mlp_bias: $mlp_bias
    harmless: {pretraining_tp: 1}
    defaults:
      {vocab_size: 32000, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32,
       max_position_embeddings: 2048}
  trtllm:
    config:
      architecture: LlamaForCausalLM
      attn_bias: $qkv_bias=out_bias
      mlp_bias: $mlp_bias

# Llama with a sliding window on every layer.
mistral:
  extends: llama
  hints: [mistral]
  nemo: true
  hf:
    config:
      architectures: [MistralForCausalLM]
      model_type: mistral
      sliding_window: $window
      attention_bias: $drop
      mlp_bias: $drop
    harmless: {pretraining_tp: $drop}
    defaults: {intermediate_size: 14336, num_key_value_heads: 8, sliding_window: 4096, max_position_embeddings: 131072}
  trtllm:
    config: {architecture: MistralForCausalLM}

# Mistral with a window on any of its layers. An engine is told its windows at run time, so Mistral's class serves.
ministral:
  extends: mistral
  hints: [ministral]
  nemo: true
  hf:
    config:
      architectures: [MinistralForCausalLM]
      model_type: ministral
      sliding_window: $window_or_context
      layer_types: $layer_types
  trtllm: {}
