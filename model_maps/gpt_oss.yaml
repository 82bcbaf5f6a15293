# Attention sinks, a bias on everything, and clamped experts that are stored stacked and transposed.
gpt_oss:
  when: {norm: rms, positions: rope, gated: true, feed_forward: experts, sinks: true}
  roles:
    attn.sinks:
      {shape: [heads], block: attention, when: {sinks: true}, split: rows, keeps_float32: true,
       mcore: self_attention.core_attention.softmax_offset, hf: self_attn.sinks}
    moe.router: {keeps_float32: true, hf: mlp.router.*}
    moe.gate: {hf: mlp.experts.gate_up_proj}
    moe.up: {hf: mlp.experts.gate_up_proj}
    moe.down: {hf: mlp.experts.down_proj}
  hf:
    layouts: {mlp.experts.gate_up_proj: [alternating, transposed], mlp.experts.down_proj: transposed}
    allows: {activation: quick_gelu, up_offset: 1.0, mlp_bias: true, router_bias: true}
    config:
      architectures: [GptOssForCausalLM]
      model_type: gpt_oss
      attention_bias: $qkv_bias=out_bias
      num_local_experts: $experts
      num_experts_per_tok: $top_k
      swiglu_limit: $stated_clamp
      sliding_window: $window_or_context
      layer_types: $layer_types
      rope_scaling: $stated_rope_scaling
      hidden_act: $drop
    reads: {initial_context_length: $unused}
    aliases: {num_experts: num_local_experts}
    plain: {swiglu_alpha: 1.702}
    harmless: {hidden_act: silu, experts_per_token: $top_k, output_router_logits: false, router_aux_loss_coef: 0.001}
    defaults:
      {vocab_size: 201088, hidden_size: 2880, intermediate_size: 2880, num_hidden_layers: 36, num_attention_heads: 64,
       num_key_value_heads: 8, head_dim: 64, max_position_embeddings: 131072, rms_norm_eps: 1.0e-5, hidden_act: $drop,
       attention_bias: true, num_local_experts: 128, num_experts_per_tok: 4, swiglu_limit: 7.0, sliding_window: 128,
       layer_types: [sliding_attention, full_attention], rope_theta: 150000.0,
       rope_scaling:
         {rope_type: yarn, factor: 32.0, beta_fast: 32.0, beta_slow: 1.0, truncate: false,
          original_max_position_embeddings: 4096}}
