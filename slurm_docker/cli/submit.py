"""`sdocker submit`."""

import subprocess

import click

from ..common.errors import SdockerError, tell


def _could_run(script: str, options: tuple[str, ...]) -> bool:
    """sbatch itself takes a job for more nodes than there are, which then waits for ever."""
    try:
        asked = subprocess.run(
            ["sbatch", "--test-only", *options], input=script.encode(), capture_output=True, check=False
        )
    except FileNotFoundError:
        return True
    return asked.returncode == 0


# Given -h, click would find it in sbatch's -pshort too.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.option("--dry-run", is_flag=True, help="Print the sbatch script, and submit nothing.")
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="FILE [SBATCH OPTIONS]")
def submit(dry_run: bool, words: tuple[str, ...]) -> None:
    """Submit a Kubeflow MPIJob to Slurm. Further options, such as --partition=NAME, go to sbatch."""
    from ..mpi import manifest, mpijob

    if "-h" in words:
        click.echo(click.get_current_context().get_help())
        return
    index = next((i for i, word in enumerate(words) if word.endswith((".yaml", ".yml")) and word[0] != "-"), 0)
    path, sbatch_options = words[index], words[:index] + words[index + 1 :]
    # sbatch would take a stray word for the script, and run that.
    for previous, word in zip(("", *sbatch_options), sbatch_options, strict=False):
        if not word.startswith("-") and (not previous.startswith("-") or "=" in previous):
            raise SdockerError(f"{word} is not an option of sbatch's", "submit one file at a time")
    try:
        with click.open_file(path, "rb") as file:
            jobs, others = mpijob.convert(file.read(manifest.MAX_BYTES + 1))
    except OSError as error:
        raise SdockerError(f"can't read {path}: {error.strerror}", "write: sdocker submit job.yaml") from None
    except SdockerError as error:
        raise SdockerError(f"{path}: {error.message}", error.hint) from None
    for kind in others:
        tell(f"warning: {path}: its {kind} has no meaning under Slurm, and is left out")
    for job in jobs:
        for field in job.ignored:
            tell(f"warning: {job.name}: ignoring {field}")
        script = job.packed if job.packed and not _could_run(job.script, sbatch_options) else job.script
        if dry_run:
            click.echo(script, nl=False)
            continue
        try:
            status = subprocess.run(["sbatch", *sbatch_options], input=script.encode(), check=False).returncode
        except FileNotFoundError:
            raise SdockerError("sbatch is not on the PATH", "run this on a login node, or use --dry-run") from None
        if status:
            raise SdockerError(f"sbatch ended with status {status} for {job.name}", "--dry-run prints the script")
