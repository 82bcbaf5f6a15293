mixtral:
  extends: mistral
  when: {dense: false, activation: silu}
  roles:
    moe.router: {hf: block_sparse_moe.gate.*}
    moe.gate: {hf: "block_sparse_moe.experts.{expert}.w1.*"}
    moe.up: {hf: "block_sparse_moe.experts.{expert}.w3.*"}
    moe.down: {hf: "block_sparse_moe.experts.{expert}.w2.*"}
  hf:
    config:
      architectures: [MixtralForCausalLM]
      model_type: mixtral
      num_local_experts: $experts
      num_experts_per_tok: $top_k
    harmless: {output_router_logits: false, router_aux_loss_coef: 0.001, router_jitter_noise: 0.0}
    defaults: {sliding_window: null, rms_norm_eps: 1.0e-5, rope_theta: 1000000.0, num_experts_per_tok: 2}
  trtllm:
    layouts: {mlp.fc.*: reversed}
    allows: {mlp_bias: false}
    config:
      architecture: MixtralForCausalLM
      hidden_act: swiglu
      moe: $trtllm_moe
