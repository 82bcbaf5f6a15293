"""`generate()` takes every prompt that the command takes."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import trtllm_export
from tests.support import LLAMA_NEMO2
from trtllm_export import ExportError, Prompt, generate
from trtllm_export.cli import cli

CHAT = [{"role": "user", "content": "Name three rivers."}]


def answers(prompts):
    generation = generate(LLAMA_NEMO2, prompts, greedy=True, max_new_tokens=3)
    return [(completion.prompt_tokens, completion.token_ids) for completion in generation.completions]


def test_dictionaries_are_lines_of_a_file():
    lines = [{"messages": CHAT}, {"prompt": "Once", "max_new_tokens": 1, "id": 7}, {"input_ids": [5, 6]}, CHAT, "Once"]
    flags = ["generate", str(LLAMA_NEMO2), "--input", "-", "--greedy", "--max-new-tokens", "3"]
    printed = CliRunner().invoke(cli, flags, json.dumps(lines), catch_exceptions=False).stdout.splitlines()
    assert len(printed) == len(lines)
    assert answers(lines) == [(line["prompt_tokens"], line["token_ids"]) for line in map(json.loads, printed)]


def test_one_chat_in_each_of_its_forms():
    (expected,) = answers(Prompt(messages=CHAT))
    for form in ({"messages": CHAT, "file": Path("any object")}, CHAT, [CHAT], iter([{"messages": CHAT}])):
        assert answers(form) == [expected]


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (None, "the prompt is not a prompt"),
        (["Hello", 5], "prompt 2 is not a prompt"),
        ({"question": "Why?"}, "needs exactly one of"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"prompt": "Hello", "temperature": 1}, "sets temperature"),
    ],
)
def test_what_is_no_prompt_is_refused(prompts, message):
    with pytest.raises(ExportError, match=message):
        generate(LLAMA_NEMO2, prompts)


def test_a_prompt_has_one_form():
    with pytest.raises(ExportError, match="exactly one"):
        Prompt("Hello", ids=[1])


def test_every_public_name_can_be_imported():
    assert [getattr(trtllm_export, name).__name__ for name in dir(trtllm_export)] == dir(trtllm_export)
