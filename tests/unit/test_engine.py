"""What the job's own Docker is told, and which images it is given."""

import ipaddress
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.common.errors import SdockerError
from slurm_docker.engine import compose, gpus, images, limits, settings, strays, task
from slurm_docker.plan import ids
from slurm_docker.wire.values import Gpu, Identity

GPUS = [Gpu("GPU-aa", "1", 3), Gpu("GPU-bb", "2", 0)]


def test_its_networks_avoid_the_nodes_routes_and_each_other():
    table = "Iface Destination\neth0 00000000 01 3 0 0 0 00000000\nib0 000512C6 00 1 0 0 0 00FFFFFF\n"
    (taken,) = settings.routed(table)
    chosen = settings.networks("198.18.0.0/15", [taken])
    assert taken == ipaddress.ip_network("198.18.5.0/24")
    assert not any(one.overlaps(other) for one, other in itertools.combinations([taken, *chosen], 2))


@given(st.lists(st.integers(0, 40), max_size=5))
def test_the_callers_groups_keep_their_numbers(groups):
    others = range(1000, 1030)
    maps = ids.maps(0, 0, Identity(35, 35, (), "ada", "/"), ids.IdRange(others, others))
    pairs = [(a + n, b + n) for a, b, count in ids.with_groups(maps, groups).groups for n in range(count)]
    assert len(dict(pairs)) == len(pairs) == len({outside for _, outside in pairs})
    wanted = {0: 35} | {n: 999 + n for n in range(1, 31)} | {gid: gid for gid in groups if gid not in (0, 35)}
    assert dict(pairs) == wanted


def test_gpus_by_nvidias_variables():
    for text, wanted in (("all", GPUS), ("1,GPU-a", GPUS[::-1]), ("void", []), ("", [])):
        assert gpus.chosen(GPUS, {"NVIDIA_VISIBLE_DEVICES": text}) == wanted
    assert gpus.chosen(GPUS, {"NVIDIA_VISIBLE_DEVICES": "all", "DOCKER_RESOURCE_GPU": "GPU-bb"}) == GPUS[1:]
    with pytest.raises(SdockerError, match="2 is not among"):
        gpus.chosen(GPUS, {"NVIDIA_VISIBLE_DEVICES": "2"})


def test_a_dockerfiles_bases():
    text = "ARG A=a:1\r\nARG B\r\nfrom --platform=x \\\r\n $A as one\r\nFROM ${B:-b}\nFROM one\nFROM scratch\n"
    text += "COPY --from=c /x /y\nCOPY --from=0 /x /y\nRUN --mount=type=bind,from=d,target=/d true\n"
    assert images.bases(text, {}) == ["a:1", "b", "c", "d"] and images.bases(text, {"A": "e"})[0] == "e"


@given(st.lists(st.sampled_from(["FROM ", "ARG ", "A", "=", "$", "{", "}", ":-", "\\", "\n", " AS "])).map("".join))
def test_any_dockerfile_gives_names(text):
    assert all(isinstance(name, str) for name in images.bases(text, {}))


def test_composes_command_is_found_after_its_options():
    line = compose.Line.of(["-f", "up", "--dry-run", "--profile=a", "run", "-f"])
    assert line == (["-f", "up", "--dry-run", "--profile=a"], "run", ["-f"])


def test_the_files_that_compose_finds_by_itself(tmp_path, monkeypatch):
    (tmp_path / "below").mkdir()
    for name in ("compose.yml", "docker-compose.yml", "compose.override.yaml"):
        (tmp_path / name).touch()
    found = [f"--file={tmp_path}/compose.yml", f"--file={tmp_path}/compose.override.yaml"]
    assert compose.implied_files(["--project-directory", str(tmp_path)], {}) == found
    monkeypatch.chdir(tmp_path / "below")
    assert compose.implied_files([], {}) == found
    assert compose.implied_files([], {"COMPOSE_FILE": "a:b"}) == ["--file=a", "--file=b"]
    assert compose.implied_files(["-f", "other"], {"COMPOSE_FILE": "a"}) == []


@given(st.sampled_from([1, 30, 31, 5000, 2**31]), st.sampled_from([1, 30, 31, 7000]))
def test_the_callers_own_numbers_exist_in_the_engine(uid, gid):
    caller = Identity(uid, gid, (), "ada", "/")
    maps = ids.with_own_numbers(ids.maps(0, 0, caller, ids.IdRange(range(1000, 1030), range(1000, 1030))), caller)
    for lines, own in ((maps.users, uid), (maps.groups, gid)):
        mapped = {a + n: b + n for a, b, count in lines for n in range(count)}
        assert {own, *range(30)} <= {*mapped} and mapped[0] == own
        assert sorted(mapped.values()) == sorted([own, *range(1000, 1030)])


def test_a_build_gets_only_proxies_and_containers_skip_them_for_each_other():
    env = {"https_proxy": "http://me@localhost:8", "no_proxy": "localhost,.site", "SLURM_JOB_ID": "7"}
    noted = {"env": env, "subnet": "198.18.0.0/15"}
    of_build = task.variables(noted, "198.18.0.2", {"db"}, is_build=True)
    assert of_build["https_proxy"] == "http://me@198.18.0.2:8"
    assert {"localhost", ".site", "db"} <= {*of_build["NO_PROXY"].split(",")}
    assert task.variables(noted, "198.18.0.2", {"db"}, is_build=False) == of_build | {"SLURM_JOB_ID": "7"}


def test_the_nodes_hosts_hide_no_container():
    text = "127.0.0.1 localhost\n127.0.1.1 node1 # own\n\n::1 six\n10.0.0.5 db login\n"
    assert task.node_hosts(text, "198.18.0.2", {"db"}) == "198.18.0.2 node1\n10.0.0.5 login\n"


def test_containers_with_cpu_limits_spread_out():
    allowed = {2, 3, 4, 5}
    assert limits.choose_cpus({"NanoCpus": 0, "CpuQuota": -1}, allowed, []) == []
    assert limits.choose_cpus({"NanoCpus": 1_500_000_000}, allowed, [2, 4]) == [3, 5]
    assert limits.choose_cpus({"CpuQuota": 50_000, "CpusetCpus": "0-3"}, allowed, [2]) == [3]
    assert limits.choose_cpus({"CpusetCpus": "0,4-9"}, allowed, []) == [4, 5]
    with pytest.raises(ValueError, match="none of this job's CPUs"):
        limits.choose_cpus({"CpusetCpus": "0"}, allowed, [])


def test_the_ids_that_a_map_lacks():
    assert strays.gaps(["1 100000 9", "0 35 1", "500 100009 1"]) == [range(10, 500), range(501, 2**32 - 1)]
