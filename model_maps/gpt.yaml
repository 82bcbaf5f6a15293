# Any decoder with LayerNorm. TensorRT-LLM has one class for them all; Hugging Face has those below.
gpt:
  when: {norm: layer, dense: true, qk_norm: false}
  nemo: true
  hf: null
  trtllm:
    allows: {norm: layer}
    defaults: {bias: true}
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
  nemo: true
  trtllm: {other_types: [GPT2LMHeadModel]}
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
    plain: {scale_attn_weights: true, scale_attn_by_inverse_layer_idx: false, add_cross_attention: false}
    aliases:
      {hidden_size: n_embd, num_hidden_layers: n_layer, num_attention_heads: n_head,
       max_position_embeddings: n_positions}
    harmless:
      {attn_pdrop: 0.0, embd_pdrop: 0.0, resid_pdrop: 0.0, initializer_range: 0.02, use_cache: true,
       reorder_and_upcast_attn: false, summary_type: cls_index, summary_use_proj: true, summary_activation: null,
       summary_first_dropout: 0.1, summary_proj_to_labels: true}
    defaults:
      {vocab_size: 50257, n_embd: 768, n_layer: 12, n_head: 12, n_positions: 1024, activation_function: gelu_new,
       tie_word_embeddings: true}

# GPT-2, usually with one KV head.
starcoder:
  extends: gpt2
  nemo: true
  hf:
    layouts: {attn.c_attn.*: by_kv_head, attn.c_proj.*: $drop, mlp.c_fc.*: $drop, mlp.c_proj.*: $drop}
    config:
      architectures: [GPTBigCodeForCausalLM]
      model_type: gpt_bigcode
      multi_query: $multi_query
    plain: {scale_attn_by_inverse_layer_idx: $drop}
    harmless:
      {num_key_value_heads: $kv_heads, attention_softmax_in_fp32: true, scale_attention_softmax_in_fp32: true,
       reorder_and_upcast_attn: $drop, summary_type: $drop, summary_use_proj: $drop, summary_activation: $drop,
       summary_first_dropout: $drop, summary_proj_to_labels: $drop}
    defaults: {activation_function: gelu_pytorch_tanh, multi_query: true}
  trtllm:
    other_types: []
    config: {architecture: GPTBigCodeForCausalLM}

starcoder2:
  extends: gpt
  hints: [starcoder2]
  when: {positions: rope, gated: false, activation: [gelu_tanh, gelu, relu, silu]}
  nemo: true
  roles:
    mlp.gate: {hf: mlp.c_fc.*}
    mlp.down: {hf: mlp.c_proj.*}
  hf:
    layer: model.layers.{layer}.
    optional_prefix: model.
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
    reads: {original_max_position_embeddings: $original_context}
    harmless:
      {mlp_type: default, attention_dropout: 0.0, embedding_dropout: 0.0, residual_dropout: 0.0,
       initializer_range: 0.02, use_cache: true}
    defaults:
      {vocab_size: 49152, hidden_size: 3072, intermediate_size: 12288, num_hidden_layers: 30, num_attention_heads: 24,
       num_key_value_heads: 2, max_position_embeddings: 4096, hidden_act: gelu_pytorch_tanh, use_bias: true,
       tie_word_embeddings: true}
  trtllm:
    config: {architecture: Starcoder2ForCausalLM}

# Nemotron 3 and 4, and Minitron.
nemotron:
  extends: gpt
  hints: [nemotron]
  when: {positions: rope, gated: false}
  nemo: true
  roles:
    mlp.gate: {hf: mlp.up_proj.*}
  hf:
    layer: model.layers.{layer}.
    optional_prefix: model.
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
    # transformers 4 ignores this class's RoPE scaling, so it is never written.
    reads: {rope_scaling: $hf_rope_scaling, original_max_position_embeddings: $original_context}
    harmless: {attention_dropout: 0.0, initializer_range: 0.02, use_cache: true}
    defaults:
      {vocab_size: 256000, hidden_size: 6144, intermediate_size: 24576, num_hidden_layers: 32, num_attention_heads: 48,
       max_position_embeddings: 4096, hidden_act: relu2, partial_rotary_factor: 0.5}
  trtllm:
    config: {architecture: NemotronForCausalLM}

# GPT-2B-001 and its kind: LayerNorm, a gated MLP and partial RoPE.
stablelm:
  extends: gpt
  when: {positions: rope, gated: true}
  nemo: true
  trtllm: {}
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
    plain: {qk_layernorm: false, use_parallel_residual: false}
    reads: {head_dim: $head_size, original_max_position_embeddings: $original_context}
    harmless: {attention_dropout: 0.0, hidden_dropout: 0.0, initializer_range: 0.02, use_cache: true}
    defaults:
      {vocab_size: 50304, hidden_size: 2560, intermediate_size: 6912, num_hidden_layers: 32, num_attention_heads: 32,
       num_key_value_heads: 32, max_position_embeddings: 4096, partial_rotary_factor: 0.25}
