# ByteDance's Seed-OSS: Llama with separate switches for the biases of QKV and of the attention output.
seed_oss:
  extends: llama
  hints: [seed_oss, seedoss]
  nemo: true
  hf:
    config:
      architectures: [SeedOssForCausalLM]
      model_type: seed_oss
      attention_bias: $qkv_bias
      attention_out_bias: $out_bias
    harmless: {residual_dropout: 0.0}
    defaults:
      {vocab_size: 155136, intermediate_size: 27648, num_hidden_layers: 64, num_attention_heads: 80,
       num_key_value_heads: 8, head_dim: 128, max_position_embeddings: 524288, attention_bias: true}
  trtllm:  # as published, without the output bias, it computes what Qwen2 does
    config:
      {architecture: Qwen2ForCausalLM, qwen_type: qwen2, seq_length: $context, attn_bias: $qkv_bias, mlp_bias: $drop}
