"""The keeper's decisions about containers, with nothing mounted and nothing running."""

import os
import socket
import subprocess
import types

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from slurm_docker.common.errors import NotFound, SdockerError
from slurm_docker.common.frozen import replace
from slurm_docker.keeper import job as jobs
from slurm_docker.keeper import logs, signals
from slurm_docker.keeper.container import KILLED, Task
from slurm_docker.keeper.services import Services
from slurm_docker.plan import container, front_ends
from slurm_docker.plan.model import Driver
from slurm_docker.slurm.cgroups import Place
from slurm_docker.wire import config, shim_protocol
from slurm_docker.wire.operations import ReadLogs
from slurm_docker.wire.run import RunRequest, Sources, TaskView
from slurm_docker.wire.values import Allocation, Identity, Image, Metadata, Selection

USER = Identity(2001, 2001, (2001,), "ada", "/home/ada")
POLICY = config.parse(b'[images]\nmin_free_space = "0"')


class Node:
    """Takes tasks through a Job as keeper/start.py does, apart from building their containers."""

    def __init__(self, directory):
        self.directory = directory
        self.job = jobs.Job(7, str(directory), types.SimpleNamespace(user=USER), Services(7, needs_step=False))

    def start(self, step="0", launch="", rank="", remove=False, sources=(), policy=POLICY, **fields):
        request = RunRequest("image", TaskView(launch=launch, rank=rank), metadata=Metadata(remove=remove), **fields)
        caller = container.Caller(USER, Allocation(7, step), (), 2**30)
        plan = container.make(
            front_ends.with_defaults(request), caller, Image("image", "sha256:0"), Selection(), Driver(), policy
        )
        task = Task(request, Place(7, step, f"/step_{step}"), "main")
        made = self.job.place(
            policy, plan, task, self.job.storage.lower(plan.image, (), None), Sources(sources or {}, {})
        )
        if made.state == "starting":
            made.built = type(made.built)(("mnt",), (), {}, "")
            self.job.open(made)
        return made, task

    def join(self, running, role):
        task = Task(RunRequest(""), Place(7, "9", "/step_9"), role)
        self.job.join(running, task)
        return running, task

    def end(self, running, task, status=0):
        task.status = status
        if self.job.leave(running, task):
            self.job.tidy(POLICY, running)

    def upper_directories(self):
        return {str(path) for path in self.directory.glob("changes/*")}


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr("slurm_docker.wire.sdockerd.is_installed", lambda: False)
    return Node(tmp_path)


def test_ranks_share_a_container_only_if_all_is_equal(node):
    first, _ = node.start(launch="a", rank="0")
    assert node.start(launch="a", rank="1")[0] is first
    for difference in ({"rank": "1"}, {"launch": "b"}, {"step": "1"}, {"sources": "other"}, {"read_only": True}):
        assert node.start(**{"launch": "a", "rank": "2"} | difference)[0] is not first


def test_the_status_is_the_first_failure_of_a_main_task(node):
    ranks = [node.start(launch="a", rank=str(rank)) for rank in range(3)]
    running = ranks[0][0]
    node.end(*node.join(running, "guest"), status=9)
    for rank, status in zip(ranks, (0, 3, 4), strict=True):
        assert running.state == "running"
        node.end(*rank, status)
    assert (running.state, running.status) == ("exited", 3)


@pytest.mark.parametrize("server", ["alive", "dead", "collected"])
def test_a_command_that_fails_before_its_servers_death_is_heard_of_is_told_why(node, server):
    running, task = node.start()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"up")
        process.stdout.read(1)
        running.files.lower._server_pids = [process.pid]
        if server != "alive":
            process.kill()
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        if server == "collected":
            process.wait()
        node.end(running, task, status=135)
    assert task.notices == ([] if server == "alive" else [jobs.FILES_LOST])


def test_a_task_that_vanishes_counts_as_killed(node):
    running, task = node.start()
    node.end(running, task, None)
    assert running.status == KILLED


@pytest.mark.parametrize(("role", "state"), [("member", "running"), ("guest", "exited")])
def test_a_container_waits_for_members_and_not_for_guests(node, role, state):
    running, main = node.start(name="c", reuse="auto")
    _, joined = node.join(running, role)
    joined.line, monitor = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with joined.line, monitor:
        monitor.setblocking(False)
        node.end(running, main)
        assert running.state == state
        if role == "guest":
            assert shim_protocol.WORD.unpack(monitor.recv(8)) == (shim_protocol.SIGNAL, 9)
            with pytest.raises(NotFound):
                node.join(running, role)


def test_a_name_is_taken_until_its_container_is_removed(node):
    running, task = node.start(name="c")
    with pytest.raises(SdockerError, match="is running"):
        signals.remove(node.job, running, False, lambda: None)
    node.end(running, task)
    with pytest.raises(SdockerError, match="already in use"):
        node.start(name="c", step="1")
    signals.remove(node.job, node.job.find("c"), False, lambda: None)
    assert not node.upper_directories() and node.start(name="c", step="1")


def test_containers_of_one_name_have_the_same_files(node):
    first, task = node.start(name="c", reuse="auto")
    node.end(first, task)
    second, _ = node.start(name="c", reuse="auto", step="1")
    assert second.files is first.files and node.start(name="d", reuse="auto")[0].files is not first.files
    node.job.forget([first])
    assert os.path.isdir(second.files.directory)


def test_only_the_last_unnamed_containers_keep_their_files(node):
    node.end(*node.start(name="named"))
    node.end(*node.start(remove=True))
    for _ in range(jobs.UNNAMED_WITH_FILES + 3):
        node.end(*node.start())
    assert len(node.job.containers()) == jobs.UNNAMED_WITH_FILES + 4
    assert len(node.upper_directories()) == jobs.UNNAMED_WITH_FILES + 1 and node.job.find("named").files


def test_the_sites_limit_counts_running_containers(node):
    policy = replace(POLICY, limits=config.Limits(containers_per_user=2))
    first, _ = node.start(policy=policy), node.start(policy=policy)
    with pytest.raises(SdockerError, match="2 containers on this node"):
        node.start(policy=policy)
    node.end(*first)
    assert node.start(policy=policy)


def test_cpus_spread_over_containers(node):
    chosen = []
    for _ in range(3):
        _, task = node.start()
        task.cpus = node.job.free_cpus({0, 1, 2, 3}, 2)
        chosen.append(task.cpus)
    assert chosen == [(0, 1), (2, 3), (0, 1)]


def test_no_order_of_starts_and_ends_loses_or_leaves_files(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("slurm_docker.wire.sdockerd.is_installed", lambda: False)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.node, self.tasks = Node(tmp_path_factory.mktemp("keeper")), []

        @rule(
            name=st.sampled_from(["", "a", "b"]), reuses=st.booleans(), remove=st.booleans(), step=st.sampled_from("01")
        )
        def start(self, name, reuses, remove, step):
            reuse = "no_exec" if name and reuses else "never"
            try:
                self.tasks.append(self.node.start(step, name=name, reuse=reuse, remove=remove))
            except SdockerError as error:
                assert "already in use" in error.message

        @precondition(lambda self: self.tasks)
        @rule(data=st.data(), role=st.sampled_from(["guest", "member"]))
        def join(self, data, role):
            running, _ = data.draw(st.sampled_from(self.tasks))
            if running.state == "running":
                self.tasks.append(self.node.join(running, role))

        @precondition(lambda self: self.tasks)
        @rule(data=st.data())
        def end(self, data):
            self.node.end(*self.tasks.pop(data.draw(st.integers(0, len(self.tasks) - 1))))

        @rule()
        def prune(self):
            self.node.job.forget([each for each in self.node.job.containers() if each.state == "exited"])

        @invariant()
        def files_exist_for_exactly_those_who_have_them(self):
            known = self.node.job.containers()
            assert self.node.upper_directories() == {each.files.directory for each in known if each.files}
            assert all(each.files for each in known if each.state == "running" or each.is_kept)
            assert {each for each in known if each.state == "running"} == {
                running for running, task in self.tasks if task.role != "guest"
            }

    Machine.TestCase.settings = settings(max_examples=40, stateful_step_count=25, deadline=None, derandomize=True)
    Machine.TestCase().runTest()


def read(log, **fields):
    wanted = ReadLogs(**{"name": "", "follow": False, "timestamps": False, "tail": -1, "since": 0, "until": 0} | fields)
    return [(line.stream, line.text) for line in log.read(wanted, lambda _: True)]


def test_a_log_has_whole_lines_by_stream(tmp_path):
    log = logs.Log(f"{tmp_path}/logs/id", 1000)
    log.begin(has_stdin=False)
    pump = log._pump
    for stream, text in ((1, b"on"), (1, b"e\ntwo\n"), (1, b"unfinished")):
        os.write(log.ends[stream], text)
    log.finish()
    pump.join()
    log.append(2, [b"error\n"])
    assert read(log) == [(1, b"one\n"), (1, b"two\n"), (1, b"unfinished"), (2, b"error\n")]
    assert read(log, tail=1, follow=True) == [(2, b"error\n")] and read(log, tail=0) == read(log, until=1) == []


def test_a_log_keeps_only_its_last_two_files(tmp_path):
    log = logs.Log(f"{tmp_path}/logs/id", 200)
    for number in range(100):
        log.append(1, [b"%d\n" % number])
    numbers = [int(text) for _, text in read(log)]
    assert 6 < len(numbers) < 16 and numbers == [*range(100)][-len(numbers) :]
    log.remove()
    assert not os.listdir(tmp_path / "logs")
