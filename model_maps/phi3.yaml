# Llama's mathematics in fused tensors. The only RMSNorm class that can rotate a part of each head.
phi3:
  hints: [phi3]
  when: {norm: rms, positions: rope, gated: true, dense: true, activation: silu}
  roles:
    attn.q: {hf: self_attn.qkv_proj.*}
    attn.k: {hf: self_attn.qkv_proj.*}
    attn.v: {hf: self_attn.qkv_proj.*}
    mlp.gate: {hf: mlp.gate_up_proj.*}
    mlp.up: {hf: mlp.gate_up_proj.*, trtllm: mlp.fc.*}
  hf:
    pytorch_backend: true
    config:
      architectures: [Phi3ForCausalLM]
      model_type: phi3
      head_dim: $drop
      rope_scaling: null  # the class takes only LongRoPE
      partial_rotary_factor: $rope_share
      sliding_window: $window
    harmless: {attention_bias: false, original_max_position_embeddings: $context, embd_pdrop: 0.0, resid_pdrop: 0.0}
    defaults: {rms_norm_eps: 1.0e-5, max_position_embeddings: 4096}
  trtllm:
    pipeline: "no"
    layouts: {mlp.fc.*: reversed}
    config:
      architecture: Phi3ForCausalLM
      hidden_act: swiglu
      head_size: $drop
      rotary_scaling: $drop
      rotary_pct: $rope_share
