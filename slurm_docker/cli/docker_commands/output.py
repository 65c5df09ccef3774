"""Tables, times and sizes as Docker prints them, and its way of going on after an error."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import click

from ...common.errors import SdockerError, report
from . import template

T = TypeVar("T")
format_option = click.option("--format", "form", metavar="TEMPLATE", help="A Go template, `table TEMPLATE`, or `json`.")
filter_option = click.option("--filter", "-f", "filters", multiple=True, metavar="KEY=VALUE", help="Show only these.")


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %z %Z", time.localtime(seconds))


def size(count: float, binary: bool = False, digits: int = 3) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB"] if binary else ["B", "kB", "MB", "GB", "TB"]
    while count >= (1024 if binary else 1000) and units[1:]:
        count, units = count / (1024 if binary else 1000), units[1:]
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


def chosen_form(given: str | None, usual: str, quiet: bool = False) -> str:
    if quiet:
        return "{{.ID}}"
    return given if given and given != "table" else usual


def table(rows: Sequence[Mapping[str, Any]], form: str, titles: Mapping[str, str]) -> str:
    """`titles` has every field."""
    form = "{{json .}}" if form == "json" else form.replace("\\t", "\t").replace("\\n", "\n")
    if not form.startswith("table"):
        return "".join(f"{template.render(form, row)}\n" for row in rows)
    form = form.removeprefix("table").strip(" ")
    head = [" ".join(titles.get(name, "") for name in re.findall(r"\.(\w+)", cell)[:1]) for cell in form.split("\t")]
    return aligned([head, *(template.render(form, row).split("\t") for row in rows)], 10)


def aligned(lines: Sequence[Sequence[str]], least_width: int) -> str:
    widths = [max(least_width, *(len(cell) + 3 for cell in column)) for column in zip(*lines, strict=False)]
    return "".join("".join(map(str.ljust, line[:-1], widths)) + f"{line[-1]}\n" for line in lines)


def for_each(names: Iterable[T], act: Callable[[T], object]) -> bool:
    """Returns whether all went well."""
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
