"""Connections to the node's Docker, with its failures turned into ours."""

import contextlib
import functools
import json
import os
from collections.abc import Generator, Iterator
from typing import Any

import docker
import requests
import urllib3

from ..common.errors import SdockerError
from ..wire import config

# Later versions change the shapes of answers, and Docker 29 accepts nothing earlier.
NEWEST_API = (1, 44)
# For questions that a working Docker answers at once, so that a hung one is noticed early.
QUICK_SECONDS = 10


class Unreachable(SdockerError):
    """Docker is not running."""


class Silent(Unreachable):
    """Docker did not answer in time."""


class Refused(SdockerError):
    def __init__(self, status: int, explanation: str) -> None:
        super().__init__(f"Docker: {explanation}", "if the cause is not in your command, tell the admins")
        self.status = status
        self.explanation = explanation


def explanation_in(body: str) -> str:
    """Returns the message in the body of an answer that reports an error."""
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body


class Docker:
    def __init__(self, settings: config.Docker) -> None:
        self.socket = settings.socket
        self.seconds = settings.timeout_seconds

    @contextlib.contextmanager
    def _connect(self, version: str, seconds: float) -> Iterator[Any]:
        try:
            with docker.APIClient(f"unix://{self.socket}", version=version, timeout=seconds) as client:
                # Or each request would search the environment and ~/.netrc for proxies and logins.
                client.trust_env = False
                yield client
        except docker.errors.APIError as error:
            raise Refused(error.status_code or 0, str(error.explanation or error)) from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise self.unreachable(error, seconds) from None

    def unreachable(self, error: Exception, seconds: float) -> Unreachable:
        node = os.uname().nodename
        if "timed out" in str(error):
            hint = "try another node, and tell the admins"
            return Silent(f"Docker on {node} did not answer within {seconds:g} s", hint)
        hint = "an admin can start it: systemctl start docker"
        return Unreachable(f"Docker is not running on {node} (no answer at {self.socket})", hint)

    @functools.cached_property
    def api_version(self) -> str:
        with self._connect("1.41", min(QUICK_SECONDS, self.seconds)) as client:
            answer = client.version(api_version=False)
        oldest, newest = (
            tuple(map(int, answer.get(key, "1.24").split("."))) for key in ("MinAPIVersion", "ApiVersion")
        )
        return ".".join(map(str, max(oldest, min(newest, NEWEST_API))))

    @functools.cached_property
    def info(self) -> dict[str, Any]:
        with self.call() as client:
            return dict(client.info())

    def call(self) -> contextlib.AbstractContextManager[Any]:
        return self._connect(self.api_version, self.seconds)

    def inspect_image(self, name: str) -> dict[str, Any] | None:
        try:
            with self._connect(self.api_version, min(QUICK_SECONDS, self.seconds)) as client:
                return dict(client.inspect_image(name))
        except Refused as error:
            if error.status != 404:
                raise
        return None

    @contextlib.contextmanager
    def stream(self, method: str, path: str, seconds: float | None = None, **options: Any) -> Iterator[Any]:
        """Yields a response that is still arriving. Leaving the block ends it, and `seconds` limits each silence."""
        with self.call() as client:
            url = f"{client.base_url}/v{client.api_version}{path}"
            with client.request(method, url, stream=True, timeout=seconds, **options) as response:
                if not response.ok:
                    raise Refused(response.status_code, explanation_in(response.text))
                yield response

    def events(self, path: str, **options: Any) -> Generator[dict[str, Any], None, None]:
        """Posts a request and yields its progress. The SDK's own calls hide the errors that come in mid-stream."""
        with self.stream("POST", path, **options) as response:
            for line in filter(None, response.iter_lines()):
                event = json.loads(line)
                if "errorDetail" in event:
                    raise Refused(500, event["errorDetail"].get("message", "no reason was given"))
                yield event
