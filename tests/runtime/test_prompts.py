import subprocess
import sys

import pytest

from trtllm_export import ExportError
from trtllm_export.calibration.text import calibration_texts
from trtllm_export.runtime.text.prompts import read_prompts


@pytest.fixture
def saved(tmp_path):
    def save(content, name="prompts.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def test_prompts_as_people_save_them(saved):
    prompts = read_prompts(saved('\ufeff{"prompt": "a\u2028b"}\r\n\r\n"bare"\r\n {"text": "c", "max_new_tokens": 2} '))
    assert [(p.text, p.max_new_tokens) for p in prompts] == [("a\u2028b", None), ("bare", None), ("c", 2)]
    assert prompts[1].origin.endswith("line 3")


@pytest.mark.parametrize(
    "line",
    [
        "plain words",
        "[1]",
        '{"prompt": 3}',
        '{"question": "a"}',
        '{"prompt": "a", "input_ids": [1]}',
        '{"input_ids": [-1]}',
        '{"messages": [{"role": "user"}]}',
        '{"prompt": "\\ud800"}',
        '{"prompt": "a", "temperature": 2}',
    ],
)
def test_a_bad_line_is_reported_by_number(saved, line):
    with pytest.raises(ExportError, match="line 2"):
        read_prompts(saved('{"prompt": "fine"}\n' + line))


def test_calibration_takes_paragraphs_or_json_lines(saved):
    assert calibration_texts(saved("\ufeffOne\r\nline.\r\n \r\nTwo.\r\n", "plain.txt")) == ["One\nline.", "Two."]
    lines = '{"text": "One"}\n{"text": " "}\n{"messages": [{"role": "user", "content": "Two"}]}'
    assert calibration_texts(saved(lines)) == calibration_texts(saved(lines, "misnamed.txt")) == ["One", "Two"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("\ufeff \n\n", "is empty"),
        ('{"text": ""}', "holds no text"),
        ('{"text": "é"}'.encode("latin-1"), "not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_an_unusable_calibration_file_is_refused(saved, content, cause):
    with pytest.raises(ExportError, match=cause):
        calibration_texts(saved(content))


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(ExportError, match="cannot be read"):
        calibration_texts(tmp_path / "absent.txt")


def test_reading_needs_no_torch():
    modules = ", ".join(
        f"trtllm_export.{name}"
        for name in ("calibration.text", "runtime.timing", "commands.generate", "commands.verify")
    )
    code = f"import sys, {modules}; trtllm_export.calibration.text.calibration_texts(None)"
    code += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_prompts_as_tables_and_scripts_save_them(saved):
    content = '[\n "One",\n {"messages": [{"role": "User ", "content": "Two"}], "max_new_tokens": 4.0}\n]'
    first, second = read_prompts(saved(content, "prompts.json"))
    assert (first.text, second.messages, second.max_new_tokens) == ("One", [{"role": "user", "content": "Two"}], 4)
    assert calibration_texts(saved(content, "prompts.json")) == ["One", "Two"]
