import json

import pytest

from tests.support import LLAMA_NEMO1, SAMPLES
from trtllm_export import ExportError, TensorRTLLM, generate
from trtllm_export.commands.nemo_arguments import translate
from trtllm_export.runtime.engines.folder import is_engine


def test_export_and_forward(machine, tmp_path):
    exporter = TensorRTLLM(tmp_path)
    exporter.export(LLAMA_NEMO1, model_type="llama", tensor_parallelism_size=2, max_batch_size=1, dtype="float32")
    assert is_engine(tmp_path / "trtllm_engine") and machine.calls("trtllm-build")[0]["max_batch_size"] == 1

    texts = ["Hello there", "The end"]
    outputs = exporter.forward(texts, max_output_len=6)
    exporter.unload_engine()
    expected = generate(tmp_path / "checkpoint", texts, max_new_tokens=6, greedy=True)
    assert outputs == [[completion.text] for completion in expected.completions]

    reopened = TensorRTLLM(tmp_path)
    reopened.forward(["Hi"], 2, top_k=5, temperature=0.7, stop_words_list=["the"], bad_words_list=["a"])
    call = machine.calls("generate")[-1]
    assert (call["top_k"], call["top_p"], call["temperature"]) == (5, 1.0, 0.7) and call["stops"] and call["bad"]
    for name, value in (("output_log_probs", True), ("streaming", True), ("lora_uids", ["0"]), ("lora_uids", ["a"])):
        with pytest.raises(ExportError, match=f"{name}=.* cannot be honoured"):
            reopened.forward(["Hi"], **{name: value})


def test_forward_checks_every_text_first_and_samples_as_generate_does(machine, tmp_path):
    exporter = TensorRTLLM(tmp_path)
    exporter.export(LLAMA_NEMO1, max_seq_len=32)
    with pytest.raises(ExportError, match="sequences of up to 32 tokens"):
        exporter.forward(["Hi", "one two three four five"], 28)
    assert not machine.calls("generate")
    settings = {"temperature": 1e300, "top_k": 5, "top_p": 0.9}
    (expected,) = generate(exporter.engine_dir, "Hi", max_new_tokens=6, seed=3, **settings).completions
    assert exporter.forward(["Hi"], 6, random_seed=3, **settings) == [[expected.text]]
    by_generate, by_forward = machine.calls("generate")
    assert by_forward == by_generate


def test_nemo_adapters_are_converted_and_chosen_by_uid(machine, tmp_path):
    exporter = TensorRTLLM(tmp_path, lora_ckpt_list=[SAMPLES / "llama2/lora.nemo"], load_model=False)
    exporter.export(LLAMA_NEMO1, use_lora_plugin="bfloat16", load_model=False)
    exporter.forward(["a", "b"], 1, lora_uids=["0", "-1"])
    assert [call["lora_uids"] for call in machine.calls("generate")] == [["0"], None]


def test_convert_to_safe_tensors_never_empties_a_folder(tmp_path):
    TensorRTLLM(tmp_path / "out").convert_to_safe_tensors(LLAMA_NEMO1, pipeline_parallelism_size=2, dtype="float16")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["mapping"]["pp_size"], config["dtype"]) == (2, "float16")
    with pytest.raises(ExportError, match="max_batch_size=2 cannot be honoured"):
        TensorRTLLM(tmp_path / "out").convert_to_safe_tensors(LLAMA_NEMO1, max_batch_size=2)
    with pytest.raises(ExportError):
        TensorRTLLM(tmp_path).convert_to_safe_tensors(LLAMA_NEMO1, delete_existing_files=True)
    assert (tmp_path / "out/rank1.safetensors").exists()


@pytest.mark.parametrize("arguments", [{"build_rank": 1}, {"gpus_per_node": 1, "tensor_parallelism_size": 2}, {"x": 1}])
def test_what_cannot_be_honoured_is_refused_by_name(arguments):
    with pytest.raises(ExportError, match=f"{next(iter(arguments))}=1 cannot be honoured"):
        translate(arguments)


def test_fp8_is_only_written_when_asked_for():
    assert translate({"fp8_quantized": None, "fp8_kvcache": False, "gpus_per_node": 8}) == {"flags": []}
    assert translate({"fp8_quantized": True, "fp8_kvcache": True}) == {
        "quantize": "fp8",
        "kv_cache": "fp8",
        "flags": [],
    }


def test_the_old_scripts_flags(machine, tmp_path, command):
    flags = """--model_type llama --tensor_parallelism_size 2 --dtype float16 --use_parallel_embedding
        --max_input_len 16 --max_output_len=8 --max_batch_size 2 --opt_num_tokens 4 --no_paged_kv_cache
        --disable_remove_input_padding --use_lora_plugin float16 --lora_target_modules attn_q attn_v
        --max_lora_rank 8 --export_fp8_quantized auto --use_fp8_kv_cache False --debug_mode --no-verify"""
    result = command("export", "--nemo_checkpoint", LLAMA_NEMO1, "--model_repository", tmp_path, *flags.split())
    assert result.exit_code == 0, result.stderr
    assert "cannot run this engine" in result.stderr
    expected = {"max_input_len": 16, "max_seq_len": 24, "max_batch_size": 2, "opt_num_tokens": 4, "workers": 2}
    expected |= {"kv_cache_type": "continuous", "remove_input_padding": "disable", "lora_plugin": "float16"}
    expected |= {"lora_target_modules": ["attn_q", "attn_v"], "max_lora_rank": 8}
    assert expected.items() <= machine.calls("trtllm-build")[0].items()
    config = json.loads((tmp_path / "trtllm_engine/config.json").read_text())["pretrained_config"]
    assert (config["dtype"], config["use_parallel_embedding"]) == ("float16", True)
    assert command("export", LLAMA_NEMO1, "-o", tmp_path, "--tp", 2, "--tensor_parallelism_size", 4).exit_code == 2


@pytest.mark.parametrize("name", ["paged_kv_cache", "remove_input_padding"])
def test_an_engine_that_forward_could_not_run_is_refused_before_any_work(machine, tmp_path, name):
    with pytest.raises(ExportError, match=f"(?s){name}=False cannot be honoured.*load_model=False"):
        TensorRTLLM(tmp_path / "out").export(LLAMA_NEMO1, **{name: False})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "tp", "pp"),
    [
        ({"n_gpus": 2}, 2, 1),
        ({"n_gpus": 1, "tensor_parallel_size": 2}, 2, 1),
        ({"n_gpus": 2, "tensor_parallelism_size": 1}, 2, 1),
        ({"n_gpus": 2, "tensor_parallel_size": None, "pipeline_parallel_size": 2}, 1, 2),
        ({"n_gpus": 4, "tensor_parallel_size": 2, "pipeline_parallel_size": 2}, 2, 2),
    ],
)
def test_the_first_releases_spellings_keep_the_split(arguments, tp, pp, tmp_path):
    TensorRTLLM(tmp_path / "out").convert_to_safe_tensors(LLAMA_NEMO1, **arguments)
    mapping = json.loads((tmp_path / "out/config.json").read_text())["mapping"]
    assert (mapping["tp_size"], mapping["pp_size"]) == (tp, pp)


@pytest.mark.parametrize(
    "arguments",
    [{"n_gpus": 4, "tensor_parallel_size": 2}, {"n_gpus": "2"}, {"max_input_len": 8, "max_input_token": 16}],
)
def test_spellings_that_disagree_are_refused(arguments, tmp_path):
    with pytest.raises(ExportError, match="cannot be honoured"):
        TensorRTLLM(tmp_path).export(LLAMA_NEMO1, **arguments)


def test_a_program_for_the_first_release(machine, tmp_path):
    exporter = TensorRTLLM(model_dir=tmp_path)
    exporter.export(
        nemo_checkpoint_path=LLAMA_NEMO1,
        model_type="llama",
        n_gpus=2,
        max_input_token=16,
        max_output_token=8,
        use_inflight_batching=True,
        enable_context_fmha=True,
        enable_multi_block_mode=True,
        save_nemo_model_config=True,
    )
    assert {"max_input_len": 16, "max_seq_len": 24, "workers": 2}.items() <= machine.calls("trtllm-build")[0].items()
    assert machine.calls("from_dir")[-1]["multi_block_mode"]
    assert exporter.forward(["Hello"], max_output_token=3) == exporter.forward(["Hello"], 3) != [[""]]


def test_the_old_scripts_short_flags(machine, tmp_path, command):
    flags = "-mt llama -ng 2 -dt bf16 -mil 16 -mol=8 -mbs 2 -ont 4 -uib -upkc -mbm -dm -fp8 auto -kv_fp8 0 --no-verify"
    result = command("export", "-nc", LLAMA_NEMO1, "-mr", tmp_path / "old", *flags.split())
    assert result.exit_code == 0, result.stderr
    expected = {"max_input_len": 16, "max_seq_len": 24, "max_batch_size": 2, "opt_num_tokens": 4, "workers": 2}
    assert expected.items() <= machine.calls("trtllm-build")[0].items()
    command("export", LLAMA_NEMO1, "-o", tmp_path / "new", "-tps", 2, "--no-verify", "--no-engine")
    assert (tmp_path / "new/checkpoint/rank1.safetensors").exists()
