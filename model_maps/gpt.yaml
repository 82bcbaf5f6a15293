# Any decoder with LayerNorm. TensorRT-LLM has one class for them all; Hugging Face has those below.
gpt:
  when: {norm: layer, dense: true, qk_norm: false}
  hf: null
  trtllm:
    config:
      architecture: GPTForCausalLM
      hidden_act: $trtllm_gpt_activation
      bias: $qkv_bias=out_bias=mlp_bias
      rotary_pct: $rope_share
      apply_query_key_layer_scaling: false  # true would divide the scores by the layer count

# GPT-2 and GPT-3. Hugging Face stores the linears as [in, out].
gpt2:
  extends: gpt
  when: {positions: learned, gated: false}
  roles:
    embedding: {hf: transformer.wte.*}
    positions: {hf: transformer.wpe.*}
    attn.norm: {hf: ln_1.*}
    attn.q: {hf: attn.c_attn.*}
    attn.k: {hf: attn.c_attn.*}
    attn.v: {hf: attn.c_attn.*}
    attn.out: {hf: attn.c_proj.*}
    mlp.norm: {hf: ln_2.*}
    mlp.gate: {hf: mlp.c_fc.*}
    mlp.down: {hf: mlp.c_proj.*}
    final_norm: {hf: transformer.ln_f.*}
  hf:
    layer: transformer.h.{layer}.
    optional_prefix: transformer.
    layouts: {attn.c_attn.*: transposed, attn.c_proj.*: transposed, mlp.c_fc.*: transposed, mlp.c_proj.*: transposed}
    ignore: {"*.attn.bias": a causal mask, "*.attn.masked_bias": a causal mask}
    allows: {qkv_bias: true, out_bias: true, mlp_bias: true}
    config:
      architectures: [GPT2LMHeadModel]
      model_type: gpt2
      n_embd: $hidden
      n_inner: $ffn
      n_layer: $layers
      n_head: $heads
      n_positions: $context
      vocab_size: $vocab
      activation_function: $hf_activation
      layer_norm_epsilon: $norm_eps
      tie_word_embeddings: $tied
      scale_attn_weights: true
      scale_attn_by_inverse_layer_idx: false
    defaults: {tie_word_embeddings: true, activation_function: gelu_new, n_positions: 1024}

# GPT-2 with one KV head.
starcoder:
  extends: gpt2
  when: {kv_heads: 1}
  hf:
    layouts: $drop
    config:
      architectures: [GPTBigCodeForCausalLM]
      model_type: gpt_bigcode
      multi_query: true
      scale_attn_by_inverse_layer_idx: $drop
    defaults: {activation_function: gelu_pytorch_tanh}
  trtllm:
    config: {architecture: GPTBigCodeForCausalLM}

starcoder2:
  extends: gpt
  hints: [starcoder2]
  when: {positions: rope, gated: false, activation: [gelu_tanh, gelu, relu, silu]}
  roles:
    mlp.gate: {hf: mlp.c_fc.*}
    mlp.down: {hf: mlp.c_proj.*}
  hf:
    layer: model.layers.{layer}.
    optional_prefix: model.
    pytorch_backend: true
    config:
      <<: &rope_and_layernorm
        hidden_size: $hidden
        intermediate_size: $ffn
        num_hidden_layers: $layers
        num_attention_heads: $heads
        num_key_value_heads: $kv_heads
        vocab_size: $vocab
        max_position_embeddings: $context
        hidden_act: $hf_activation
        rope_theta: $rope_base
        tie_word_embeddings: $tied
      architectures: [Starcoder2ForCausalLM]
      model_type: starcoder2
      head_dim: $head_size
      norm_epsilon: $norm_eps
      rope_scaling: $hf_rope_scaling
      sliding_window: $window
      use_bias: $qkv_bias=out_bias=mlp_bias
    harmless: {mlp_type: default, attention_dropout: 0.0, initializer_range: 0.02, use_cache: true}
    defaults: {tie_word_embeddings: true, use_bias: true, hidden_act: gelu_pytorch_tanh, num_key_value_heads: 2}
  trtllm:
    config: {architecture: Starcoder2ForCausalLM}

# Nemotron 3 and 4, and Minitron.
nemotron:
  extends: gpt
  hints: [nemotron]
  when: {positions: rope, gated: false}
  roles:
    mlp.gate: {hf: mlp.up_proj.*}
  hf:
    layer: model.layers.{layer}.
    optional_prefix: model.
    pytorch_backend: true
    zero_centered: true
    config:
      <<: *rope_and_layernorm
      architectures: [NemotronForCausalLM]
      model_type: nemotron
      head_dim: $head_size
      norm_eps: $norm_eps
      partial_rotary_factor: $rope_share
      attention_bias: $qkv_bias=out_bias
      mlp_bias: $mlp_bias
    defaults: {hidden_act: relu2, partial_rotary_factor: 0.5}
  trtllm:
    config: {architecture: NemotronForCausalLM}

# GPT-2B-001 and its kind: LayerNorm, a gated MLP and partial RoPE.
stablelm:
  extends: gpt
  when: {positions: rope, gated: true}
  hf:
    layer: model.layers.{layer}.
    optional_prefix: model.
    config:
      <<: *rope_and_layernorm
      architectures: [StableLmForCausalLM]
      model_type: stablelm
      layer_norm_eps: $norm_eps
      partial_rotary_factor: $rope_share
      rope_scaling: $hf_rope_scaling
      use_qkv_bias: $qkv_bias
      qk_layernorm: false
      use_parallel_residual: false
    defaults: {partial_rotary_factor: 0.25, num_key_value_heads: 32}
