"""Tables, times and sizes as Docker prints them, and its way of going on after an error."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import click

from ...common.errors import SdockerError, report
from ...common.units import aligned
from . import template

T = TypeVar("T")
format_option = click.option("--format", "form", metavar="TEMPLATE", help="A Go template, `table TEMPLATE`, or `json`.")
inspect_option = click.option("--format", "-f", "form", metavar="TEMPLATE", help="A Go template, or `json`.")
filter_option = click.option("--filter", "-f", "filters", multiple=True, metavar="KEY=VALUE", help="Show only these.")


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %z %Z", time.localtime(seconds))


def size(count: float, binary: bool = False, digits: int = 3) -> str:
    base = 1024 if binary else 1000
    units = ["B", "KiB", "MiB", "GiB", "TiB"] if binary else ["B", "kB", "MB", "GB", "TB"]
    while count >= base and len(units) > 1:
        count /= base
        units.pop(0)
    return f"{count:.{4 if binary else digits}g}{units[0]}"


def parse_filters(texts: Sequence[str], known: Sequence[str]) -> dict[str, list[str]]:
    filters: dict[str, list[str]] = {}
    for key, equals, value in (text.partition("=") for text in texts):
        if key not in known or not equals:
            raise SdockerError(
                f"--filter {key}{equals}{value} is not supported", f"write KEY=VALUE with: {', '.join(known)}"
            )
        filters.setdefault(key, []).append(value)
    return filters


def label_fields(labels: Mapping[str, str]) -> dict[str, Any]:
    """Returns a row's fields for {{.Labels}} and {{.Label "KEY"}}."""
    listed = ",".join(f"{key}={value}" for key, value in labels.items())
    return {"Labels": listed, "Label": lambda key: labels.get(key, "")}


def table(rows: Sequence[Mapping[str, Any]], form: str, titles: Mapping[str, str]) -> str:
    """Renders the rows by a --format. `titles` has every field."""
    form = "{{json .}}" if form == "json" else form.replace("\\t", "\t").replace("\\n", "\n")
    if not form.startswith("table"):
        return "".join(f"{template.render(form, row)}\n" for row in rows)
    form = form.removeprefix("table").strip(" ")
    head = [" ".join(titles.get(name, "") for name in re.findall(r"\.(\w+)", cell)[:1]) for cell in form.split("\t")]
    return aligned([head, *(template.render(form, row).split("\t") for row in rows)], gap=3, least_width=10)


def print_rows(
    rows: Sequence[Mapping[str, Any]], titles: Mapping[str, str], usual: str, form: str | None, quiet: bool = False
) -> None:
    """`usual` names the fields that are shown without a --format."""
    if quiet:
        form = "{{.ID}}"
    elif not form or form == "table":
        form = "table " + "\t".join(f"{{{{.{name}}}}}" for name in usual.split())
    click.echo(table(rows, form, titles), nl=False)


def for_each(names: Iterable[T], act: Callable[[T], object]) -> bool:
    """Acts on each name, and reports those that fail. Returns whether none did."""
    well = True
    for name in names:
        try:
            act(name)
        except SdockerError as error:
            report(error)
            well = False
    return well


def inspected(names: Sequence[str], form: str | None, describe: Callable[[str], object]) -> None:
    found: list[object] = []
    well = for_each(names, lambda name: found.append(describe(name)))
    if form in (None, "", "json"):
        click.echo(json.dumps(found, indent=None if form else 4))
    else:
        click.echo("\n".join(template.render(form or "", each) for each in found))
    sys.exit(not well)
