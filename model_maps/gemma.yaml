# The embedding is scaled at the input, and Hugging Face stores each norm's weight minus one.
gemma:
  when: {norm: rms, positions: rope, gated: true, dense: true, scaled_embedding: true, post_norms: false}
  nemo: true
  hf:
    zero_centered: true
    config:
      architectures: [GemmaForCausalLM]
      model_type: gemma
      hidden_act: $gemma_activation
      attention_bias: $qkv_bias=out_bias
    plain: {use_bidirectional_attention: false}
    harmless: {hidden_activation: null}
    defaults:
      {vocab_size: 256000, hidden_size: 3072, intermediate_size: 24576, num_hidden_layers: 28, num_attention_heads: 16,
       num_key_value_heads: 16, head_dim: 256, max_position_embeddings: 8192, hidden_act: gelu_pytorch_tanh,
       tie_word_embeddings: true}
  trtllm:
    pipeline: untested
    always_parallel_embedding: true
    allows: {scaled_embedding: true}
    config: {architecture: GemmaForCausalLM}

# Four norms to a layer, soft caps, and a window on every other layer.
gemma2:
  extends: gemma
  when: {post_norms: true, qk_norm: false}
  nemo: true
  roles:
    attn.post_norm:
      {shape: [hidden], block: attention, norm: true, mcore: self_attention.linear_proj.post_layernorm.*,
       hf: post_attention_layernorm.*, trtllm: post_layernorm.*}
    mlp.norm: {hf: pre_feedforward_layernorm.*, trtllm: pre_feedforward_layernorm.*}
    mlp.post_norm:
      {shape: [hidden], block: mlp, norm: true, mcore: mlp.linear_fc2.post_layernorm.*,
       hf: post_feedforward_layernorm.*, trtllm: post_feedforward_layernorm.*}
  hf:
    config:
      architectures: [Gemma2ForCausalLM]
      model_type: gemma2
      hidden_act: $drop
      hidden_activation: $hf_activation
      query_pre_attn_scalar: $score_divisor
      attn_logit_softcapping: $score_cap
      final_logit_softcapping: $logit_cap
      sliding_window: $window_or_context
      layer_types: $layer_types
    harmless: {hidden_activation: $drop}
    defaults:
      {hidden_size: 2304, intermediate_size: 9216, num_hidden_layers: 26, num_attention_heads: 8,
       num_key_value_heads: 4, hidden_act: $drop, hidden_activation: gelu_pytorch_tanh, query_pre_attn_scalar: 256,
       attn_logit_softcapping: 50.0, final_logit_softcapping: 30.0, sliding_window: 4096,
       layer_types: [sliding_attention, full_attention]}
  trtllm:
    allows: {post_norms: true}
    config:
      architecture: Gemma2ForCausalLM
      query_pre_attn_scalar: $score_divisor
      attn_logit_softcapping: $score_cap
      final_logit_softcapping: $logit_cap

# Text only. Q and K are normalised, and windowed layers have a RoPE base of their own.
gemma3:
  extends: gemma2
  when: {qk_norm: true}
  nemo: true
  hf:
    config:
      architectures: [Gemma3ForCausalLM]
      model_type: gemma3_text
      rope_local_base_freq: $windowed_rope_base
      attn_logit_softcapping: $drop
    plain: {attn_logit_softcapping: null}  # the class takes it, and does not apply it
    reads: {sliding_window_pattern: $window_period}
    harmless: {sliding_window_pattern: $window_period, _sliding_window_pattern: $window_period}
    defaults:
      {vocab_size: 262208, rope_theta: 1000000.0, rope_local_base_freq: 10000.0, sliding_window_pattern: 6,
       max_position_embeddings: 131072, attn_logit_softcapping: $drop, final_logit_softcapping: $drop,
       layer_types: $drop}
  trtllm:
    allows: {qk_norm: true}
    config:
      architecture: Gemma3ForCausalLM
      rope_local_base_freq: $windowed_rope_base
      sliding_window: $window_or_context
      sliding_window_pattern: $window_period  # 0.20's spelling
      _sliding_window_pattern: $window_period
      attn_logit_softcapping: $drop
