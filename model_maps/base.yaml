# What decoders have in common. Every family extends this and states only what differs; see docs/model-maps.md.
# In a name, * is `weight` or `bias`. Roles that share a name are fused in one tensor.
decoder:
  when: {stack: causal, mixer: attention}

  roles:
    embedding:
      {shape: [vocab, hidden], at: start, split: table,
       mcore: embedding.word_embeddings.*, legacy: language_model.embedding.word_embeddings.*,
       hf: model.embed_tokens.*, trtllm: transformer.vocab_embedding.*}
    positions:
      {shape: [context, hidden], at: start, split: table, when: {positions: learned},
       mcore: embedding.position_embeddings.*, legacy: language_model.embedding.position_embeddings.*,
       trtllm: transformer.position_embedding.*}

    attn.norm:
      {shape: [hidden], block: attention, norm: true, bias: norm_bias,
       mcore: [self_attention.linear_qkv.layer_norm_*, input_layernorm.*], legacy: input_layernorm.*,
       hf: input_layernorm.*, trtllm: input_layernorm.*}
    attn.q:
      {shape: [q_size, hidden], block: attention, split: rows, bias: qkv_bias, site: qkv,
       mcore: self_attention.linear_qkv.*, legacy: self_attention.query_key_value.*,
       hf: self_attn.q_proj.*, trtllm: attention.qkv.*}
    attn.gate:
      {shape: [q_size, hidden], block: attention, split: rows, bias: qkv_bias, site: qkv, when: {output_gate: true},
       mcore: self_attention.linear_qkv.*, hf: self_attn.q_proj.*}
    attn.k:
      {shape: [kv_size, hidden], block: attention, split: kv_heads, bias: qkv_bias, site: qkv,
       mcore: self_attention.linear_qkv.*, legacy: self_attention.query_key_value.*,
       hf: self_attn.k_proj.*, trtllm: attention.qkv.*}
    attn.v:
      {shape: [kv_size, hidden], block: attention, split: kv_heads, bias: qkv_bias, site: qkv,
       mcore: self_attention.linear_qkv.*, legacy: self_attention.query_key_value.*,
       hf: self_attn.v_proj.*, trtllm: attention.qkv.*}
    attn.q_norm:
      {shape: [head_size], block: attention, norm: true, bias: norm_bias, when: {qk_norm: true},
       mcore: self_attention.q_layernorm.*, hf: self_attn.q_norm.*, trtllm: attention.q_layernorm.*}
    attn.k_norm:
      {shape: [head_size], block: attention, norm: true, bias: norm_bias, when: {qk_norm: true},
       mcore: self_attention.k_layernorm.*, hf: self_attn.k_norm.*, trtllm: attention.k_layernorm.*}
    attn.out:
      {shape: [hidden, q_size], block: attention, split: columns, bias: out_bias, site: dense,
       mcore: self_attention.linear_proj.*, legacy: self_attention.dense.*,
       hf: self_attn.o_proj.*, trtllm: attention.dense.*}

    mlp.norm:
      {shape: [hidden], block: [mlp, experts], norm: true, bias: norm_bias,
       mcore: [mlp.linear_fc1.layer_norm_*, pre_mlp_layernorm.*], legacy: post_attention_layernorm.*,
       hf: post_attention_layernorm.*, trtllm: post_layernorm.*}
    mlp.gate:  # the branch that passes through the activation: the only one, if the MLP is not gated
      {shape: [ffn, hidden], split: rows, bias: mlp_bias, site: fc, block: mlp,
       mcore: mlp.linear_fc1.*, legacy: mlp.dense_h_to_4h.*, hf: mlp.gate_proj.*, trtllm: mlp.fc.*}
    mlp.up:  # TensorRT-LLM calls this one the gate
      {shape: [ffn, hidden], split: rows, bias: mlp_bias, site: fc, block: mlp, when: {gated: true},
       mcore: mlp.linear_fc1.*, legacy: [mlp.dense_h_to_4h_2.*, mlp.dense_h_to_4h.*],
       hf: mlp.up_proj.*, trtllm: mlp.gate.*}
    mlp.down:
      {shape: [hidden, ffn], split: columns, bias: mlp_bias, site: proj, block: mlp,
       mcore: mlp.linear_fc2.*, legacy: mlp.dense_4h_to_h.*, hf: mlp.down_proj.*, trtllm: mlp.proj.*}

    # A name without {expert} stacks the experts along a first axis.
    moe.router:
      {shape: [experts, hidden], block: experts, bias: router_bias,
       mcore: mlp.router.*, hf: mlp.gate.*, trtllm: mlp.router.*}
    moe.choice_bias:
      {shape: [experts], block: experts, when: {choice_bias: true}, keeps_float32: true,
       mcore: mlp.router.expert_bias, hf: mlp.gate.e_score_correction_bias}
    moe.gate:
      {shape: [ffn, hidden], at: expert, block: experts, split: rows, bias: mlp_bias, site: fc,
       mcore: "mlp.experts.{expert}.linear_fc1.*",
       hf: ["mlp.experts.{expert}.gate_proj.*", mlp.experts.gate_up_proj], trtllm: mlp.fc.*}
    moe.up:
      {shape: [ffn, hidden], at: expert, block: experts, split: rows, bias: mlp_bias, site: fc, when: {gated: true},
       mcore: "mlp.experts.{expert}.linear_fc1.*",
       hf: ["mlp.experts.{expert}.up_proj.*", mlp.experts.gate_up_proj], trtllm: mlp.fc.*}
    moe.down:
      {shape: [hidden, ffn], at: expert, block: experts, split: columns, bias: mlp_bias, site: proj,
       mcore: "mlp.experts.{expert}.linear_fc2.*",
       hf: ["mlp.experts.{expert}.down_proj.*", mlp.experts.down_proj], trtllm: mlp.proj.*}
    shared.gate:
      {shape: [shared_ffn, hidden], block: experts, split: rows, bias: mlp_bias, site: shared_fc,
       mcore: mlp.shared_experts.linear_fc1.*, hf: mlp.shared_experts.gate_proj.*}
    shared.up:
      {shape: [shared_ffn, hidden], block: experts, split: rows, bias: mlp_bias, site: shared_fc, when: {gated: true},
       mcore: mlp.shared_experts.linear_fc1.*, hf: mlp.shared_experts.up_proj.*}
    shared.down:
      {shape: [hidden, shared_ffn], block: experts, split: columns, bias: mlp_bias, site: shared_proj,
       mcore: mlp.shared_experts.linear_fc2.*, hf: mlp.shared_experts.down_proj.*}
    shared.switch:
      {shape: [1, hidden], block: experts, when: {shared_gate: true},
       mcore: mlp.shared_experts.gate_weight, hf: mlp.shared_expert_gate.*}

    final_norm:
      {shape: [hidden], at: end, norm: true, bias: norm_bias,
       mcore: decoder.final_layernorm.*, legacy: language_model.encoder.final_layernorm.*,
       hf: model.norm.*, trtllm: transformer.ln_f.*}
    head:
      {shape: [vocab, hidden], at: end, split: vocabulary, bias: head_bias,
       mcore: output_layer.*, legacy: language_model.output_layer.*, hf: lm_head.*, trtllm: lm_head.*}

    # A prediction (MTP) module has these around its layers. It is kept where `hf` has a `predictor_layer`.
    predictor.embedding_norm: {shape: [hidden], at: predictor_start, norm: true, mcore: enorm.*, hf: enorm.*}
    predictor.hidden_norm: {shape: [hidden], at: predictor_start, norm: true, mcore: hnorm.*, hf: hnorm.*}
    predictor.mix: {shape: [hidden, 2*hidden], at: predictor_start, mcore: eh_proj.*, hf: eh_proj.*}
    predictor.norm: {shape: [hidden], at: predictor_end, norm: true, mcore: final_layernorm.*, hf: final_layernorm.*}

  mcore:
    layer: decoder.layers.{layer}.
    predictor_layer: mtp.layers.{index}.
    layouts: {self_attention.linear_qkv.*: by_kv_head}
    ignore:
      "*rotary_pos_emb.inv_freq": recomputed from the config, since the stored copy is rounded
      mtp.*: layers for multi-token prediction, which do not change the logits

  legacy:
    layer: language_model.encoder.layers.{layer}.
    layouts: {self_attention.query_key_value.*: by_kv_head}
    ignore:
      "*rotary_pos_emb.inv_freq": recomputed from the config, since the stored copy is rounded
      word_embeddings.weight: the last pipeline stage's copy of the embedding

  hf:
    layer: model.layers.{layer}.
    optional_prefix: model.
    ignore:
      "*rotary_emb.inv_freq": recomputed from the config, since the stored copy is rounded
    config:
      hidden_size: $hidden
      intermediate_size: $ffn
      num_hidden_layers: $layers
      num_attention_heads: $heads
      num_key_value_heads: $kv_heads
      head_dim: $head_size
      vocab_size: $vocab
      max_position_embeddings: $context
      hidden_act: $hf_activation
      rms_norm_eps: $norm_eps
      rope_theta: $rope_base
      rope_scaling: $hf_rope_scaling
      tie_word_embeddings: $tied
    reads: {original_max_position_embeddings: $original_context}
    harmless: {attention_dropout: 0.0, initializer_range: 0.02, use_cache: true}
    defaults: {rms_norm_eps: 1.0e-6, hidden_act: silu}

  trtllm:
    layer: transformer.layers.{layer}.
    layouts: {attention.qkv.*: by_head_if_normed}
    ignore: {"*embed_positions*": recomputed from the config, "*rotary_inv_freq*": recomputed from the config}
    defaults: {hidden_act: gelu, position_embedding_type: learned_absolute}
    float32: [moe.router]
    allows: {tied: [false, true]}  # the head is always written
    config:
      hidden_size: $hidden
      intermediate_size: $ffn
      num_hidden_layers: $layers
      num_attention_heads: $heads
      num_key_value_heads: $kv_heads
      head_size: $head_size
      vocab_size: $vocab
      max_position_embeddings: $context
      hidden_act: $trtllm_activation
      norm_epsilon: $norm_eps
      position_embedding_type: $trtllm_positions
      rotary_base: $rope_base
      rotary_scaling: $trtllm_rope_scaling
      max_attention_window: $trtllm_windows
