# IBM's Granite 3: Llama with four constant factors.
granite:
  extends: llama
  hints: [granite]
  nemo: true
  hf:
    config:
      architectures: [GraniteForCausalLM]
      model_type: granite
      attention_multiplier: $score_multiplier
      embedding_multiplier: $embedding_multiplier
      residual_multiplier: $residual_multiplier
      logits_scaling: $logit_divisor
    harmless: {pretraining_tp: $drop}
    defaults: {attention_multiplier: 1.0}
