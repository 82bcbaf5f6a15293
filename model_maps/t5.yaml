# NeMo 1's T5 and mT5, with biases, full LayerNorm and scaled scores; and Hugging Face's T5 and Flan-T5, with none
# of those. Their Hugging Face form is only read.
t5_encoder:
  when: {stack: encoder, dense: true, positions: [learned, relative]}
  roles:
    embedding: {legacy: enc_dec_model.encoder_embedding.word_embeddings.*, hf: [shared.*, encoder.embed_tokens.*]}
    positions: {legacy: enc_dec_model.encoder_embedding.position_embeddings.*}
    attn.norm: {hf: layer.0.layer_norm.*, trtllm: attention_layernorm.*}
    attn.q: {hf: layer.0.SelfAttention.q.*}
    attn.k: {hf: layer.0.SelfAttention.k.*}
    attn.v: {hf: layer.0.SelfAttention.v.*}
    attn.out: {hf: layer.0.SelfAttention.o.*}
    attn.relative:  # one table in NeMo, and one for each layer in TensorRT-LLM
      {shape: [heads, relative_buckets], split: rows, when: {positions: relative}, times_layer: relative_by_layer,
       legacy: /enc_dec_model.encoder_relative_position_embedding.relative_position_embedding.*,
       hf: /encoder.block.0.layer.0.SelfAttention.relative_attention_bias.*, trtllm: attention.rel_attn_table}
    mlp.norm: {hf: layer.1.layer_norm.*, trtllm: mlp_layernorm.*}
    mlp.gate: {hf: [layer.1.DenseReluDense.wi.*, layer.1.DenseReluDense.wi_0.*]}
    mlp.up: {hf: layer.1.DenseReluDense.wi_1.*}
    mlp.down: {hf: layer.1.DenseReluDense.wo.*}
    final_norm: {legacy: enc_dec_model.enc_dec_model.encoder.model.final_layernorm.*, hf: encoder.final_layer_norm.*}
    head: $drop
  mcore: null
  hf:
    layer: encoder.block.{layer}.
    optional_prefix: ""
    layouts: {/encoder.block.0.layer.0.SelfAttention.relative_attention_bias.*: transposed}
    ignore: {"*.embed_tokens.weight": a copy of the shared embedding}
    allows: {positions: relative, score_scalar: 1.0}
    config:
      architectures: [T5ForConditionalGeneration]
      model_type: t5
      d_model: $hidden
      d_ff: $ffn
      d_kv: $head_size
      num_layers: $layers
      num_heads: $heads
      n_positions: $context
      feed_forward_proj: $t5_activation
      layer_norm_epsilon: $norm_eps
      relative_attention_num_buckets: $relative_buckets
      relative_attention_max_distance: $relative_distance
      <<: {hidden_size: $drop, intermediate_size: $drop, num_hidden_layers: $drop, num_attention_heads: $drop,
           num_key_value_heads: $drop, head_dim: $drop, max_position_embeddings: $drop, hidden_act: $drop,
           rms_norm_eps: $drop, rope_theta: $drop, rope_scaling: $drop, tie_word_embeddings: $drop}
    reads: {dense_act_fn: $hf_activation, original_max_position_embeddings: $drop}
    plain: {is_encoder_decoder: true}
    aliases: {hidden_size: d_model, num_attention_heads: num_heads, num_hidden_layers: num_layers, head_dim: d_kv}
    harmless: {is_gated_act: $gated, initializer_factor: 1.0, output_past: true}
    defaults:
      {vocab_size: 32128, d_model: 512, d_ff: 2048, d_kv: 64, num_layers: 6, num_heads: 8, n_positions: 512,
       feed_forward_proj: relu, layer_norm_epsilon: 1.0e-6, relative_attention_num_buckets: 32,
       relative_attention_max_distance: 128, rms_norm_eps: $drop, hidden_act: $drop}
  legacy:
    layer: enc_dec_model.enc_dec_model.encoder.model.layers.{layer}.
    layouts: {/enc_dec_model.encoder_relative_position_embedding.relative_position_embedding.*: transposed}
    ignore: {enc_dec_model.word_embeddings.weight: the last pipeline stage's copy of the embedding}
  trtllm:
    pipeline: even
    allows: {stack: encoder, relative_by_layer: [false, true]}
    config:
      architecture: EncoderModel
      model_type: t5
      q_scaling: $q_scaling
      relative_attention: $is_relative
      num_buckets: $relative_buckets
      max_distance: $relative_distance
      layernorm_type: $trtllm_norm_type
      layernorm_position: 0
      mlp_type: $trtllm_mlp_type
      has_position_embedding: $is_learned
      has_embedding_layernorm: false
      has_embedding_scale: false
      has_model_final_layernorm: true
      has_attention_qkvo_bias: $qkv_bias=out_bias
      has_mlp_bias: $mlp_bias
      rotary_base: $drop
      rotary_scaling: $drop
      max_attention_window: $drop

t5_decoder:
  extends: t5_encoder
  when: {stack: decoder}
  roles:
    embedding: {legacy: enc_dec_model.decoder_embedding.word_embeddings.*, hf: [shared.*, decoder.embed_tokens.*]}
    positions: {legacy: enc_dec_model.decoder_embedding.position_embeddings.*}
    attn.norm: {trtllm: self_attention_layernorm.*}
    attn.q: {trtllm: self_attention.qkv.*}
    attn.k: {trtllm: self_attention.qkv.*}
    attn.v: {trtllm: self_attention.qkv.*}
    attn.out: {trtllm: self_attention.dense.*}
    attn.relative:
      legacy: /enc_dec_model.decoder_relative_position_embedding.relative_position_embedding.*
      hf: /decoder.block.0.layer.0.SelfAttention.relative_attention_bias.*
      trtllm: self_attention.rel_attn_table
    cross.norm:
      {shape: [hidden], norm: true, bias: norm_bias,
       legacy: post_attention_layernorm.*, hf: layer.1.layer_norm.*, trtllm: cross_attention_layernorm.*}
    cross.q:
      {shape: [q_size, hidden], split: rows, bias: qkv_bias,
       legacy: inter_attention.query.*, hf: layer.1.EncDecAttention.q.*, trtllm: cross_attention.qkv.*}
    cross.k:
      {shape: [kv_size, hidden], split: kv_heads, bias: qkv_bias,
       legacy: inter_attention.key_value.*, hf: layer.1.EncDecAttention.k.*, trtllm: cross_attention.qkv.*}
    cross.v:
      {shape: [kv_size, hidden], split: kv_heads, bias: qkv_bias,
       legacy: inter_attention.key_value.*, hf: layer.1.EncDecAttention.v.*, trtllm: cross_attention.qkv.*}
    cross.out:
      {shape: [hidden, q_size], split: columns, bias: out_bias,
       legacy: inter_attention.dense.*, hf: layer.1.EncDecAttention.o.*, trtllm: cross_attention.dense.*}
    mlp.norm: {legacy: post_inter_attention_layernorm.*, hf: layer.2.layer_norm.*}
    mlp.gate: {hf: [layer.2.DenseReluDense.wi.*, layer.2.DenseReluDense.wi_0.*]}
    mlp.up: {hf: layer.2.DenseReluDense.wi_1.*}
    mlp.down: {hf: layer.2.DenseReluDense.wo.*}
    final_norm: {legacy: enc_dec_model.enc_dec_model.decoder.model.final_layernorm.*, hf: decoder.final_layer_norm.*}
    head:
      {shape: [vocab, hidden], at: end, split: vocabulary, bias: head_bias,
       legacy: enc_dec_model.tokens_head.*, hf: lm_head.*, trtllm: lm_head.*}
  hf:
    layer: decoder.block.{layer}.
    layouts:
      /encoder.block.0.layer.0.SelfAttention.relative_attention_bias.*: $drop
      /decoder.block.0.layer.0.SelfAttention.relative_attention_bias.*: transposed
    ignore: {"*.EncDecAttention.relative_attention_bias.weight": cross-attention has no bias for positions}
    allows: {stack: decoder}
    config: {num_decoder_layers: $layers, tie_word_embeddings: $tied, scale_decoder_outputs: $scales_head_input}
    defaults: {tie_word_embeddings: true}
  legacy:
    layer: enc_dec_model.enc_dec_model.decoder.model.layers.{layer}.
    layouts:
      /enc_dec_model.encoder_relative_position_embedding.relative_position_embedding.*: $drop
      /enc_dec_model.decoder_relative_position_embedding.relative_position_embedding.*: transposed
      inter_attention.key_value.*: by_kv_head
  trtllm:
    layouts: $drop
    allows: {stack: decoder}
    config:
      architecture: DecoderModel
      has_lm_head_bias: $head_bias
      rescale_before_lm_head: $scales_head_input
      encoder_hidden_size: $hidden
      encoder_num_heads: $heads
      encoder_num_kv_heads: $kv_heads
      encoder_head_size: $head_size
      skip_cross_kv: false
      use_implicit_relative_attention: true
