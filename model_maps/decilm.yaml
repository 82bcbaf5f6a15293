# Llama-Nemotron: a Llama whose layers a search has thinned. Each part has its own size, is one matrix, or is gone.
decilm:
  hints: [decilm, llama_nemotron, nemotronultra, nemotronsuper]
  when: {norm: rms, positions: rope, gated: true, dense: true, mixer: [attention, linear_mixer, null]}
  roles:
    linear_mixer.norm:
      {shape: [hidden], block: linear_mixer, norm: true,
       mcore: [self_attention.layer_norm_*, input_layernorm.*], hf: input_layernorm.*}
    linear_mixer.matrix:
      {shape: [hidden, hidden], block: linear_mixer, split: rows, site: mixer_in,
       mcore: self_attention.*, hf: self_attn.linear_attn.*}
    linear_mlp.norm:
      {shape: [hidden], block: linear_feed_forward, norm: true,
       mcore: [mlp.layer_norm_*, pre_mlp_layernorm.*], hf: post_attention_layernorm.*}
    linear_mlp.matrix:
      {shape: [hidden, hidden], block: linear_feed_forward, split: rows, site: fc, mcore: mlp.*, hf: mlp.linear_mlp.*}
  hf:
    config:
      architectures: [DeciLMForCausalLM]
      model_type: nemotron-nas
      block_configs: $block_configs
      intermediate_size: $drop
      num_key_value_heads: $drop
      head_dim: $drop
    reads: {head_dim: $head_size}
    other_types: [deci]
    plain: {attention_bias: false, mlp_bias: false}
    harmless: {intermediate_size: null, num_key_value_heads: null, pretraining_tp: 1}
