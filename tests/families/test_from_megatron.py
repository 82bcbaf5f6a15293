"""Today's families from Megatron's layouts, against transformers' logits."""

import re
from dataclasses import replace

import pytest
import torch

from tests.conversion.helpers import assert_refused, config_of, export, invoke, load_model
from tests.families.longhand import WRITERS, to_megatron, write_checkpoint
from tests.families.twins import FIELDS, YARN, assert_same_logits, make_twin, prediction_tensors, tensors_of, twin_of
from trtllm_export import inspect, open_checkpoint

AS_HF = ("--no-tokenizer", "--format", "hf")


@pytest.mark.parametrize("name", FIELDS)
def test_each_family_from_each_writer(name, tmp_path):
    twin = twin_of(name)
    sources = [twin.as_megatron(tmp_path / writer, writer) for writer in WRITERS]
    first, *others = (export(source, tmp_path / f"from {source.name}", format="hf") for source in sources)
    assert config_of(first.out)["model_type"] == twin.config["model_type"]
    assert_same_logits(first.out, twin)
    for other in others:
        assert config_of(other.out) == config_of(first.out)
        torch.testing.assert_close(tensors_of(other.out), tensors_of(first.out), rtol=0, atol=0)
    assert inspect(sources[-1]).unknown_fields == []
    assert_refused(sources[0], tmp_path / "ranks", "Use --format hf.")


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "MM*"}, {"hybrid_override_pattern": "MM*"}),
        ("nemotron_h", {"hybrid_override_pattern": "*-*"}, {"hybrid_override_pattern": "*-*"}),
        ("nemotron_h", {}, {"hybrid_override_pattern": None, "hybrid_attention_ratio": 0.3, "hybrid_mlp_ratio": 0.3}),
        ("nemotron_h with experts", {}, {"hybrid_override_pattern": None}),
        ("qwen2_moe", {}, {"moe_shared_expert_gate": None}),  # which was a part of the layer spec until 0.15
        ("deepseek_v3", {"first_k_dense_replace": 3}, {"num_moe_experts": None}),
        ("deepseek_v3", {"first_k_dense_replace": 0}, {"moe_layer_freq": 1}),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1}, {"moe_router_group_topk": 4}),
        ("qwen3_next", {"mlp_only_layers": [1]}, {"moe_layer_freq": [1, 0, 1]}),
        (
            "qwen3_next",
            {"layer_types": ["full_attention", *["linear_attention"] * 2]},
            {"linear_attention_freq": [0, 1, 1]},
        ),
        ("qwen3_next", {"linear_num_value_heads": 6, "head_dim": 32}, {"linear_num_value_heads": 6, "kv_channels": 32}),
        ("qwen3_5", {"tie_word_embeddings": True}, {"share_embeddings_and_output_weights": True}),
        (
            "nemotron_h",
            {"n_groups": 1, "mamba_head_dim": 16},
            {"mamba_num_groups": 1, "mamba_head_dim": 16, "mamba_num_heads": None},
        ),
        ("nemotron_h with experts", {"moe_latent_size": None}, {"moe_latent_size": None}),
        (
            "gpt_oss",
            {"intermediate_size": 64, "num_key_value_heads": 1},
            {"ffn_hidden_size": 64, "num_query_groups": 1},
        ),
        (
            "olmoe",
            {"num_key_value_heads": 4, "norm_topk_prob": True},
            {"num_query_groups": 4, "moe_router_pre_softmax": False},
        ),
        ("glm4_moe", {"use_qk_norm": False, "head_dim": 24}, {"qk_layernorm": False, "kv_channels": 24}),
        ("llama4", {"interleave_moe_layer_step": 1, "use_qk_norm": False}, {"moe_layer_freq": 1, "qk_l2_norm": False}),
    ],
)
def test_other_arrangements(name, theirs, ours, tmp_path):
    twin = make_twin(name, **theirs)
    assert_same_logits(export(twin.as_megatron(tmp_path / "source", **ours), tmp_path / "out", format="hf").out, twin)


def test_a_tied_hybrid_gets_a_head_since_transformers_ties_none(tmp_path):
    twin = twin_of("nemotron_h")
    headless = replace(twin, tensors={name: it for name, it in twin.tensors.items() if name != "lm_head.weight"})
    source = headless.as_megatron(tmp_path / "source", share_embeddings_and_output_weights=True)
    model = load_model(export(source, tmp_path / "out", format="hf").out)
    assert torch.equal(model.lm_head.weight, twin.tensors["backbone.embeddings.weight"])


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("deepseek_v3", {"moe_router_group_topk": 1}, ["moe_router_topk // moe_router_group_topk"]),
        ("nemotron_h with experts", {"moe_router_group_topk": 1}, ["moe_router_topk // moe_router_group_topk"]),
        ("nemotron_h", {"layernorm_epsilon": 1e-6}, ["mamba_norm_eps", "layernorm_epsilon"]),
        ("deepseek_v3", {"layernorm_epsilon": 1e-4}, ["latent_eps", "layernorm_epsilon"]),
        ("llama4", {"layernorm_epsilon": 1e-4}, ["qk_l2_norm and layernorm_epsilon"]),
        ("deepseek_v3", {"moe_router_score_function": "softmax"}, ["moe_router_score_function"]),  # DeepSeek-V2
        ("deepseek_v3", {"experimental_attention_variant": "dsa"}, ["experimental_attention_variant: 'dsa'"]),  # V3.2
        ("nemotron_h", {"hybrid_override_pattern": "G*-"}, ["hybrid_override_pattern: 'G*-'"]),
        ("nemotron_h", {"hybrid_override_pattern": "MMM"}, ["hybrid_override_pattern: 'MMM'", "pure Mamba"]),
        ("nemotron_h", {"hybrid_override_pattern": None, "num_layers": 4}, ["lacks hybrid_override_pattern"]),
        ("olmoe", {"is_hybrid_model": True}, ["lacks hybrid_override_pattern"]),
        ("gpt_oss", dict.fromkeys(YARN), [*YARN, "--set"]),
    ],
)
def test_what_transformers_would_compute_otherwise_is_refused(name, changes, words, tmp_path):
    assert_refused(twin_of(name).as_megatron(tmp_path / "source", **changes), tmp_path / "out", *words, options=AS_HF)


def test_deepseek_has_dense_layers_only_at_its_start(tmp_path):
    twin = twin_of("deepseek_v3")
    other = {"layers.0.": "layers.1.", "layers.1.": "layers.0."}
    tensors = {name[:6] + other.get(name[6:15], name[6:15]) + name[15:]: it for name, it in twin.tensors.items()}
    source = replace(twin, tensors=tensors).as_megatron(tmp_path / "source", moe_layer_freq=[1, 0, 1])
    assert_refused(source, tmp_path / "out", "cannot express", "moe_layer_freq", options=AS_HF)


@pytest.mark.parametrize(("name", "word"), [("deepseek_v3", "latent norms"), ("llama4", "L2 norm")])
def test_the_epsilon_of_published_models_is_tolerated_with_a_note(name, word, tmp_path):
    source = twin_of(name).as_megatron(tmp_path / "source", layernorm_epsilon=1e-5)
    assert any(word in note for note in export(source, tmp_path / "out", format="hf").notes)


@pytest.mark.parametrize(
    "name",
    [
        "nemo.collections.vlm.llama4.model.base.Llama4OmniConfig",
        "megatron.bridge.models.qwen_vl.qwen35_vl_provider.Qwen35VLMoEModelProvider",
        "megatron.bridge.models.kimi_vl.kimi_k25_vl_provider.KimiK25VLModelProvider",
        "megatron.bridge.models.nemotron_omni.nemotron_omni_provider.NemotronOmniModelProvider",
        "megatron.bridge.models.qwen_audio.qwen2_audio_provider.Qwen2AudioModelProvider",
        "megatron.bridge.models.minimax_m3.minimax_m3_bridge.MiniMaxM3VLModelProvider",
    ],
)
def test_nvidias_multimodal_classes_are_refused(name, tmp_path):
    source = twin_of("olmoe").as_megatron(tmp_path / "source", name=name)
    assert_refused(source, tmp_path / "out", "multimodal", name, options=AS_HF)


@pytest.mark.parametrize(
    ("field", "code", "family"),
    [
        ("transformer_layer_spec", "diffusion.models.llada15.llada15_provider.llada15_layer_spec", "llada"),
        ("transformer_layer_spec", "models.ernie.ernie_router.ernie45_decoder_block_spec", "ernie"),
        ("_target_", "models.gemma.gemma4_config.Gemma4ModelConfig", "gemma4"),
        ("_target_", "models.qwen.modeling_qwen4_exp.model_config.Qwen4ExpModelConfig", "qwen4"),
    ],
)
def test_bridges_other_families_are_refused_though_their_fields_are_plain(field, code, family, tmp_path):
    code = f"megatron.bridge.{code}"
    naming = {"name": code} if field == "_target_" else {field: {"_call_": False, "_target_": code}}
    source = twin_of("olmoe").as_megatron(tmp_path / "source", "bridge-0.8", **naming)
    assert_refused(source, tmp_path / "out", f"the {family} family", code, options=AS_HF)


def as_hybrid(twin, folder, pattern, name=None, **changes):
    """Each layer as two blocks."""

    def as_blocks(key):
        is_second = int(".mlp." in key or ".pre_mlp_" in key)
        key = re.sub(r"decoder\.layers\.(\d+)", lambda it: f"decoder.layers.{2 * int(it[1]) + is_second}", key)
        key = key.replace("transformer_layer.", f"mtp_model_layer.layers.{is_second}.")
        return key.replace("decoder.final_layernorm.", "decoder.final_norm.")

    blocks = pattern.replace("|", "")[:6]
    fields = twin.fields | {"num_layers": 6, "hybrid_layer_pattern": pattern, "is_hybrid_model": True}
    fields |= {"linear_attention_freq": [int(it == "G") for it in blocks], "hf_model_id": None}
    fields |= {"moe_layer_freq": [int(it == "E") for it in blocks]}
    state = {as_blocks(key): tensor for key, tensor in to_megatron(twin.tensors, twin.config).items()}
    return write_checkpoint(folder, "bridge-0.8", fields | changes, state, name)


@pytest.mark.parametrize(("name", "pattern"), [("qwen3_5", "G-G-*-/*-"), ("qwen3_5_moe", "GE|GE*E/*E")])
def test_bridge_0_8_saves_qwen3_5_as_a_hybrid_of_twice_the_layers(name, pattern, tmp_path):
    twin = twin_of(name).with_tensors(prediction_tensors(twin_of(name)))
    config_class = "megatron.bridge.models.qwen.modeling_qwen35.model_config.Qwen35HybridModelConfig"
    source = as_hybrid(twin, tmp_path / "source", pattern, config_class)
    hybrid = export(source, tmp_path / "out", format="hf")
    usual = export(twin.as_megatron(tmp_path / "usual"), tmp_path / "expected", format="hf")
    assert config_of(hybrid.out) == config_of(usual.out) and hybrid.checkpoint.unknown_fields == []
    torch.testing.assert_close(tensors_of(hybrid.out), tensors_of(usual.out), rtol=0, atol=0)
    assert_refused(source, tmp_path / "other", "num_layers is 3", options=(*AS_HF, "--set", "num_layers=3"))


@pytest.mark.parametrize(
    ("name", "pattern", "changes"),
    [
        ("glm4_moe", "*-*E|*E", {}),
        ("gpt_oss", "*E*E*E", {"window_attn_skip_freq": 3}),  # the third block is the second layer's attention
        ("gpt_oss", "*E*E*E", {"window_attn_skip_freq": [1, 0, 0, 0, 1, 0]}),
    ],
)
def test_a_transformer_may_be_saved_as_a_hybrid(name, pattern, changes, tmp_path):
    twin = twin_of(name)
    source = as_hybrid(twin, tmp_path / "source", pattern, **changes)
    assert_same_logits(export(source, tmp_path / "out", format="hf").out, twin)
    for field in ("rope_scaling", "rotary_interleaved", "no_rope_freq"):
        assert_refused(source, tmp_path / "other", field, options=(*AS_HF, "--set", f"{field}=1"))


@pytest.mark.parametrize("name", ["glm4_moe", "gpt_oss", "nemotron_h with experts"])
def test_a_key_for_each_expert_and_each_half_of_a_gated_matrix(name, tmp_path):
    """Megatron's singleton_local_shards."""
    twin, state = twin_of(name), {}
    for key, tensor in to_megatron(twin.tensors, twin.config).items():
        before, experts, after = key.partition("experts.experts.")
        apart = {f"{before}{experts}{n}.{after}": it for n, it in enumerate(tensor)} if experts else {key: tensor}
        for name, it in apart.items():
            is_gated = twin.fields["gated_linear_unit"] and name.endswith(("fc1.weight", "fc1.bias"))
            state |= dict(zip((f"{name}_w", f"{name}_v"), it.chunk(2), strict=True)) if is_gated else {name: it}
    source = write_checkpoint(tmp_path / "source", "bridge-0.3", twin.fields, state)
    assert_same_logits(export(source, tmp_path / "out", format="hf").out, twin)


def test_latent_attention_takes_no_window(tmp_path):
    source = twin_of("deepseek_v3").as_megatron(tmp_path / "source")
    assert_refused(source, tmp_path / "out", "--sliding-window", options=(*AS_HF, "--sliding-window", "8"))


@pytest.mark.parametrize("positions", ["yarn", "none"])
def test_latent_attention_rotates_by_its_own_fields(positions, tmp_path):
    twin = twin_of("deepseek_v3")
    source = twin.as_megatron(tmp_path / "source", position_embedding_type=positions)
    assert_same_logits(export(source, tmp_path / "out", format="hf").out, twin)


@pytest.mark.parametrize("name", ["olmoe", "glm4_moe", "qwen3_next"])
def test_a_users_class_name_decides_nothing(name, tmp_path):
    twin, own = twin_of(name), "lab.llava_vl.DeepSeekMambaLlama4GptOssDeciLMConfig"
    usual, renamed = (twin.as_megatron(tmp_path / str(it), "nemo2", it) for it in (None, own))
    assert open_checkpoint(renamed).spec == open_checkpoint(usual).spec
    assert inspect(renamed).model_type == name


def test_a_nested_fields_path_is_answered_with_its_plain_name(tmp_path):
    source = twin_of("olmoe").as_megatron(tmp_path / "source", "bridge-0.8")
    options = (*AS_HF, "--set", "transformer.moe_router_topk=1")
    assert_refused(source, tmp_path / "out", "Did you mean moe_router_topk", options=options)


def test_yarn_that_bridge_lost_is_given_with_set(tmp_path):
    twin = twin_of("gpt_oss")
    source = twin.as_megatron(tmp_path / "source", without=YARN)
    assert_same_logits(export(source, tmp_path / "out", format="hf", overrides=YARN).out, twin)


def test_old_megatron_scaled_latent_scores_by_mscale(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
    twin = make_twin("deepseek_v3", rope_scaling=scaling | {"mscale": 0.7, "mscale_all_dim": 0.7})
    old = {"max_position_embeddings": 40, "mscale": 0.7, "mscale_all_dim": 0.7}
    source = twin.as_megatron(tmp_path / "source", "nemo2", without=["original_max_position_embeddings"], **old)
    out = export(source, tmp_path / "out", format="hf").out
    assert config_of(out)["max_position_embeddings"] == 160
    assert_same_logits(out, twin)
    assert open_checkpoint(source, overrides={"mscale_all_dim": 0.2}).spec.score_scalar == pytest.approx(
        open_checkpoint(source).spec.score_scalar
    )


def test_llama_4_trained_on_long_sequences_must_say_how_it_attends(tmp_path):
    twin = twin_of("llama4")
    imported, trained = (twin.as_megatron(tmp_path / f"iter_{step:07}") for step in (0, 100))
    assert any("long_attention=nemo" in note for note in inspect(imported).notes)
    assert_refused(trained, tmp_path / "out", "long_attention=nemo", "long_attention=meta", options=AS_HF)
    assert_same_logits(export(trained, tmp_path / "meta", format="hf", overrides={"long_attention": "meta"}).out, twin)
    config = config_of(export(trained, tmp_path / "nemo", format="hf", overrides={"long_attention": "nemo"}).out)
    assert config["layer_types"] == ["chunked_attention"] * 3 and not config["attn_temperature_tuning"]


def test_qwen3_5_is_told_from_qwen3_next_by_its_hub_name(tmp_path):
    twin = twin_of("qwen3_5_moe")
    source = twin.as_megatron(tmp_path / "source", "bridge-0.8", without=["hf_model_id"])
    unnamed = export(source, tmp_path / "unnamed", format="hf")
    assert config_of(unnamed.out)["model_type"] == "qwen3_next"
    assert any("--set hf_model_id=Qwen3.5" in note for note in unnamed.notes)
    assert_same_logits(unnamed.out, twin)
    named = export(source, tmp_path / "named", format="hf", overrides={"hf_model_id": "Qwen3.5"})
    assert config_of(named.out)["model_type"] == "qwen3_5_moe_text"


@pytest.mark.parametrize("name", FIELDS)
def test_inspect_counts_as_transformers_does(name, tmp_path):
    twin = twin_of(name)
    report = inspect(twin.as_megatron(tmp_path / "source"))
    routed = sum(tensor.numel() for key, tensor in twin.tensors.items() if ".experts." in key)
    buffers = sum(tensor.numel() for key, tensor in twin.tensors.items() if "correction_bias" in key)
    chosen = twin.fields.get("moe_router_topk", 1) / twin.fields.get("num_moe_experts", 1)
    assert report.parameters == twin.parameters + buffers
    assert report.active_parameters == report.parameters - routed * (1 - chosen)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("nemotron_h with experts", "ME*; M: mamba (1), E: experts (1), *: attention (1)"),
        ("deepseek_v3", "ABB; A: latent attention and mlp (1), B: latent attention and experts (2)"),
    ],
)
def test_inspect_shows_the_pattern(name, pattern, tmp_path):
    shown = invoke("inspect", twin_of(name).as_megatron(tmp_path / "source")).output
    assert pattern in " ".join(shown.split()) and "are active" in shown
