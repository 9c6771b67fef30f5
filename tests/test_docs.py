"""The manual's links lead somewhere, and its options are those of the commands."""

import re
from pathlib import Path

import click
import pytest

from cugemm.cli.main import cugemm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", TEXTS[page], re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def options(name):
    command = cugemm.get_command(click.Context(cugemm), name)
    shown = (each for each in command.params if isinstance(each, click.Option) and not each.hidden)
    return [{*option.opts, *option.secondary_opts} for option in shown]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXTS[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w-]+\.md)\)", TEXTS[ROOT / "README.md"]))
    assert listed == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("name", cugemm.list_commands(click.Context(cugemm)))
def test_a_command_and_the_manual_have_the_same_options(name):
    manual, spellings = "\n".join(TEXTS.values()), options(name)
    mentioned = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", manual))
    assert [each for each in spellings if not each & mentioned] == []
    examples = re.findall(rf"^\$ cugemm[ -]{name}\b([^#\n]*)", manual, re.MULTILINE)
    used = set(re.findall(r" (--?[a-z][\w-]*)", " ".join(examples)))
    assert used <= set().union(*spellings)
