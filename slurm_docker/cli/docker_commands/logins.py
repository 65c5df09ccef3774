"""login and logout."""

import shutil
import sys

import click

from ...common.errors import SdockerError, tell
from ...plan import references
from ...wire.values import Login
from .backends import Command

server = click.argument("server", default=references.HUB)


def _asked_for(registry: str, username: str | None, password: str | None) -> Login:
    if not ((username and password) or sys.stdin.isatty()):
        raise SdockerError("there is no terminal to ask for the login on", "write: login -u NAME --password-stdin")
    return Login(registry, username or click.prompt("Username"), password or click.prompt("Password", hide_input=True))


@click.command(cls=Command)
@click.option("--username", "-u", help="Your name there.")
@click.option("--password", "-p", help="Other users can see it in the process list.")
@click.option("--password-stdin", is_flag=True, help="Read the password from stdin.")
@server
def login(server: str, username: str | None, password: str | None, password_stdin: bool) -> None:
    """Log in to a registry. The login goes into your own Docker config, or its credential helper."""
    from ...images import logins

    registry = references.login_registry(server)
    if password_stdin:
        password = sys.stdin.read().rstrip("\r\n")
    given = (None if username or password else logins.find(registry)) or _asked_for(registry, username, password)
    if checked := bool(shutil.which("skopeo") and given.password):
        logins.check(given)
    if not logins.keep(given):
        tell(f"warning: the password is in {logins.path()}, unencrypted; a credential helper would hide it")
    click.echo("Login Succeeded" if checked else "Login saved; the first pull will check it")


@click.command(cls=Command)
@server
def logout(server: str) -> None:
    """Forget your login to a registry."""
    from ...images import logins

    logins.forget(references.login_registry(server))
    click.echo(f"Removing login credentials for {references.login_registry(server)}")
