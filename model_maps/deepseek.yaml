# GLM-4.5: DeepSeek's routing, shared expert and prediction layer, with ordinary attention.
glm4_moe:
  when: {norm: rms, positions: rope, gated: true, scoring: sigmoid, choice_bias: true}
  roles:
    moe.router: {keeps_float32: true}
    predictor.embedding:
      {shape: [vocab, hidden], at: predictor_start, split: table, copy_of: embedding, hf: embed_tokens.*}
    predictor.norm: {hf: shared_head.norm.*}
    predictor.head:
      {shape: [vocab, hidden], at: predictor_end, split: vocabulary, copy_of: head, hf: shared_head.head.*}
  hf:
    predictor_layer: model.layers.{layer}.
    config:
      architectures: [Glm4MoeForCausalLM]
      model_type: glm4_moe
      attention_bias: $qkv_bias
      use_qk_norm: $qk_norm
      partial_rotary_factor: $rope_share
      intermediate_size: $mlp.ffn
      moe_intermediate_size: $experts.ffn
      first_k_dense_replace: $leading_dense_layers
      n_routed_experts: $experts
      n_shared_experts: $shared_experts
      num_experts_per_tok: $top_k
      norm_topk_prob: $renormalised
      routed_scaling_factor: $route_scale
      n_group: $groups
      topk_group: $top_groups
    aliases: {num_local_experts: n_routed_experts, num_mtp_layers: num_nextn_predict_layers}
    harmless: {num_nextn_predict_layers: $predictors, output_router_logits: false}
    defaults:
      {vocab_size: 151552, hidden_size: 4096, intermediate_size: 10944, num_hidden_layers: 46, num_attention_heads: 96,
       num_key_value_heads: 8, max_position_embeddings: 131072, rms_norm_eps: 1.0e-5, partial_rotary_factor: 0.5,
       moe_intermediate_size: 1408, first_k_dense_replace: 1, n_routed_experts: 128, n_shared_experts: 1,
       num_experts_per_tok: 8, norm_topk_prob: true}

# DeepSeek-V3, R1 and Kimi K2.
deepseek_v3:
  extends: glm4_moe
  when: {mixer: latent_attention, scoring: $drop, choice_bias: $drop}
  roles:
    attn.norm: {block: latent_attention}
    latent.q:
      {shape: [q_size, hidden], block: latent_attention, when: {q_rank: null}, split: rows, site: qkv,
       mcore: self_attention.linear_q_proj.*, hf: self_attn.q_proj.*}
    latent.q_down:
      {shape: [q_rank, hidden], block: latent_attention, site: qkv,
       mcore: self_attention.linear_q_down_proj.*, hf: self_attn.q_a_proj.*}
    latent.q_norm:
      {shape: [q_rank], block: latent_attention, norm: true,
       mcore: [self_attention.linear_q_up_proj.layer_norm_*, self_attention.q_layernorm.*],
       hf: self_attn.q_a_layernorm.*}
    latent.q_up:
      {shape: [q_size, q_rank], block: latent_attention, split: rows, site: q_up,
       mcore: self_attention.linear_q_up_proj.*, hf: self_attn.q_b_proj.*}
    latent.kv_down:
      {shape: [cached_size, hidden], block: latent_attention, site: qkv,
       mcore: self_attention.linear_kv_down_proj.*, hf: self_attn.kv_a_proj_with_mqa.*}
    latent.kv_norm:
      {shape: [kv_rank], block: latent_attention, norm: true,
       mcore: [self_attention.linear_kv_up_proj.layer_norm_*, self_attention.kv_layernorm.*],
       hf: self_attn.kv_a_layernorm.*}
    latent.kv_up:
      {shape: [expanded_kv_size, kv_rank], block: latent_attention, split: rows, site: kv_up,
       mcore: self_attention.linear_kv_up_proj.*, hf: self_attn.kv_b_proj.*}
    latent.out:
      {shape: [hidden, heads*value_size], block: latent_attention, split: columns, site: dense,
       mcore: self_attention.linear_proj.*, hf: self_attn.o_proj.*}
  hf:
    other_types: [kimi_k2]
    # transformers fixes the first epsilon. Other loaders take rms_norm_eps, and Kimi K2.5's is the second.
    allows: {latent_eps: [1.0e-6, 1.0e-5], scoring: sigmoid, choice_bias: true}
    config:
      architectures: [DeepseekV3ForCausalLM]
      model_type: deepseek_v3
      q_lora_rank: $q_rank
      kv_lora_rank: $kv_rank
      qk_nope_head_dim: $nope_size
      qk_rope_head_dim: $rotated_size
      v_head_dim: $value_size
      num_key_value_heads: $latent_kv_heads
      rope_interleave: $rope_interleaved
      rope_scaling: $latent_rope_scaling
      head_dim: $drop
      attention_bias: $drop
      use_qk_norm: $drop
      partial_rotary_factor: $drop
    reads: {ep_size: $unused, seq_aux: $unused, aux_loss_alpha: $unused}
    plain: {attention_bias: false, scoring_func: sigmoid, topk_method: noaux_tc, moe_layer_freq: 1}
    harmless: {head_dim: $rotated_size, qk_head_dim: $query_head_size, pretraining_tp: 1}
    defaults:
      {vocab_size: 129280, hidden_size: 7168, intermediate_size: 18432, num_hidden_layers: 61, num_attention_heads: 128,
       num_key_value_heads: 128, max_position_embeddings: 4096, rms_norm_eps: 1.0e-6, partial_rotary_factor: $drop,
       moe_intermediate_size: 2048, first_k_dense_replace: 3, n_routed_experts: 256, routed_scaling_factor: 2.5,
       n_group: 8, topk_group: 4, q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64,
       v_head_dim: 128, rope_interleave: true}
