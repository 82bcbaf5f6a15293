# Qwen 2 and 2.5: Llama with a bias on Q, K and V only.
qwen2:
  when: {norm: rms, positions: rope, gated: true, dense: true, qkv_bias: true, qk_norm: false}
  nemo: true
  hf:
    config:
      architectures: [Qwen2ForCausalLM]
      model_type: qwen2
      use_sliding_window: $has_window
      sliding_window: $window
      max_window_layers: $first_windowed_layer
      layer_types: $layer_types
    defaults:
      {vocab_size: 151936, hidden_size: 4096, intermediate_size: 22016, num_hidden_layers: 32, num_attention_heads: 32,
       num_key_value_heads: 32, max_position_embeddings: 32768, use_sliding_window: false, sliding_window: 4096,
       max_window_layers: 28}
  trtllm:
    defaults: {attn_bias: true}
    config:
      architecture: Qwen2ForCausalLM
      qwen_type: qwen2
      seq_length: $context
      attn_bias: $qkv_bias

# Each head of Q and K is normalised. Published models have no biases, and an engine has none on the output.
qwen3:
  extends: qwen2
  when: {qkv_bias: $drop, qk_norm: true}
  nemo: true
  hf:
    config: {architectures: [Qwen3ForCausalLM], model_type: qwen3, attention_bias: $qkv_bias=out_bias}
    defaults: {head_dim: 128}
  trtllm:
    allows: {qk_norm: true}
    config: {architecture: Qwen3ForCausalLM, qwen_type: qwen3}

# transformers lets some layers be dense. An engine gives every layer experts.
qwen3_moe:
  extends: qwen3
  when: {dense: false, activation: silu}
  nemo: true
  hf:
    config:
      architectures: [Qwen3MoeForCausalLM]
      model_type: qwen3_moe
      intermediate_size: $mlp.ffn
      moe_intermediate_size: $experts.ffn
      num_experts: $experts
      num_experts_per_tok: $top_k
      norm_topk_prob: $renormalised
      decoder_sparse_step: $expert_period
      mlp_only_layers: $dense_layers
      max_window_layers: $drop
      layer_types: $drop
    aliases: {num_local_experts: num_experts}
    harmless: {max_window_layers: $first_windowed_layer, output_router_logits: false, router_aux_loss_coef: 0.001}
    defaults:
      {hidden_size: 2048, intermediate_size: 6144, moe_intermediate_size: 768, num_hidden_layers: 24, head_dim: $drop,
       num_key_value_heads: 4, num_experts: 128, num_experts_per_tok: 8, norm_topk_prob: false,
       max_window_layers: $drop}
  trtllm:
    layouts: {mlp.fc.*: reversed}
    config:
      architecture: Qwen3MoeForCausalLM
      qwen_type: qwen3_moe
      hidden_act: swiglu
      moe: $trtllm_moe
      moe_intermediate_size: $ffn
