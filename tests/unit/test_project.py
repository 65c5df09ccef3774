"""The manual and the order of imports, against the code."""

import ast
import graphlib
import re
from pathlib import Path

import click
import pytest

from slurm_docker.cli import commands

TOP = Path(__file__).parents[2]
PAGES = [TOP / "README.md", *sorted((TOP / "docs").glob("*.md"))]
SOURCES = sorted((TOP / "slurm_docker").rglob("*.py"))
PACKAGES = sorted(path.parent.name for path in (TOP / "slurm_docker").glob("*/__init__.py"))


def rows(page):
    lines = (TOP / "docs" / page).read_text().splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| `")]


def visible(group, prefix=""):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from visible(command, f"{prefix}{name} ")
        elif not command.hidden:
            yield prefix + name, command


def test_the_reference_has_every_command_and_option():
    documented = {
        name: {*re.findall(r"`(-[\w-]+)", options)}
        for names, _, options in rows("commands.md")
        for name in re.findall("`(.*?)`", names)
    }
    real = {
        name: {option for each in command.params for option in each.opts if option[0] == "-"}
        for name, command in visible(commands.sdocker)
    }
    # flags.md has run's, and launch has those too.
    of_run = real["run"]
    assert documented == {
        name: options - of_run if name.removeprefix("container ") in ("run", "create", "launch") else options
        for name, options in real.items()
    }


def test_troubleshooting_quotes_real_messages():
    text = "".join(path.read_text() for path in [*SOURCES, *(TOP / "slurm_docker").rglob("*.[ch]")])
    quoted = [row[0].strip("`") for row in rows("troubleshooting.md")]
    assert len(quoted) > 10 and [message for message in quoted if message not in text] == []


def test_the_plugins_options_are_documented():
    keys = re.findall(r'\.key = "(?:no-)?([\w-]+)"', (TOP / "spank/sdocker.c").read_text())
    assert {*keys} == {*re.findall(r"--(?:\[no-\])?container-([a-z-]+)", (TOP / "docs/spank.md").read_text())}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()


def imported(path):
    """The top-level names that a module imports: other libraries', and with a dot in front, the project's own."""
    package = path.relative_to(TOP).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) - node.level + 1], *filter(None, (node.module or "").split("."))]
            yield from ("." + [*base, alias.name][1] for alias in node.names)


def allowed_imports(package):
    docstring = ast.get_docstring(ast.parse((TOP / "slurm_docker" / package / "__init__.py").read_text()))
    return {*re.search(r"^May import: (.*)\.$", docstring, re.M)[1].split(", ")} - {"nothing"}


def test_the_packages_form_layers():
    assert {path.name for path in (TOP / "slurm_docker").glob("*.py")} == {"__init__.py", "__main__.py"}
    graphlib.TopologicalSorter({package: allowed_imports(package) for package in PACKAGES}).prepare()


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_what_its_docstring_says(package):
    names = {name for path in (TOP / "slurm_docker" / package).rglob("*.py") for name in imported(path)}
    assert {name[1:] for name in names if name[1:] in PACKAGES} - {package} == allowed_imports(package)
    # admin's GPU test calls the driver, as the user.
    only_in = {"docker": ["direct", "images"], "pynvml": ["devices"], "ctypes": ["common", "admin", "helper"]}
    assert [name for name in names if package not in only_in.get(name, [package])] == []


def test_nothing_uses_the_standard_replace():
    """It refuses the classes of common/frozen.py, and a type checker can't tell."""
    uses = re.compile(r"dataclasses\.replace|^from dataclasses import .*replace", re.MULTILINE)
    assert [path.name for path in (TOP / "slurm_docker").rglob("*.py") if uses.search(path.read_text())] == []
