# Qwen 2 and 2.5: Llama with a bias on Q, K and V only.
qwen2:
  when: {norm: rms, positions: rope, gated: true, dense: true, qkv_bias: true, qk_norm: false}
  hf:
    pytorch_backend: true
    config:
      architectures: [Qwen2ForCausalLM]
      model_type: qwen2
      use_sliding_window: false
    harmless: {sliding_window: null, max_window_layers: $layers, layer_types: $layer_types}
    defaults: {max_position_embeddings: 32768, num_key_value_heads: 32}
  trtllm:
    config:
      architecture: Qwen2ForCausalLM
      qwen_type: qwen2
      seq_length: $context
      attn_bias: $qkv_bias

# No biases; each head of Q and K is normalised.
qwen3:
  extends: qwen2
  when: {qkv_bias: false, qk_norm: true}
  hf:
    config:
      architectures: [Qwen3ForCausalLM]
      model_type: qwen3
      attention_bias: false
    defaults: {head_dim: 128}
  trtllm:
    config: {architecture: Qwen3ForCausalLM, qwen_type: qwen3}

# Every layer has experts.
qwen3_moe:
  extends: qwen3
  when: {dense: false, activation: silu}
  hf:
    config:
      architectures: [Qwen3MoeForCausalLM]
      model_type: qwen3_moe
      intermediate_size: $drop
      moe_intermediate_size: $ffn
      num_experts: $experts
      num_experts_per_tok: $top_k
      norm_topk_prob: $renormalised
      decoder_sparse_step: 1
      mlp_only_layers: []
    harmless: {intermediate_size: $ffn, layer_types: $drop, output_router_logits: false, router_aux_loss_coef: 0.001}
    defaults: {head_dim: $drop, num_key_value_heads: 4, num_experts_per_tok: 8, norm_topk_prob: false}
  trtllm:
    layouts: {mlp.fc.*: reversed}
    config:
      architecture: Qwen3MoeForCausalLM
      qwen_type: qwen3_moe
      hidden_act: swiglu
      moe: $trtllm_moe
      moe_intermediate_size: $ffn
