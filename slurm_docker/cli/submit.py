"""`sdocker submit`."""

import subprocess
from typing import TYPE_CHECKING

import click

from ..common.errors import SdockerError, tell

if TYPE_CHECKING:
    from ..mpi.mpijob import Job


def _could_run(script: str, options: tuple[str, ...]) -> bool:
    """sbatch itself takes a job for more nodes than there are, which then waits for ever."""
    try:
        asked = subprocess.run(
            ["sbatch", "--test-only", *options], input=script.encode(), capture_output=True, check=False
        )
    except FileNotFoundError:
        return True
    return asked.returncode == 0


def _file_and_options(words: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    index = next((i for i, word in enumerate(words) if word.endswith((".yaml", ".yml")) and word[0] != "-"), 0)
    options = words[:index] + words[index + 1 :]
    # sbatch would take a stray word for the script, and run that.
    for previous, word in zip(("", *options), options, strict=False):
        if not word.startswith("-") and (not previous.startswith("-") or "=" in previous):
            raise SdockerError(f"{word} is not an option of sbatch's", "submit one file at a time")
    return words[index], options


def _read_jobs(path: str) -> "list[Job]":
    from ..mpi import manifest, mpijob

    try:
        with click.open_file(path, "rb") as file:
            jobs, others = mpijob.convert(file.read(manifest.MAX_BYTES + 1))
    except OSError as error:
        raise SdockerError(f"can't read {path}: {error.strerror}", "write: sdocker submit job.yaml") from None
    except SdockerError as error:
        raise SdockerError(f"{path}: {error.message}", error.hint) from None
    for kind in others:
        tell(f"warning: {path}: its {kind} has no meaning under Slurm, and is left out")
    return jobs


def _sbatch(name: str, script: str, options: tuple[str, ...]) -> None:
    try:
        status = subprocess.run(["sbatch", *options], input=script.encode(), check=False).returncode
    except FileNotFoundError:
        raise SdockerError("sbatch is not on the PATH", "run this on a login node, or use --dry-run") from None
    if status:
        raise SdockerError(f"sbatch ended with status {status} for {name}", "--dry-run prints the script")


# Given -h, click would find it in sbatch's -pshort too.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.option("--dry-run", is_flag=True, help="Print the sbatch script, and submit nothing.")
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="FILE [SBATCH OPTIONS]")
def submit(dry_run: bool, words: tuple[str, ...]) -> None:
    """Submit a Kubeflow MPIJob to Slurm. Further options, such as --partition=NAME, go to sbatch."""
    if "-h" in words:
        click.echo(click.get_current_context().get_help())
        return
    path, options = _file_and_options(words)
    for job in _read_jobs(path):
        for field in job.ignored:
            tell(f"warning: {job.name}: ignoring {field}")
        script = job.packed if job.packed and not _could_run(job.script, options) else job.script
        if dry_run:
            click.echo(script, nl=False)
        else:
            _sbatch(job.name, script, options)
