"""The user's own Docker config and credential helpers. This runs only in the user's processes."""

import base64
import json
import os
import tempfile
from collections.abc import Callable
from typing import Any

from docker import auth, credentials, errors

from ..common.errors import SdockerError
from ..plan import references
from ..plan.references import HUB
from ..wire import config as site
from ..wire.values import Login
from . import places, skopeo


def path() -> str:
    return os.path.join(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")


def _key(registry: str) -> str:
    return str(auth.INDEX_URL) if registry == HUB else registry


def _read() -> dict[str, Any]:
    try:
        with open(path(), "rb") as file:
            config = json.loads(file.read().strip() or "{}")
        if not isinstance(config, dict) or not all(
            isinstance(config.get(key, {}), dict) for key in ("auths", "credHelpers")
        ):
            raise ValueError("it is not in Docker's format")
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SdockerError(f"can't read {path()}: {error}", "mend it, or move it away and log in again") from None
    return config


def _helper(config: dict[str, Any], registry: str) -> str:
    return str(config.get("credHelpers", {}).get(_key(registry)) or config.get("credsStore") or "")


def _call(helper: str, work: Callable[[Any], Any]) -> Any:
    import shutil

    hint = f"it is named in {path()}"
    if not shutil.which(f"docker-credential-{helper}"):
        raise SdockerError(f"docker-credential-{helper} is not on the PATH on {os.uname().nodename}", hint)
    try:
        return work(credentials.Store(helper))
    except credentials.CredentialsNotFound:
        return None
    except (credentials.StoreError, ValueError, KeyError) as error:
        raise SdockerError(f"docker-credential-{helper} failed: {error}", hint) from None


def find(registry: str) -> Login | None:
    config = _read()
    if helper := _helper(config, registry):
        found = _call(helper, lambda store: store.get(_key(registry)))
        if found and found["Username"] == auth.TOKEN_USERNAME:
            return Login(registry, token=found["Secret"])
        if found:
            return Login(registry, found["Username"], found["Secret"])
    try:
        entry = auth.AuthConfig({"auths": auth.parse_auth(config.get("auths", {}), True)}).resolve_authconfig(registry)
    except (errors.DockerException, ValueError, TypeError) as error:
        raise SdockerError(f"can't read your logins in {path()}: {error}", "log in again") from None
    if not entry:
        return None
    return Login(registry, entry.get("username", ""), entry.get("password", ""), entry.get("IdentityToken", ""))


def _write(config: dict[str, Any]) -> None:
    target = os.path.realpath(path())
    partial = f"{target}.{os.getpid()}"
    os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump(config, file, indent="\t")
    os.rename(partial, target)


def keep(login: Login) -> bool:
    """Returns whether a helper took it. If not, it is in the file as Docker would put it there, unencrypted."""
    config, key = _read(), _key(login.registry)
    entry = {}
    if helper := _helper(config, login.registry):
        name = auth.TOKEN_USERNAME if login.token else login.username
        _call(helper, lambda store: store.store(key, name, login.token or login.password))
    else:
        entry["auth"] = base64.b64encode(f"{login.username}:{'' if login.token else login.password}".encode()).decode()
        entry |= {"identitytoken": login.token} if login.token else {}
    config.setdefault("auths", {})[key] = entry
    _write(config)
    return bool(helper)


def forget(registry: str) -> None:
    config = _read()
    if helper := _helper(config, registry):
        _call(helper, lambda store: store.erase(_key(registry)))
    if config.get("auths", {}).pop(_key(registry), None) is not None:
        _write(config)


def check(login: Login) -> None:
    """Raises unless the registry accepts the login."""
    policy = site.read()
    references.check_registry(login.registry, policy)
    # It is in memory, as skopeo writes the password there.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        skopeo.check_login(login, places.of_node(policy), scratch)
