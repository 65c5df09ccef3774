"""The parts of the benchmark that take a large image: files, stores, and the job's own Docker."""

import collections
import gzip
import hashlib
import json
import shutil
import statistics
import tarfile

from . import build, cgroups, host, nodes

DOCKER = "docker run --rm --network host"
# For what an earlier command left to finish, such as removing its container.
PAUSE = "sleep 0.5"
LARGE = "node1:5000/bench/large"
# Each is a layer of the large image, on top of one with all other files.
LAYERS = ("./usr/share/", "./usr/libexec/", "./usr/include/", "./usr/lib/python3/")
IMPORT = "python3 -c 'import scipy.stats, pandas'"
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
# `timed LABEL COMMAND...` prints the command's time, and the CPU time of the whole node meanwhile.
TIMED = """
export SDOCKER_STORE=$PWD/store
node_cpu() {{ {read}; }}
timed() {{
    local label=$1 before took; shift; {pause}
    before=$(node_cpu)
    took=$(./timer x "$@") || return
    echo "$label: ${{took#x }} $(($(node_cpu) - before))"
}}
"""
CPU_V1 = "echo $(($(< /sys/fs/cgroup/cpuacct/cpuacct.usage) / 1000000))"
CPU_V2 = "read _ used < /sys/fs/cgroup/cpu.stat; echo $((used / 1000))"


class Table:
    """Collects what scripts print with `timed`."""

    def __init__(self, user):
        self._user = user
        self._rows = collections.defaultdict(list)
        self._start = TIMED.format(read=CPU_V2 if cgroups.is_v2() else CPU_V1, pause=PAUSE)

    def job(self, script):
        """Runs it on node2, since node1 has the registry and the controller. Returns the other lines."""
        self._user.write("job", self._start + script)
        srun = "srun --quiet --nodelist=node2 -c2 --mem=3G bash -eo pipefail job"
        # Unlike a test's script, it may take minutes.
        command = f"cd {self._user.directory}; {srun} 2> errors || {{ cat errors; exit 1; }}"
        others = []
        for line in host.run(*nodes.command(["bash", "-c", command], user=self._user.name)).splitlines():
            label, is_timed, numbers = line.rpartition(": ")
            if is_timed:
                self._rows[label].append([*map(float, numbers.split())])
            else:
                others.append(line)
        return others

    def _medians(self, label):
        return [statistics.median(column) for column in zip(*self._rows[label], strict=True)]

    def show(self, title, *ratios):
        print(f"\n{title + ', ms':56}{'time':>8}{'node CPU':>10}")
        for label in self._rows:
            print("  {:54}{:8.0f}{:10.0f}".format(label, *self._medians(label)))
        for ours, theirs in ratios:
            if theirs in self._rows:
                parts = (a / b for a, b in zip(self._medians(ours), self._medians(theirs), strict=True))
                print("  {:54}{:8.2f}{:10.2f}".format(f"{ours} / {theirs}", *parts), flush=True)


def _add_blob(directory, kind, content):
    digest = hashlib.sha256(content).hexdigest()
    (directory / digest).write_bytes(content)
    return {"mediaType": f"application/vnd.docker.{kind}", "digest": f"sha256:{digest}", "size": len(content)}


def _layer_of(name):
    return next((prefix for prefix in LAYERS if name.startswith(prefix)), "")


def _split_into_layers(directory):
    """Writes the large image as skopeo's `dir:` has it, compressed as Docker would."""
    directory.mkdir()
    layers = []
    digests = []
    for prefix in ("", *LAYERS):
        with tarfile.open(build.large_image()) as whole, tarfile.open(directory / "layer", "w") as layer:
            for info in whole:
                if _layer_of(info.name) == prefix:
                    layer.addfile(info, whole.extractfile(info) if info.isreg() else None)
        content = (directory / "layer").read_bytes()
        digests.append(f"sha256:{hashlib.sha256(content).hexdigest()}")
        layers.append(_add_blob(directory, "image.rootfs.diff.tar.gzip", gzip.compress(content, 6)))
    (directory / "layer").unlink()
    config = {
        "architecture": host.run("dpkg", "--print-architecture").strip(),
        "os": "linux",
        "config": {"Env": [build.PATH.removeprefix("ENV ")]},
        "rootfs": {"type": "layers", "diff_ids": digests},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": _add_blob(directory, "container.image.v1+json", json.dumps(config).encode()),
        "layers": layers,
    }
    (directory / "manifest.json").write_text(json.dumps(manifest))


def _publish_large_image(user):
    layers = build.cached("layers", (build.large_image().name, LAYERS), _split_into_layers)
    shutil.copytree(layers, user.files / "layers")
    copy = ["skopeo", "--insecure-policy", "copy", "--dest-tls-verify=false"]
    nodes.admin("node1", *copy, f"dir:{user.directory}/layers", f"docker://{LARGE}")
    shutil.rmtree(user.files / "layers")


def _apptainer(bench):
    """Returns its command if there is one, and gives node2 the programs."""
    if not bench.ways["apptainer"]:
        return None
    copy = nodes.path("node2", build.apptainer())
    if not copy.exists():
        copy.mkdir(parents=True)
        host.run("cp", "-a", build.apptainer() / "env", copy)
    return bench.ways["apptainer"].partition(" exec")[0]


def files(bench):
    user = bench.user
    table = Table(user)
    _publish_large_image(user)
    with open(build.large_image(), "rb") as archive:
        unpack = f"cd {user.directory}; mkdir large; tar -x -C large --exclude=./dev"
        host.run(*nodes.command(["sh", "-ec", unpack], user=user.name), stdin=archive)
    table.job(f"""
    mksquashfs large large.sqsh -quiet -no-progress -comp zstd -Xcompression-level 3
    sdocker pull {LARGE} > pulled
    """)
    ways = {
        "unpacked": "sdocker run ./large",
        "from a store": f"sdocker run {LARGE}",
        "from a .sqsh": "sdocker run ./large.sqsh",
    }
    if apptainer := _apptainer(bench):
        ways["Apptainer, from that .sqsh"] = f"{apptainer} exec large.sqsh"
    for _ in range(3 * bench.rounds):
        # Each is a job of its own, so no mount is left from the last.
        for label, way in ways.items():
            table.job(f"timed '{label}' {way} {IMPORT}")
    ratios = [("from a store", "unpacked"), ("from a store", "Apptainer, from that .sqsh")]
    table.show("importing scipy.stats and pandas on a new mount", *ratios)
    user.out("rm -rf large large.sqsh store")


def store(bench):
    user = bench.user
    table = Table(user)
    _publish_large_image(user)
    for _ in range(min(bench.rounds, 3)):
        user.out("rm -rf store")
        table.job(f"""
        timed "Docker's pull" docker pull {LARGE}
        timed "Docker's run" {DOCKER} {LARGE} true
        docker rmi {LARGE} > removed
        timed 'a pull into a store' sdocker pull {LARGE}
        """)
        table.job(f"""
        timed 'a first start from the store' sdocker run --rm {LARGE} true
        sdocker run --name c -u 0 {LARGE} sh -c 'head -c 1M /dev/urandom > /new'
        timed 'a commit of 1 MB' sdocker commit c changed
        """)
    megabytes = sum(path.stat().st_size for path in user.files.glob("store/layers/*")) / 1e6
    if apptainer := _apptainer(bench):
        pull = f"{apptainer} pull --disable-cache --no-https large.sif docker://{LARGE}"
        table.job(f"""timed "Apptainer's pull" {pull}; rm large.sif""")
    for count in (10, 1000):
        user.out(f"SDOCKER_STORE=$PWD/store /opt/sdocker/bin/python - {count}", input=MORE_NAMES)
        listing = f"timed 'images, with {count}' sdocker images\n"
        lookup = f"timed 'a lookup, with {count}' sdocker inspect changed\n"
        table.job((listing + lookup) * bench.rounds)
    ratios = [("a pull into a store", "Docker's pull"), ("a pull into a store", "Apptainer's pull")]
    table.show("stores, with an image of 1 GB in five layers", *ratios)
    print(f"  it takes {megabytes:.0f} MB in the store")
    for megabytes in (100, 1000):
        peak = user.out(f"SDOCKER_STORE=$PWD/store python3 - {megabytes}", input=PEAK_MEMORY)
        print(f"  converting {megabytes} MB: the largest process has {int(peak) / 1024:.0f} MiB")
    user.out("rm -rf store random.tar")


def engine(bench):
    user = bench.user
    table = Table(user)
    work = "head -c 50M /dev/urandom > /data; for n in $(seq 12); do gzip < /data > /dev/null; done"
    user.write("Dockerfile", f"FROM lab/debian\nRUN {work}\n")
    user.write(".dockerignore", "*")
    script = """
    timed 'its first answer' sdocker with-docker true
    sdocker engine put lab/debian; sleep 2
    cat $(pgrep -u $UID -f 'rootlesskit|slirp4netns|dockerd|containerd|exe' | sed 's|.*|/proc/&/smaps_rollup|') |
        awk '/^Pss:/ { sum += $2 } END { print sum / 1024 }'
    export DOCKER_HOST=$(sdocker with-docker printenv DOCKER_HOST)
    for _ in 1 2 3; do
        timed "a run in root's Docker" env -u DOCKER_HOST docker run --rm lab/debian true
        timed 'a run in it' docker run --rm lab/debian true
    done
    """
    for _ in range(min(bench.rounds, 3)):
        (idle,) = table.job(script)
        user.out("rm -rf store")
        table.job("timed 'a first build' sdocker build -q -t built .")
        table.job("timed 'a rebuild in a new job' sdocker build -q -t built .")
    table.show("the job's own Docker", ("a rebuild in a new job", "a first build"))
    print(f"  idle, it has {float(idle):.0f} MiB")
    user.out("rm -rf store")
