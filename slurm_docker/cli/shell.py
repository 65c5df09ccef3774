"""What a shell can be told of sdocker: the names `docker` and `apptainer`, Docker's socket, and completion."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import click
import click.shell_completion

from ..api import access
from ..common import signals
from ..common.errors import SdockerError
from ..devices import observe
from ..keeper.client import Keeper
from ..slurm import cgroups
from ..task.run import backend
from . import APPTAINERS_NAMES
from .docker_commands.backends import real_docker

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


def _link(name: str, directory: str | None) -> str:
    """Returns the directory, which now has a link of this name. Each tool has its own, so as to hide no other."""
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    directory = os.path.abspath(directory or f"{data}/sdocker/{'bin' if name == 'docker' else 'apptainer'}")
    link = f"{directory}/{name}"
    own = os.path.realpath(sys.argv[0])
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
    return directory


def _api_variables() -> dict[str, str]:
    """Returns the variables that lead to the API.

    There are none in direct mode, where programs reach the node's Docker by themselves.
    """
    node = backend(need="lasting")
    return access.variables(node, observe.environment()) if isinstance(node, Keeper) else {}


def _execute(argv: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    env = observe.environment()
    if "DOCKER_HOST" in variables:
        env = {name: value for name, value in env.items() if name not in access.OVERRIDING}
    signals.execute(argv, {**env, **variables}, "name a command of the node's, or a directory with a slash in it")


def _is_directory(words: Sequence[str]) -> bool:
    if len(words) != 1 or shutil.which(words[0]):
        return False
    return os.path.isdir(words[0]) or ("/" in words[0] and not os.path.lexists(words[0]))


@click.command("as-docker", context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, metavar="[COMMAND... | DIRECTORY]")
def as_docker(words: tuple[str, ...]) -> None:
    """Make `docker` and Docker's socket mean sdocker.

    It runs COMMAND so. With none, it prints the lines for a shell:  eval "$(sdocker as-docker)"
    The link named docker goes into DIRECTORY, by default ~/.local/share/sdocker/bin.
    """
    if words and not _is_directory(words):
        path = os.pathsep.join([_link("docker", None), *os.get_exec_path()])
        _execute(words, _api_variables() | {"PATH": path})
    click.echo(f'export PATH={shlex.quote(_link("docker", words[0] if words else None))}:"$PATH"')
    if cgroups.own_place() and (variables := _api_variables()):
        click.echo(f"unset {' '.join(access.OVERRIDING)}")
        for name, value in variables.items():
            click.echo(f"export {name}={shlex.quote(value)}")


@click.command("as-apptainer", context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, metavar="[COMMAND... | DIRECTORY]")
def as_apptainer(words: tuple[str, ...]) -> None:
    """Make `apptainer` and `singularity` mean sdocker.

    It runs COMMAND so. With none, it prints the line for a shell:  eval "$(sdocker as-apptainer)"
    The links go into DIRECTORY, by default ~/.local/share/sdocker/apptainer.
    """
    named = words[0] if _is_directory(words) and words[0] not in APPTAINERS_NAMES else None
    for name in APPTAINERS_NAMES:
        directory = _link(name, named)
    if words and not named:
        _execute(words, {"PATH": os.pathsep.join([directory, *os.get_exec_path()])})
    click.echo(f'export PATH={shlex.quote(directory)}:"$PATH"')


def compose_as_docker(words: Sequence[str]) -> NoReturn:
    """`docker compose` is the real Compose, with sdocker's socket."""
    docker = real_docker()
    alone = shutil.which("docker-compose")
    if docker:
        _execute([docker, "compose", *words], _api_variables())
    if alone:
        _execute([alone, *words], _api_variables())
    raise SdockerError("Docker Compose is not installed on this node", "put docker-compose on your PATH")


@click.command(hidden=True)
@click.argument("listener", type=int)
def api(listener: int) -> None:
    """Serve Docker's API. The job's keeper runs this."""
    from ..api import server
    from . import create

    sys.argv[0] = "docker"
    server.serve(listener, create.for_the_api)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion.

    Use it as in:  eval "$(sdocker completion bash)"
    """
    if shell == "bash":
        click.echo(BASH)
        return
    completer = click.shell_completion.get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, "sdocker", "_SDOCKER_COMPLETE").source())
