# In the spellings of 0.1.0. Do not bring it up to date: it shows that such a file still opens.
version: 1

old_granite:  # the example in 0.1.0's manual
  extends: llama
  when: {score_scalar: 4}
  hf:
    pytorch_backend: false
    config:
      architectures: [GraniteForCausalLM]
      model_type: granite
      attention_multiplier: 0.5
      embedding_multiplier: 1.0
      residual_multiplier: 1.0
      logits_scaling: 1.0
  trtllm: null

old_mistral:
  extends: llama
  hints: [mistral]
  hf:
    pytorch_backend: true
    config:
      {architectures: [MistralForCausalLM], model_type: mistral, sliding_window: $window, attention_bias: $drop,
       mlp_bias: $drop}
  trtllm:
    config: {architecture: MistralForCausalLM, runtime_defaults: $trtllm_windows}

old_gemma2:
  extends: gemma2
  hf:
    allows: {global_every: 2}
    config: {sliding_window: $window, attention_bias: false}

old_gemma3:
  extends: gemma3
  hf:
    config: {rope_local_base_freq: $local_rope_base, sliding_window_pattern: $global_every}
  trtllm:
    config: {rope_local_base_freq: $local_rope_base, sliding_window_pattern: $global_every}

old_stablelm:  # names a Hugging Face class, and says nothing of the other targets
  extends: gpt
  when: {positions: rope, gated: true}
  hf:
    layer: model.layers.{layer}.
    optional_prefix: model.
    config:
      {architectures: [StableLmForCausalLM], model_type: stablelm, hidden_size: $hidden, intermediate_size: $ffn,
       num_hidden_layers: $layers, num_attention_heads: $heads, num_key_value_heads: $kv_heads, vocab_size: $vocab,
       max_position_embeddings: $context, hidden_act: $hf_activation, rope_theta: $rope_base, layer_norm_eps: $norm_eps,
       tie_word_embeddings: $tied, partial_rotary_factor: $rope_share, use_qkv_bias: $qkv_bias, qk_layernorm: false}
