"""The manual's links lead somewhere, and it leaves out nothing that is public."""

import importlib
import re
import shlex

import typer
from manual import FENCED, ROOT

from qbench import cli

PAGES = {path: path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
MANUAL = "".join(text for path, text in PAGES.items() if path.name != "CHANGELOG.md")
COMMANDS = typer.main.get_command(cli._app).commands


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", PAGES[page]), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def options(command):
    return {flag for each in COMMANDS[command].params for flag in each.opts if flag.startswith("--")}


def test_every_relative_link_and_anchor_resolves():
    broken = []
    for page, text in PAGES.items():
        for link in re.findall(r"\]\((?!https:)(.*?)\)", FENCED.sub("", text)):
            file, _, anchor = link.partition("#")
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_readme_lists_every_page():
    assert not [
        page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in PAGES[ROOT / "README.md"]
    ]


def test_the_source_names_only_pages_that_exist():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("qbench*/**/*.py"))
    named = re.findall(r"docs/[\w-]+\.md", source)
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_every_public_name_command_and_option_is_mentioned():
    modules = ["qbench", *(f"qbench.{name}" for name in ("bench", "nn", "runtime", "testing", "tune"))]
    names = {name for module in modules for name in importlib.import_module(module).__all__}
    names = names.union(COMMANDS, *map(options, COMMANDS))
    missing = sorted(names - set(re.findall(r"[\w-]+", MANUAL)))
    assert not missing


def test_the_commands_in_examples_have_those_options():
    lines = re.findall(
        r"^(?:python -m )?qbench (.*)", "".join(code for _, code in FENCED.findall(MANUAL)), re.M
    )
    assert lines
    for line in lines:
        command, *words = shlex.split(line, comments=True)
        assert {word for word in words if word.startswith("--")} <= options(command), line
