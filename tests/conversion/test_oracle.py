"""Random shapes, chunkings, dtypes and splits, against a plain conversion in memory."""

import tempfile
from pathlib import Path
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.synthetic import LAYERS, Model, write_rank_files, write_torch_dist, write_zarr
from tests.conversion.helpers import contents, export, rank
from tests.support import SAMPLES
from trtllm_export import open_checkpoint
from trtllm_export.output.manifest import check_files, read_manifest

DTYPES = ["bfloat16", "float16", "float32"]


def padded_share(tensor, index, count):
    padding = tensor.new_zeros(-len(tensor) % count, *tensor.shape[1:])
    return torch.cat([tensor, padding]).chunk(count)[index]


def oracle(model, source, tp, pp, ep, parallel_embedding, dtype):
    """TensorRT-LLM's ranks, written out longhand."""
    ranks = []
    for stage, layers in enumerate(torch.arange(model.layers).tensor_split(pp)):
        for t in range(tp):
            out = {}
            embedding = source["model.embedding.word_embeddings.weight"]
            if stage == 0:
                out["transformer.vocab_embedding.weight"] = (
                    padded_share(embedding, t, tp) if parallel_embedding else embedding
                )
            for kind in ["weight", "bias"][: 1 + model.bias]:
                for local, layer in enumerate(layers):
                    own = {
                        name.removeprefix(LAYERS): it[layer] for name, it in source.items() if name.startswith(LAYERS)
                    }
                    made = oracle_layer(model, own, kind, t, tp, ep)
                    out |= {f"transformer.layers.{local}.{name}.{kind}": tensor for name, tensor in made.items()}
                if stage == pp - 1:
                    out[f"transformer.ln_f.{kind}"] = source[f"model.decoder.final_layernorm.{kind}"]
                    out["lm_head.weight"] = padded_share(source.get("model.output_layer.weight", embedding), t, tp)
            ranks.append({name: it.to(torch.float32 if "router" in name else dtype) for name, it in out.items()})
    return ranks


def oracle_layer(model, own, kind, t, tp, ep):
    def columns(tensor, index, count):
        return tensor.chunk(count, -1)[index] if kind == "weight" else tensor

    groups = own[f"self_attention.linear_qkv.{kind}"].unflatten(0, (model.kv_heads, -1, model.head_size))
    q = groups[:, :-2].flatten(0, 1).chunk(tp)[t]
    k, v = (groups[:, i].repeat_interleave(max(1, tp // model.kv_heads), 0).chunk(tp)[t] for i in (-2, -1))
    out = {
        "input_layernorm": own[f"self_attention.linear_qkv.layer_norm_{kind}"],
        "attention.qkv": torch.cat([q, k, v]).flatten(0, 1),
        "attention.dense": columns(own[f"self_attention.linear_proj.{kind}"], t, tp),
    }
    if not model.experts:
        gate, up = own[f"mlp.linear_fc1.{kind}"].chunk(2)
        return out | {
            "post_layernorm": own[f"mlp.linear_fc1.layer_norm_{kind}"],
            "mlp.fc": gate.chunk(tp)[t],
            "mlp.gate": up.chunk(tp)[t],
            "mlp.proj": columns(own[f"mlp.linear_fc2.{kind}"], t, tp),
        }
    fc1, fc2 = (own[f"mlp.experts.experts.linear_fc{n}.weight"].chunk(ep)[t % ep] for n in (1, 2))
    gate, up = (half.chunk(tp // ep, 1)[t // ep] for half in fc1.chunk(2, 1))
    return out | {
        "post_layernorm": own["pre_mlp_layernorm.weight"],
        "mlp.router": own["mlp.router.weight"],
        "mlp.fc": torch.cat([up, gate], 1),
        "mlp.proj": columns(fc2, t // ep, tp // ep),
    }


@st.composite
def jobs(draw, experts=True):
    tp = draw(st.sampled_from([1, 2, 3, 4]))
    kv_heads = draw(st.sampled_from([count for count in (1, 2, 3, 4, 6, 8) if count % tp == 0 or tp % count == 0]))
    ep = draw(st.sampled_from([0, 0, *(size for size in range(1, tp + 1) if tp % size == 0 and experts)]))
    model = Model(
        layers=draw(st.integers(1, 4)),
        hidden=draw(st.integers(1, 9)),
        heads=max(tp, kv_heads) * draw(st.integers(1, 2)),
        kv_heads=kv_heads,
        head_size=draw(st.sampled_from([2, 4])),
        ffn=tp * draw(st.integers(1, 4)),
        vocab=draw(st.integers(1, 11)),
        experts=2 * ep,
        bias=not ep and draw(st.booleans()),
        tied=draw(st.booleans()),
        dtype=getattr(torch, draw(st.sampled_from(DTYPES))),
    )
    split = {
        "tp": tp,
        "pp": draw(st.integers(1, model.layers)),
        "ep": ep or 1,
        "parallel_embedding": draw(st.booleans()),
    }
    return model, split, draw(st.sampled_from(DTYPES))


def inside_larger(chunk):
    larger = torch.full([size + 3 for size in chunk.shape], torch.nan, dtype=chunk.dtype)
    return larger[tuple(slice(1, size + 1) for size in chunk.shape)].copy_(chunk)


def column_major(chunk):
    return chunk.transpose(0, -1).contiguous().transpose(0, -1)


def assert_matches_oracle(source, model, tensors, split, dtype, block_bytes):
    out = source.parent / "out"
    with (
        mock.patch("trtllm_export.stream.bands.BAND_BYTES", block_bytes),
        mock.patch("trtllm_export.stream.dividing.JOB_BYTES", 3 * block_bytes),
        mock.patch("trtllm_export.storage.reading._LONGEST_SPAN", block_bytes),
    ):
        export(source, out, dtype=dtype, **split)
    for number, expected in enumerate(oracle(model, tensors, **split, dtype=getattr(torch, dtype))):
        torch.testing.assert_close(rank(out, number), expected, rtol=0, atol=0)
    assert check_files(out, read_manifest(out)) == []


@settings(max_examples=80)
@given(
    jobs(), st.data(), st.sampled_from([torch.clone, inside_larger, column_major]), st.sampled_from([16, 100, 1 << 20])
)
def test_torch_dist_in_any_chunks(job, data, store, block_bytes):
    model, split, dtype = job
    tensors = model.random_tensors()
    cuts = {
        name: [sorted({0, size, *data.draw(st.lists(st.integers(0, size), max_size=2))}) for size in tensor.shape]
        for name, tensor in tensors.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        source = write_torch_dist(Path(scratch) / "source", model.config(), tensors, cuts=cuts, store=store)
        assert_matches_oracle(source, model, tensors, split, dtype, block_bytes)
        for name, array in open_checkpoint(source, no_tokenizer=True).state_dict.items():
            assert torch.equal(torch.from_numpy(array.astype("f4")), tensors[name].float())


@given(jobs(experts=False), st.sampled_from([1, 2, 3]), st.sampled_from([1, 2]), st.booleans())
def test_rank_files_and_zarr_from_any_saved_split(job, saved_tp, saved_pp, zarr):
    model, split, dtype = job
    grown = {name: getattr(model, name) * saved_tp for name in ("heads", "kv_heads", "ffn", "vocab")}
    model = Model(**vars(model) | grown | {"layers": model.layers * saved_pp})
    if model.kv_heads % split["tp"] and split["tp"] % model.kv_heads:
        split["tp"] = 1
    tensors = model.random_tensors()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (Path(scratch) / "source", model.config(), tensors, saved_tp)
        source = write_zarr(*arguments) if zarr else write_rank_files(*arguments, saved_pp)
        assert_matches_oracle(source, model, tensors, split, dtype, 64)


@settings(max_examples=15)
@given(jobs(), st.randoms(use_true_random=False))
def test_jobs_for_any_ranks_add_up_to_the_whole(job, random):
    model, split, dtype = job
    with tempfile.TemporaryDirectory() as scratch:
        source = write_torch_dist(Path(scratch) / "source", model.config(), model.random_tensors())
        whole = export(source, source.with_name("whole"), dtype=dtype, **split).out
        ranks = random.sample(range(split["tp"] * split["pp"]), split["tp"] * split["pp"])
        for share in filter(None, (ranks[0::3], ranks[1::3], ranks[2::3])):
            assert not (source.with_name("parts") / "config.json").exists()
            export(source, source.with_name("parts"), dtype=dtype, ranks=share, **split)
        assert contents(source.with_name("parts")) == contents(whole)


def test_zarr_from_before_november_2023_holds_gate_and_up_by_rank(tmp_path):
    model, name = Model(), f"{LAYERS}mlp.linear_fc1.weight"
    tensors = model.random_tensors()
    by_rank = tensors[name].unflatten(1, (2, 2, -1)).transpose(1, 2).flatten(1, 3)
    cuts = {name: [[0, 1, 2], [0, model.ffn, 2 * model.ffn], [0, model.hidden]]}
    source = write_zarr(tmp_path / "source", model.config(), tensors | {name: by_rank}, tp=2, cuts=cuts)
    assert_matches_oracle(
        source, model, tensors, {"tp": 1, "pp": 1, "ep": 1, "parallel_embedding": False}, "bfloat16", 64
    )


def test_megatron_legacy_holds_each_ranks_q_then_k_then_v(tmp_path):
    """Which is how a TensorRT-LLM rank holds them."""
    source = SAMPLES / "gpt2b/legacy-tp2.nemo"
    out = export(source, tmp_path / "out", tp=2, dtype="float32", overrides={"megatron_legacy": True}).out
    stored = open_checkpoint(source).state_dict[
        "model.language_model.encoder.layers.0.self_attention.query_key_value.weight"
    ]
    for number, rows in enumerate(torch.from_numpy(stored.astype("float32")).chunk(2)):
        assert torch.equal(rank(out, number)["transformer.layers.0.attention.qkv.weight"], rows)
