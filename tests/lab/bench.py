"""The benchmark. docs/performance.md has its method and figures."""

import collections
import re
import secrets
import shutil
import statistics

from . import bench_api, bench_calls, bench_images, bench_sif, build, cgroups, chart, driving, host, nodes, overrides
from .bench_images import DOCKER, PAUSE
from .settings import LabError

PARTS = (
    "start",
    "ranks",
    "rate",
    "output",
    "cost",
    "calls",
    "growth",
    "mpi",
    "files",
    "sif",
    "store",
    "engine",
    "api",
    "sandboxes",
)
# This way runs while the nodes have no sdockerd, prolog or epilog.
NO_ADMIN = "no-admin"
RATIOS = {
    "/docker": ("sdocker", "docker"),
    "/apptainer": ("sdocker", "apptainer"),
    "no-admin/a.": (NO_ADMIN, "apptainer"),
}


class Bench:
    def __init__(self, rounds):
        self.rounds, self.user = rounds, driving.User("docker1", f"bench-{secrets.token_hex(4)}")
        self.user.program("timer.c")
        self.rows = {}
        self._unpack()
        self.user.out("sdocker tag lab/debian own")
        self.ways = {
            "none": "",
            "bubblewrap": self._bubblewrap(),
            "docker": f"{DOCKER} lab/debian",
            "apptainer": self._apptainer(),
            "sdocker": "sdocker run --rm lab/debian",
            NO_ADMIN: "sdocker run --rm own",
            "direct": "env SDOCKER_MODE=direct sdocker run --rm lab/debian",
        }

    def _unpack(self):
        shutil.copy(build.image("lab/debian"), self.user.files / "debian.tar")
        self.user.out("mkdir tree; tar -xf debian.tar -C tree --exclude='./dev/*'")

    def program(self, environment, name):
        """Puts a conda environment on node1, at the path that it has here. Returns one of its programs."""
        program = environment / "env/bin" / name
        if not nodes.path("node1", program).exists():
            nodes.path("node1", environment).mkdir(parents=True)
            host.run("cp", "-a", environment / "env", nodes.path("node1", environment))
        return program

    def _bubblewrap(self):
        """The floor: the same kinds of namespaces and an overlay, on a directory that is unpacked already."""
        root = "--overlay-src tree --tmp-overlay / --proc /proc --dev /dev --ro-bind /sys /sys --bind $PWD $PWD"
        return f"{self.program(build.measuring_tools(), 'bwrap')} --unshare-user --unshare-pid --unshare-ipc {root}"

    def _apptainer(self):
        program = self.program(build.apptainer(), "apptainer")
        nodes.admin("node1", "sh", "-ec", f"cd {self.user.directory}; {program} build debian.sif tree")
        # Without its squashfuse on the PATH, it would unpack the image at each start.
        return f"env PATH={program.parent}:/usr/bin apptainer --silent exec debian.sif"

    def turns(self, commands, options="", rounds=None, warm=True):
        """The numbers that each script prints after a label. All take turns in a job, in a new order each round."""
        results = collections.defaultdict(list)
        for index in range(-warm, rounds or self.rounds):
            order = commands[index % len(commands) :] + commands[: index % len(commands)]
            lines = self.user.job(f"\n{PAUSE}\n".join(["", *order]), f"--nodelist=node1 {options}")
            # The first round warms the caches.
            for label, *numbers in map(str.split, lines if index >= 0 else []):
                results[label].append([*map(float, numbers)])
        return results

    def medians(self, *arguments, **options):
        found = self.turns(*arguments, **options)
        return {label: statistics.median(row[0] for row in rows) for label, rows in found.items()}

    def compare(self, template, options="", rounds=None, **other):
        """Runs a script for each way that is not None, and returns the medians of each label's numbers."""
        ways = self.ways | other
        scripts = {name: template.format(name=name, way=way) for name, way in ways.items() if way is not None}
        alone = scripts.pop(NO_ADMIN, None)
        found = self.turns([*scripts.values()], options, rounds)
        if alone:
            with overrides.no_admin():
                found |= self.turns([alone], options, rounds)
        return {label: [*map(statistics.median, zip(*rows, strict=True))] for label, rows in found.items()}

    def row(self, title, results, suffix=""):
        """Prints the times, and below them the node's CPU times if there are any."""
        found = {name: results.get(name + suffix, []) for name in self.ways}
        self.rows[title] = {name: numbers[0] for name, numbers in found.items() if numbers}
        for index, heading in enumerate((title, "  the node's CPU")[: len(found["sdocker"])]):
            got = {name: numbers[index] for name, numbers in found.items() if numbers}
            cells = [f"{got[name]:.0f}" if name in got else "" for name in self.ways]
            cells += [f"{got[a] / got[b]:.2f}" if a in got and b in got else "" for a, b in RATIOS.values()]
            print(f"{heading:24}" + "".join(f"{cell:>11}" for cell in cells), flush=True)

    def first_and_later(self, options="", **other):
        step = "srun ./timer --cpu {name}%s {way} true"
        # Single starts vary by a fifth, and the ways lie closer together than that.
        return self.compare(f"{step % ''}; {step % '-later'}", options, 3 * self.rounds, **other)

    def start(self):
        both = self.first_and_later()
        self.row("a job's first start", both)
        self.row("a later step", both, "-later")
        docker = f"{DOCKER} --device nvidia.com/gpu=0 lab/debian"
        apptainer = self.ways["apptainer"].replace(" exec", " exec --nv")
        both = self.first_and_later("--gres=gpu:1", docker=docker, apptainer=apptainer, bubblewrap=None, direct=None)
        self.row("first, with a GPU", both)
        self.row("later, with a GPU", both, "-later")

    def ranks(self):
        self.row("16 ranks, with srun", self.compare("./timer --cpu {name} srun {way} true", "-n16", direct=None))
        many = "./timer --cpu {name} srun --overcommit -n64 {way} true"
        self.row("64 ranks, with srun", self.compare(many, "-n16", docker=None, apptainer=None, direct=None))

    def rate(self):
        self.user.write("lines", "true\n" * 40)
        many = "./timer --cpu {name} xargs -a lines -P4 -n1 {way}"
        self.row("40 through xargs -P4", self.compare(many, "-c2", min(self.rounds, 3), none="env", direct=None))

    def _peak_memory(self, way):
        """Of a task's cgroup, in KiB."""
        v1 = "/sys/fs/cgroup/memory$(sed -n 's/.*:memory://p' /proc/self/cgroup)/memory.max_usage_in_bytes"
        v2 = "/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)/memory.peak"
        self.user.write("peak", f"{way} /bin/true; read peak < {v2 if cgroups.is_v2() else v1}; echo $peak")
        return statistics.median(map(int, self.user.out("srun -Q -w node1 -n16 sh peak").split())) / 1024

    def output(self):
        others = {"bubblewrap": None, NO_ADMIN: None}
        whole = "./timer {name} {way} head -c 1G /dev/zero"
        self.row("1 GiB to stdout", self.compare(whole, docker=f"{DOCKER} --log-driver none lab/debian", **others))
        # From its first byte to its last, and so without the start.
        others |= {"docker": None, "direct": None}
        timed = "{way} head -c 1G /dev/zero | {{ head -c 1 > /dev/null; ./timer {name} wc -c; }}"
        self.row("the same, once flowing", self.compare(timed, rounds=3 * self.rounds, **others))
        # As a task's output usually goes: by way of slurmstepd, which would take a minute for each GiB.
        self.row("32 MiB flowing via srun", self.compare(f"srun {timed.replace('1G', '32M')}", **others))

    def cost(self):
        def resident(pids, field="Rss"):
            texts = (nodes.path("node1", f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
            return sum(int(re.search(rf"\n{field}: +(\d+)", text)[1]) for text in texts) / 1024

        def calls():
            counts = re.findall(
                r"REQUEST_(?:JOB_INFO|NODE_INFO|JOB_STEP_INFO)\w* .*count:(\d+)", nodes.admin("node1", "sdiag")
            )
            return sum(map(int, counts))

        daemon, step = (
            [driving.service("pid", "sdockerd")],
            "srun -w node1 -n16 --gres=gpu:2 sdocker run --rm lab/debian",
        )
        self.user.out(f"{step} true")
        with overrides.replaced("/run/lab/nvml-calls", "", mode=0o666):
            asked = calls()
            job = self.user.start(f"{step} sh -c 'echo up; exec cat'")
            job.expect("(up\n){16}")
            shims = nodes.admin(
                "node1", "pgrep", "-f", "^(sdocker client|sdocker-keeper|sdocker-worker|\\S*squashfuse_ll)"
            ).split()
            added = resident(shims, "Pss")
            job.finish()
            asked, started = calls() - asked, len(nodes.path("node1", "/run/lab/nvml-calls").read_text())
        print(
            f"\n16 ranks with GPUs: {added / 16:.2f} MiB for each, with the keeper; "
            f"{asked} questions to the controller, {started} to NVML"
        )
        peak = self._peak_memory(self.ways["sdocker"]) - self._peak_memory("")
        print(f"while it starts, a rank's cgroup has {peak / 1024:.1f} MiB more at its peak")
        print(f"an idle node: {resident(daemon, 'Pss'):.0f} MiB for sdockerd")
        script = "start=$(date +%s%N); for _ in $(seq 100); do /etc/sdocker/prolog; /etc/sdocker/epilog; done"
        script += "; echo $((($(date +%s%N) - start) / 100000))"
        microseconds = int(nodes.admin("node1", "env", "SLURM_JOB_ID=99999999", "bash", "-c", script))
        print(f"prolog and epilog of a job without containers: {microseconds / 1000:.1f} ms")

    def growth(self):
        def line(label, mounts=5, variables=20):
            flags = [f"-v /etc:/m{n}" for n in range(mounts)] + [f"-e V{n}={'x' * 60}" for n in range(variables)]
            return f"./timer {label} sdocker run --rm {' '.join(flags)} lab/debian true"

        crowd = "for _ in $(seq {}); do sdocker run -d --rm lab/busybox sleep 600 > /dev/null; done\n"
        script = f"{PAUSE}; ".join(
            [
                "",
                *[
                    f"{line('usual')}; {PAUSE}; {line('mounts', mounts=50)}; {PAUSE}; "
                    f"{line('variables', variables=200)}\n"
                ]
                * self.rounds,
            ]
        )
        dockers, plain = f"{PAUSE}; ./timer docker", f"{DOCKER} lab/debian true"
        script += f"{dockers}-usual {plain}\n" * self.rounds
        script = (
            crowd.format(2)
            + script
            + crowd.format(18)
            + f"{PAUSE}; {line('containers')}; {dockers}-containers {plain}\n" * self.rounds
        )
        lines = self.user.job(script, "--nodelist=node1")
        make = "for n in $(seq 36); do echo $n > /tmp/n; tar -cC /tmp n | docker import - bench/filler:$n; done"
        nodes.admin("node1", "sh", "-ec", make)
        lines += self.user.job(crowd.format(2) + f"{PAUSE}; {line('images')}\n" * self.rounds, "--nodelist=node1")
        nodes.admin("node1", "docker", "rmi", *(f"bench/filler:{n + 1}" for n in range(36)))
        times = collections.defaultdict(list)
        for label, number in map(str.split, lines):
            times[label].append(float(number))
        print("\none task with 5 mounts, 20 variables, 4 images and 2 running containers, and with ten times each, ms:")
        print("  " + ", ".join(f"{label} {statistics.median(each):.0f}" for label, each in times.items()), flush=True)

    def api(self):
        bench_api.api(self)

    def sandboxes(self):
        bench_api.sandboxes(self)

    def calls(self):
        bench_calls.calls(self)

    def sif(self):
        bench_sif.sif(self)

    def mpi(self):
        self.user.program("world.c", "mpicc.openmpi", "app")
        srun = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm srun --mpi=pmix --cpu-bind=cores"
        # With a GPU for each task, each rank has a container of its own.
        ways = {
            "none": "",
            "one-container": "sdocker run lab/openmpi",
            "two-containers": "--gpus-per-task=1 sdocker run lab/openmpi",
        }
        commands = [
            f"echo {name} $({srun} {way} ./app bench | grep latency | tr -cs 0-9. ' ')" for name, way in ways.items()
        ]
        # Many turns close together: on a virtual machine, where the two CPUs lie changes from second to second.
        results = self.turns(["\n".join(commands * 4)], "-n2 --gres=gpu:2", warm=False)
        print(f"\n{'MPI, median (range)':20}{'8 B latency, ns':>26}{'4 MiB bandwidth, GB/s':>26}")
        for name in ways:
            cells = (
                f"{statistics.median(c):.1f} ({min(c):.1f}-{max(c):.1f})" for c in zip(*results[name], strict=True)
            )
            print(f"{name:20}" + "".join(f"{cell:>26}" for cell in cells))


def run(parts, rounds, chart_path):
    if not shutil.which("micromamba"):
        raise LabError("the benchmark needs micromamba, to fetch Apptainer and bubblewrap from conda-forge")
    bench = Bench(rounds)
    try:
        print(f"{'medians, ms':24}" + "".join(f"{name:>11}" for name in (*bench.ways, *RATIOS)))
        for part in parts or PARTS:
            getattr(bench, part)() if hasattr(bench, part) else getattr(bench_images, part)(bench)
        if chart_path:
            chart_path.write_text(chart.draw(bench.rows))
    finally:
        shutil.rmtree(bench.user.files)
