"""The part of the benchmark that starts from a SIF file, beside Apptainer on the same file."""

from . import nodes

# It takes a shell, where most images' scripts don't.
SCRIPT = "export STARTED=$(echo yes)"


def sif(bench):
    apptainer = bench.ways["apptainer"].partition(" exec")[0]
    script = f"cd {bench.user.directory}; mkdir -p tree/.singularity.d/env"
    script += f"; echo '{SCRIPT}' > tree/.singularity.d/env/90-environment.sh; {apptainer} build scripted.sif tree"
    nodes.admin("node1", "sh", "-ec", script)

    def times(file):
        ours = f"sdocker run --rm {file}"
        ways = {"sdocker": ours, "no-admin": ours, "apptainer": f"{apptainer} exec {file}"}
        return bench.first_and_later(docker=None, direct=None, bubblewrap=None, **ways)

    both = times("debian.sif")
    bench.row("a SIF's first start", both)
    bench.row("a SIF's later step", both, "-later")
    bench.row("a SIF with a script", times("scripted.sif"))
