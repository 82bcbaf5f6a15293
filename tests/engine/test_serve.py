import json

import pytest

from trtllm_export import ExportError, build, serve


def test_an_engine_is_served_on_loopback_with_its_end_tokens(machine, engine, converted, command):
    assert command("serve", engine("chat", max_batch_size=4)).exit_code == 0
    (call,) = machine.calls("trtllm-serve")
    assert (call["host"], call["port"], call["backend"], call["max_batch_size"]) == ("127.0.0.1", 8000, "tensorrt", 4)
    generation = json.loads((converted("chat") / "tokenizer/generation_config.json").read_text())
    assert call["end_tokens"] == generation["eos_token_id"]
    assert call["options"] == {}


@pytest.mark.parametrize(("version", "backend"), [("0.20.0", None), ("1.1.0", "trt")])
def test_older_releases_name_the_backend_otherwise(machine, engine, version, backend):
    machine.set(version=version)
    serve(engine("llama"))
    assert machine.calls("trtllm-serve")[0]["backend"] == backend


def test_windows_are_added_to_the_users_own_options(machine, engine, tmp_path, command):
    folder = engine("windowed")
    serve(folder)
    (tmp_path / "mine.yaml").write_text("enable_chunked_prefill: true\nkv_cache_config: {free_gpu_memory_fraction: .5}")
    command("serve", folder, "--", "--extra_llm_api_options", tmp_path / "mine.yaml", "--log_level", "debug")
    plain, merged = machine.calls("trtllm-serve")
    windows = {"max_attention_window": [4], "enable_block_reuse": False}
    assert plain["options"] == {"kv_cache_config": windows}
    assert merged["options"]["kv_cache_config"] == {**windows, "free_gpu_memory_fraction": 0.5}
    assert merged["options"]["enable_chunked_prefill"] and merged["log_level"] == "debug"


def test_a_hugging_face_folder_goes_to_the_pytorch_backend(machine, converted):
    machine.set(version="1.3.0rc29")
    serve(converted("hf"), tp=2, port=9000)
    (call,) = machine.calls("trtllm-serve")
    assert (call["backend"], call["tp_size"], call["port"], call["tokenizer"]) == ("pytorch", 2, 9000, None)


def test_refusals(machine, engine, converted, tmp_path):
    folder = engine("llama", no_tokenizer=True)
    for model, options, message in (
        (folder, {}, "--tokenizer"),
        (folder, {"tp": 2}, "built for TP 1"),
        (folder, {"host": ""}, "--host is empty"),
        (tmp_path, {}, "--tokenizer"),  # stands for the engine in it
        (converted("llama"), {}, "neither an engine nor"),
        (engine("t5", "t5"), {}, "Use `triton`"),
    ):
        with pytest.raises(ExportError, match=message):
            serve(model, **options)
    machine.set(version="1.3.0")
    with pytest.raises(ExportError, match=r"built by TensorRT-LLM 1\.2\.1, but 1\.3\.0"):
        serve(folder, tokenizer=converted("llama"))
    assert not machine.calls("trtllm-serve")
    machine.set(version="1.2.1", fault="oom")
    with pytest.raises(ExportError, match="failed with status 1"):
        serve(folder, tokenizer=converted("llama"))


@pytest.mark.parametrize("written_by", ["this release", "0.1.0"])
def test_an_engine_without_our_record_keeps_its_windows(machine, edited, tmp_path, written_by):
    older = {"max_attention_window": None, "runtime_defaults": {"max_attention_window": [4]}}
    folder = build(edited("windowed", **older if written_by == "0.1.0" else {}), tmp_path / "engine").path
    (folder / "engine.json").unlink()  # what is left is what trtllm-build writes
    serve(folder)
    assert machine.calls("trtllm-serve")[0]["options"]["kv_cache_config"]["max_attention_window"] == [4]


def test_clients_are_told_how_to_ask_for_an_adapter(machine, engine, converted, command):
    folder = engine("llama", adapters=[converted("adapter")])
    assert f'"lora_path": "{folder}/lora/0"' in command("serve", folder).stderr


def test_flags_and_options_that_cannot_be_read(machine, converted, tmp_path, command):
    (tmp_path / "options.yaml").write_text("model_kwargs: 3")
    for words, message in (
        (["--tokenizer", converted("llama")], "served with its own tokenizer"),
        (["--", "--config"], "--config has no value"),
        (["--", "--tp_size=two"], "tensor_parallel_size is 'two'"),
        (["--", "--config", tmp_path / "options.yaml"], "model_kwargs is 3"),
    ):
        result = command("serve", converted("hf"), *words)
        assert result.exit_code == 1 and message in result.stderr
    assert not machine.calls("trtllm-serve")
