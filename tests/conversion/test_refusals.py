"""Bad input: a message that names the cause, exit 1, and no output."""

import os
import pickle
import tarfile

import pytest
import torch
import yaml

from benchmarks.synthetic import LAYERS, Model, write_config, write_rank_files, write_zarr
from tests.conversion.helpers import (
    TINY,
    assert_refused,
    contents,
    copied,
    export,
    invoke,
    make,
    packed,
    rank,
    unpacked,
)
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2, SAMPLES
from trtllm_export import ExportError, convert, open_checkpoint
from trtllm_export.base import limits

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 675840\n"
FC2 = f"{LAYERS}mlp.linear_fc2.weight"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("length", [0, 100, 512, 1536, 20_000, 300_000, 660_000])
def test_a_truncated_archive(length, tmp_path, out):
    (tmp_path / "a.nemo").write_bytes(LLAMA_NEMO1.read_bytes()[:length])
    assert_refused(tmp_path / "a.nemo", out, "a.nemo", "truncated" if length >= 512 else "not a NeMo checkpoint")


def test_a_truncated_gzip_archive(tmp_path, out):
    archive = packed(make(tmp_path / "folder"), tmp_path / "a.nemo", mode="w:gz")
    archive.write_bytes(archive.read_bytes()[:-900])
    assert_refused(archive, out, "gzip", "truncated")


@pytest.mark.parametrize("name", ["model_config.yaml", "model_weights/.metadata", "model_weights/__0_0.distcp", None])
def test_a_git_lfs_pointer(name, tmp_path, out):
    source = make(tmp_path / "folder") if name else tmp_path / "a.nemo"
    (source / name if name else source).write_bytes(POINTER)
    assert_refused(source, out, "Git LFS", "git lfs pull")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model_weights/.metadata", None, [".metadata", "hidden file"]),
        ("model_weights/.metadata", b"", [".metadata", "not the index"]),
        ("model_weights/.metadata", pickle.dumps({"a": 1}), [".metadata", "not the index"]),
        ("model_weights/__0_0.distcp", None, ["lacks __0_0.distcp"]),
        ("model_weights/__0_0.distcp", b"PK", ["__0_0.distcp", "truncated"]),
        ("model_weights/metadata.json", b'{"sharded_backend": "fsdp_dtensor"}', ["fsdp_dtensor"]),
        ("model_config.yaml", None, ["weights but no config"]),
        ("model_config.yaml", b"", ["model_config.yaml is empty"]),
        ("model_config.yaml", b"- 1\n", ["is a list"]),
        ("model_config.yaml", b"a: [", ["not valid YAML"]),
        ("model_config.yaml", b"a: 1\n", ["lacks num_layers"]),
        ("model_config.yaml", b"num_layers: 2\nnum_layers: 3\n", ["sets num_layers twice"]),
    ],
)
def test_a_lost_or_wrong_file(name, content, words, tmp_path, out):
    file = make(tmp_path / "folder") / name
    file.unlink() if content is None else file.write_bytes(content)
    assert_refused(tmp_path / "folder", out, *words)


def test_a_lost_zarr_chunk_is_not_zeros(tmp_path, out):
    source = write_zarr(tmp_path / "folder", TINY.config(), TINY.random_tensors())
    (source / "model_weights" / FC2 / "1.0.0").unlink()
    assert_refused(source, out, "linear_fc2.weight", "1.0.0")


def test_a_lost_rank_file(tmp_path, out):
    source = write_rank_files(tmp_path / "folder", TINY.config(), TINY.random_tensors(), tp=2)
    (source / "mp_rank_01/model_weights.ckpt").unlink()
    (source / "mp_rank_01").rmdir()
    assert_refused(source, out, "mp_rank_01", "TP 2")


def test_nothing_that_a_pickle_or_target_names_is_run(tmp_path, out):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = copied(LLAMA_NEMO2, tmp_path / "folder")
    config = source / "context/model.yaml"
    config.write_text(config.read_text() + f"trap: {{_target_: os.mkdir, _args_: [{tmp_path / 'ran'}]}}\n")
    assert open_checkpoint(source).spec.layers == 4
    (source / "weights/.metadata").write_bytes(pickle.dumps(Trap()))
    assert_refused(source, out, "not the index")


@pytest.mark.parametrize("path", ["../../outside", "/etc/hostname"])
def test_an_index_cannot_lead_outside(path, tmp_path, out):
    index = make(tmp_path / "folder") / "model_weights/.metadata"
    copied(index.with_name("__0_0.distcp"), tmp_path / "outside")
    metadata = pickle.loads(index.read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = path
    index.write_bytes(pickle.dumps(metadata))
    assert_refused(tmp_path / "folder", out, f"lacks {path}")


def test_an_archives_link_cannot_lead_outside(tmp_path, out):
    folder = make(tmp_path / "folder")
    (folder / "model_config.yaml").rename(tmp_path / "outside.yaml")
    (folder / "model_config.yaml").symlink_to(tmp_path / "outside.yaml")
    assert_refused(packed(folder, tmp_path / "a.nemo"), out, "no config")


@pytest.mark.parametrize("change", [lambda chunks: chunks.pop(), lambda chunks: chunks.append(chunks[0])])
def test_chunks_must_tile_their_tensor(change, tmp_path, out):
    index = make(tmp_path / "folder", tp=2) / "model_weights/.metadata"
    metadata = pickle.loads(index.read_bytes())
    change(metadata.state_dict_metadata[FC2].chunks)
    index.write_bytes(pickle.dumps(metadata))
    assert_refused(tmp_path / "folder", out, "linear_fc2", "gap or overlap")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("num_layers=3", ["num_layers is 3", "hold 2 layers"]),
        ("num_layers=1", ["num_layers is 1", "hold 2 layers"]),
        ("ffn_hidden_size=64", ["linear_fc1.weight has shape [64, 16]", "[128, 16]", "ffn_hidden_size"]),
        ("num_query_groups=4", ["linear_qkv.weight", "num_query_groups"]),
        ("num_query_groups=3", ["num_query_groups is 3", "num_attention_heads 4"]),
        ("bias=true", ["linear_qkv.bias is missing"]),
        ("override_vocab_size=41", ["word_embeddings", "[41, 16]"]),
        ("share_embeddings_and_output_weights=maybe", ["invalid share_embeddings_and_output_weights"]),
        ("hidden_size=-4", ["invalid hidden_size: -4"]),
        ("position_embedding_type=alibi", ["position_embedding_type", "alibi"]),
        ("activation=approx-gelu", ["approx-gelu"]),
        ("window_size=[8, 8]", ["window_size", "causal"]),
        ("softmax_scale=0.125", ["granite", "Use --format hf"]),
        ("rotary_interleaved=true", ["rotary_percent"]),
        ("name=megatron_falcon_gpt", ["Falcon"]),
        ("multi_latent_attention=true", ["multi_latent_attention"]),
        ("num_layer=2", ["no effect", "num_layers"]),
        ("target=nemo.collections.asr.models.EncDecCTCModelBPE", ["EncDecCTCModelBPE", "GPT and T5"]),
        ("target=nemo.collections.nlp.models.MegatronMambaModel", ["MegatronMambaModel"]),
    ],
)
def test_a_config_that_is_wrong_or_cannot_be_expressed(setting, words, tmp_path, out):
    assert_refused(make(tmp_path / "folder"), out, *words, options=["--no-tokenizer", "--set", setting])


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("llm.gpt.model.hyena.HyenaConfig", "Hyena"),
        ("llm.bert.model.bert.BertConfig", "BERT"),
        ("vlm.Neva", "multimodal"),
    ],
)
def test_other_nemo_2_models(target, kind, out):
    assert_refused(LLAMA_NEMO2, out, kind, options=["--set", f"_target_=nemo.collections.{target}"])


def test_a_switch_of_the_code_before_megatron_core_is_refused_only_there(tmp_path, out):
    options = ["--no-tokenizer", "--set", "transformer_block_type=post_ln"]
    assert_refused(SAMPLES / "gpt2b/legacy-tp2.nemo", out, "transformer_block_type", "post_ln", options=options)
    assert invoke("convert", make(tmp_path / "folder"), "-o", out, *options).exit_code == 0


def test_a_stray_tensor(tmp_path, out):
    tensors = TINY.random_tensors() | {"model.rm_head.weight": torch.ones(1, 16).bfloat16()}
    assert_refused(make(tmp_path / "folder", tensors=tensors), out, "rm_head.weight", "no place")


def test_a_tied_head_may_be_stored_if_it_is_the_embedding(tmp_path, out):
    tensors, tied = TINY.random_tensors(), {"share_embeddings_and_output_weights": True}
    assert_refused(make(tmp_path / "differs", tensors=tensors, config=tied), out, "differs from the embedding", "--set")
    embedding = tensors["model.output_layer.weight"] = tensors["model.embedding.word_embeddings.weight"]
    export(make(tmp_path / "same", tensors=tensors, config=tied), out)
    assert torch.equal(rank(out)["lm_head.weight"], embedding)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--tp 3", ["cannot be split 3 ways", "num_attention_heads is 4", "Use --tp 1, 2 or 4."]),
        ("--pp 5", ["num_layers is 4"]),
        ("--tp 2 --ep 2", ["no experts"]),
        ("--tp 2 --format hf", ["--tp"]),
        ("--tp 2 --ranks 1-2", ["ranks 0 to 1"]),
        ("--format nemo --ranks 0", ["--ranks"]),
        ("--no-tokenizer --tokenizer x", ["contradict"]),
    ],
)
def test_options_that_do_not_fit(options, words, out):
    assert_refused(LLAMA_NEMO1, out, *words, options=options.split())


@pytest.mark.parametrize("options", ["--tp 0", "--dtype int8", "--set name", "--set a=[", "--ranks 3-1", "--ranks x"])
def test_misuse_exits_with_2(options, out):
    assert invoke("convert", LLAMA_NEMO1, "-o", out, *options.split()).exit_code == 2


def test_python_callers_get_the_same_checks(out):
    with pytest.raises(TypeError, match="tensor_parallel"):
        convert(LLAMA_NEMO1, out, tensor_parallel=2)
    with pytest.raises(ExportError, match="bfloat16, float16 or float32"):
        convert(LLAMA_NEMO1, out, dtype="bf17")
    with pytest.raises(ExportError, match="tp cannot be 0"):
        convert(LLAMA_NEMO1, out, tp=0)


def test_t5_has_no_hf_form(out):
    assert_refused(SAMPLES / "t5/relative-tp2.nemo", out, "T5", "Use --format trtllm", options=["--format", "hf"])


def test_no_tokenizer_is_refused_unless_asked_for(tmp_path, out):
    assert_refused(make(tmp_path / "folder"), out, "--tokenizer", "--no-tokenizer", options=[])


@pytest.mark.parametrize("options", [[], ["--tp", "2", "--ranks", "0"], ["--format", "nemo"]])
def test_a_flipped_bit(options, tmp_path, out):
    tensors = TINY.random_tensors()
    data = make(tmp_path / "folder", tensors=tensors) / "model_weights/__0_0.distcp"
    raw = bytearray(data.read_bytes())
    raw[raw.index(tensors[FC2][1, -1].view(torch.uint8).numpy().tobytes()) + 62] ^= 1  # in rank 1's columns
    data.write_bytes(raw)
    assert_refused(tmp_path / "folder", out, "CRC-32", "linear_fc2", options=["--no-tokenizer", *options])
    with pytest.raises(ExportError, match="CRC-32"):
        open_checkpoint(tmp_path / "folder").state_dict[FC2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.inf, "infinity")])
def test_nan_and_infinity_leave_an_earlier_export_alone(dtype, value, word, tmp_path, out):
    tensors = Model(dtype=dtype).random_tensors()
    before = contents(export(make(tmp_path / "good", tensors=tensors), out).out)
    tensors[FC2][1, 3, 30] = value
    options = ["--no-tokenizer", "--overwrite", "--tp", "2", "--pp", "2"]
    assert_refused(make(tmp_path / "bad", tensors=tensors), out, word, "linear_fc2.weight[1]", options=options)
    assert contents(out) == before


def test_overflow_in_a_cast(tmp_path, out):
    tensors = Model(dtype=torch.float32).random_tensors()
    tensors[FC2][0, 0, 0] = -65519.0
    export(make(tmp_path / "fits", tensors=tensors), tmp_path / "half", dtype="float16")
    assert rank(tmp_path / "half")["transformer.layers.0.mlp.proj.weight"][0, 0] == -65504
    tensors[FC2][0, 0, 0] = -65520.0
    words = ("linear_fc2", "65520", "--dtype bfloat16")
    assert_refused(
        make(tmp_path / "over", tensors=tensors), out, *words, options=["--no-tokenizer", "--dtype", "float16"]
    )


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        ("a: " + "[" * 500 + "]" * 500, "levels of nesting"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60)), "values"),
        ("a: &a [*a]", "values"),
        (yaml.safe_dump(TINY.config(num_layers=10**9)), "layers"),
        (yaml.safe_dump(TINY.config(num_moe_experts=10**9)), "experts"),
    ],
    ids=["nesting", "aliases", "cycle", "layers", "experts"],
)
def test_limits_on_a_config(text, unit, tmp_path, out):
    (make(tmp_path / "folder") / "model_config.yaml").write_text(text)
    assert_refused(tmp_path / "folder", out, "over the limit", unit)


@pytest.mark.parametrize("name", ["model_config.yaml", "model_weights/.metadata"])
def test_limits_on_sizes(name, tmp_path, out):
    os.truncate(make(tmp_path / "folder") / name, limits.INDEX_BYTES + 1)
    assert_refused(tmp_path / "folder", out, name, "over the limit")


def test_the_limit_on_members(tmp_path, out, monkeypatch):
    monkeypatch.setattr(limits, "ARCHIVE_MEMBERS", 5)
    assert_refused(LLAMA_NEMO1, out, "limit of 5 members")


def test_the_limit_on_expansion(tmp_path, out):
    write_config(tmp_path / "folder", TINY.config())
    os.truncate(tmp_path / "folder/model_config.yaml", 80 << 20)
    with tarfile.open(tmp_path / "a.nemo", "w:gz", compresslevel=1) as tar:
        tar.add(tmp_path / "folder", ".")
    assert_refused(tmp_path / "a.nemo", out, "bytes when expanded")


def test_the_source_is_never_written_to(tmp_path):
    folder = unpacked(LLAMA_NEMO1, tmp_path / "folder")
    assert_refused(folder, folder / "out", "overlaps the source")
    hf = convert(folder, tmp_path / "hf", format="hf").out
    assert_refused(hf, hf, "overlaps the source", options=["--overwrite"])
