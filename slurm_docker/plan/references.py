"""Image names in Docker's grammar, and the site's rules about them."""

import re

from ..common.errors import SdockerError
from ..common.frozen import dataclass, replace
from ..wire.config import Config, Images

HUB = "docker.io"
# Docker's tags for what sdocker keeps for single users. No registry can have this name.
PRIVATE = "sdocker.invalid"
HOST = r"(?:[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?|\[[0-9a-f:]+\])(?::[0-9]{1,5})?"
COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
NAME = re.compile(
    rf"(?P<path>{COMPONENT}(?:/{COMPONENT})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?",
    re.ASCII,
)
PULL_HINTS = {
    r"signature policy": "use an image that is signed as that file demands, or ask whoever wrote it",
    r"digest did not match|manifest is malformed": "the registry's copy is damaged; push it again, or use another tag",
    r"too ?many ?requests|\b429\b": "the registry limits pulls; try `sdocker login`, or ask the admins for a mirror",
    r"no space left": "tell the admins, who can remove unused images",
    r"denied|unauthorized|authentication|no basic auth": "check the name; a private image needs `sdocker login`",
    r"not found|manifest unknown": "check the name and the tag",
    r"no image found": "the image has no build for this node's architecture",
    r"status\D{1,20} 5\d\d\b|\bEOF\b|connection reset|nothing arrived|changed in the registry": (
        "the registry or the network is failing; try again later"
    ),
    r"": "check the name, and that this node can reach the registry",
}


@dataclass(frozen=True)
class Reference:
    registry: str
    path: str
    tag: str = ""
    digest: str = ""

    @property
    def repository(self) -> str:
        return f"{self.registry}/{self.path}"

    @property
    def short_repository(self) -> str:
        """The repository as Docker prints it, without `docker.io/library/`."""
        if self.registry != HUB:
            return self.repository
        return self.path.removeprefix("library/") if self.path.count("/") == 1 else self.path

    @property
    def short(self) -> str:
        return self.short_repository + str(self).removeprefix(self.repository)

    def __str__(self) -> str:
        return f"{self.repository}@{self.digest}" if self.digest else f"{self.repository}:{self.tag or 'latest'}"


def is_id(text: str) -> bool:
    return bool(re.fullmatch(r"(sha256:)?[0-9a-f]{12,64}", text))


def _split(text: str) -> tuple[str, str]:
    first, slash, rest = text.partition("/")
    return (first, rest) if slash and _is_host(first) else (HUB, text)


def _is_host(text: str) -> bool:
    return "." in text or ":" in text or text == "localhost"


def canonical_registry(host: str) -> str:
    """Returns one spelling for each registry, so that another can't get round a rule."""
    host = re.sub(r":0*(?=[0-9]+$)", ":", host.lower()).removesuffix(":443")
    return HUB if host in ("index.docker.io", "registry-1.docker.io", "registry.hub.docker.com") else host


def login_registry(server: str) -> str:
    """Returns the registry that a login is for. Its server may be given as a URL."""
    host = re.sub(r"^https?://", "", server).partition("/")[0]
    return HUB if canonical_registry(host) == HUB else host


def host_of(registry: str) -> str:
    return re.sub(r":[0-9]+$", "", registry).strip("[]")


def pull_failure(image: Reference, cause: str) -> SdockerError:
    hint = next(hint for pattern, hint in PULL_HINTS.items() if re.search(pattern, cause, re.IGNORECASE))
    return SdockerError(f"can't pull {image}: {cause[-400:]}", hint)


def parse(text: str) -> Reference:
    registry, rest = _split(text.removeprefix("docker://"))
    match = NAME.fullmatch(rest) if len(text) <= 512 else None
    if not match or not re.fullmatch(HOST, registry.lower()):
        hint = "image names are lower case" if NAME.fullmatch(rest[:512].lower()) else "write [REGISTRY/]NAME[:TAG]"
        raise SdockerError(f"{text[:200]!r} is not an image name", f"{hint}; options go before the image")
    registry = HUB if canonical_registry(registry) == HUB else registry
    path = f"library/{match['path']}" if registry == HUB and "/" not in match["path"] else match["path"]
    return Reference(registry, path, match["tag"] or "", match["digest"] or "")


def private_tag(uid: int, image: Reference) -> str:
    """Returns Docker's tag for a name that only one user sees."""
    registry = canonical_registry(image.registry).replace(":", "__")
    repository = f"{PRIVATE}/{uid}/{'digest' if image.digest else 'tag'}/{registry}/{image.path}"
    if len(repository) > 255 or not re.fullmatch(COMPONENT, registry):
        raise SdockerError(f"{image} can't be a name of your own", "use a shorter one, with no IPv6 address")
    return f"{repository}:{image.digest.removeprefix('sha256:') or image.tag or 'latest'}"


def of_private_tag(uid: int, tag: str) -> Reference | None:
    match = re.fullmatch(rf"{re.escape(PRIVATE)}/{uid}/(digest|tag)/([^/]+)/(.+):(.+)", tag)
    if not match:
        return None
    version = ("", f"sha256:{match[4]}") if match[1] == "digest" else (match[4], "")
    return Reference(match[2].replace("__", ":"), match[3], *version)


def _is_version(wanted: Reference, image: Reference, denying: bool) -> bool:
    if wanted.digest:
        return wanted.digest == image.digest
    # A digest wins over the tag beside it, and could stand for any tag.
    return denying if image.digest else wanted.tag == (image.tag or "latest")


def _matches(rule: str, image: Reference, denying: bool) -> bool:
    """Whether a rule of the policy covers the image.

    A rule names a registry, a namespace, a repository, or one version of it.
    """
    rule = rule.removesuffix("/*").rstrip("/")
    registry = canonical_registry(image.registry)
    if rule in ("*", "") or canonical_registry(rule) == registry:
        return True
    if re.fullmatch(HOST, rule.lower()) and "." in rule.partition(":")[0]:
        return False
    wanted = parse(rule)
    if canonical_registry(wanted.registry) != registry:
        return False
    if wanted.digest or wanted.tag:
        return wanted.path == image.path and _is_version(wanted, image, denying)
    # On Docker Hub a single word can be an official image or an organisation.
    prefixes = {wanted.path, _split(rule)[1]}
    return any(f"{image.path}/".startswith(f"{prefix}/") for prefix in prefixes)


def checked(config: Config) -> Config:
    for key in ("allow", "deny"):
        for rule in getattr(config.registries, key):
            if rule != "*" and not (re.fullmatch(HOST, rule.lower()) or rule == "localhost"):
                raise SdockerError(f"registries.{key}: {rule!r} is not a registry", "write HOST or HOST:PORT")
        for rule in getattr(config.images, key):
            try:
                _matches(rule, Reference("", ""), False)
            except SdockerError:
                hint = "write REGISTRY/NAMESPACE, or REGISTRY/NAME:TAG; all that is below a rule matches it"
                raise SdockerError(f"images.{key}: {rule!r} is not an image rule", hint) from None
    return config


def _allows_image(image: Reference, rules: Images) -> bool:
    if any(_matches(rule, image, True) for rule in rules.deny):
        return False
    return any(_matches(rule, image, False) for rule in rules.allow)


def refusal(image: Reference, config: Config) -> SdockerError | None:
    registry = canonical_registry(image.registry)
    if registry == PRIVATE:
        return SdockerError(f"the names below {PRIVATE} are sdocker's own", "`sdocker images` lists yours")
    allow, deny = (
        {canonical_registry(rule) for rule in rules} for rules in (config.registries.allow, config.registries.deny)
    )
    if deny & {registry, "*"} or not allow & {registry, "*"}:
        what = f"the registry {image.registry}"
        allowed = config.registries.allow
    elif not _allows_image(image, config.images):
        what = f"the image {image}"
        allowed = config.images.allow
    else:
        return None
    hint = "ask the admins, or use another" if "*" in allowed else f"it allows: {', '.join(allowed) or 'none'}"
    return SdockerError(f"this site's policy does not allow {what}", hint)


def check_files_allowed(config: Config) -> None:
    """A file can hold any image, so it would get round a list of the allowed ones."""
    is_open = "*" in config.images.allow and "*" in config.registries.allow
    if config.images.from_files == "deny" or (config.images.from_files == "auto" and not is_open):
        raise SdockerError("this site's policy does not allow images from files", "pull one from a registry")


def check_registry(host: str, config: Config) -> None:
    if not re.fullmatch(HOST, host.lower()):
        raise SdockerError(f"{host[:200]!r} is not a registry", "write HOST or HOST:PORT")
    if denied := refusal(Reference(host, "any"), replace(config, images=Images())):
        raise denied
