mixtral:
  extends: mistral
  when: {dense: false, activation: silu}
  nemo: true
  roles:  # the second names are transformers 5's own, with the experts stacked
    moe.router: {hf: [block_sparse_moe.gate.*, mlp.gate.*]}
    moe.gate: {hf: ["block_sparse_moe.experts.{expert}.w1.*", mlp.experts.gate_up_proj]}
    moe.up: {hf: ["block_sparse_moe.experts.{expert}.w3.*", mlp.experts.gate_up_proj]}
    moe.down: {hf: ["block_sparse_moe.experts.{expert}.w2.*", mlp.experts.down_proj]}
  hf:
    config:
      architectures: [MixtralForCausalLM]
      model_type: mixtral
      num_local_experts: $experts
      num_experts_per_tok: $top_k
    aliases: {num_experts: num_local_experts}
    harmless: {output_router_logits: false, router_aux_loss_coef: 0.001, router_jitter_noise: 0.0}
    defaults:
      {sliding_window: null, rms_norm_eps: 1.0e-5, rope_theta: 1000000.0, num_local_experts: 8, num_experts_per_tok: 2}
  trtllm:
    layouts: {mlp.fc.*: reversed}
    allows: {mlp_bias: false}
    config:
      architecture: MixtralForCausalLM
      hidden_act: swiglu
      moe: $trtllm_moe
