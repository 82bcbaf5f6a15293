"""Megatron's form of a Hugging Face model's tensors, written out by hand. Nothing here comes from trtllm_export."""

import json
import re
import warnings

import torch
import yaml
from torch.distributed import checkpoint

OUTSIDE_LAYERS = {
    "model.embed_tokens.weight": "embedding.word_embeddings.weight",
    "backbone.embeddings.weight": "embedding.word_embeddings.weight",
    "model.norm.weight": "decoder.final_layernorm.weight",
    "backbone.norm_f.weight": "decoder.final_norm.weight",
    "lm_head.weight": "output_layer.weight",
    "mtp.fc.weight": "mtp.layers.0.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "mtp.layers.0.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "mtp.layers.0.hnorm.weight",
    "mtp.norm.weight": "mtp.layers.0.final_layernorm.weight",
}
AROUND_A_PREDICTOR = {name: name for name in ("enorm", "hnorm", "eh_proj", "final_layernorm")}
AROUND_A_PREDICTOR["shared_head.norm"] = "final_layernorm"
RENAMED = {
    "self_attn.o_proj.": "self_attention.linear_proj.",
    "self_attn.q_norm.": "self_attention.q_layernorm.",
    "self_attn.k_norm.": "self_attention.k_layernorm.",
    "self_attn.sinks": "self_attention.core_attention.softmax_offset",
    "self_attn.q_proj.": "self_attention.linear_q_proj.",  # of latent attention; any other's is fused by then
    "self_attn.q_a_proj.": "self_attention.linear_q_down_proj.",
    "self_attn.q_a_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attn.q_b_proj.": "self_attention.linear_q_up_proj.",
    "self_attn.kv_a_proj_with_mqa.": "self_attention.linear_kv_down_proj.",
    "self_attn.kv_a_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
    "self_attn.kv_b_proj.": "self_attention.linear_kv_up_proj.",
    "self_attn.linear_attn.": "self_attention.",
    "linear_attn.": "self_attention.",
    "mlp.linear_mlp.": "mlp.",
    "mlp.gate.e_score_correction_bias": "mlp.router.expert_bias",
    "mlp.gate.": "mlp.router.",
    "mlp.shared_expert_gate.weight": "mlp.shared_experts.gate_weight",
}
# The linear that holds the norm before it, or else the norm's own name.
MIXER_NORMS = {
    "self_attention.linear_qkv.weight": "self_attention.linear_qkv.layer_norm_weight",
    "self_attention.in_proj.weight.z": "self_attention.in_proj.layer_norm_weight",
    "self_attention.weight": "self_attention.layer_norm_weight",
    "mixer.in_proj.weight.z": "mixer.in_proj.layer_norm_weight",
    "self_attention.linear_kv_down_proj.weight": "input_layernorm.weight",
}
MLP_NORMS = {
    "mlp.linear_fc1.weight": "mlp.linear_fc1.layer_norm_weight",
    "mlp.weight": "mlp.layer_norm_weight",
    "mlp.router.weight": "pre_mlp_layernorm.weight",
}


def to_megatron(tensors, config):
    """`config` is the content of config.json."""
    layers, state = {}, {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(model|backbone|mtp)\.layers\.(\d+)\.(.*)", name):
            layers.setdefault((match[1], int(match[2])), {})[match[3]] = tensor
        else:
            state[OUTSIDE_LAYERS[name]] = tensor
    for (root, number), layer in layers.items():
        prefix = f"decoder.layers.{number}."
        if root == "mtp" and config["model_type"] == "nemotron_h":
            module, inner = divmod(number, 2)
            prefix = f"mtp.layers.{module}.mtp_model_layer.layers.{inner}."
        elif root == "mtp" or number >= config.get("num_hidden_layers", len(layers)):
            module = number if root == "mtp" else number - config["num_hidden_layers"]
            prefix = f"mtp.layers.{module}.transformer_layer."
        for theirs, ours in AROUND_A_PREDICTOR.items():
            if f"{theirs}.weight" in layer:
                state[f"mtp.layers.{module}.{ours}.weight"] = layer.pop(f"{theirs}.weight")
        for copy in ("embed_tokens.weight", "shared_head.head.weight"):
            layer.pop(copy, None)
        state |= {prefix + name: tensor for name, tensor in megatron_layer(layer, config).items()}
    return state


def megatron_layer(layer, config):
    if "mixer.A_log" in layer:
        split_mamba(layer, config)
    else:
        block = "self_attn." if "mixer.q_proj.weight" in layer else "mlp."
        layer = {re.sub(r"^(mixer|feed_forward)\.", block, name): tensor for name, tensor in layer.items()}
    if "linear_attn.A_log" in layer:
        split_delta_rule(layer, config)
    fuse_qkv(layer, config)
    fuse_mlps(layer, config)
    for theirs, ours in RENAMED.items():
        layer = {re.sub(f"^{re.escape(theirs)}", ours, name): tensor for name, tensor in layer.items()}
    norms = {"input_layernorm": MIXER_NORMS, "post_attention_layernorm": MLP_NORMS, "norm": MIXER_NORMS | MLP_NORMS}
    for norm, places in norms.items():
        if f"{norm}.weight" in layer:
            layer[next(place for linear, place in places.items() if linear in layer)] = layer.pop(f"{norm}.weight")
    return layer


def named_parts(prefix, **parts):
    return {f"{prefix}.{name}": part for name, part in parts.items()}


def split_mamba(layer, config):
    heads, state = config["mamba_num_heads"], config["n_groups"] * config["ssm_state_size"]
    inner = heads * config["mamba_head_dim"]
    z, x, b, c, dt = layer.pop("mixer.in_proj.weight").split([inner, inner, state, state, heads])
    layer |= named_parts("mixer.in_proj.weight", z=z, x=x, B=b, C=c, dt=dt)
    for name in ("mixer.conv1d.weight", "mixer.conv1d.bias"):
        x, b, c = layer.pop(name).split([inner, state, state])
        layer |= named_parts(name, x=x, B=b, C=c)


def split_delta_rule(layer, config):
    groups = config["linear_num_key_heads"]
    keys = groups * config["linear_key_head_dim"]
    heads = config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]

    def ungrouped(name, *heights):
        parts = layer.pop(name).unflatten(0, (groups, -1)).split([height // groups for height in heights], 1)
        return [part.flatten(0, 1) for part in parts]

    if "linear_attn.in_proj_qkvz.weight" in layer:
        q, k, v, z = ungrouped("linear_attn.in_proj_qkvz.weight", keys, keys, values, values)
        beta, alpha = ungrouped("linear_attn.in_proj_ba.weight", heads, heads)
    else:
        q, k, v = layer.pop("linear_attn.in_proj_qkv.weight").split([keys, keys, values])
        z, beta, alpha = (layer.pop(f"linear_attn.in_proj_{letter}.weight") for letter in "zba")
    layer |= named_parts("self_attention.in_proj.weight", query=q, key=k, value=v, z=z, beta=beta, alpha=alpha)
    q, k, v = layer.pop("linear_attn.conv1d.weight").split([keys, keys, values])
    layer |= named_parts("self_attention.conv1d.weight", query=q, key=k, value=v)
    layer["self_attention.out_norm.weight"] = layer.pop("linear_attn.norm.weight") - 1


def fuse_qkv(layer, config):
    heads = config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    for kind in ("weight", "bias"):
        if f"self_attn.k_proj.{kind}" in layer:
            q, k, v = (layer.pop(f"self_attn.{letter}_proj.{kind}") for letter in "qkv")
            queries_and_gates = [part.flatten(0, 1) for part in q.unflatten(0, (heads, -1)).split(size, 1)]
            groups = [part.unflatten(0, (len(k) // size, -1)) for part in (*queries_and_gates, k, v)]
            layer[f"self_attention.linear_qkv.{kind}"] = torch.cat(groups, 1).flatten(0, 1)


def fuse_mlps(layer, config):
    def fused(prefix):
        first = [layer.pop(name) for part in ("gate", "up") if (name := f"{prefix}{part}_proj.weight") in layer]
        return torch.cat(first), layer.pop(f"{prefix}down_proj.weight")

    def store(prefix, first, second, kind="weight"):
        layer.update({f"{prefix}linear_fc1.{kind}": first, f"{prefix}linear_fc2.{kind}": second})

    experts = "mlp.experts.experts."
    for prefix in ("mlp.", "mlp.shared_expert.", "mlp.shared_experts."):
        if f"{prefix}up_proj.weight" in layer:
            store(prefix.replace("expert.", "experts."), *fused(prefix))
    if count := sum(bool(re.fullmatch(r"mlp\.experts\.\d+\.up_proj\.weight", name)) for name in layer):
        store(experts, *map(torch.stack, zip(*(fused(f"mlp.experts.{it}.") for it in range(count)), strict=True)))
    if "mlp.experts.gate_up_proj" not in layer:
        return
    first, second = layer.pop("mlp.experts.gate_up_proj"), layer.pop("mlp.experts.down_proj")
    if config["model_type"] == "gpt_oss":
        bias = layer.pop("mlp.experts.gate_up_proj_bias")
        store(experts, torch.cat([bias[:, ::2], bias[:, 1::2]], 1), layer.pop("mlp.experts.down_proj_bias"), "bias")
        first = torch.cat([first[..., ::2], first[..., 1::2]], -1)
    store(experts, *((first.mT, second.mT) if config["model_type"] in ("gpt_oss", "llama4_text") else (first, second)))


# Bridge 0.8 keeps these beside its `transformer` section.
OUTER_FIELDS = re.compile(r"vocab_size|seq_length|position_emb|rotary_(base|percent)|share_emb|hybrid_\w+_pattern")
WRITERS = ("nemo2", "bridge-0.3", "bridge-0.8")


def write_checkpoint(folder, writer, fields, state, name=None):
    """`name` is the class of the config."""
    fields = dict(fields)
    if writer == "bridge-0.8":
        outer = {key: fields.pop(key) for key in list(fields) if OUTER_FIELDS.match(key)}
        outer["extra_checkpoint_metadata"] = {"hf_model_id": fields.pop("hf_model_id", None)}
        if "hybrid_override_pattern" in outer:
            outer["hybrid_layer_pattern"] = outer.pop("hybrid_override_pattern")
        name = name or "megatron.bridge.models.gpt.model_config.BridgeGPTModelConfig"
        document = {"model": outer | {"_target_": name, "transformer": fields}}
    else:
        fields["activation_func"] = {"_target_": f"megatron.core.activations.{fields['activation_func']}"}
        document = {"model": fields | {"_target_": name or "megatron.bridge.models.gpt_provider.GPTModelProvider"}}
    file, weights = folder / "run_config.yaml", folder
    if writer == "nemo2":
        base = "nemo.collections.llm.gpt.model.base"
        document = {"_target_": f"{base}.GPTModel", "config": fields | {"_target_": name or f"{base}.GPTConfig"}}
        file, weights = folder / "context/model.yaml", folder / "weights"
        state = {f"module.{key}": tensor for key, tensor in state.items()}
    file.parent.mkdir(parents=True)
    file.write_text(yaml.safe_dump(document))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is one process
        checkpoint.save({key: tensor.contiguous().clone() for key, tensor in state.items()}, checkpoint_id=weights)
    (weights / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    return folder
