"""The life cycle under faults. The records are real files, and Docker, the shims and Slurm are models."""

import contextlib
import json
import os
import shutil
import tempfile
from types import SimpleNamespace
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from slurm_docker.common import files
from slurm_docker.common.errors import SdockerError
from slurm_docker.containers import epilog, lifecycle, reaper, records, states
from slurm_docker.containers.files import Files
from slurm_docker.rootfs import workdir
from slurm_docker.runtime.api import EngineMemory, Unreachable
from slurm_docker.wire.config import Audit, Config
from slurm_docker.wire.container_record import Record

JOBS = (1, 2)
# What happens at which of an action's calls to Docker or writes to the disk.
FAULTS = st.none() | st.tuples(st.sampled_from(["timeout", "late timeout", "death", "epilog"]), st.integers(0, 5))
ANY = st.integers(0, 7)


class Death(BaseException):
    """sdockerd is killed."""


class Shim:
    def __init__(self, machine, record):
        self.machine, self.name = machine, record.container
        # As the real one, it finds the process only by the record.
        self.is_known = bool(record.shim_pid)

    def has_ended(self, within=0):
        return not self.is_known or self.name not in self.machine.shims

    def is_idle(self):
        return not self.has_ended() and self.name not in self.machine.tasks

    def kill(self):
        if self.is_known:
            self.machine.kill(self.name)

    def seal(self):
        return not self.has_ended()

    def stop_lingering(self):
        if self.is_idle():
            self.kill()

    def remove_exec_socket(self):
        pass


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.top = tempfile.mkdtemp()
        os.mkdir(f"{self.top}/containers")
        self.config = Config(audit=Audit(f"{self.top}/audit"))
        self.docker, self.shims, self.tasks = set(), set(), set()
        # What users count on: tasks that run, and named containers' files.
        self.protected, self.files = set(), set()
        self.jobs, self.made, self.ran, self.damaged = {*JOBS}, [], set(), set()
        self.fault, self.is_full = None, False
        self.patches = contextlib.ExitStack()
        docker = SimpleNamespace(remove=self.remove, exit_status=self.exit_status, names=lambda _: [*self.docker])
        # Each container's name in Docker.
        self.sandboxes = {}
        for module, name, model in (
            (lifecycle, "containers", docker),
            (lifecycle, "copies", mock.Mock()),
            (reaper, "containers", docker),
            (records, "write_file", self.write_file),
            (workdir, "remove", os.rmdir),
            (epilog, "tell", lambda _: None),
        ):
            self.patches.enter_context(mock.patch.object(module, name, model))
        self.start_daemon()

    def new_owner(self):
        stored = records.Records(f"{self.top}/containers", f"{self.top}/ended")
        return lifecycle.Lifecycle(stored, EngineMemory(), lambda record: Shim(self, record))

    def start_daemon(self):
        self.daemon = self.new_owner()
        jobs = SimpleNamespace(
            runs_here=lambda job, _: job in self.jobs,
            has_ended=lambda job, _: job not in self.jobs,
            keep_only=lambda _: None,
        )
        self.reaper = reaper.Reaper(self.daemon, jobs)

    def clean_up(self):
        self.reaper.reap_records(self.config)
        self.reaper.reap_strays(self.config, lambda _: False)
        Files(self.daemon.records).remove_unused(f"{self.top}/work", self.jobs.__contains__)

    def has_files(self, name):
        if self.sandboxes[name] == name:
            return name in self.docker
        return os.path.isdir(f"{self.top}/work/containers/{name.partition('-')[2]}")

    def due_fault(self):
        if self.fault is None:
            return ""
        kind, steps = self.fault
        self.fault = (kind, steps - 1) if steps else None
        return "" if steps else kind

    def call_docker(self, effect):
        fault = self.due_fault()
        if fault == "epilog":
            self.finish_job(self.acting_job)
        if fault != "timeout":
            effect()
        if fault == "death":
            raise Death
        if "timeout" in fault:
            raise Unreachable("Docker did not answer")

    def write_file(self, path, data, mode):
        if self.due_fault() == "death":
            raise Death
        if self.is_full and "/containers/" in path:
            raise SdockerError("No space left on device")
        files.write_file(path, data, mode)

    def kill(self, name):
        self.shims.discard(name)
        self.tasks.discard(name)

    def remove(self, _, name):
        own = next((each for each, sandbox in self.sandboxes.items() if sandbox == name), None)
        self.call_docker(lambda: (self.kill(own), self.docker.discard(name)))

    def exit_status(self, _, name):
        self.call_docker(lambda: None)
        return 0 if name in self.docker else None

    def job_of(self, name):
        return int(name.split("-")[1])

    def give_up(self, names):
        self.protected -= names
        self.files -= names

    def finish_job(self, job):
        self.jobs.discard(job)
        own = {name for name in self.made if self.job_of(name) == job}
        self.give_up(own)
        self.tasks -= own
        epilog.forget_job(self.new_owner(), self.config, job)

    @contextlib.contextmanager
    def acting(self, job, fault):
        self.fault, self.acting_job = fault, job
        try:
            yield
        except SdockerError:
            pass
        except Death:
            self.start_daemon()
        self.fault = None

    def start_sandbox(self, name):
        self.docker.add(self.sandboxes[name])
        self.shims.add(name)

    def start(self, record):
        name = record.container
        try:
            self.daemon.create(record)
            if not record.shim_pid:
                self.call_docker(lambda: self.start_sandbox(name))
                self.daemon.note_shim(record, 100, "birth")
            if record.directory:
                os.makedirs(f"{self.top}/work/containers/{record.directory}")
            self.daemon.open_to_tasks(name)
        except SdockerError as error:
            self.daemon.release(self.config, name, error.message)
            raise

    @precondition(lambda self: self.jobs)
    @rule(
        which=ANY,
        keep=st.sampled_from(["nothing", "record", "log", "files"]),
        kind=st.sampled_from(["fresh", "ready", "of release 0.1"]),
        fault=FAULTS,
    )
    def run(self, which, keep, kind, fault):
        job = sorted(self.jobs)[which % len(self.jobs)]
        self.made.append(name := f"sdocker-{job}-{len(self.made):012x}")
        directory = "" if kind == "of release 0.1" else name.partition("-")[2]
        record = Record(name, job, "starting", keep, uid=1000, directory=directory, shim_pid=100 * (kind == "ready"))
        self.sandboxes[name] = records.in_docker(record)
        if record.shim_pid:
            self.start_sandbox(name)
        with self.acting(job, fault):
            self.start(record)
            assert not self.is_full
            for group in (self.tasks, self.protected, self.ran, *[self.files] * (keep == "files")):
                group.add(name)

    @precondition(lambda self: self.ran)
    @rule(which=ANY, fault=FAULTS)
    def end_task(self, which, fault):
        name = sorted(self.ran)[which % len(self.ran)]
        self.tasks.discard(name)
        self.protected.discard(name)
        if name not in self.files:
            self.shims.discard(name)
        with self.acting(self.job_of(name), fault):
            if self.daemon.is_attended(name):
                self.daemon.release(self.config, name)

    @precondition(lambda self: self.ran)
    @rule(which=ANY, fault=FAULTS)
    def remove_by_force(self, which, fault):
        name = sorted(self.ran)[which % len(self.ran)]
        self.give_up({name})
        with self.acting(self.job_of(name), fault):
            self.daemon.forget(self.config, name)
        # Also on a full disk.
        assert fault or (self.sandboxes[name] not in self.docker and self.daemon.records.get(name) is None)

    @rule(job=st.sampled_from(JOBS), fault=FAULTS)
    def reap(self, job, fault):
        with self.acting(job, fault):
            self.clean_up()

    @rule(job=st.sampled_from(JOBS), fault=st.none() | st.tuples(st.just("timeout"), st.integers(0, 2)))
    def end_job(self, job, fault):
        with self.acting(job, fault):
            self.finish_job(job)
        assert not any(self.job_of(name) == job for name in self.tasks)

    @rule()
    def restart_daemon(self):
        self.start_daemon()

    @rule()
    def fill_or_clear_disk(self):
        self.is_full = not self.is_full

    @precondition(lambda self: self.protected)
    @rule(which=ANY, readable=st.booleans())
    def roll_back_from_a_later_release(self, which, readable):
        name = sorted(self.protected)[which % len(self.protected)]
        with open(path := f"{self.top}/containers/{name}") as file:
            table = json.load(file) | ({"added_later": 1} if readable else {"version": 99})
        with open(path, "w") as file:
            json.dump(table, file)
        self.damaged |= set() if readable else {name}
        self.start_daemon()

    @invariant()
    def no_task_is_killed_and_no_files_are_lost(self):
        assert self.protected <= self.tasks and all(map(self.has_files, self.files | self.protected))

    @invariant()
    def every_container_that_took_a_task_has_a_record(self):
        assert {name for name in self.ran if self.sandboxes[name] in self.docker} <= {*self.daemon.records.names()}

    @invariant()
    def no_ended_container_has_a_task(self):
        for name in self.tasks:
            assert self.daemon.records.get(name).state == ("unknown" if name in self.damaged else "running")

    def teardown(self):
        """Whatever went wrong, nothing is left once the jobs have ended, even if their epilogs were missed."""
        try:
            self.fault = None
            self.jobs.clear()
            self.tasks.clear()
            self.start_daemon()
            for _ in range(3):
                self.clean_up()
            assert (self.docker, self.shims) == (set(), set()) and not any(map(self.has_files, self.made))
            assert [names for _, _, names in os.walk(self.top) if {*names} - {"audit"}] == []
            with open(f"{self.top}/audit", "a+") as file:
                file.seek(0)
                audited = [json.loads(line)["container"] for line in file]
            assert len(audited) == len({*audited}) and self.ran <= {*audited}
        finally:
            self.patches.close()
            shutil.rmtree(self.top)


TestLifecycle = Machine.TestCase
TestLifecycle.settings = settings(max_examples=150, stateful_step_count=25)


def test_every_state_leads_to_the_last():
    ending = {"forgotten"}
    for _ in states.CHANGES:
        ending |= {state for state, following in states.CHANGES.items() if ending & {*following}}
    assert ending == {*states.CHANGES}
