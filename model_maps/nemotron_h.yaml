# Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention, an MLP or experts. There is no RoPE.
nemotron_h:
  when: {norm: rms, positions: none, mixer: [attention, mamba, null]}
  roles:
    embedding: {hf: [backbone.embeddings.*, backbone.embedding.*]}
    mamba.norm:
      {shape: [hidden], block: mamba, norm: true, mcore: [mixer.in_proj.layer_norm_*, norm.*], hf: norm.*}
    mamba.z:
      {shape: [mamba_heads*mamba_head_size, hidden], block: mamba, split: rows, site: mixer_in,
       mcore: mixer.in_proj.*.z, hf: mixer.in_proj.*}
    mamba.x:
      {shape: [mamba_heads*mamba_head_size, hidden], block: mamba, split: rows, site: mixer_in,
       mcore: mixer.in_proj.*.x, hf: mixer.in_proj.*}
    mamba.B:
      {shape: [mamba_groups*mamba_state, hidden], block: mamba, split: rows, site: mixer_in,
       mcore: mixer.in_proj.*.B, hf: mixer.in_proj.*}
    mamba.C:
      {shape: [mamba_groups*mamba_state, hidden], block: mamba, split: rows, site: mixer_in,
       mcore: mixer.in_proj.*.C, hf: mixer.in_proj.*}
    mamba.dt:
      {shape: [mamba_heads, hidden], block: mamba, split: rows, site: mixer_in,
       mcore: mixer.in_proj.*.dt, hf: mixer.in_proj.*}
    mamba.conv_x:
      {shape: [mamba_heads*mamba_head_size, 1, mamba_kernel], block: mamba, split: rows, bias: mamba_conv_bias,
       mcore: mixer.conv1d.*.x, hf: mixer.conv1d.*}
    mamba.conv_B:
      {shape: [mamba_groups*mamba_state, 1, mamba_kernel], block: mamba, split: rows, bias: mamba_conv_bias,
       mcore: mixer.conv1d.*.B, hf: mixer.conv1d.*}
    mamba.conv_C:
      {shape: [mamba_groups*mamba_state, 1, mamba_kernel], block: mamba, split: rows, bias: mamba_conv_bias,
       mcore: mixer.conv1d.*.C, hf: mixer.conv1d.*}
    mamba.dt_bias:
      {shape: [mamba_heads], block: mamba, split: rows, keeps_float32: true, mcore: mixer.dt_bias, hf: mixer.dt_bias}
    mamba.A_log:
      {shape: [mamba_heads], block: mamba, split: rows, keeps_float32: true, mcore: mixer.A_log, hf: mixer.A_log}
    mamba.D: {shape: [mamba_heads], block: mamba, split: rows, keeps_float32: true, mcore: mixer.D, hf: mixer.D}
    mamba.out_norm:  # never stored less one
      {shape: [mamba_heads*mamba_head_size], block: mamba, split: rows, mcore: mixer.norm.*, hf: mixer.norm.*}
    mamba.out:
      {shape: [hidden, mamba_heads*mamba_head_size], block: mamba, split: columns, site: mixer_out,
       mcore: mixer.out_proj.*, hf: mixer.out_proj.*}

    attn.norm: {hf: norm.*}
    attn.q: {hf: mixer.q_proj.*}
    attn.k: {hf: mixer.k_proj.*}
    attn.v: {hf: mixer.v_proj.*}
    attn.out: {hf: mixer.o_proj.*}
    mlp.norm: {hf: norm.*}
    mlp.gate: {hf: mixer.up_proj.*}
    mlp.down: {hf: mixer.down_proj.*}

    moe.router: {keeps_float32: true, hf: mixer.gate.*}
    moe.choice_bias: {hf: mixer.gate.e_score_correction_bias}
    moe.gate: {shape: [ffn, expert_input|hidden], hf: ["mixer.experts.{expert}.up_proj.*", mixer.experts.up_proj]}
    moe.up: {shape: [ffn, expert_input|hidden]}
    moe.down: {shape: [expert_input|hidden, ffn], hf: ["mixer.experts.{expert}.down_proj.*", mixer.experts.down_proj]}
    moe.narrow:
      {shape: [expert_input, hidden], block: experts, site: latent_in,
       mcore: mlp.fc1_latent_proj.*, hf: mixer.fc1_latent_proj.*}
    moe.widen:
      {shape: [hidden, expert_input], block: experts, site: latent_out,
       mcore: mlp.fc2_latent_proj.*, hf: mixer.fc2_latent_proj.*}
    shared.gate: {hf: mixer.shared_experts.up_proj.*}
    shared.down: {hf: mixer.shared_experts.down_proj.*}

    final_norm: {mcore: [decoder.final_norm.*, decoder.final_layernorm.*], hf: backbone.norm_f.*}
  hf:
    layer: backbone.layers.{layer}.
    predictor_layer: mtp.layers.{index}.
    optional_prefix: backbone.
    other_prefix: model.
    stores_tied_head: true
    allows: {gated: false, scoring: sigmoid, choice_bias: true}
    config:
      architectures: [NemotronHForCausalLM]
      model_type: nemotron_h
      hybrid_override_pattern: $hybrid_pattern
      mtp_hybrid_override_pattern: $predictor_pattern
      intermediate_size: $mlp.ffn
      mlp_hidden_act: $hf_activation
      layer_norm_epsilon: $norm_eps=mamba_norm_eps
      mamba_num_heads: $mamba_heads
      mamba_head_dim: $mamba_head_size
      ssm_state_size: $mamba_state
      n_groups: $mamba_groups
      conv_kernel: $mamba_kernel
      use_conv_bias: $mamba_conv_bias
      n_routed_experts: $experts.experts
      num_experts_per_tok: $experts.top_k
      moe_intermediate_size: $experts.ffn
      moe_shared_expert_intermediate_size: $shared_size
      moe_latent_size: $expert_input
      norm_topk_prob: $renormalised
      routed_scaling_factor: $route_scale
      n_group: $groups
      topk_group: $top_groups
      hidden_act: $drop
      rms_norm_eps: $drop
      rope_theta: $drop
      rope_scaling: $drop
    reads:
      {layers_block_type: $block_types, mtp_layers_block_type: $predictor_block_types,
       time_step_limit: $no_time_step_limit, rope_theta: $unused, partial_rotary_factor: $unused, norm_eps: $unused,
       mamba_ssm_cache_dtype: $unused, moe_shared_expert_overlap: $unused, use_mamba_kernels: $unused,
       mamba_num_groups: $unused, mamba_state_dim: $unused, mamba_expand: $unused, mamba_chunk_size: $unused,
       mamba_dt_min: $unused, mamba_dt_max: $unused, mamba_dt_init_floor: $unused, mtp_use_repeated_layer: $unused,
       mtp_loss_scaling_factor: $unused, keep_mtp_spec_in_bf16: $unused}
    aliases:
      {layer_types: layers_block_type, num_local_experts: n_routed_experts, mamba_n_groups: n_groups,
       mamba_d_conv: conv_kernel, mamba_conv_bias: use_conv_bias, mamba_dt_limit: time_step_limit,
       attention_head_dim: head_dim}
    plain: {attention_bias: false, mlp_bias: false, use_bias: false, mamba_proj_bias: false, mamba_hidden_act: silu}
    harmless:
      {num_nextn_predict_layers: $predictors, rms_norm_eps: $norm_eps, n_shared_experts: 1, chunk_size: 128, expand: 2,
       time_step_min: 0.001, time_step_max: 0.1, time_step_floor: 0.0001, residual_in_fp32: false, sliding_window: null,
       rescale_prenorm_residual: true, hidden_dropout: 0.0, num_logits_to_keep: 1, output_router_logits: false,
       use_mamba_kernels: true, mamba_ssm_cache_dtype: float32, moe_shared_expert_overlap: true}
    defaults:
      {vocab_size: 131072, hidden_size: 4096, num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128,
       max_position_embeddings: 4096, hybrid_override_pattern: "ME*-", mtp_hybrid_override_pattern: "*E",
       intermediate_size: 21504, mlp_hidden_act: relu2, layer_norm_epsilon: 1.0e-5, mamba_num_heads: 128,
       mamba_head_dim: 64, ssm_state_size: 128, n_groups: 8, n_routed_experts: 8, num_experts_per_tok: 2,
       moe_intermediate_size: 7688, moe_shared_expert_intermediate_size: 7688, norm_topk_prob: true, hidden_act: $drop,
       rms_norm_eps: $drop}
