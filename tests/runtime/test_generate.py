import json

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.models import edit_json, edit_tensor, load_transformers
from tests.support import LLAMA_NEMO1, SAMPLES
from tests.zoo import TOKENIZER
from trtllm_export import ExportError, convert, generate, open_checkpoint
from trtllm_export.cli import cli
from trtllm_export.runtime.opening import open_model
from trtllm_export.runtime.text.codec import Codec, TextStream
from trtllm_export.runtime.text.prompts import Prompt
from trtllm_export.sources.tokenizers import open_tokenizer

PROMPT = "The quick brown fox"
BYTE_LEVEL = Codec(open_tokenizer(TOKENIZER), "byte-level")
SENTENCEPIECE = Codec(open_checkpoint(LLAMA_NEMO1).tokenizer, "sentencepiece")


def complete(model, prompt=PROMPT, **options):
    return generate(model, prompt, **{"max_new_tokens": 12, "dtype": "float32", **options}).completions[0]


def run(*arguments):
    return CliRunner().invoke(cli, ["generate", *map(str, arguments)])


@pytest.fixture
def model(exported):
    return exported("llama", tp=2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5},
        {"temperature": 0.7},
        {"top_k": 5},
        {"top_p": 0.6, "top_k": 0},
        {"top_p": 1.0, "temperature": 2, "repetition_penalty": 2},
    ],
    ids=str,
)
def test_tokens_equal_transformers(original, model, options):
    ids, sampled = torch.tensor([BYTE_LEVEL.encode(PROMPT)]), bool(options.keys() - {"repetition_penalty"})
    reference = load_transformers(original("llama"))
    floats = {name: value if name == "top_k" else float(value) for name, value in options.items()}
    torch.manual_seed(3)
    expected = reference.generate(ids, max_new_tokens=12, do_sample=sampled, **floats)[0, ids.shape[1] :].tolist()
    for path in (model, original("llama")):
        assert complete(path, seed=3, **options).token_ids == expected


def test_a_nemo_file_and_its_export_agree(tmp_path):
    for index, source in enumerate((LLAMA_NEMO1, SAMPLES / "t5/relative-tp2.nemo", SAMPLES / "gpt2b/legacy-tp2.nemo")):
        convert(source, tmp_path / str(index), tp=2, dtype="float32")
        assert complete(source).token_ids == complete(tmp_path / str(index)).token_ids != []


def test_a_batch_changes_no_prompts_result(model):
    prompts = ["Hi", PROMPT * 3, Prompt("One token only", max_new_tokens=1), "你好"]
    together, apart = (
        generate(model, prompts, batch_size=size, max_new_tokens=9, temperature=1.0, seed=5, dtype="float32")
        for size in (4, 1)
    )
    assert together.completions == apart.completions
    assert together.new_tokens == 28 and together.tokens_per_second == 28 / together.seconds


def test_unset_options_come_from_the_generation_config(foreign):
    folder = foreign("llama")
    greedy, sampled = complete(folder), complete(folder, temperature=3.0, top_k=7, seed=1)
    edit_json(folder / "tokenizer/generation_config.json", do_sample=True, temperature=3.0, top_k=7, max_new_tokens=5)
    assert complete(folder, seed=1) == sampled != greedy
    assert complete(folder, greedy=True) == complete(folder, temperature=0) == greedy
    assert len(complete(folder, max_new_tokens=None).token_ids) == 5


def test_settings_that_are_not_applied_are_pointed_out(foreign):
    folder = foreign("llama")
    edit_json(folder / "tokenizer/generation_config.json", num_beams=4, typical_p=1.0)
    assert generate(folder, PROMPT, max_new_tokens=1).notes[0].startswith("The generation config also sets num_beams,")


def test_any_end_token_ends(foreign):
    folder = foreign("llama")
    tokens = complete(folder).token_ids
    edit_json(folder / "tokenizer/generation_config.json", eos_token_id=[2, tokens[4]])
    ended = complete(folder)
    assert (ended.token_ids, ended.finish_reason) == (tokens[: tokens.index(tokens[4])], "end")


def test_a_stop_word_is_neither_streamed_nor_kept(model):
    text = complete(model, max_new_tokens=40).text
    stop, pieces = next(text[at : at + 3] for at in range(4, len(text)) if text[at : at + 3].isascii()), []
    stopped = complete(
        model, max_new_tokens=40, stop=["never said", stop], on_text=lambda _, piece: pieces.append(piece)
    )
    assert stopped.text == "".join(pieces) == text[: text.index(stop)] and stopped.finish_reason == "stop"


@pytest.mark.parametrize(("codec", "added"), [(SENTENCEPIECE, 1), (BYTE_LEVEL, 0)])
def test_bos_is_added_once_and_only_where_the_model_uses_one(model, codec, added):
    path, plain = LLAMA_NEMO1 if added else model, len(codec.encode(PROMPT, special_tokens=False))
    assert complete(path).prompt_tokens == plain + added
    bos = codec.tokenizer.role_id("bos_token")
    assert codec.encode(codec.tokenizer.roles["bos_token"] + PROMPT).count(bos) == 1
    assert complete(path, "").prompt_tokens == 1


def test_chat_uses_the_template(foreign):
    folder = foreign("llama")
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    (folder / "tokenizer/chat_template.jinja").write_text(template + "{% if add_generation_prompt %}>{% endif %}")
    chatted, spelled = complete(folder, "Hi", system="Be brief"), complete(folder, "<|begin|>[system]Be brief[user]Hi>")
    assert (chatted.prompt_tokens, chatted.token_ids) == (spelled.prompt_tokens, spelled.token_ids)
    (folder / "tokenizer/chat_template.jinja").unlink()
    with pytest.raises(ExportError, match="no chat template"):
        complete(folder, chat=True)


def test_the_context_bounds_prompts_and_output(original, exported):
    for path in (original("gpt2"), exported("gpt2")):
        generation = generate(path, [Prompt(ids=[5] * 157), Prompt(ids=[5])], max_new_tokens=8)
        assert [(len(c.token_ids), c.finish_reason) for c in generation.completions] == [(3, "context"), (8, "length")]
        assert "ran out" in generation.notes[0]
        with pytest.raises(ExportError, match="has 160 tokens"):
            complete(path, Prompt(ids=[5] * 160))


def test_logits_that_are_not_finite_are_refused(foreign):
    folder = foreign("llama")
    edit_tensor(folder, "transformer.ln_f.weight", lambda norm: norm * torch.inf)
    with pytest.raises(ExportError, match="not finite"):
        complete(folder)


@pytest.mark.parametrize("options", [{"top_p": 0}, {"temperature": float("nan")}, {"max_new_tokens": 0}, {"stop": ""}])
def test_impossible_settings_are_refused(options):
    with pytest.raises(ExportError, match="cannot be"):
        generate("never opened", PROMPT, **options)


def streamed(codec, ids, stops=(), context=()):
    stream = TextStream(codec, context, stops)
    return [*map(stream.push, ids), stream.finish()]


@pytest.mark.parametrize("codec", [BYTE_LEVEL, SENTENCEPIECE], ids=lambda codec: codec.label)
def test_characters_split_across_tokens_are_streamed_whole(codec):
    prompt, text = "Say 你", "好世界，今天 is 🙂 fine"
    context, ids = codec.encode(prompt), codec.encode(prompt + text)
    pieces = streamed(codec, ids[len(context) :], context=context)
    assert "".join(pieces) == text and pieces[:3] == ["", "", "好"]


def test_the_space_before_the_first_word_is_kept():
    context, ids = SENTENCEPIECE.encode("one"), SENTENCEPIECE.encode("one two")
    assert "".join(streamed(SENTENCEPIECE, ids[len(context) :], context=context)) == " two"


@given(st.text("ab 中é", max_size=30), st.lists(st.text("ab 中é", min_size=1, max_size=3), max_size=1))
def test_the_stream_is_the_text_up_to_the_stop_word(text, stops):
    expected = text.partition(stops[0])[0] if stops else text
    assert "".join(streamed(BYTE_LEVEL, BYTE_LEVEL.encode(text, special_tokens=False), stops)) == expected


@given(st.lists(st.integers(0, 383), max_size=30))
def test_any_tokens_stream_as_they_decode(ids):
    assert "".join(streamed(BYTE_LEVEL, ids)) == BYTE_LEVEL.decode(ids)


def test_the_command_prints_only_the_text_on_stdout(model):
    result = run(model, PROMPT, "--max-new-tokens", 1, "--top-p", 1.0, "--seed", 0, "--dtype", "float32")
    assert result.stdout == complete(model, max_new_tokens=1, top_p=1.0, seed=0).text + "\n"
    assert result.stderr.startswith("1 new token") and "tokens/s" in result.stderr


def test_the_command_prints_a_line_for_each_prompt(model, tmp_path):
    lines = [{"id": "a", "prompt": PROMPT}, {"messages": [{"role": "user", "content": "Hi"}]}, {"input_ids": [5, 6]}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = run(
        model, "--input", tmp_path / "in.jsonl", "--max-new-tokens", 12, "--dtype", "float32", "--batch-size", 2
    )
    printed = [json.loads(line) for line in result.stdout.splitlines()]
    assert [{key: out[key] for key in line} for line, out in zip(lines, printed, strict=True)] == lines
    assert printed[0]["text"] == complete(model).text


@pytest.mark.parametrize("line", [{"text": PROMPT}, {"prompt": PROMPT, "text": "an earlier answer"}])
def test_the_output_line_keeps_its_prompt(model, tmp_path, line):
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    printed = json.loads(run(model, "--input", tmp_path / "in.jsonl", "--max-new-tokens", 1).stdout)
    assert (printed["prompt"], printed["text"]) == (PROMPT, complete(model, max_new_tokens=1).text)


def test_a_bad_line_stops_the_run_before_any_output(model, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "fine"}\n\n{"input_ids": [999]}\n')
    result = run(model, "--input", tmp_path / "in.jsonl", "--batch-size", 1)
    assert (result.exit_code, result.stdout) == (1, "") and "line 3 has the token 999" in result.stderr


@pytest.mark.parametrize("arguments", [[], ["Hi", "--input", "file"], ["Hi", "--greedy", "--temperature", 1]])
def test_misuse(arguments):
    assert run("model", *arguments).exit_code == 2


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_transformers_is_given_each_new_token_alone(original, name):
    runner, widths = open_model(original(name), {}).backend.runner(torch.device("cpu"), "float32"), []
    runner.model.module.get_input_embeddings().register_forward_pre_hook(lambda _, ids: widths.append(ids[0].shape[1]))
    with torch.inference_mode():
        _, advance = runner.start([[3, 4, 5]])
        advance(torch.tensor([6]))
    assert widths == [3, 1]
