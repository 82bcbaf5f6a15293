# As a new user writes them: Llama, and only what the Hugging Face class does otherwise.
granite:
  extends: llama
  hf:
    config:
      architectures: [GraniteForCausalLM]
      model_type: granite
      attention_multiplier: 0.5
      embedding_multiplier: 3.0
      residual_multiplier: 0.5
      logits_scaling: 2.0
ernie4_5:
  extends: llama
  when: {rope_interleaved: true}
  hf:
    config:
      architectures: [Ernie4_5ForCausalLM]
      model_type: ernie4_5
      use_bias: $qkv_bias=out_bias=mlp_bias
      attention_bias: $drop
      mlp_bias: $drop
    defaults: {tie_word_embeddings: true}
smollm3:
  extends: llama
  hf:
    config: {architectures: [SmolLM3ForCausalLM], model_type: smollm3, no_rope_layers: [1, 0, 1]}
    defaults: {tie_word_embeddings: true}
olmo2:
  extends: llama
  when: {qk_norm: true}
  roles:
    attn.norm: {hf: post_attention_layernorm.*}
    mlp.norm: {hf: post_feedforward_layernorm.*}
    attn.q_norm: {shape: [q_size]}
    attn.k_norm: {shape: [kv_size]}
  hf:
    config: {architectures: [Olmo2ForCausalLM], model_type: olmo2, mlp_bias: $drop}
arcee:
  extends: llama
  when: {gated: false}
  roles:
    mlp.gate: {hf: mlp.up_proj.*}
  hf:
    config: {architectures: [ArceeForCausalLM], model_type: arcee}
