"""The benchmark. docs/performance.md has its method and figures."""

import collections
import re
import secrets
import shutil
import statistics

from . import build, driving, host, nodes
from .settings import say

PARTS = ("start", "ranks", "output", "cost", "growth", "mpi", "files", "store", "engine")
DOCKER = "docker run --rm --network host"
# For what an earlier command left to finish, such as removing its container or starting the next sandbox.
PAUSE = "sleep 0.5"
MORE_NAMES = """
import sys
from slurm_docker.client.library import Library
library = Library()
with library.writing() as writer:
    library.name(writer, library.find("changed"), [f"docker.io/more/name{n}:1" for n in range(int(sys.argv[1]))])
"""
PEAK_MEMORY = """
import io, os, resource, subprocess, sys, tarfile
with tarfile.open("random.tar", "w") as archive:
    for number in range(int(sys.argv[1])):
        info = tarfile.TarInfo(f"file{number}")
        info.size = 10**6
        archive.addfile(info, io.BytesIO(os.urandom(info.size)))
subprocess.run(["sdocker", "import", "random.tar"], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Bench:
    def __init__(self, rounds):
        self.rounds, self.user = rounds, driving.User("docker1", f"bench-{secrets.token_hex(4)}")
        self.user.program("timer.c")
        self.ways = {
            "none": "",
            "docker": f"{DOCKER} lab/debian",
            "apptainer": self._apptainer(),
            "sdocker": "sdocker run --rm lab/debian",
            "direct": "env SDOCKER_MODE=direct sdocker run --rm lab/debian",
        }

    def _apptainer(self):
        if not shutil.which("micromamba"):
            say("Apptainer is left out, as there is no micromamba to fetch it from conda-forge")
            return None
        program = build.apptainer() / "env/bin/apptainer"
        if not nodes.path("node1", program).exists():
            nodes.path("node1", program.parents[2]).mkdir(parents=True)
            host.run("cp", "-a", program.parents[1], nodes.path("node1", program.parents[2]))
        shutil.copy(build.image("lab/debian"), self.user.files / "debian.tar")
        unpack = "mkdir tree; tar -xf debian.tar -C tree --exclude=./dev"
        nodes.admin("node1", "sh", "-ec", f"cd {self.user.directory}; {unpack}; {program} build debian.sif tree")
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

    def each_way(self, template, **other):
        ways = {name: way for name, way in (self.ways | other).items() if way is not None}
        return [template.format(name=name, way=way) for name, way in ways.items()]

    def row(self, title, times, suffix=""):
        got = {name: times.get(name + suffix) for name in self.ways}
        cells = [f"{time:.0f}" if time is not None else "" for time in got.values()]
        cells += [f"{got['sdocker'] / got[name]:.2f}" if got[name] else "" for name in ("docker", "apptainer")]
        print(f"{title:24}" + "".join(f"{cell:>11}" for cell in cells), flush=True)

    def start(self):
        step = "srun ./timer {name}%s {way} true"
        # Single starts vary by a fifth, and the ways lie closer together than that.
        rounds = 3 * self.rounds
        both = self.medians(self.each_way(f"{step % ''}; {PAUSE}; {step % '-later'}"), rounds=rounds)
        self.row("one task", both)
        self.row("a later step", both, "-later")
        with_gpu = {"docker": f"{DOCKER} --device nvidia.com/gpu=0 lab/debian"}
        with_gpu["apptainer"] = self.ways["apptainer"] and self.ways["apptainer"].replace(" exec", " exec --nv")
        self.row("one task with a GPU", self.medians(self.each_way(step % "", **with_gpu), "--gres=gpu:1", rounds))

    def ranks(self):
        self.row("srun -n16", self.medians(self.each_way("./timer {name} srun {way} true"), "-n16"))
        many = self.each_way(
            "./timer {name} srun --overcommit -n64 {way} true", docker=None, apptainer=None, direct=None
        )
        self.row("srun -n64", self.medians(many, "-n16"))

    def output(self):
        commands = self.each_way(
            "./timer {name} {way} head -c 1G /dev/zero", docker=f"{DOCKER} --log-driver none lab/debian"
        )
        self.row("1 GiB to stdout", self.medians(commands))
        # From its first byte to its last, and so without the start.
        timed = "{way} head -c 1G /dev/zero | {{ head -c 1 > /dev/null; ./timer {name} wc -c; }}"
        flowing = self.each_way(timed, docker=None, direct=None)
        self.row("the same, once flowing", self.medians(flowing, rounds=3 * self.rounds))
        # As a task's output usually goes: by way of slurmstepd, which would take a minute for each GiB.
        relayed = self.each_way(f"srun {timed.replace('1G', '32M')}", docker=None, direct=None)
        self.row("32 MiB flowing via srun", self.medians(relayed))

    def cost(self):
        def resident(pids):
            texts = (nodes.path("node1", f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
            return sum(int(re.search(r"\nRss: +(\d+)", text)[1]) for text in texts) / 1024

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
        with driving.replaced("/run/lab/nvml-calls", "", mode=0o666):
            before, asked = resident(daemon), calls()
            job = self.user.start(f"{step} sh -c 'echo up; exec cat'")
            job.expect("(up\n){16}")
            shims = nodes.admin("node1", "pgrep", "-f", "^(sdocker client|/dev/.sdocker/)").split()
            added = resident(shims) + resident(daemon) - before
            job.finish()
            asked, started = calls() - asked, len(nodes.path("node1", "/run/lab/nvml-calls").read_text())
        print(
            f"\n16 ranks with GPUs: {added / 16:.2f} MiB resident for each; "
            f"{asked} questions to the controller, {started} to NVML"
        )
        script = "start=$(date +%s%N); for _ in $(seq 100); do /etc/sdocker/prolog; /etc/sdocker/epilog; done"
        script += "; echo $((($(date +%s%N) - start) / 100000))"
        microseconds = int(nodes.admin("node1", "env", "SLURM_JOB_ID=99999999", "bash", "-c", script))
        print(f"prolog and epilog of a job without containers: {microseconds / 1000:.1f} ms")

    def growth(self):
        def line(label, mounts=5, variables=20):
            flags = [f"-v /etc:/m{n}" for n in range(mounts)] + [f"-e V{n}={'x' * 60}" for n in range(variables)]
            return f"./timer {label} sdocker run --rm {' '.join(flags)} lab/debian true"

        crowd = "for _ in $(seq {}); do sdocker run -d --rm lab/busybox sleep 600 > /dev/null; done\n"
        # One job, with no spares, so that each start is a first one.
        with driving.policy("[docker]\nspare_containers = false"):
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

    def _large_image(self):
        """As large.tar and large.sqsh. Returns Apptainer's command, if there is one."""
        shutil.copy(build.large_image(), self.user.files / "large.tar")
        apptainer = self.ways["apptainer"] and self.ways["apptainer"].partition(" exec")[0]
        script = f"cd {self.user.directory}; mkdir large; tar -xf large.tar -C large --exclude=./dev"
        script += "; mksquashfs large large.sqsh -quiet -no-progress -comp zstd -Xcompression-level 3"
        nodes.admin("node1", "sh", "-ec", f"{script}; rm -r large")
        return apptainer

    def files(self):
        apptainer, times = self._large_image(), collections.defaultdict(list)

        def measure(label, command):
            # Each is a job of its own, so no mount is left from the last.
            times[label].append(
                float(self.user.out(f"{PAUSE}; srun -Q -w node1 --mem=2G ./timer x {command}").split()[1])
            )

        load = f"cd {self.user.directory}; docker import -c '{build.PATH}' large.tar bench/large"
        for _ in range(self.rounds):
            # Each import has another ID.
            nodes.admin("node1", "sh", "-ec", load)
            measure("-u 0, its first use", "sdocker run -u 0 bench/large true")
            measure("as the caller, its first use", "sdocker run bench/large true")
            measure("as the caller, again", "sdocker run bench/large true")
            nodes.admin("node1", "docker", "rmi", "bench/large")
            for what, command in (("start", "true"), ("import", "python3 -c 'import scipy.stats'")):
                measure(f".sqsh, {what}", f"sdocker run ./large.sqsh {command}")
                if apptainer:
                    measure(f"Apptainer, {what}", f"{apptainer} exec large.sqsh {command}")
        print("\nan image of 1 GB, ms:")
        for label, each in times.items():
            print(f"  {label:32}{statistics.median(each):8.0f}", flush=True)

    def store(self):
        name, times, user = "node1:5000/bench/large", collections.defaultdict(list), self.user
        apptainer = self.ways["apptainer"] and self.ways["apptainer"].partition(" exec")[0]
        with open(build.large_image(), "rb") as archive:
            nodes.admin("node1", "docker", "import", f"--change={build.PATH}", "-", name, stdin=archive)
        nodes.admin("node1", "sh", "-ec", f"docker push {name}; docker rmi {name}")

        def measure(label, command, node="node1"):
            done = user.out(f"export SDOCKER_STORE=$PWD/store; {PAUSE}; ./timer x {command}", node)
            times[label].append(float(done.split()[1]))

        for _ in range(min(self.rounds, 3)):
            measure("Docker's pull", f"docker pull {name}", "node2")
            measure("Docker's run", f"{DOCKER} {name} true", "node2")
            user.out(f"docker rmi {name}; rm -rf store large.sif", "node2")
            measure("a pull into a store", f"sdocker pull {name}")
            if apptainer:
                measure("Apptainer's pull", f"{apptainer} pull --disable-cache --no-https large.sif docker://{name}")
            change = f"sdocker run --name c -u 0 {name} sh -c 'head -c 1M /dev/urandom > /new'"
            script = f"./timer start sdocker run --rm {name} true; {change}; ./timer commit sdocker commit c changed"
            start, commit = user.job(f"export SDOCKER_STORE=$PWD/store; {script}", "--nodelist=node2")
            times["a first start from the store"].append(float(start.split()[1]))
            times["a commit of 1 MB"].append(float(commit.split()[1]))
        for count in (10, 1000):
            user.out(f"SDOCKER_STORE=$PWD/store /opt/sdocker/bin/python - {count}", input=MORE_NAMES)
            for _ in range(self.rounds):
                measure(f"images, with {count}", "sdocker images")
                measure(f"a lookup, with {count}", "sdocker inspect changed")
        print("\nstores, with an image of 1 GB, ms:")
        for label, each in times.items():
            print(f"  {label:32}{statistics.median(each):8.0f}", flush=True)
        for megabytes in (100, 1000):
            peak = user.out(f"SDOCKER_STORE=$PWD/store python3 - {megabytes}", input=PEAK_MEMORY)
            print(f"  converting {megabytes} MB: the largest process has {int(peak) / 1024:.0f} MiB")

    def engine(self):
        times, user = collections.defaultdict(list), self.user
        work = "head -c 50M /dev/urandom > /data; for n in $(seq 12); do gzip < /data > /dev/null; done"
        user.write("Dockerfile", f"FROM lab/debian\nRUN {work}\n")
        user.write(".dockerignore", "*")
        script = f"""
        ./timer first-answer sdocker with-docker true; sdocker engine put lab/debian; sleep 2
        echo idle-MiB $(cat $(pgrep -u $UID -f 'rootlesskit|slirp4netns|dockerd|containerd|exe' |
            sed 's|.*|/proc/&/smaps_rollup|') | awk '/^Pss:/ {{ sum += $2 }} END {{ print sum / 1024 }}')
        for _ in 1 2 3; do
            {PAUSE}; ./timer roots-run docker run --rm lab/debian true
            {PAUSE}; sdocker with-docker ./timer its-run docker run --rm lab/debian true
        done
        """
        build = "export SDOCKER_STORE=$PWD/store; ./timer {} sdocker build -q -t built ."
        for _ in range(min(self.rounds, 3)):
            lines = user.job(script, "--nodelist=node1 -c2 --mem=2G")
            lines += user.job(f"rm -rf store; {build.format('first-build')}", "--nodelist=node1 -c2 --mem=2G")
            lines += user.job(build.format("rebuild-on-node2"), "--nodelist=node2 -c2 --mem=2G")
            for label, number in map(str.split, lines):
                times[label].append(float(number))
        print("\nthe job's own Docker, ms:")
        print("  " + ", ".join(f"{label} {statistics.median(each):.0f}" for label, each in times.items()), flush=True)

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
        with driving.policy("[docker]\nspare_containers = false"):
            # Many turns close together: on a virtual machine, where the two CPUs lie changes from second to second.
            results = self.turns(["\n".join(commands * 4)], "-n2 --gres=gpu:2", warm=False)
        print(f"\n{'MPI, median (range)':20}{'8 B latency, ns':>26}{'4 MiB bandwidth, GB/s':>26}")
        for name in ways:
            cells = (
                f"{statistics.median(c):.1f} ({min(c):.1f}-{max(c):.1f})" for c in zip(*results[name], strict=True)
            )
            print(f"{name:20}" + "".join(f"{cell:>26}" for cell in cells))


def run(parts, rounds):
    bench = Bench(rounds)
    try:
        print(f"{'medians, ms':24}" + "".join(f"{name:>11}" for name in (*bench.ways, "/docker", "/apptainer")))
        for part in parts or PARTS:
            getattr(bench, part)()
    finally:
        shutil.rmtree(bench.user.files)
