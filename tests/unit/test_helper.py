"""sdockerd's decisions that need no root: rates, id maps, ranges, which images a user sees, and the audit line."""

import json
import os
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from slurm_docker.common.errors import SdockerError
from slurm_docker.helper import audit, directories, docker, images, namespaces, ranges, requests, users
from slurm_docker.helper.server import Rates, Server
from slurm_docker.plan.ids import IdRange
from slurm_docker.wire import protocol
from slurm_docker.wire.config import Audit, Config, Docker, Images, Limits, Ranges
from slurm_docker.wire.site import AppendAudit, FindNodeImages, StartKeeper

V1 = Path(__file__).parent / "fixtures/v1"
DIGEST = f"sha256:{'d' * 64}"
PUBLIC, PRIVATE, UNTAGGED = (f"sha256:{digit * 64}" for digit in "abc")
IN_DOCKER = [
    {"Id": PUBLIC, "RepoTags": ["lab/open:1", "sdocker.invalid/1/tag/docker.io/library/alias:1"], "Size": 1},
    {
        "Id": PRIVATE,
        "RepoTags": ["sdocker.invalid/1/tag/r.io/secret:1", f"sdocker.invalid/1/file:{'0' * 32}"],
        "RepoDigests": [f"r.io/secret@{DIGEST}"],
        "Size": 1,
    },
    {"Id": UNTAGGED, "RepoTags": [], "RepoDigests": [f"r.io/pinned@{DIGEST}"], "Size": 1},
]


def test_after_a_burst_one_users_requests_wait_and_anothers_do_not():
    rates, limits = Rates(), Limits(connections_per_user=1, requests_per_second=2)
    assert [rates.delay(1, limits, now=0) for _ in range(4)] == [0, 0, 0.5, 1]
    assert rates.delay(2, limits, now=0) == 0
    assert rates.delay(1, limits, now=1.5) == 0


def test_each_further_request_on_a_connection_counts_against_the_rate(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0)
    ours, forks = socket.socketpair()
    with ours, forks:
        server = Server(ours)
        server._policy.last_valid = Config(limits=Limits(connections_per_user=1, requests_per_second=2))
        server._forks[ours.fileno()] = 1
        delays = []
        for _ in range(4):
            forks.send(b"?")
            server._hear(ours.fileno())
            delays.append(float(forks.recv(64)))
    assert delays == [0, 0, 0.5, 1]


@pytest.mark.parametrize(
    ("sent", "answered"), [([StartKeeper()], 1), ([FindNodeImages(""), FindNodeImages(""), StartKeeper()], 2)]
)
def test_only_a_fork_that_has_answered_nothing_else_becomes_a_keeper(monkeypatch, sent, answered):
    kinds = []
    monkeypatch.setattr(requests, "_answer", lambda _client, _caller, frame, _policy: kinds.append(frame.kind))
    monkeypatch.setattr(requests, "_await_turn", lambda _: None)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for request in sent:
            protocol.send(ours, request)
        requests.serve(theirs, SimpleNamespace(refresh=lambda: None), 0, -1)
    assert kinds == [type(request).__name__ for request in sent[:answered]]


def test_each_id_is_mapped_to_itself_and_only_once():
    maps = namespaces.identity_maps(5, 6, (6, 7, 1001), IdRange(range(1000, 1010), range(1000, 1020)))
    assert maps.users == ((5, 5, 1), (1000, 1000, 10))
    assert maps.groups == ((6, 6, 1), (7, 7, 1), (1000, 1000, 20))
    assert not namespaces.identity_maps(5, 6, (7,), None).has_range


def test_the_map_of_very_many_groups_fits_into_a_page():
    granted = range(4_000_000_000, 4_100_000_000)
    maps = namespaces.identity_maps(5, 6, range(3_000_000_000, 3_000_001_000), IdRange(granted, granted))
    assert len("".join(f"{inside} {outside} {count}\n" for inside, outside, count in maps.groups)) < 4096


def test_a_range_that_has_its_users_own_id_is_refused():
    with pytest.raises(SdockerError, match="includes your own id"):
        namespaces.identity_maps(1005, 6, (), IdRange(range(1000, 1010), range(1000, 1010)))


@pytest.fixture
def listed(tmp_path, monkeypatch):
    (tmp_path / "ids").write_text("ann:100000:10\nann:200000:10\n1002:300000:10\n")
    monkeypatch.setattr(ranges, "USERS", str(tmp_path / "ids"))
    monkeypatch.setattr(ranges, "GROUPS", str(tmp_path / "ids"))


def test_a_listed_range_comes_before_the_pool(listed):
    pool = Ranges(pool_start=1_000_000, pool_block=10)
    assert ranges.of_user(1001, "ann", pool).uids == range(100000, 100010)
    assert ranges.of_user(1002, "", pool).uids == range(300000, 300010)
    assert ranges.of_user(1003, "cy", pool).uids == range(1_000_030, 1_000_040)
    assert ranges.of_user(1003, "cy", Ranges()) is None
    with pytest.raises(SdockerError, match="overlaps"):
        ranges.of_user(1000, "di", Ranges(pool_start=200000))


def test_the_ids_of_a_range_share_one_set_of_limits(listed):
    pool = Ranges(pool_start=1_000_000, pool_block=10)
    assert [ranges.holder(uid, pool) for uid in (100001, 200002, 1_000_031, 7)] == ["ann", "ann", 1003, 7]


@pytest.fixture
def look_up(monkeypatch):
    def inspect(_, text):
        text = text.removeprefix("docker.io/")
        fits = (each for each in IN_DOCKER if text in (each["Id"], *each["RepoTags"], *each.get("RepoDigests", ())))
        return next(fits, None)

    monkeypatch.setattr(docker, "inspect", inspect)

    def find(uid, text, **rules):
        image = images._look_up(uid, text, Config(images=Images(**rules)))
        return image and (image.id, image.is_private)

    return find


@pytest.mark.parametrize("text", ["r.io/secret:1", PRIVATE])
def test_a_private_image_is_found_only_by_its_owner(look_up, text):
    assert look_up(1, text) == (PRIVATE, True)
    assert look_up(2, text) is None and look_up(None, text) is None


def test_neither_its_digest_nor_its_tag_opens_a_private_image(look_up):
    assert look_up(2, f"r.io/secret@{DIGEST}") is None
    assert look_up(2, f"r.io/pinned@{DIGEST}") == (UNTAGGED, False)
    with pytest.raises(SdockerError, match="sdocker's own"):
        look_up(2, IN_DOCKER[1]["RepoTags"][0])


def test_an_id_needs_a_tag_that_the_policy_allows(look_up):
    assert look_up(1, PUBLIC) == look_up(2, "lab/open:1") == (PUBLIC, False)
    assert look_up(2, PUBLIC, deny=("lab/open",)) is None
    assert look_up(2, UNTAGGED) is None


def test_a_node_without_docker_counts_as_stopped(tmp_path):
    with pytest.raises(docker.Stopped):
        docker.listing(Docker(socket=str(tmp_path / "absent")))


def test_an_audit_line_is_as_release_0_1_wrote_it_and_stays_one_line(tmp_path):
    old = json.loads((V1 / "audit.log").read_text().splitlines()[0])
    caller = SimpleNamespace(
        uid=old["uid"], account=lambda: SimpleNamespace(name=old["user"]), place=lambda: SimpleNamespace(job=old["job"])
    )
    old["image"] = 'a\n{"uid": 0}'
    told = AppendAudit(**{name: old[name] for name in AppendAudit.__annotations__})
    audit.append(caller, told, Config(audit=Audit(str(tmp_path / "log"))))
    (new,) = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert len(new["time"]) == len(old["time"])
    assert [*(new | {"time": old["time"]}).items()] == [*old.items()]


@pytest.mark.skipif(os.getuid() != 0, reason="it needs files of two owners")
def test_root_makes_nothing_where_a_users_link_leads(tmp_path):
    (target := tmp_path / "target").mkdir(0o700)
    (scratch := tmp_path / "scratch").mkdir()
    scratch.chmod(0o1777)
    (link := scratch / "work").symlink_to(target)
    os.lchown(link, 2001, 2001)
    with pytest.raises(SdockerError, match="only root may own"):
        directories.provide(f"{link}/job", 2001)
    assert not os.listdir(target) and target.stat().st_mode & 0o777 == 0o700
    # The control: root's own link is followed.
    os.lchown(link, 0, 0)
    directories.provide(f"{link}/job", 2001)
    assert os.listdir(target) == ["job"]


def test_a_work_directory_that_users_cannot_reach_gives_way_to_the_default(tmp_path):
    (tmp_path / "closed").mkdir(0o700)
    config = Config(images=Images(work_directory=str(tmp_path / "closed/work")))
    assert directories.work(config) == directories.DEFAULT_WORK
    assert directories.work(Config(images=Images(work_directory="/var/sdocker-work"))) == "/var/sdocker-work"


def test_a_forks_result_and_its_error_reach_the_parent():
    def fail():
        raise SdockerError("cause", "hint")

    assert users.in_fork(lambda: b"result") == b"result"
    with pytest.raises(SdockerError, match="cause"):
        users.in_fork(fail)
