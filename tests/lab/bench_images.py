"""The parts of the benchmark that take a large image: files, stores, and the job's own Docker."""

import collections
import shutil
import statistics

from . import build, nodes

DOCKER = "docker run --rm --network host"
# For what an earlier command left to finish, such as removing its container.
PAUSE = "sleep 0.5"
MORE_NAMES = """
import sys
from slurm_docker.images.library import Library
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


def _large_image(bench):
    """As large.tar and large.sqsh. Returns Apptainer's command, if there is one."""
    shutil.copy(build.large_image(), bench.user.files / "large.tar")
    apptainer = bench.ways["apptainer"] and bench.ways["apptainer"].partition(" exec")[0]
    script = f"cd {bench.user.directory}; mkdir large; tar -xf large.tar -C large --exclude=./dev"
    script += "; mksquashfs large large.sqsh -quiet -no-progress -comp zstd -Xcompression-level 3"
    nodes.admin("node1", "sh", "-ec", f"{script}; rm -r large")
    return apptainer


def files(bench):
    apptainer, times = _large_image(bench), collections.defaultdict(list)

    def measure(label, command):
        # Each is a job of its own, so no mount is left from the last.
        times[label].append(float(bench.user.out(f"{PAUSE}; srun -Q -w node1 --mem=2G ./timer x {command}").split()[1]))

    load = f"cd {bench.user.directory}; docker import -c '{build.PATH}' large.tar bench/large"
    for _ in range(min(bench.rounds, 3)):
        # Each import has another ID.
        nodes.admin("node1", "sh", "-ec", load)
        measure("the node's, its first use", "sdocker run bench/large true")
        measure("the node's, again", "sdocker run bench/large true")
        nodes.admin("node1", "docker", "rmi", "bench/large")
        for what, command in (("start", "true"), ("import", "python3 -c 'import scipy.stats'")):
            measure(f".sqsh, {what}", f"sdocker run ./large.sqsh {command}")
            if apptainer:
                measure(f"Apptainer, {what}", f"{apptainer} exec large.sqsh {command}")
    print("\nan image of 1 GB, ms:")
    for label, each in times.items():
        print(f"  {label:32}{statistics.median(each):8.0f}", flush=True)


def store(bench):
    name, times, user = "node1:5000/bench/large", collections.defaultdict(list), bench.user
    apptainer = bench.ways["apptainer"] and bench.ways["apptainer"].partition(" exec")[0]
    with open(build.large_image(), "rb") as archive:
        nodes.admin("node1", "docker", "import", f"--change={build.PATH}", "-", name, stdin=archive)
    nodes.admin("node1", "sh", "-ec", f"docker push {name}; docker rmi {name}")

    def measure(label, command, node="node1"):
        done = user.out(f"export SDOCKER_STORE=$PWD/store; {PAUSE}; ./timer x {command}", node)
        times[label].append(float(done.split()[1]))

    for _ in range(min(bench.rounds, 3)):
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
        for _ in range(bench.rounds):
            measure(f"images, with {count}", "sdocker images")
            measure(f"a lookup, with {count}", "sdocker inspect changed")
    print("\nstores, with an image of 1 GB, ms:")
    for label, each in times.items():
        print(f"  {label:32}{statistics.median(each):8.0f}", flush=True)
    for megabytes in (100, 1000):
        peak = user.out(f"SDOCKER_STORE=$PWD/store python3 - {megabytes}", input=PEAK_MEMORY)
        print(f"  converting {megabytes} MB: the largest process has {int(peak) / 1024:.0f} MiB")


def engine(bench):
    times, user = collections.defaultdict(list), bench.user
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
    for _ in range(min(bench.rounds, 3)):
        lines = user.job(script, "--nodelist=node1 -c2 --mem=2G")
        lines += user.job(f"rm -rf store; {build.format('first-build')}", "--nodelist=node1 -c2 --mem=2G")
        lines += user.job(build.format("rebuild-on-node2"), "--nodelist=node2 -c2 --mem=2G")
        for label, number in map(str.split, lines):
            times[label].append(float(number))
    print("\nthe job's own Docker, ms:")
    print("  " + ", ".join(f"{label} {statistics.median(each):.0f}" for label, each in times.items()), flush=True)
