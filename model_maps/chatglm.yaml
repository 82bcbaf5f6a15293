# ChatGLM 2 and 3, and GLM-4: neighbouring channels rotate together, in the first half of each head.
chatglm:
  when: {norm: rms, positions: rope, gated: true, dense: true, activation: silu, rope_interleaved: true}
  nemo: true
  roles:
    mlp.gate: {hf: mlp.gate_up_proj.*}
    mlp.up: {hf: mlp.gate_up_proj.*, trtllm: mlp.fc.*}
  hf:
    config:
      architectures: [GlmForCausalLM]
      model_type: glm
      partial_rotary_factor: $rope_share
      attention_bias: $qkv_bias
    defaults:
      {vocab_size: 151552, hidden_size: 4096, intermediate_size: 13696, num_hidden_layers: 40, num_attention_heads: 32,
       num_key_value_heads: 2, head_dim: 128, attention_bias: true, partial_rotary_factor: 0.5, rms_norm_eps: 1.5625e-7,
       max_position_embeddings: 131072}
  trtllm:
    pipeline: "no"
    other_types: [ChatGLMForCausalLM]
    defaults: {add_qkv_bias: true, position_embedding_type: rope_gptj}
    layouts: {mlp.fc.*: reversed}
    allows: {rope_share: 0.5}  # the class fixes it
    config:
      architecture: ChatGLMModel
      chatglm_version: glm4
      hidden_act: swiglu
      position_embedding_type: rope_gptj
      head_size: $drop
      rotary_scaling: $drop
      rotary_pct: $rope_share
      add_qkv_bias: $qkv_bias
      add_bias_linear: false
      rmsnorm: true
