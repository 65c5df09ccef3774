"""What a shell can be told of sdocker: the name `docker`, and completion."""

import os
import shlex
import sys

import click
import click.shell_completion

from ..common.errors import SdockerError

# Not click's own, which takes bash's words. Those break at : and =, which images and flags are full of.
BASH = r"""_sdocker_completion() {
    local line=${COMP_LINE:0:COMP_POINT} words kind value
    read -ra words <<< "$line"
    [[ $line == *" " ]] && words+=("")
    local last=${words[-1]} answers
    answers=$(COMP_WORDS="${words[*]}" COMP_CWORD=$((${#words[@]} - 1)) _SDOCKER_COMPLETE=bash_complete sdocker)
    COMPREPLY=()
    while IFS=, read -r kind value; do
        [[ $kind == plain ]] && COMPREPLY+=("${value#"${last%"${last##*[:=]}"}"}")
    done <<< "$answers"
    return 0
}
complete -o default -F _sdocker_completion sdocker"""


@click.command("as-docker")
@click.argument("directory", required=False)
def as_docker(directory: str | None) -> None:
    """Make `docker` mean sdocker:  eval "$(sdocker as-docker)"

    It puts a link into DIRECTORY, by default ~/.local/share/sdocker/bin, and prints the line that puts that on PATH.
    """
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    directory = os.path.abspath(directory or f"{data}/sdocker/bin")
    link, own = f"{directory}/docker", os.path.realpath(sys.argv[0])
    if os.path.basename(own) != "sdocker":
        own = os.path.join(os.path.dirname(sys.executable), "sdocker")
    if os.path.lexists(link) and os.path.basename(os.path.realpath(link)) != "sdocker":
        raise SdockerError(f"{link} exists, and is not sdocker", "name another directory")
    if os.path.realpath(link) != own:
        try:
            os.makedirs(directory, exist_ok=True)
            # Many jobs may do this at once.
            os.symlink(own, fresh := f"{directory}/.{os.urandom(8).hex()}")
            os.rename(fresh, link)
        except OSError as error:
            raise SdockerError(f"can't create {link}: {error.strerror}", "name another directory") from None
    click.echo(f'export PATH={shlex.quote(directory)}:"$PATH"')


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion:  eval "$(sdocker completion bash)" """
    if shell == "bash":
        click.echo(BASH)
        return
    completer = click.shell_completion.get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, "sdocker", "_SDOCKER_COMPLETE").source())
