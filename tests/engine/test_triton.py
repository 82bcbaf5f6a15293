"""The templates here have the fields of upstream's, and are read back by protobuf's own parser."""

import json
import os

import pytest
import yaml
from google.protobuf import descriptor_pb2, text_format

from trtllm_export import ExportError, triton
from trtllm_export.sources.tokenizers import open_tokenizer

# For each model: the fields that stand bare, and those that stand inside quotes.
TEMPLATES = {
    "preprocessing": ("preprocessing_instance_count", "tokenizer_dir add_special_tokens multimodal_model_path"),
    "postprocessing": ("postprocessing_instance_count", "tokenizer_dir skip_special_tokens"),
    "ensemble": ("logits_datatype", ""),
    "tensorrt_llm_bls": ("decoupled_mode bls_instance_count logits_datatype", "tensorrt_llm_model_name"),
    "tensorrt_llm": (
        "decoupled_mode max_queue_delay_microseconds max_queue_size logits_datatype "
        "encoder_input_features_data_type prompt_embedding_table_data_type",
        "triton_backend max_beam_width batching_strategy engine_dir encoder_engine_dir max_attention_window_size "
        "cross_kv_cache_fraction exclude_input_in_output enable_kv_cache_reuse kv_cache_free_gpu_mem_fraction",
    ),
}


@pytest.fixture
def templates(tmp_path):
    root = tmp_path / "all_models"
    for model, (bare, quoted) in TEMPLATES.items():
        folder = root / "inflight_batcher_llm" / model
        folder.mkdir(parents=True)
        lines = [f"# {name} = ${{{name}}}" for name in ("enable_trt_overlap",)]
        lines += [f"{name}: ${{{name}}}" for name in ("triton_max_batch_size", *bare.split())]
        lines += [f'{name}: "${{{name}}}"' for name in quoted.split()]
        (folder / "config.pbtxt").write_text("\n".join(lines))
        if model != "ensemble":
            (folder / "1").mkdir()
            (folder / "1/model.py").write_text("# ${engine_dir}")
    folder = root / "llmapi/tensorrt_llm"
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text('backend: "python"')
    (folder / "1/model.yaml").write_text("model: some/name\ntriton_config:\n  max_batch_size: 0\n  decoupled: False\n")
    return root


def fields(repository, model):
    values = {}
    for line in (repository / model / "config.pbtxt").read_text().splitlines()[1:]:
        name, _, value = line.partition(": ")
        quoted = value.startswith('"')
        assert quoted or "$" not in value
        values[name] = text_format.Parse(f"name: {value}", descriptor_pb2.DescriptorProto()).name if quoted else value
    return values


def test_an_engines_repository(machine, engine, templates, tmp_path, command):
    folder, out = engine("windowed", max_batch_size=4), tmp_path / "repository"
    result = command("triton", folder, "-o", out, "--templates", templates, "--streaming")
    assert "world size of 1" in result.stdout and "TensorRT-LLM 1.2.1" in result.stderr
    model = fields(out, "tensorrt_llm")
    assert (model["engine_dir"], model["triton_max_batch_size"], model["decoupled_mode"]) == (str(folder), "4", "True")
    assert model["max_attention_window_size"] == "4"
    assert model["encoder_engine_dir"] == "${encoder_engine_dir}"
    assert all(fields(out, name) and (out / name / "1").is_dir() for name in TEMPLATES)
    tokenizer = fields(out, "preprocessing")["tokenizer_dir"]
    assert os.listdir(tokenizer) and tokenizer == fields(out, "postprocessing")["tokenizer_dir"]
    assert (out / "preprocessing/1/model.py").read_text() == "# ${engine_dir}"


def test_paths_stay_text(machine, engine, converted, templates, tmp_path):
    name = 'mod"èle\\ ${tokenizer_dir}, a: b\n# c'
    folder = engine("llama", name)
    triton(folder, tmp_path / "one", templates=templates / "inflight_batcher_llm")
    assert fields(tmp_path / "one", "tensorrt_llm")["engine_dir"] == str(folder)

    hub_folder = tmp_path / f"{name} 2"
    hub_folder.mkdir()
    (hub_folder / "config.json").symlink_to(converted("hf") / "config.json")
    assert triton(hub_folder, tmp_path / "two", templates=templates, tp=2, streaming=True).ranks == 2
    assert yaml.safe_load((tmp_path / "two/tensorrt_llm/1/model.yaml").read_text()) == {
        "model": str(hub_folder),
        "backend": "pytorch",
        "tensor_parallel_size": 2,
        "pipeline_parallel_size": 1,
        "triton_config": {"max_batch_size": 0, "decoupled": True},
    }


def test_t5_has_both_engines_and_starts_its_decoder_as_nemo_does(machine, engine, templates, tmp_path):
    folder, out = engine("t5"), tmp_path / "repository"
    triton(folder, out, templates=templates)
    model = fields(out, "tensorrt_llm")
    assert (model["engine_dir"], model["encoder_engine_dir"]) == (str(folder / "decoder"), str(folder / "encoder"))
    assert model["cross_kv_cache_fraction"] == "0.5"
    start = json.loads((folder / "decoder/config.json").read_text())["pretrained_config"]["decoder_start_token_id"]
    assert open_tokenizer(fields(out, "preprocessing")["tokenizer_dir"]).role_id("pad_token") == start
    assert open_tokenizer(folder).role_id("pad_token") != start


def test_unusable_templates_leave_the_old_repository(machine, engine, templates, tmp_path, monkeypatch):
    folder, out = engine("windowed"), tmp_path / "repository"
    monkeypatch.setattr("trtllm_export.commands.triton.TEMPLATE_PLACES", (tmp_path / "absent",))
    with pytest.raises(ExportError, match="--templates"):
        triton(folder, out)
    monkeypatch.setattr("trtllm_export.commands.triton.TEMPLATE_PLACES", (templates,))
    triton(folder, out)
    with pytest.raises(ExportError, match="--overwrite"):
        triton(folder, out)
    config = templates / "inflight_batcher_llm/tensorrt_llm/config.pbtxt"
    original = config.read_text()
    for text, message in (
        (original + "\nnew: ${newer_field}", "needs a value for newer_field"),
        (original.replace("${max_attention_window_size}", "2560"), "filled in already"),
    ):
        config.write_text(text)
        with pytest.raises(ExportError, match=message):
            triton(folder, out, overwrite=True)
    assert fields(out, "tensorrt_llm")["max_attention_window_size"] == "4"


@pytest.mark.parametrize(
    "policy", ["# model_transaction_policy {\n# }", "model_transaction_policy {\n decoupled: False\n}"]
)
def test_streaming_needs_no_completion_of_the_config(machine, converted, templates, tmp_path, policy):
    (templates / "llmapi/tensorrt_llm/config.pbtxt").write_text(f'backend: "python"\n{policy}\n')
    triton(converted("hf"), tmp_path / "out", templates=templates, streaming=True)
    lines = (tmp_path / "out/tensorrt_llm/config.pbtxt").read_text().splitlines()
    settings = [line for line in lines if line and not line.startswith("#")]
    assert settings == ['backend: "python"', "model_transaction_policy { decoupled: true }"]


def test_a_folder_is_judged_for_the_release_that_serves_it(machine, edited, templates, tmp_path):
    folder = edited("hf", architectures=["MistralForCausalLM"], sliding_window=16)

    def length(**options):
        triton(folder, tmp_path / "out", templates=templates, overwrite=True, **options)
        return yaml.safe_load((tmp_path / "out/tensorrt_llm/1/model.yaml").read_text()).get("max_seq_len")

    assert (length(), length(release="1.3.0")) == (16, None)
    machine.set(version="1.3.0rc29")
    assert length() is None
    machine.remove("trtllm-serve")
    assert length() == 16
    with pytest.raises(ExportError, match="cannot be split 3 ways"):
        length(tp=3)


def test_the_preprocessor_always_has_an_end_token(machine, engine, templates, tmp_path):
    folder = engine("llama")
    end = open_tokenizer(folder).role_id("eos_token")
    (folder / "tokenizer/special_tokens_map.json").unlink(missing_ok=True)
    config = folder / "tokenizer/tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": None}))
    triton(folder, tmp_path / "out", templates=templates)
    assert open_tokenizer(fields(tmp_path / "out", "preprocessing")["tokenizer_dir"]).role_id("eos_token") == end

    (folder / "tokenizer/generation_config.json").unlink()
    with pytest.raises(ExportError, match="has no end token"):
        triton(folder, tmp_path / "other", templates=templates)
    assert not (tmp_path / "other").exists()


def test_clients_are_told_to_send_an_adapter_once(machine, engine, converted, templates, tmp_path):
    folder = engine("llama", adapters=[converted("adapter")])
    assert "lora_weights and lora_config" in triton(folder, tmp_path / "out", templates=templates).notes[-1]


@pytest.mark.parametrize(("release", "message"), [("1.1.0", "built by TensorRT-LLM 1.2.1"), ("new", "such as 1.2.1")])
def test_an_engine_is_served_only_by_its_own_release(machine, engine, templates, tmp_path, command, release, message):
    result = command("triton", engine("llama"), "-o", tmp_path / "out", "--templates", templates, "--release", release)
    assert result.exit_code == 1 and message in result.stderr and not (tmp_path / "out").exists()
