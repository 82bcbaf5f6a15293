"""Write Megatron-LM checkpoints of any family, from their `args`, in each of its three storages.

Nothing here comes from trtllm_export.
"""

import io
import json
import pickle
import re
from argparse import Namespace
from itertools import product
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from benchmarks.synthetic import saved

ROWS, COLUMNS = 0, 1
LLAMA = {
    "num_layers": 4, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 8, "kv_channels": 4,
    "group_query_attention": True, "num_query_groups": 4, "swiglu": True, "normalization": "RMSNorm",
    "norm_epsilon": 1e-6, "add_bias_linear": False, "position_embedding_type": "rope", "rotary_base": 10000,
    "untie_embeddings_and_output_weights": True, "max_position_embeddings": 128, "seq_length": 32, "bf16": True,
    "params_dtype": torch.bfloat16, "vocab_size": None, "padded_vocab_size": 512, "tokenizer_type": "NullTokenizer",
    "tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "expert_model_parallel_size": 1,
    "num_experts": None, "lr": 0.001,
}  # fmt: skip
KIMI_K2 = LLAMA | {
    "num_layers": 61, "hidden_size": 7168, "ffn_hidden_size": 18432, "num_attention_heads": 64, "kv_channels": 128,
    "multi_latent_attention": True, "qk_layernorm": True, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_head_dim": 128,
    "qk_pos_emb_head_dim": 64, "v_head_dim": 128, "rope_type": None, "rotary_scaling_factor": 32.0, "mscale": 1.0,
    "mscale_all_dim": 1.0, "num_experts": 384, "moe_layer_freq": [0] + [1] * 60, "moe_ffn_hidden_size": 2048,
    "moe_shared_expert_intermediate_size": 2048, "moe_router_topk": 8, "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True, "padded_vocab_size": 163840, "max_position_embeddings": 131072,
    "tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 1, "expert_model_parallel_size": 32,
}  # fmt: skip


class Weight(NamedTuple):
    """`pieces` are the rows of each fused projection, and `axis` is the one that tensor parallelism cuts."""

    pieces: dict
    inner: tuple = ()
    axis: int | None = None

    @property
    def shape(self):
        return (sum(self.pieces.values()), *self.inner)


def _weight(rows, *inner, axis=None):
    return Weight(rows if isinstance(rows, dict) else {"": rows}, inner, axis)


def _under(prefix, weights):
    return {prefix + name: weight for name, weight in weights.items()}


def _linear(name, rows, columns, axis=None, bias=False):
    weights = {f"{name}.weight": _weight(rows, columns, axis=axis)}
    return weights | ({f"{name}.bias": _weight(rows, axis=ROWS if axis == ROWS else None)} if bias else {})


def _attention(args):
    hidden, size, bias = args["hidden_size"], args["kv_channels"], args["add_bias_linear"]
    queries = args["num_attention_heads"] * size
    keys = args["num_query_groups"] * size if args["group_query_attention"] else queries
    gates = queries if args.get("attention_output_gate") else 0
    weights = {"linear_qkv.layer_norm_weight": _weight(hidden)}
    weights |= _linear("linear_qkv", queries + gates + 2 * keys, hidden, ROWS, bias)
    weights |= _linear("linear_proj", hidden, queries, COLUMNS, bias)
    if args.get("qk_layernorm"):
        weights |= {"q_layernorm.weight": _weight(size), "k_layernorm.weight": _weight(size)}
    if args.get("softmax_type") == "learnable":
        weights["core_attention.softmax_offset"] = _weight(args["num_attention_heads"], axis=ROWS)
    return _under("self_attention.", weights)


def _latent_attention(args):
    hidden, heads, q, kv = (args[it] for it in ("hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank"))
    nope, rotated, value = args["qk_head_dim"], args["qk_pos_emb_head_dim"], args["v_head_dim"]
    down_axis = ROWS if args.get("transformer_impl") == "local" else None
    weights = {
        **_linear("linear_q_down_proj", q, hidden, down_axis),
        **_linear("linear_kv_down_proj", kv + rotated, hidden, down_axis),
        "linear_q_up_proj.layer_norm_weight": _weight(q),
        "linear_kv_up_proj.layer_norm_weight": _weight(kv),
        **_linear("linear_q_up_proj", heads * (nope + rotated), q, ROWS),
        **_linear("linear_kv_up_proj", heads * (nope + value), kv, ROWS),
        **_linear("linear_proj", hidden, heads * value, COLUMNS),
    }
    return {"input_layernorm.weight": _weight(hidden)} | _under("self_attention.", weights)


def _mamba(args):
    hidden, heads = args["hidden_size"], args["mamba_num_heads"]
    inner, state = heads * args["mamba_head_dim"], args["mamba_num_groups"] * args["mamba_state_dim"]
    weights = {
        "in_proj.layer_norm_weight": _weight(hidden),
        **_linear("in_proj", {"z": inner, "x": inner, "B": state, "C": state, "dt": heads}, hidden, ROWS),
        "conv1d.weight": _weight({"x": inner, "B": state, "C": state}, 1, 4, axis=ROWS),
        "conv1d.bias": _weight({"x": inner, "B": state, "C": state}, axis=ROWS),
        **dict.fromkeys(("A_log", "D", "dt_bias"), _weight(heads, axis=ROWS)),
        "norm.weight": _weight(inner, axis=ROWS),
        **_linear("out_proj", hidden, inner, COLUMNS),
    }
    return _under("mixer.", weights)


def _delta_rule(args):
    hidden, heads = args["hidden_size"], args["linear_num_value_heads"]
    key, value = args["linear_num_key_heads"] * args["linear_key_head_dim"], heads * args["linear_value_head_dim"]
    convolved = {"query": key, "key": key, "value": value}
    weights = {
        "in_proj.layer_norm_weight": _weight(hidden),
        **_linear("in_proj", convolved | {"z": value, "beta": heads, "alpha": heads}, hidden, ROWS),
        "conv1d.weight": _weight(convolved, 1, 4, axis=ROWS),
        **dict.fromkeys(("A_log", "dt_bias"), _weight(heads, axis=ROWS)),
        "out_norm.weight": _weight(args["linear_value_head_dim"]),
        **_linear("out_proj", hidden, value, COLUMNS),
    }
    return _under("self_attention.", weights)


def _mlp(args, outer, inner):
    rows = {"gate": inner, "up": inner} if args["swiglu"] or args.get("quick_geglu") else inner
    bias = args["add_bias_linear"]
    return _linear("linear_fc1", rows, outer, ROWS, bias) | _linear("linear_fc2", outer, inner, COLUMNS, bias)


def _dense(args):
    hidden = args["hidden_size"]
    return _under(
        "mlp.", {"linear_fc1.layer_norm_weight": _weight(hidden)} | _mlp(args, hidden, args["ffn_hidden_size"])
    )


def _experts(args):
    hidden, count, latent = args["hidden_size"], args["num_experts"], args.get("moe_latent_size")
    weights = _linear("router", count, hidden, bias=args["add_bias_linear"])
    if args.get("moe_router_enable_expert_bias"):
        weights["router.expert_bias"] = _weight(count)
    if latent:
        weights |= _linear("fc1_latent_proj", latent, hidden) | _linear("fc2_latent_proj", hidden, latent)
    if shared := args.get("moe_shared_expert_intermediate_size"):
        weights |= _under("shared_experts.", _mlp(args, hidden, shared))
    if args.get("moe_shared_expert_gate"):
        weights["shared_experts.gate_weight"] = _weight(1, hidden)
    for expert in range(count):
        weights |= _under(f"experts.{expert}.", _mlp(args, latent or hidden, args["moe_ffn_hidden_size"]))
    return {"pre_mlp_layernorm.weight": _weight(hidden)} | _under("mlp.", weights)


def _layer(args, number):
    if pattern := args.get("hybrid_override_pattern"):
        return {"M": _mamba, "*": _attention, "-": _dense, "E": _experts}[pattern[number]](args)
    mixer = _latent_attention if args.get("multi_latent_attention") else _attention
    if (period := args.get("linear_attention_freq")) and (number + 1) % period:
        mixer = _delta_rule
    has_experts = args["num_experts"] and (not args.get("moe_layer_freq") or args["moe_layer_freq"][number])
    return mixer(args) | (_experts if has_experts else _dense)(args)


def weights_of(args):
    """Under the modules' names, with layers and experts numbered through the whole model."""
    hidden, layers = args["hidden_size"], args["num_layers"]
    table = _weight(args["padded_vocab_size"], hidden, axis=ROWS)
    weights = {"embedding.word_embeddings.weight": table}
    for number in range(layers):
        weights |= _under(f"decoder.layers.{number}.", _layer(args, number))
    weights[f"decoder.final_{'norm' if args.get('hybrid_override_pattern') else 'layernorm'}.weight"] = _weight(hidden)
    for number in range(args.get("mtp_num_layers") or 0):
        module = dict.fromkeys(("enorm.weight", "hnorm.weight", "final_layernorm.weight"), _weight(hidden))
        module |= _linear("eh_proj", hidden, 2 * hidden, ROWS) | _under("transformer_layer.", _layer(args, layers - 1))
        weights |= _under(f"mtp.layers.{number}.", module)
    return weights | ({"output_layer.weight": table} if args["untie_embeddings_and_output_weights"] else {})


def random_values(args):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(it.shape, generator=generator).bfloat16() for name, it in weights_of(args).items()}


def _ranks_for(name, args):
    tp = args["tensor_model_parallel_size"]
    return args.get("expert_tensor_parallel_size", tp) if ".experts." in name else tp


def share_of_rank(value, weight, rank, ranks):
    if weight.axis is None:
        return value.clone()
    return torch.cat([piece.chunk(ranks, weight.axis)[rank] for piece in value.split(list(weight.pieces.values()))])


def _as_grouped(name):
    return re.sub(r"experts\.(\d+)\.(.*)", r"experts.\2\1", name)


def _iteration(run, step):
    folder = run / f"iter_{step:07}"
    folder.mkdir(parents=True)
    (run / "latest_checkpointed_iteration.txt").write_text(str(step))
    return folder


def write_rank_files(run, args, values, stages=None, rename=_as_grouped, step=10):
    """`stages` has, for each pipeline stage, the layers of each of its virtual stages."""
    folder, weights = _iteration(run, step), weights_of(args)
    stages = stages or [[range(args["num_layers"])]]
    tp, expert_tp, ep = _ranks_for("", args), _ranks_for(".experts.", args), args["expert_model_parallel_size"]
    each = (args["num_experts"] or 0) // ep
    for (stage, chunks), rank in product(enumerate(stages), range(max(tp, expert_tp * ep))):
        group, states = rank // expert_tp % ep, [{"output_layer._extra_state": None} for _ in chunks]
        for (name, weight), (virtual, layers) in product(weights.items(), enumerate(chunks)):
            local, ranks = name, _ranks_for(name, args)
            if layer := re.match(r"decoder\.layers\.(\d+)", name):
                is_here = int(layer[1]) in layers
                local = name.replace(layer[0], f"decoder.layers.{int(layer[1]) - layers.start}")
            else:
                is_here = (stage, virtual) == ((0, 0) if "embedding" in name else (len(stages) - 1, len(chunks) - 1))
            if expert := re.search(r"\.experts\.(\d+)", name):
                is_here = is_here and int(expert[1]) // each == group
                local = local.replace(expert[0], f".experts.{int(expert[1]) % each}")
            if is_here:
                states[virtual][rename(local)] = share_of_rank(values[name], weight, rank % ranks, ranks)
        models = {f"model{at}" if len(states) > 1 else "model": state for at, state in enumerate(states)}
        place = f"mp_rank_{rank % tp:02}" + (f"_{stage:03}" if len(stages) > 1 else "")
        place += f"_{group:03}" if ep > 1 else ""
        (folder / place).mkdir(exist_ok=True)
        state = {"args": Namespace(**args), "iteration": step, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}}
        torch.save(state | models, folder / place / "model_optim_rng.pt")
    return folder


class Index:
    """torch.distributed.checkpoint's files. A chunk on the meta device leaves a hole in its file."""

    def __init__(self, folder):
        self.folder, self.entries, self.places = folder, {}, {}
        self.data = open(folder / "__0_0.distcp", "wb")  # noqa: SIM115

    def _store(self, key, blob, length):
        self.places[key] = _StorageInfo("__0_0.distcp", self.data.tell(), length or len(blob))
        self.data.seek(length, io.SEEK_CUR) if length else self.data.write(blob)

    def add_bytes(self, name, blob):
        self.entries[name] = metadata.BytesStorageMetadata()
        self._store(metadata.MetadataIndex(name), blob, None)

    def add_chunk(self, name, shape, offsets, value):
        empty = metadata.TensorStorageMetadata(metadata.TensorProperties(value.dtype), torch.Size(shape), [])
        chunks, offsets = self.entries.setdefault(name, empty).chunks, torch.Size(offsets)
        key = metadata.MetadataIndex(name, offsets, len(chunks))
        chunks.append(metadata.ChunkStorageMetadata(offsets, value.shape))
        self._store(key, None, 1500 + value.nbytes) if value.is_meta else self._store(key, saved(value.clone()), None)

    def close(self):
        self.data.truncate()
        self.data.close()
        index = metadata.Metadata(self.entries, storage_data=self.places)
        (self.folder / ".metadata").write_bytes(pickle.dumps(index, protocol=4))
        return self.folder


def _sharded_chunks(name, weight, value, args):
    """The key, whole shape, offsets and content of each chunk. Experts are stacked; only gate and up share a key."""
    expert = re.search(r"\.experts\.(\d+)", name)
    key = name.replace(expert[0], ".experts.experts") if expert else name
    top, ranks = 0, 1 if weight.axis is None else _ranks_for(name, args)
    for piece, rows in zip(weight.pieces, value.split(list(weight.pieces.values())), strict=True):
        is_apart = piece not in ("", "gate", "up")
        for rank, part in enumerate(rows.chunk(ranks, weight.axis or 0)):
            offsets = [0 if is_apart else top, *(0 for _ in weight.inner)]
            offsets[weight.axis or 0] += rank * part.shape[weight.axis or 0]
            if expert:
                yield key, (args["num_experts"], *weight.shape), (int(expert[1]), *offsets), part[None]
            else:
                yield (f"{key}.{piece}", rows.shape, offsets, part) if is_apart else (key, weight.shape, offsets, part)
        top += len(rows)


def write_torch_dist(run, args, values=None, optimizer=False, common_file=True, step=10):
    """Without `values` the data file is sparse. Newer releases have no `common_file`."""
    folder = _iteration(run, step)
    index, empty = Index(folder), saved([None])
    for name, weight in weights_of(args).items():
        value = values[name] if values else torch.empty(weight.shape, dtype=torch.bfloat16, device="meta")
        for key, shape, offsets, part in _sharded_chunks(name, weight, value, args):
            index.add_chunk(key, shape, offsets, part)
            for state in ("fp32_param", "exp_avg", "exp_avg_sq") if optimizer else ():
                chain = f"chained_{int('.experts.' in name)}." if args["num_experts"] else ""
                index.add_chunk(f"{chain}optimizer.state.{state}.{key}", shape, offsets, part)
        if re.search(r"linear_\w+\.weight", name):
            shard = f"{offsets[0]}_{shape[0]}" if ".experts." in name else "0_1"
            index.add_bytes(f"{key.removesuffix('weight')}_extra_state/shard_{shard}", empty)
    common = {"args": Namespace(**args), "iteration": step}
    if common_file:
        torch.save(common, folder / "common.pt")
    else:
        index.add_bytes("common_state/shard_0_1", saved([common]))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))
    return index.close()


def write_fsdp(run, args, values, step=10):
    """Float32, and cut wherever the data-parallel buckets end. Only SwiGLU's gate and up have keys of their own."""
    index = Index(_iteration(run, step))
    index.add_bytes("args", saved(Namespace(**args)))
    for name, weight in weights_of(args).items():
        ranks = 1 if weight.axis is None else _ranks_for(name, args)
        shares = [share_of_rank(values[name], weight, rank, ranks) for rank in range(ranks)]
        tensors = {"": torch.cat(shares, weight.axis or 0)}
        if "gate" in weight.pieces and args["swiglu"]:
            tensors = dict(zip(("_w", "_v"), values[name].chunk(2), strict=True))
        for suffix, tensor in tensors.items():
            key, cut, zeros = _as_grouped(name) + suffix, len(tensor) // 3, (0,) * len(weight.inner)
            index.add_chunk(f"model.module.{key}", tensor.shape, (cut, *zeros), tensor[cut:].float())
            if cut:
                index.add_chunk(f"model.module.{key}", tensor.shape, (0, *zeros), tensor[:cut].float())
            index.add_chunk(f"optimizer.state.module.{key}.exp_avg", tensor.shape, (0, *zeros), tensor.float())
    return index.close()
