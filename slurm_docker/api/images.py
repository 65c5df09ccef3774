"""The images of the user's stores, as Docker's. What writes to a store is done by image_work.py."""

import base64
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..common import units, workers
from ..common.errors import Conflict, NotFound, SdockerError
from ..common.filters import Filters, is_true, passes
from ..images import configs, files, logins, node_images
from ..images.library import UNNAMED, ImageInfo, Library
from ..plan import references
from ..wire import operations as op
from ..wire import sdockerd
from ..wire.values import Login
from . import answers, http, image_work, node, views
from .body import Fields
from .http import Answer, BadRequest, Forbidden, Request, Response, Routes, Stream, Unserved
from .system import STORAGE_DRIVER

FILTERS = ("reference", "dangling", "label", "label!", "before", "since", "until")
PRUNE_FILTERS = ("dangling", "label", "label!", "until")
# Docker's `inspect` has these even if the image's config lacks them.
EMPTY_CONFIG = {"User": "", "WorkingDir": ""} | dict.fromkeys(
    ("Env", "Cmd", "Entrypoint", "Volumes", "Labels", "OnBuild")
)
MISSING_IN_REGISTRY = re.compile(r"manifest unknown|not found|name unknown|denied", re.IGNORECASE)

route = Routes()


def _checked(name: str) -> str:
    if not (references.is_id(name) or files.is_file(name)):
        try:
            references.parse(name)
        except SdockerError as error:
            raise BadRequest(f"invalid reference format: {error.message}", "write [REGISTRY/]NAME[:TAG]") from None
    return name


def _with_tag(name: str, tag: str) -> str:
    """A tag that is given apart replaces the name's own."""
    if not tag:
        return _checked(name)
    repository = re.sub(r":[^:/]*$", "", name.partition("@")[0])
    return _checked(f"{repository}@{tag}" if ":" in tag else f"{repository}:{tag}")


def new_name(request: Request) -> str:
    """Returns the name that `repo` and `tag` give, which is empty without the first."""
    return _with_tag(request.text("repo"), request.text("tag")) if request.text("repo") else ""


def check_platform(request: Request) -> None:
    with answers.refusing(BadRequest):
        units.check_platform(request.text("platform"))


def decoded_header(request: Request, name: str) -> dict[str, Any]:
    text = request.headers.get(name.lower(), "")
    try:
        return dict(json.loads(base64.urlsafe_b64decode(text + "==") or "{}") or {})
    except (ValueError, TypeError):
        raise BadRequest(f"{name} is not a JSON object in base64") from None


def credentials(login: Fields) -> tuple[str, str, str] | None:
    """Returns the name, the password and the token of one of Docker's logins, or None if it is empty."""
    username, password, token = map(login.text, ("username", "password", "identitytoken"))
    if login.text("auth") and not username:
        try:
            username, _, password = base64.b64decode(login.text("auth")).decode().partition(":")
        except ValueError:
            raise BadRequest("a login's auth is not in base64") from None
    login.finish("email", "serveraddress")
    return (username, password, token) if username or token else None


def _names(rows: Sequence[ImageInfo]) -> dict[str, list[str]]:
    named = [row for row in rows if row.repository != UNNAMED and not row.repository.startswith("/")]
    return {
        "RepoTags": sorted({f"{row.repository}:{row.tag}" for row in named if row.tag}),
        "RepoDigests": sorted({f"{row.repository}@{row.digest}" for row in named if row.digest}),
    }


def _summary(known: Library, rows: Sequence[ImageInfo]) -> dict[str, Any]:
    """Returns an image's entry in the list.

    An image of the node's Docker shows its labels once it has been converted.
    """
    first = rows[0]
    stored = known.stores.find(first.id) or node_images.converted(first.id, known.config)
    return {
        "Id": first.id,
        "ParentId": "",
        **_names(rows),
        "Created": first.created,
        "Size": first.size,
        "VirtualSize": first.size,
        "SharedSize": -1,
        "Labels": stored and (stored.config().get("config") or {}).get("Labels"),
        "Containers": -1,
    }


def _created(name: str) -> float:
    return configs.created({"created": _describe(name)[0]["Created"]})


def _matches(image: Mapping[str, Any], rows: Sequence[ImageInfo], filters: Filters) -> bool:
    """`rows` has one for each of the image's names."""
    tests = {
        "reference": lambda text: any(row.matches(text) for row in rows),
        "dangling": lambda text: is_true("dangling", text) == all(row.repository == UNNAMED for row in rows),
    }
    return passes(filters, image["Labels"] or {}, tests)


def summaries(filters: Filters) -> list[dict[str, Any]]:
    """Returns the images that pass the filters, the newest first."""
    known = Library(quiet=True)
    after = max(map(_created, filters.get("since", ())), default=-math.inf)
    ends = [*map(_created, filters.get("before", ()))]
    with answers.refusing(BadRequest):
        ends += map(views.moment, filters.get("until", ()))
    by_id: dict[str, list[ImageInfo]] = {}
    for row in known.listing():
        if after < row.created < min(ends, default=math.inf):
            by_id.setdefault(row.id, []).append(row)
    others = {key: values for key, values in filters.items() if key not in ("since", "before", "until")}
    found = [(_summary(known, rows), rows) for rows in by_id.values()]
    with answers.refusing(BadRequest):
        return [image for image, rows in found if _matches(image, rows, others)]


@route("GET", "/images/json")
def listing(request: Request) -> Answer:
    filters = request.filters(FILTERS)
    if pattern := request.text("filter"):
        filters["reference"] = [pattern]
    return summaries(filters)


def _describe(name: str) -> tuple[dict[str, Any], Sequence[dict[str, Any]]]:
    """Returns what `inspect` shows, and the history. A file or an image of the node's Docker may need converting."""
    known = Library(quiet=True)
    if files.is_file(_checked(name)) or (not known.find(name) and sdockerd.is_installed()):
        described, steps = workers.result(image_work.describe, name)
        return described, steps
    return known.inspect(name), known.history(name)


@route("GET", "/images/{name}/json")
def inspect(_: Request, name: str) -> Answer:
    described = _describe(name)[0]
    rows = [row for row in Library(quiet=True).listing() if row.id == described["Id"]]
    usual = {"Parent": "", "DockerVersion": "", "VirtualSize": described["Size"], "Metadata": {}}
    described["Config"] = EMPTY_CONFIG | described["Config"]
    return described | _names(rows) | usual | {"GraphDriver": {"Name": STORAGE_DRIVER, "Data": None}}


@route("GET", "/images/{name}/history")
def history(_: Request, name: str) -> Answer:
    described, steps = _describe(name)
    return [
        {
            "Id": "<missing>" if number else described["Id"],
            "Created": configs.created(step),
            "CreatedBy": step.get("created_by", ""),
            "Tags": None if number else described["RepoTags"],
            "Size": step.get("size", 0),
            "Comment": step.get("comment", ""),
        }
        for number, step in enumerate(reversed(steps))
    ]


def _pull(request: Request) -> Answer:
    name = _with_tag(request.text("fromImage"), request.text("tag"))
    with answers.refusing(BadRequest):
        parsed = references.parse(name)
    if not (parsed.tag or parsed.digest):
        raise Unserved(f"a pull of all the tags of {name}")
    login = credentials(Fields(decoded_header(request, "X-Registry-Auth")))
    try:
        return answers.progress(workers.output(image_work.pull, name, login))
    except SdockerError as error:
        if MISSING_IN_REGISTRY.search(error.message):
            raise NotFound(f"{error.message}; the repository does not exist, or needs a login", error.hint) from None
        raise


@route("POST", "/images/create")
def create(request: Request) -> Answer:
    check_platform(request)
    if request.text("fromImage"):
        return _pull(request)
    if request.text("fromSrc") != "-":
        raise Unserved("an import from a URL")
    arguments = (new_name(request), request.query.get("changes", []), request.text("message"))
    return answers.progress(workers.output(image_work.import_files, *arguments, given=request.body))


@route("POST", "/images/{name}/push")
def push(request: Request, name: str) -> Answer:
    name = _with_tag(name, request.text("tag"))
    all_tags = not references.parse(name).tag
    login = credentials(Fields(decoded_header(request, "X-Registry-Auth")))
    return answers.progress(workers.output(image_work.push, name, all_tags, login))


@route("POST", "/images/{name}/tag")
def tag(request: Request, name: str) -> Answer:
    workers.result(image_work.tag, _checked(name), _with_tag(request.text("repo"), request.text("tag")))
    return Response(201)


def _deletions(lines: Sequence[str]) -> list[dict[str, str]]:
    return [dict([text.split(": ", 1)]) for text in lines]


def _used_ids() -> set[str]:
    return {each.plan.image.id for each in node.ask(op.ListContainers(ended_too=True))}


@route("DELETE", "/images/{name}")
def remove(request: Request, name: str) -> Answer:
    lines = workers.result(image_work.remove, _checked(name), request.flag("force"))
    if not lines:
        raise Conflict(f"conflict: unable to remove {name}: it is the site's, or the node's", "leave it")
    return _deletions(lines)


@route("POST", "/images/prune")
def prune(request: Request) -> Answer:
    """The store is also that of the user's other jobs, so images with a name go only when a label picks them."""
    filters = request.filters(PRUNE_FILTERS)
    with answers.refusing(BadRequest):
        only_dangling = is_true("dangling", filters.pop("dangling", ["true"])[0])
    if only_dangling:
        filters["dangling"] = ["true"]
    elif "label" not in filters:
        hint = "that is your store for all jobs; add a filter on a label, or remove the images by name"
        raise Forbidden("sdocker does not prune all images that have a name", hint)
    used = _used_ids()
    unused = [image["Id"] for image in summaries(filters) if image["Id"] not in used]
    lines, freed = workers.result(image_work.prune, unused)
    return {"ImagesDeleted": _deletions(lines) or None, "SpaceReclaimed": freed}


@route("GET", "/images/get")
def save_several(request: Request) -> Answer:
    if not (names := request.query.get("names")):
        raise BadRequest("no image was named")
    return answers.archive(workers.output(image_work.save, [*map(_checked, names)]))


@route("GET", "/images/{name}/get")
def save(_: Request, name: str) -> Answer:
    return answers.archive(workers.output(image_work.save, [_checked(name)]))


@route("POST", "/images/load")
def load(request: Request) -> Answer:
    """As in Docker, a failure is a line of the answer, and not its status."""
    try:
        return Stream([*workers.output(image_work.load, given=request.body)])
    except SdockerError as error:
        return Stream([answers.error_line(error)])


@route("POST", "/auth")
def check_login(request: Request) -> Answer:
    """Nothing is stored: the client sends the login again with each request that needs it."""
    body = Fields(request.json())
    login = credentials(body)
    if login is None:
        raise BadRequest("the login has no name")
    registry = references.login_registry(body.text("serveraddress") or references.HUB)
    try:
        logins.check(Login(registry, *login))
    except SdockerError as error:
        return Response(401, {"message": http.words(error)})
    return {"Status": "Login Succeeded", "IdentityToken": ""}
