"""Plain Megatron-LM, in each of its storages."""

import re
import shutil

import pytest
import torch
from torch.testing import assert_close

from benchmarks.megatron_lm import LLAMA, random_values, write_fsdp, write_rank_files, write_torch_dist
from tests.conversion.helpers import assert_logits, assert_refused, config_of, export, invoke, load_model
from tests.conversion.megatron_args import FAMILIES, hf_tensors, parallel
from tests.support import SAMPLES
from tests.zoo import TOKENIZER
from trtllm_export import convert, inspect

AS_HF = ("--no-tokenizer", "--format", "hf")
NEWEST = SAMPLES / "llama31/megatron-v0.21"


def written(run, args=LLAMA, write=write_torch_dist, **options):
    return write(run, args, random_values(args), **options)


def assert_as_from_one_rank(source, args, tmp_path):
    """The samples and the longhand test vouch for torch_dist."""
    expected = hf_tensors(written(tmp_path / "plain", args | parallel()), tmp_path / "expected", dtype="float32")
    assert_close(hf_tensors(source, tmp_path / "out", dtype="float32"), expected, atol=0, rtol=0)
    assert config_of(tmp_path / "out") == config_of(tmp_path / "expected")


def rewrite(file, change):
    state = torch.load(file, weights_only=False)
    change(state)
    torch.save(state, file)


@pytest.mark.parametrize("source", [NEWEST, SAMPLES / "nemotron_h_moe/megatron-torch-tp2"])
def test_megatrons_own_files_give_the_twins_logits(source, tmp_path):
    conversion = convert(source, tmp_path / "out", format="hf", tokenizer=None if source == NEWEST else TOKENIZER)
    assert conversion.checkpoint.unknown_fields == []
    assert_logits(load_model(conversion.out), source.parent / "logits.safetensors")


def test_rank_files_in_longhand(tmp_path):
    args = FAMILIES["qwen3_moe"] | parallel(tp=4, pp=2, ep=2, expert_tp=2)
    values = random_values(args)
    stages = [[range(1), range(2, 3)], [range(1, 2), range(3, 4)]]
    found = hf_tensors(write_rank_files(tmp_path / "run", args, values, stages), tmp_path / "out")
    for layer in range(4):
        stored, ours = f"decoder.layers.{layer}.", f"model.layers.{layer}."
        groups = values[f"{stored}self_attention.linear_qkv.weight"].view(4, 16, 16)  # two queries, a key and a value
        assert torch.equal(found[f"{ours}self_attn.q_proj.weight"], groups[:, :8].flatten(0, 1))
        assert torch.equal(found[f"{ours}self_attn.v_proj.weight"], groups[:, 12:].flatten(0, 1))
        assert torch.equal(
            found[f"{ours}self_attn.o_proj.weight"], values[f"{stored}self_attention.linear_proj.weight"]
        )
        for expert in (f"mlp.experts.{number}." for number in range(8)):
            assert torch.equal(
                found[f"{ours}{expert}up_proj.weight"], values[f"{stored}{expert}linear_fc1.weight"][12:]
            )
            assert torch.equal(found[f"{ours}{expert}down_proj.weight"], values[f"{stored}{expert}linear_fc2.weight"])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("write", "sizes", "options"),
    [
        (write_rank_files, parallel(tp=4, pp=2, ep=2, expert_tp=1), {"stages": [[range(3)], [range(3, 4)]]}),
        (write_rank_files, parallel(tp=2, ep=4), {}),
        (write_fsdp, parallel(tp=2, ep=2, expert_tp=4), {}),
        (write_torch_dist, parallel(tp=2, ep=2), {"optimizer": True, "common_file": False}),
    ],
)
def test_every_family_in_every_storage(family, write, sizes, options, tmp_path):
    args = FAMILIES[family] | sizes
    if not args["num_experts"]:
        args["expert_model_parallel_size"] = 1
    written(tmp_path / "run", args, write, **options)
    report = inspect(tmp_path / "run", no_tokenizer=True)
    assert (report.format, report.unknown_fields) == ("megatron", [])
    assert_as_from_one_rank(tmp_path / "run", args, tmp_path)
    assert config_of(tmp_path / "out")["model_type"] == family


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_layers_without_transformer_engine(family, tmp_path):
    """They have norms of their own, a module for each expert, and latent projections that are split."""

    def rename(name):
        name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
        name = name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
        name = re.sub(r"linear_(q|kv)_up_proj\.layer_norm_", r"\1_layernorm.", name)
        return name.replace(".experts.", ".experts.local_experts.")

    args = FAMILIES[family] | parallel(tp=2) | {"transformer_impl": "local"}
    assert_as_from_one_rank(written(tmp_path / "run", args, write_rank_files, rename=rename), args, tmp_path)


def test_fused_down_projections_and_mambas_newer_names(tmp_path):
    def fuse(state):
        model = state["model"]
        for name in [name for name in model if "linear_q_down_proj" in name]:
            fused = name.replace("linear_q_", "linear_qkv_")
            model[fused] = torch.cat([model.pop(name), model.pop(name.replace("linear_q_", "linear_kv_"))])
            norm = name.replace("self_attention.linear_q_down_proj", "input_layernorm")
            model[fused.replace("weight", "layer_norm_weight")] = model.pop(norm)

    args = FAMILIES["deepseek_v3"] | parallel(tp=2) | {"transformer_impl": "local"}
    for file in written(tmp_path / "latent/run", args, write_rank_files).glob("*/*.pt"):
        rewrite(file, fuse)
    assert_as_from_one_rank(tmp_path / "latent/run", args, tmp_path / "latent")

    def rename(name):
        return name.replace("conv1d.", "conv1d_")

    args = FAMILIES["nemotron_h"] | parallel(tp=2)
    assert_as_from_one_rank(written(tmp_path / "run", args, write_rank_files, rename=rename), args, tmp_path)


def test_rank_files_that_cannot_be_merged(tmp_path):
    args, out = FAMILIES["qwen3_moe"] | parallel(tp=2, ep=2), tmp_path / "out"
    source = written(tmp_path / "run", args, write_rank_files)
    lost = written(tmp_path / "lost", args | {"expert_tensor_parallel_size": 4}, write_rank_files)
    assert_refused(lost, out, "expert_tensor_parallel_size", "same file")
    assert_refused(source, out, "num_moe_experts", options=("--no-tokenizer", "--set", "num_experts=4"))
    for name, words in (("mlp.experts.weight1", "holds experts in a form"), ("novel.weight", "split between ranks")):
        for file in source.glob("*/*.pt"):
            rewrite(file, lambda it, key=f"decoder.layers.0.{name}": it.update(model={key: torch.ones(2)}))
        assert_refused(source, out, name, words)
    shutil.rmtree(source / "mp_rank_01_001")
    assert_refused(source, out, "lacks mp_rank_01_001/model_optim_rng.pt", "TP 2, PP 1 and EP 2")


def test_mambas_sizes_must_fit_its_fused_rows(tmp_path):
    source = written(tmp_path / "run", FAMILIES["nemotron_h"], write_rank_files)
    options = (*AS_HF, "--set", "mamba_state_dim=6")
    assert_refused(source, tmp_path / "out", "mixer.in_proj.weight", "24 for B", options=options)


@pytest.mark.parametrize("saves_config", [False, True])
@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        ({"norm_epsilon": 0.01}, "rms_norm_eps", 0.01),
        ({"layernorm_epsilon": 0.01}, "rms_norm_eps", 0.01),
        ({"untie_embeddings_and_output_weights": False}, "tie_word_embeddings", True),
        ({"share_embeddings_and_output_weights": True}, "tie_word_embeddings", True),
        ({"use_rope_scaling": False}, "rope_scaling", None),
        ({"rotary_base": 77}, "rope_theta", 77),
        ({"vocab_size": 300}, "vocab_size", 300),
    ],
)
def test_set_takes_either_spelling(overrides, key, value, saves_config, tmp_path):
    values = random_values(LLAMA)
    values["output_layer.weight"] = values["embedding.word_embeddings.weight"]
    source = NEWEST if saves_config else write_torch_dist(tmp_path / "run", LLAMA | {"use_rope_scaling": True}, values)
    export(source, tmp_path / "out", format="hf", overrides=overrides)
    assert config_of(tmp_path / "out").get(key) == value


def test_fsdps_master_weights_are_exported_in_the_precision_of_training(tmp_path):
    assert export(written(tmp_path / "run", write=write_fsdp), tmp_path / "out").checkpoint.dtype == "bfloat16"


def test_what_args_leave_unsaid(tmp_path):
    def config(name, args):
        return config_of(export(written(tmp_path / name, args), tmp_path / f"{name}-hf", format="hf").out)

    assert config("heads", LLAMA | {"group_query_attention": False, "num_query_groups": 1})["num_key_value_heads"] == 8
    yarn = config("latent", FAMILIES["deepseek_v3"])["rope_scaling"]
    assert (yarn["factor"], yarn["original_max_position_embeddings"]) == (4, 4096)
    yarn = config("yarn", FAMILIES["gpt_oss"])["rope_scaling"]
    assert (yarn["factor"], yarn["original_max_position_embeddings"], yarn.get("truncate", True)) == (4, 4096, True)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("activation_func_tanh_clamp_scale", 4.0),
        ("attn_logit_softcapping", 30.0),
        ("enable_mhc_connections", True),
        ("export_qk_l2_norm", True),
        ("moe_mlp_glu_interleave_size", 32),
        ("moe_num_hash_layers", 1),
        ("moe_router_load_balancing_type", "quantile_balancing"),
        ("moe_shortcut_connection", True),
        ("moe_use_norm_before_up_proj", True),
        ("retro_add_retriever", True),
        ("use_legacy_models", True),
        ("use_mup", True),
        ("wide_residual_num_streams", 2),
        ("yaml_cfg", "model.yaml"),
    ],
)
def test_other_mathematics_is_refused_by_name(flag, value, tmp_path):
    assert_refused(written(tmp_path / "run", FAMILIES["qwen3_moe"] | {flag: value}), tmp_path / "out", flag)


def test_modelopts_switch_for_yarn_is_settled_by_the_flags_that_the_refusal_gives(tmp_path):
    source = written(
        tmp_path / "run", FAMILIES["gpt_oss"] | {"position_embedding_type": "rope", "enable_gpt_oss": True}
    )
    refusal = invoke("convert", source, "-o", tmp_path / "out", *AS_HF)
    flags = [word for setting in re.findall(r"--set\s+(\w+=\w+)", refusal.stderr) for word in ("--set", setting)]
    assert (refusal.exit_code, invoke("convert", source, "-o", tmp_path / "out", *AS_HF, *flags).exit_code) == (1, 0)
    yarn = config_of(tmp_path / "out")["rope_scaling"]
    assert (yarn["factor"], yarn["original_max_position_embeddings"], yarn["truncate"]) == (32, 131072, False)


def test_later_fields_and_custom_layers_are_pointed_out(tmp_path):
    later = dict.fromkeys(("mamba_novelty", "mtp_novelty", "novel_func", "novel_loss", "novel_parallel"), 1)
    args = LLAMA | later | {"spec": ["my_layers", "spec"], "lr_novelty": 1, "moe_router_force_biased": 0.5}
    report = inspect(written(tmp_path / "run", args), no_tokenizer=True)
    assert report.unknown_fields == list(later)
    assert any("spec is my_layers.spec" in note for note in report.notes)


@pytest.mark.parametrize(
    ("flags", "mend"),
    [
        ({"use_rope_scaling": True, "rope_scaling_factor": 32.0}, "rope_scaling_factor=8"),
        ({"rotary_seq_len_interpolation_factor": 4}, "seq_len_interpolation_factor=1"),
    ],
)
def test_flags_that_megatrons_own_scripts_ignored_are_pointed_out(flags, mend, tmp_path):
    source = written(tmp_path / "run", LLAMA | flags)
    assert f"--set {mend}." in " ".join(inspect(source, no_tokenizer=True).notes)
    assert "ignored" not in invoke("inspect", source, "--no-tokenizer", "--set", mend).output


def test_the_tokenizer_gives_the_vocabulary(tmp_path):
    args = LLAMA | {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": "/data/my-tokenizer"}
    source = written(tmp_path / "run", args)
    assert_refused(source, tmp_path / "out", "/data/my-tokenizer", "--tokenizer", options=())
    shutil.copytree(TOKENIZER, source / "my-tokenizer")
    assert config_of(convert(source, tmp_path / "out", format="hf").out)["vocab_size"] == 384


@pytest.mark.parametrize("write", [write_torch_dist, write_rank_files, write_fsdp])
def test_run_folders(write, tmp_path):
    def chosen(path):
        return inspect(path, no_tokenizer=True).source.rpartition("/")[2]

    run = tmp_path / "run"
    for step in (5, 30, 20):  # the tracker never reached 30
        latest = written(run, write=write, step=step)
    assert chosen(run) == chosen(tmp_path) == "iter_0000020"
    for part in [*latest.glob("mp_rank_*"), *latest.glob("mp_rank_*/*")]:
        assert chosen(part) == "iter_0000020"
    (run / "iter_0000005").rename(run / "release")
    assert chosen(run) == "iter_0000020"
    (run / "latest_checkpointed_iteration.txt").write_text("release")
    assert chosen(run) == "release"
    assert "Megatron-LM" in invoke("inspect", latest.rename(tmp_path / "best"), "--no-tokenizer").stdout
