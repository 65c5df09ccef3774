"""`sdocker admin` and `sdocker doctor`."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

from ..common.errors import SdockerError
from ..common.units import aligned
from ..slurm import conf
from ..wire.values import Finding

if TYPE_CHECKING:
    from ..admin.install import Target


@click.group()
def admin() -> None:
    """Put sdocker on this node, take it off, or see what it runs."""


def _target_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--slurm-conf-dir", metavar="DIR", help="Where slurm.conf is, if not in the usual places."),
        click.option(
            "--root",
            "--destdir",
            default="/",
            metavar="DIR",
            help="Work below this directory, for a package or an image.",
        ),
        click.option("--dry-run", is_flag=True, help="Say what would be done."),
    ):
        command = option(command)
    return command


def _target(root: str, slurm_conf_dir: str | None, dry_run: bool) -> "Target":
    from ..admin.install import Target

    root = os.path.abspath(root)
    if root == "/" and os.geteuid() != 0 and not dry_run:
        raise SdockerError("this changes the system's files, so it needs root", "use sudo, or --dry-run, or --root DIR")
    os.umask(0o022)
    usual = (root == "/" and conf.directory()) or "/etc/slurm"
    return Target(root, os.path.abspath(slurm_conf_dir or usual), dry_run)


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(line)


@admin.command()
@_target_options
@click.option("--no-plugin", is_flag=True, help="Leave out the SPANK plugin.")
@click.option("--slurm-include", metavar="DIR", help="The directory that has slurm/spank.h.")
@click.option("--option-prefix", metavar="WORD", help="Name the options --WORD-image and so on, beside pyxis.")
@click.option(
    "--bin-dir", metavar="DIR", help="Where sdocker's programs will be on the node; by default where they are."
)
def install(
    no_plugin: bool, slurm_include: str | None, option_prefix: str | None, bin_dir: str | None, **where: Any
) -> None:
    """Install the service, the plugin, the prolog, the epilog and the policy file."""
    from ..admin import install as installer

    target = _target(**where)
    if where["slurm_conf_dir"] and target.root == "/" and not os.path.isdir(target.slurm_directory):
        raise SdockerError(f"--slurm-conf-dir {target.slurm_directory} is no directory", "name the one with slurm.conf")
    own = sys.executable if sys.argv[0].endswith(".py") else os.path.realpath(sys.argv[0])
    programs = bin_dir or os.path.join("/", os.path.dirname(own).removeprefix(f"{target.root}/"))
    _print(installer.install(target, programs, not no_plugin, slurm_include, option_prefix))


@admin.command()
@_target_options
def uninstall(**where: Any) -> None:
    """Remove the files that `install` wrote and the site has not changed."""
    from ..admin import install as installer

    _print(installer.uninstall(_target(**where)))


@admin.command()
@click.option("--all", "-a", "ended_too", is_flag=True, help="Also those that have ended and are still kept.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def ps(ended_too: bool, as_json: bool) -> None:
    """List every container on this node with its job, user, image and GPUs."""
    from ..admin import containers

    if os.geteuid() != 0:
        raise SdockerError("only root may list everyone's containers", "use sudo; `sdocker ps` lists your job's")
    rows = containers.on_this_node(ended_too)
    if as_json:
        click.echo(json.dumps({"version": 1, "containers": [row._asdict() for row in rows]}, indent=2))
        return
    table = [["JOB", "USER", "NAME", "STATE", "IMAGE", "GPUS"]]
    for row in rows:
        # All that a keeper says is its user's text, and must not steer an admin's terminal.
        texts = [f"{row.job}.{row.step}", row.user, row.name, row.state, row.image, ",".join(row.gpus) or "-"]
        table.append([ascii(text)[1:-1] for text in texts])
    click.echo(aligned(table, gap=2), nl=False)


def _findings(tests_gpus: bool, tries_all_nodes: bool) -> Iterator[Finding]:
    from ..admin import all_nodes, doctor, gpu_comparison

    if tests_gpus:
        yield from gpu_comparison.examine()
    if tries_all_nodes:
        yield from all_nodes.examine()
    if not tests_gpus and not tries_all_nodes:
        yield from doctor.examine()


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--gpu-test", is_flag=True, help="In a job: compare the task's GPUs with a container's, by using them.")
@click.option("--all-nodes", is_flag=True, help="Start a container with the plugin on each node that has room.")
def doctor(as_json: bool, gpu_test: bool, all_nodes: bool) -> None:
    """Check this node. In a job, also prove the isolation. Exits with 1 if a check fails."""
    findings = []
    for finding in _findings(gpu_test, all_nodes):
        findings.append(finding)
        if not as_json:
            colour = {"ok": "green", "warn": "yellow", "fail": "red"}.get(finding.status)
            click.echo(f"{click.style(f'{finding.status:4}', fg=colour)}  {finding.check:12}  {finding.detail}")
            if finding.fix:
                click.echo(f"{'':18}  fix: {finding.fix}")
    healthy = all(finding.status != "fail" for finding in findings)
    if as_json:
        click.echo(json.dumps({"version": 1, "ok": healthy, "findings": [*map(vars, findings)]}, indent=2))
    sys.exit(0 if healthy else 1)
