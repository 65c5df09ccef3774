"""Runs Docker Compose with the images that `run` knows, and puts what it builds into the store."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ..common.errors import SdockerError, report, tell
from ..devices import observe
from . import images

# Compose's own options that take a value, and its commands that need images.
WITH_VALUES = (
    "-f",
    "--file",
    "-p",
    "--project-name",
    "--profile",
    "--env-file",
    "--project-directory",
    "--ansi",
    "--progress",
    "--parallel",
)
NEEDING_IMAGES = ("up", "run", "create", "build", "watch", "push", "scale")
# In the order in which Compose looks for them.
FILES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
OVERRIDES = (
    "compose.override.yml",
    "compose.override.yaml",
    "docker-compose.override.yml",
    "docker-compose.override.yaml",
)
FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Line(NamedTuple):
    """Compose's command line."""

    options: list[str]
    command: str
    rest: list[str]

    @classmethod
    def of(cls, words: Sequence[str]) -> "Line":
        index = 0
        while index < len(words) and words[index].startswith("-"):
            index += 2 if words[index] in WITH_VALUES else 1
        return cls([*words[:index]], "".join(words[index : index + 1]), [*words[index + 1 :]])

    def reads_stdin(self) -> bool:
        return bool({"-", "-f-", "-f=-", "--file=-"} & {*self.options})


def bases(build: Mapping[str, Any]) -> list[str]:
    """Returns the names of the images that a service's `build` may start from."""
    text = build.get("dockerfile_inline", "")
    path = os.path.join(build.get("context", "."), build.get("dockerfile", "Dockerfile"))
    if not text:
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            text = file.read()
    arguments = {name: value for name, value in (build.get("args") or {}).items() if value}
    return [name for name in images.bases(text, arguments) if name not in (build.get("additional_contexts") or ())]


def built(project: Mapping[str, Any]) -> list[str]:
    """Returns the names that Compose may give to the images that it builds. `project` is what `config` prints."""
    names: list[str] = []
    for name, service in project.get("services", {}).items():
        if build := service.get("build"):
            # With `--compatibility` it joins the parts as Compose 1 did.
            usual = [f"{project['name']}-{name}", f"{project['name']}_{name}"]
            names += [service["image"]] if service.get("image") else usual
            names += build.get("tags") or []
    return names


def implied_files(options: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Returns the options that name the files which Compose finds by itself, as any `-f` ends that search."""
    if any(option.startswith(("-f", "--file")) for option in options):
        return []
    if env.get("COMPOSE_FILE"):
        return [f"--file={path}" for path in env["COMPOSE_FILE"].split(env.get("COMPOSE_PATH_SEPARATOR") or ":")]
    start = Path.cwd()
    for option, following in zip(options, [*options[1:], ""], strict=False):
        if option.startswith("--project-directory"):
            start = Path.cwd() / (option.partition("=")[2] or following)
    for directory in (start, *start.parents):
        files = [directory / name for name in FILES if (directory / name).exists()]
        overrides = [directory / name for name in OVERRIDES if (directory / name).exists()]
        if files:
            return [f"--file={path}" for path in files[:1] + overrides[:1]]
    return []


class Compose:
    def __init__(self, exchange: images.Exchange, line: Line) -> None:
        self.exchange = exchange
        self.engine = exchange.engine
        self.line = line
        if line.reads_stdin():
            # Compose is going to read it several times.
            with open(os.memfd_create("compose"), "w+b") as copy:
                shutil.copyfileobj(sys.stdin.buffer, copy)
                os.dup2(copy.fileno(), 0)

    def _rewind(self) -> None:
        if self.line.reads_stdin():
            os.lseek(0, 0, os.SEEK_SET)

    def _config(self, options: Sequence[str], services: Sequence[str] = ()) -> dict[str, Any]:
        """Returns the project, or nothing if Compose can't read it. Compose reports that itself later."""
        self._rewind()
        stdin = None if self.line.reads_stdin() else subprocess.DEVNULL
        return self.engine.ask("compose", *options, "config", "--format=json", *services, stdin=stdin) or {}

    def _project(self, options: Sequence[str]) -> dict[str, Any]:
        """Returns the project with the services of other profiles too, if the command line names them."""
        project = self._config(options)
        active = project.get("services") or {}
        others = [word for word in self.line.rest if word not in active and not word.startswith("-")]
        if project and others:
            known = self._config([*options, "--profile=*"]).get("services") or {}
            if named := [word for word in others if word in known]:
                active |= self._config(options, named).get("services") or {}
        return project | {"services": active}

    def _changes(self, service: Mapping[str, Any], own: Sequence[str]) -> dict[str, Any]:
        """Returns the settings that keep a service from asking a registry for what the user has."""
        exchange = self.exchange
        build = service.get("build")
        if not build:
            names = exchange.usable([service.get("image", "")])
            is_by_digest = names and "@" in names[0] and exchange.newer(names[0])
            return {"image": images.engine_name(names[0]), "pull_policy": "never"} if is_by_digest else {}
        pulls = build.get("pull") or (self.line.command == "build" and "--pull" in self.line.rest)
        contexts = {}
        for name in exchange.usable(bases(build)):
            # The project's own images may be built anew before this one.
            if images.engine_name(name) in own or (pulls and "@" not in name):
                continue
            if base := exchange.base(name):
                contexts[name] = base.context()
        return {"build": {"additional_contexts": contexts}} if contexts else {}

    def _override(self, project: Mapping[str, Any]) -> list[str]:
        """Returns the options that add a file with the services' changes, if they need any."""
        own = [*map(images.engine_name, self.exchange.usable(built(project)))]
        changes = {name: self._changes(service, own) for name, service in project["services"].items()}
        changes = {name: change for name, change in changes.items() if change}
        if not changes:
            return []
        text = json.dumps({"services": changes})
        path = f"{self.engine.places.data}/compose-{hashlib.sha256(text.encode()).hexdigest()}.json"
        partial = Path(f"{path}.{os.urandom(4).hex()}")
        partial.write_text(text)
        partial.rename(path)
        files = implied_files(self.line.options, os.environ)
        is_same = not files or self._project([*self.line.options, *files]) == project
        if is_same and self._config([*self.line.options, *files, f"--file={path}"]):
            return [*files, f"--file={path}"]
        # An `.env` file may name other files, and some releases refuse changes to a service that is included.
        tell("warning: Compose will ask registries for bases and digests, as its files take no override")
        self.exchange.update(name for each in project["services"].values() for name in bases(each.get("build") or {}))
        return []

    def _save(self, names: Sequence[str]) -> bool:
        """Stores those of the images that are newer in the engine, and returns whether all went well."""
        succeeded = True
        for name in names:
            try:
                if self.exchange.newer(name) == "engine":
                    self.exchange.get(name)
                    tell(f"{name} is in your store")
            except SdockerError as error:
                report(error)
                succeeded = False
        return succeeded

    def _supervise(self, argv: Sequence[str], names: Sequence[str]) -> int:
        """Runs Compose, and returns its status.

        A job often ends by a kill while its services run, so images are stored as soon as a container is made.
        """
        env = self.engine.environment(observe.environment())
        watch = [self.engine.docker, "events", f"--since={time.time():.3f}", "--filter=event=create", "--format=-"]
        events = subprocess.Popen(watch, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        compose = subprocess.Popen(argv, env=env, close_fds=False)
        for number in FORWARDED:
            signal.signal(number, lambda received, _: compose.send_signal(received))

        def end_events() -> None:
            compose.wait()
            events.kill()

        threading.Thread(target=end_events, daemon=True).start()
        assert events.stdout
        with events:
            while os.read(events.stdout.fileno(), 65536):
                self._save(names)
        status = compose.wait()
        is_saved = self._save(names)
        if status < 0:
            return 128 - status
        return status or int(not is_saved)

    def run(self) -> NoReturn:
        line = self.line
        names: list[str] = []
        override: list[str] = []
        if line.command in NEEDING_IMAGES:
            project = self._project(line.options)
            names = self.exchange.usable(built(project))
            self.exchange.update([*names, *(service.get("image", "") for service in project["services"].values())])
            override = self._override(project)
        self._rewind()
        argv = [self.engine.docker, "compose", *line.options, *override, *filter(None, [line.command]), *line.rest]
        if names and "--dry-run" not in argv:
            sys.exit(self._supervise(argv, names))
        self.engine.execute(argv)
