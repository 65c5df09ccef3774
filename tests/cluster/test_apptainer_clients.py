"""Workflow engines that call `apptainer` or `singularity`, as a user with no range. Images come from the lab."""

import json
import secrets
import shutil

import pytest
from lab import build
from lab.settings import STATE

SNAKEFILE = """
rule release:
    output: "release.txt"
    container: "docker://{image}"
    shell: "echo $APPTAINER_COMMAND $(cat /marker) > {{output}}"
"""
TOOL = """
cwlVersion: v1.2
class: CommandLineTool
requirements: {{DockerRequirement: {{dockerPull: "{image}"}}}}
baseCommand: [cat, /marker]
inputs: {{text: {{type: File, inputBinding: {{position: 1}}}}}}
outputs: {{joined: stdout}}
stdout: joined.txt
"""
WORKFLOW = """
version 1.0
task shout {{
    input {{ File text }}
    command <<< echo $(id -u) $(cat /marker ~{{text}} | tr a-z A-Z) >>>
    output {{ String loud = read_string(stdout()) }}
    runtime {{ docker: "{image}" }}
}}
"""


@pytest.fixture
def image(alone):
    """The name of an image that only the lab's registry has."""
    name = f"node1:5000/tools/{secrets.token_hex(4)}:1.0"
    alone.setup += '\neval "$(sdocker as-apptainer $PWD/bin)"; export XDG_CACHE_HOME=$PWD/.cache'
    alone.write("words", "words\n")
    alone.out(
        "apptainer build --sandbox box docker-daemon:lab/debian; echo inside > box/marker;"
        f"sdocker tag ./box {name}; sdocker push {name}; sdocker rmi {name}; rm -rf box"
    )
    return name


def python_with(name, directory):
    if not (STATE / "share" / name).exists():
        shutil.copytree(directory(), STATE / "share" / name)
    return f"PYTHONPATH=/lab/{name} python3"


def test_the_lines_of_nextflow_cromwell_and_galaxy(alone, image):
    # These run on the login node.
    alone.out(f"singularity pull --name tool.img.pulling.1 docker://{image}; mv tool.img.pulling.1 tool.img")
    assert alone.out(f"flock lock singularity exec --containall docker://{image} echo pulled") == "pulled"
    alone.out(f"mkdir cache work tmp; singularity build cache/tool:1.0 docker://{image}")
    assert alone.out(f"singularity pull --dir tmp docker://{image}; ls tmp") == f"{image[17:-4]}_1.0.sif"
    alone.write("work/script", "echo $(cat /marker) $PWD $A > result")
    script = f"""
        w=$PWD/work
        env - PATH="$PATH" SINGULARITYENV_TMPDIR=/tmp SINGULARITYENV_A=nextflow singularity exec --no-home --pid \\
            -B $PWD -B "$w" $PWD/tool.img /bin/bash -c "cd $w; /bin/bash -ue script"
        cat work/result
        singularity exec --containall --bind $w:/cromwell-executions/x docker://{image} \\
            /bin/bash -c 'cd /cromwell-executions/x; . ./script'
        cat work/result
        SINGULARITYENV_A="galaxy" singularity -s exec --contain --pwd $w --cleanenv --ipc --pid --no-mount tmp \\
            -B $PWD:$PWD:ro -B $w:$w -B "$PWD/tmp:/tmp" --home $w:$w $PWD/cache/tool:1.0 /bin/sh $w/script
        cat work/result
    """
    work = f"{alone.directory}/work"
    assert alone.job(script) == [f"inside {work} nextflow", "inside /cromwell-executions/x", f"inside {work} galaxy"]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["", "srun --mem=2G"], ids=["login", "job"])
def test_snakemake(alone, image, where):
    alone.write("Snakefile", SNAKEFILE.format(image=image))
    alone.out(f"{where} env {python_with('clients', build.docker_clients)} -m snakemake --cores 1 --sdm apptainer")
    assert alone.read("release.txt") == "exec inside\n"


@pytest.mark.slow
def test_cwltool(alone, image):
    alone.write("tool.cwl", TOOL.format(image=image))
    python = python_with("cwltool", build.cwltool)
    alone.out(f"srun --mem=2G env {python} -m cwltool --singularity tool.cwl --text words")
    assert alone.read("joined.txt") == "inside\nwords\n"


@pytest.mark.slow
def test_miniwdl(alone, image):
    alone.write("shout.wdl", WORKFLOW.format(image=image))
    python = f"MINIWDL__SCHEDULER__CONTAINER_BACKEND=singularity {python_with('clients', build.docker_clients)}"
    result = alone.out(f"srun --mem=2G env {python} -m WDL run shout.wdl text=words")
    assert json.loads(result)["outputs"] == {"shout.loud": "0 INSIDE WORDS"}
