# NeMo 1's T5 and mT5. They have biases, full LayerNorm and scaled scores, so Hugging Face's T5 cannot hold them.
t5_encoder:
  when: {stack: encoder, dense: true, positions: [learned, relative]}
  roles:
    embedding: {legacy: enc_dec_model.encoder_embedding.word_embeddings.*}
    positions: {legacy: enc_dec_model.encoder_embedding.position_embeddings.*}
    attn.norm: {trtllm: attention_layernorm.*}
    attn.relative:  # one table in NeMo, and one for each layer in TensorRT-LLM
      {shape: [heads, relative_buckets], split: rows, when: {positions: relative}, times_layer: relative_by_layer,
       legacy: /enc_dec_model.encoder_relative_position_embedding.relative_position_embedding.*,
       trtllm: attention.rel_attn_table}
    mlp.norm: {trtllm: mlp_layernorm.*}
    final_norm: {legacy: enc_dec_model.enc_dec_model.encoder.model.final_layernorm.*}
    head: $drop
  mcore: null
  hf: null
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
      q_scaling: 1.0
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
    embedding: {legacy: enc_dec_model.decoder_embedding.word_embeddings.*}
    positions: {legacy: enc_dec_model.decoder_embedding.position_embeddings.*}
    attn.norm: {trtllm: self_attention_layernorm.*}
    attn.q: {trtllm: self_attention.qkv.*}
    attn.k: {trtllm: self_attention.qkv.*}
    attn.v: {trtllm: self_attention.qkv.*}
    attn.out: {trtllm: self_attention.dense.*}
    attn.relative:
      legacy: /enc_dec_model.decoder_relative_position_embedding.relative_position_embedding.*
      trtllm: self_attention.rel_attn_table
    cross.norm:
      {shape: [hidden], norm: true, bias: norm_bias,
       legacy: post_attention_layernorm.*, trtllm: cross_attention_layernorm.*}
    cross.q:
      {shape: [q_size, hidden], split: rows, bias: qkv_bias,
       legacy: inter_attention.query.*, trtllm: cross_attention.qkv.*}
    cross.k:
      {shape: [kv_size, hidden], split: kv_heads, bias: qkv_bias,
       legacy: inter_attention.key_value.*, trtllm: cross_attention.qkv.*}
    cross.v:
      {shape: [kv_size, hidden], split: kv_heads, bias: qkv_bias,
       legacy: inter_attention.key_value.*, trtllm: cross_attention.qkv.*}
    cross.out:
      {shape: [hidden, q_size], split: columns, bias: out_bias,
       legacy: inter_attention.dense.*, trtllm: cross_attention.dense.*}
    mlp.norm: {legacy: post_inter_attention_layernorm.*}
    final_norm: {legacy: enc_dec_model.enc_dec_model.decoder.model.final_layernorm.*}
    head:
      {shape: [vocab, hidden], at: end, split: vocabulary, bias: head_bias,
       legacy: enc_dec_model.tokens_head.*, trtllm: lm_head.*}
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
      rescale_before_lm_head: false
      encoder_hidden_size: $hidden
      encoder_num_heads: $heads
      encoder_num_kv_heads: $kv_heads
      encoder_head_size: $head_size
      skip_cross_kv: false
      use_implicit_relative_attention: true
