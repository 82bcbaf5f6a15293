# The embedding is scaled at the input, and Hugging Face stores each norm's weight minus one.
gemma:
  when: {norm: rms, positions: rope, gated: true, dense: true, scaled_embedding: true, post_norms: false}
  hf:
    zero_centered: true
    config:
      architectures: [GemmaForCausalLM]
      model_type: gemma
      attention_bias: false
    defaults:
      {tie_word_embeddings: true, head_dim: 256, num_key_value_heads: 16, max_position_embeddings: 8192,
       hidden_act: gelu_pytorch_tanh}
  trtllm:
    pipeline: untested
    always_parallel_embedding: true
    config: {architecture: GemmaForCausalLM}

# Four norms to a layer, soft caps, and a window on every other layer.
gemma2:
  extends: gemma
  when: {post_norms: true, qk_norm: false}
  roles:
    attn.post_norm:
      {shape: [hidden], norm: true, mcore: self_attention.linear_proj.post_layernorm.*,
       hf: post_attention_layernorm.*, trtllm: post_layernorm.*}
    mlp.norm: {hf: pre_feedforward_layernorm.*, trtllm: pre_feedforward_layernorm.*}
    mlp.post_norm:
      {shape: [hidden], norm: true, mcore: mlp.linear_fc2.post_layernorm.*,
       hf: post_feedforward_layernorm.*, trtllm: post_feedforward_layernorm.*}
  hf:
    allows: {global_every: 2}
    config:
      architectures: [Gemma2ForCausalLM]
      model_type: gemma2
      hidden_act: $drop
      hidden_activation: $hf_activation
      query_pre_attn_scalar: $score_divisor
      attn_logit_softcapping: $score_cap
      final_logit_softcapping: $logit_cap
      sliding_window: $window
      layer_types: $layer_types
    defaults:
      {hidden_activation: gelu_pytorch_tanh, num_key_value_heads: 4, query_pre_attn_scalar: 256,
       sliding_window: 4096, attn_logit_softcapping: 50.0, final_logit_softcapping: 30.0}
  trtllm:
    config:
      architecture: Gemma2ForCausalLM
      query_pre_attn_scalar: $score_divisor
      attn_logit_softcapping: $score_cap
      final_logit_softcapping: $logit_cap

# Text only. Q and K are normalised, and windowed layers have a RoPE base of their own.
gemma3:
  extends: gemma2
  when: {qk_norm: true}
  hf:
    pytorch_backend: true
    allows: {global_every: $drop}
    config:
      architectures: [Gemma3ForCausalLM]
      model_type: gemma3_text
      rope_local_base_freq: $local_rope_base
      sliding_window_pattern: $global_every
      attn_logit_softcapping: null
      use_bidirectional_attention: false
    defaults:
      {rope_theta: 1000000.0, rope_local_base_freq: 10000.0, sliding_window_pattern: 6,
       max_position_embeddings: 131072, attn_logit_softcapping: null, final_logit_softcapping: null}
  trtllm:
    config:
      architecture: Gemma3ForCausalLM
      rope_local_base_freq: $local_rope_base
      sliding_window: $window
      sliding_window_pattern: $global_every  # 0.20's spelling
      _sliding_window_pattern: $global_every
      attn_logit_softcapping: $drop
