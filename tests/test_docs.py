"""The manual's links lead somewhere, and the README's commands are the program's."""

import re
import shlex
from pathlib import Path

import click
import pytest

from trtllm_export.cli import cli

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", page.read_text()) if "://" not in link]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name)
def test_links(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_links_every_page():
    assert {f"docs/{page.name}" for page in PAGES} <= set(links(README))


@pytest.mark.parametrize("line", re.findall(r"^trtllm-export (.*)", README.read_text(), re.MULTILINE))
def test_the_readmes_commands_parse(line):
    name, *words = shlex.split(line, comments=True)
    command = cli.get_command(click.Context(cli), name)
    assert command.make_context(name, words).args == []
