"""The part of the benchmark that starts from a SIF file, beside Apptainer on the same file."""

from . import nodes, overrides
from .bench_images import PAUSE

# It takes a shell, where most images' scripts don't.
SCRIPT = "export STARTED=$(echo yes)"


def sif(bench):
    if not bench.ways["apptainer"]:
        return
    apptainer = bench.ways["apptainer"].partition(" exec")[0]
    script = f"cd {bench.user.directory}; mkdir -p tree/.singularity.d/env"
    script += f"; echo '{SCRIPT}' > tree/.singularity.d/env/90-environment.sh; {apptainer} build scripted.sif tree"
    nodes.admin("node1", "sh", "-ec", script)

    def times(file):
        ways = {"sdocker": f"sdocker run --rm {file}", "apptainer": f"{apptainer} exec {file}"}
        step = "srun ./timer {name}%s {way} true"
        commands = bench.each_way(f"{step % ''}; {PAUSE}; {step % '-later'}", docker=None, direct=None, **ways)
        return bench.medians(commands, rounds=3 * bench.rounds)

    both = times("debian.sif")
    bench.row("a SIF's first start", both)
    bench.row("a SIF's later step", both, "-later")
    bench.row("a SIF with a script", times("scripted.sif"))
    with overrides.no_admin():
        both = times("debian.sif")
    bench.row("a SIF with no admin", both)
    bench.row("the same, a later step", both, "-later")
