# Qwen3-MoE's mathematics, but that the norms of Q and K span all heads.
olmoe:
  when: {norm: rms, positions: rope, gated: true, feed_forward: experts, qk_norm: true, qk_norm_spans_heads: true}
  roles:
    attn.q_norm: {shape: [q_size]}
    attn.k_norm: {shape: [kv_size]}
  hf:
    config:
      architectures: [OlmoeForCausalLM]
      model_type: olmoe
      attention_bias: $qkv_bias=out_bias
      num_experts: $experts
      num_experts_per_tok: $top_k
      norm_topk_prob: $renormalised
      head_dim: $drop  # its norms take a head to be hidden_size / num_attention_heads wide
    reads: {head_dim: $head_size}
    aliases: {num_local_experts: num_experts}
    plain: {clip_qkv: null}
    harmless: {output_router_logits: false, router_aux_loss_coef: 0.01}
    defaults:
      {vocab_size: 50304, hidden_size: 2048, intermediate_size: 2048, num_hidden_layers: 16, num_attention_heads: 16,
       max_position_embeddings: 4096, rms_norm_eps: 1.0e-5, num_experts: 64, num_experts_per_tok: 8,
       norm_topk_prob: false}
