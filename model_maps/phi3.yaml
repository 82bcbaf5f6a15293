# Llama's mathematics in fused tensors. The only class with LongRoPE, and the only one with RMSNorm that can rotate a
# part of each head.
phi3:
  hints: [phi3]
  when: {norm: rms, positions: rope, gated: true, dense: true, activation: silu}
  nemo: true
  roles:
    attn.q: {hf: self_attn.qkv_proj.*}
    attn.k: {hf: self_attn.qkv_proj.*}
    attn.v: {hf: self_attn.qkv_proj.*}
    mlp.gate: {hf: mlp.gate_up_proj.*}
    mlp.up: {hf: mlp.gate_up_proj.*, trtllm: mlp.fc.*}
  hf:
    config:
      architectures: [Phi3ForCausalLM]
      model_type: phi3
      head_dim: $drop
      rope_scaling: $phi3_rope_scaling
      original_max_position_embeddings: $original_context
      partial_rotary_factor: $rope_share
      sliding_window: $window
    reads: {head_dim: $head_size}  # transformers does, but other loaders do not
    harmless: {attention_bias: false, embd_pdrop: 0.0, resid_pdrop: 0.0}
    defaults:
      {vocab_size: 32064, hidden_size: 3072, intermediate_size: 8192, num_hidden_layers: 32, num_attention_heads: 32,
       rms_norm_eps: 1.0e-5, max_position_embeddings: 4096, original_max_position_embeddings: 4096}
  trtllm:
    pipeline: "no"
    layouts: {mlp.fc.*: reversed}
    config:
      architecture: Phi3ForCausalLM
      hidden_act: swiglu
      head_size: $drop
      rotary_scaling: $drop
      rotary_pct: $rope_share
      original_max_position_embeddings: $original_context
      longrope_scaling_short_factors: $short_factors
      longrope_scaling_long_factors: $long_factors
