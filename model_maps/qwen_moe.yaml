# Qwen1.5-MoE and Qwen2-MoE: a shared expert behind a gate of its own.
qwen2_moe:
  when: {norm: rms, positions: rope, gated: true, shared_gate: true}
  roles:
    shared.gate: {hf: mlp.shared_expert.gate_proj.*}
    shared.up: {hf: mlp.shared_expert.up_proj.*}
    shared.down: {hf: mlp.shared_expert.down_proj.*}
  hf:
    config:
      architectures: [Qwen2MoeForCausalLM]
      model_type: qwen2_moe
      qkv_bias: $qkv_bias
      intermediate_size: $mlp.ffn
      moe_intermediate_size: $experts.ffn
      shared_expert_intermediate_size: $shared_size
      num_experts: $experts
      num_experts_per_tok: $top_k
      norm_topk_prob: $renormalised
      decoder_sparse_step: $expert_period
      mlp_only_layers: $dense_layers
    plain: {use_sliding_window: false}  # transformers 4 and 5 window different layers
    harmless:
      {sliding_window: $context, max_window_layers: $layers, layer_types: $layer_types, output_router_logits: false,
       router_aux_loss_coef: 0.001}
    defaults:
      {vocab_size: 151936, hidden_size: 2048, intermediate_size: 5632, num_hidden_layers: 24, num_attention_heads: 16,
       num_key_value_heads: 16, max_position_embeddings: 32768, qkv_bias: true, moe_intermediate_size: 1408,
       shared_expert_intermediate_size: 5632, num_experts: 60, num_experts_per_tok: 4, norm_topk_prob: false}

# Most layers mix by the gated delta rule. The others' attention has a gate on its output.
qwen3_next:
  extends: qwen2_moe
  # The convolution shares hidden_act, and Megatron's is always SiLU.
  when: {mixer: [attention, delta_rule], output_gate: true, qk_norm: true, activation: silu}
  roles:
    delta.norm:
      {shape: [hidden], block: delta_rule, norm: true,
       mcore: [self_attention.in_proj.layer_norm_*, input_layernorm.*], hf: input_layernorm.*}
    delta.q:
      {shape: [delta_key_heads*delta_key_size, hidden], block: delta_rule, split: rows, site: mixer_in,
       mcore: self_attention.in_proj.*.query, hf: linear_attn.in_proj_qkvz.*}
    delta.k:
      {shape: [delta_key_heads*delta_key_size, hidden], block: delta_rule, split: rows, site: mixer_in,
       mcore: self_attention.in_proj.*.key, hf: linear_attn.in_proj_qkvz.*}
    delta.v:
      {shape: [delta_value_heads*delta_value_size, hidden], block: delta_rule, split: rows, site: mixer_in,
       mcore: self_attention.in_proj.*.value, hf: linear_attn.in_proj_qkvz.*}
    delta.z:
      {shape: [delta_value_heads*delta_value_size, hidden], block: delta_rule, split: rows, site: mixer_in,
       mcore: self_attention.in_proj.*.z, hf: linear_attn.in_proj_qkvz.*}
    delta.beta:
      {shape: [delta_value_heads, hidden], block: delta_rule, split: rows,
       mcore: self_attention.in_proj.*.beta, hf: linear_attn.in_proj_ba.*}
    delta.alpha:
      {shape: [delta_value_heads, hidden], block: delta_rule, split: rows,
       mcore: self_attention.in_proj.*.alpha, hf: linear_attn.in_proj_ba.*}
    delta.conv_q:
      {shape: [delta_key_heads*delta_key_size, 1, delta_kernel], block: delta_rule, split: rows,
       mcore: self_attention.conv1d.*.query, hf: linear_attn.conv1d.*}
    delta.conv_k:
      {shape: [delta_key_heads*delta_key_size, 1, delta_kernel], block: delta_rule, split: rows,
       mcore: self_attention.conv1d.*.key, hf: linear_attn.conv1d.*}
    delta.conv_v:
      {shape: [delta_value_heads*delta_value_size, 1, delta_kernel], block: delta_rule, split: rows,
       mcore: self_attention.conv1d.*.value, hf: linear_attn.conv1d.*}
    delta.dt_bias:
      {shape: [delta_value_heads], block: delta_rule, split: rows, keeps_float32: true,
       mcore: self_attention.dt_bias, hf: linear_attn.dt_bias}
    delta.A_log:
      {shape: [delta_value_heads], block: delta_rule, split: rows, keeps_float32: true,
       mcore: self_attention.A_log, hf: linear_attn.A_log}
    delta.out_norm:
      {shape: [delta_value_size], block: delta_rule, norm: true, keeps_float32: true,
       mcore: self_attention.out_norm.*, hf: linear_attn.norm.*}
    delta.out:
      {shape: [hidden, delta_value_heads*delta_value_size], block: delta_rule, split: columns, site: mixer_out,
       mcore: self_attention.out_proj.*, hf: linear_attn.out_proj.*}
    predictor.embedding_norm: {hf: /mtp.pre_fc_norm_embedding.*}
    predictor.hidden_norm: {hf: /mtp.pre_fc_norm_hidden.*}
    predictor.mix: {hf: /mtp.fc.*}
    predictor.norm: {hf: /mtp.norm.*}
  hf:
    predictor_layer: mtp.layers.{index}.
    ignore: {"mtp.layers.[1-9]*": further modules for multi-token prediction}
    zero_centered: true
    uncentered: [delta.out_norm]
    layouts: {self_attn.q_proj.*: by_head, linear_attn.in_proj_qkvz.*: by_key_head, linear_attn.in_proj_ba.*: by_key_head}
    config:
      architectures: [Qwen3NextForCausalLM]
      model_type: qwen3_next
      layer_types: $mixer_types
      partial_rotary_factor: $rope_share
      linear_num_key_heads: $delta_key_heads
      linear_num_value_heads: $delta_value_heads
      linear_key_head_dim: $delta_key_size
      linear_value_head_dim: $delta_value_size
      linear_conv_kernel_dim: $delta_kernel
      qkv_bias: $drop
      attention_bias: $qkv_bias=out_bias
    reads: {full_attention_interval: $attention_period, use_sliding_window: $unused}
    plain: {use_sliding_window: $drop}
    harmless:
      {full_attention_interval: $attention_period, sliding_window: $drop, max_window_layers: $drop, layer_types: $drop}
    defaults:
      {num_hidden_layers: 48, num_key_value_heads: 2, head_dim: 256, partial_rotary_factor: 0.25, qkv_bias: $drop,
       full_attention_interval: 4, linear_num_key_heads: 16, linear_num_value_heads: 32, linear_key_head_dim: 128,
       linear_value_head_dim: 128, moe_intermediate_size: 512, shared_expert_intermediate_size: 512, num_experts: 512,
       num_experts_per_tok: 10, norm_topk_prob: true}

# The text model. It computes what Qwen3-Next does, from projections that are stored apart.
qwen3_5_moe:
  extends: qwen3_next
  hints: [qwen3_5, qwen35, qwen3.5, qwen3.6]
  roles:
    delta.q: {hf: linear_attn.in_proj_qkv.*}
    delta.k: {hf: linear_attn.in_proj_qkv.*}
    delta.v: {hf: linear_attn.in_proj_qkv.*}
    delta.z: {hf: linear_attn.in_proj_z.*}
    delta.beta: {hf: linear_attn.in_proj_b.*}
    delta.alpha: {hf: linear_attn.in_proj_a.*}
  hf:
    other_prefix: model.language_model.
    layouts: {linear_attn.in_proj_qkvz.*: $drop, linear_attn.in_proj_ba.*: $drop}
    config:
      architectures: [Qwen3_5MoeForCausalLM]
      model_type: qwen3_5_moe_text
      intermediate_size: $drop
      norm_topk_prob: $drop
      decoder_sparse_step: $drop
      mlp_only_layers: $drop
    reads:
      {intermediate_size: $unused, mlp_only_layers: $unused, mamba_ssm_dtype: $unused,
       mtp_use_dedicated_embeddings: $unused}
    plain: {attn_output_gate: true}
    harmless: {mtp_num_hidden_layers: $predictors}
    defaults:
      {vocab_size: 248320, num_hidden_layers: 40, num_experts: 256, num_experts_per_tok: 8, intermediate_size: $drop,
       norm_topk_prob: $drop}

qwen3_5:
  extends: qwen3_5_moe
  when: {dense: true, shared_gate: $drop}
  hf:
    config:
      architectures: [Qwen3_5ForCausalLM]
      model_type: qwen3_5_text
      intermediate_size: $ffn
      moe_intermediate_size: $drop
      shared_expert_intermediate_size: $drop
      num_experts: $drop
      num_experts_per_tok: $drop
    harmless: {output_router_logits: $drop, router_aux_loss_coef: $drop}
    defaults:
      {hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 32, num_key_value_heads: 4,
       moe_intermediate_size: $drop, shared_expert_intermediate_size: $drop, num_experts: $drop,
       num_experts_per_tok: $drop}
