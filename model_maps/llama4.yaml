# The text model. Its experts are stored stacked and transposed, and the router weights their input.
llama4:
  when: {norm: rms, positions: rope, gated: true, weights_input: true}
  roles:
    mlp.gate: {hf: feed_forward.gate_proj.*}
    mlp.up: {hf: feed_forward.up_proj.*}
    mlp.down: {hf: feed_forward.down_proj.*}
    moe.router: {keeps_float32: true, hf: feed_forward.router.*}
    moe.gate: {hf: feed_forward.experts.gate_up_proj}
    moe.up: {hf: feed_forward.experts.gate_up_proj}
    moe.down: {hf: feed_forward.experts.down_proj}
    shared.gate: {hf: feed_forward.shared_expert.gate_proj.*}
    shared.up: {hf: feed_forward.shared_expert.up_proj.*}
    shared.down: {hf: feed_forward.shared_expert.down_proj.*}
  hf:
    layouts: {feed_forward.experts.gate_up_proj: transposed, feed_forward.experts.down_proj: transposed}
    allows: {scoring: sigmoid, renormalised: false, rope_interleaved: true}
    config:
      architectures: [Llama4ForCausalLM]
      model_type: llama4_text
      attention_bias: $qkv_bias=out_bias
      intermediate_size: $experts.ffn=shared_ffn
      intermediate_size_mlp: $mlp.ffn
      num_local_experts: $experts
      num_experts_per_tok: $top_k
      interleave_moe_layer_step: $true_expert_period
      moe_layers: $expert_layers
      no_rope_layers: $rope_layers
      use_qk_norm: $has_l2_norm
      attention_chunk_size: $chunk_size
      layer_types: $chunk_types
      attn_temperature_tuning: $has_temperature
      attn_scale: $temperature_scale
      floor_scale: $temperature_floor
    reads: {no_rope_layer_interval: $rope_period, for_llm_compressor: $unused}
    harmless:
      {no_rope_layer_interval: $rope_period, output_router_logits: false, router_aux_loss_coef: 0.001,
       router_jitter_noise: 0.0}
    defaults:
      {vocab_size: 202048, hidden_size: 5120, intermediate_size: 8192, intermediate_size_mlp: 16384,
       num_hidden_layers: 48, num_attention_heads: 40, num_key_value_heads: 8, head_dim: 128, rope_theta: 500000.0,
       max_position_embeddings: 131072, rms_norm_eps: 1.0e-5, num_local_experts: 16, num_experts_per_tok: 1,
       no_rope_layer_interval: 4, use_qk_norm: true, attention_chunk_size: 8192, attn_temperature_tuning: true,
       attn_scale: 0.1, floor_scale: 8192}
