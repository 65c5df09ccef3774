"""What workflow engines and public launchers call, through the `docker` command."""

import json

import pytest

AS_DOCKER = 'eval "$(sdocker as-docker ./bin)"\n'
WORKFLOW = """
cwlVersion: v1.2
class: Workflow
inputs: {text: File}
outputs: {result: {type: File, outputSource: count/out}}
steps:
  shout:
    in: {text: text}
    out: [out]
    run:
      class: CommandLineTool
      requirements:
        DockerRequirement: {dockerPull: lab/busybox}
        ResourceRequirement: {ramMin: 100, coresMin: 1}
      baseCommand: [sh, -c, 'tr a-z A-Z < "$0"; readlink /bin/sh; sleep 2']
      inputs: {text: {type: File, inputBinding: {position: 1}}}
      outputs: {out: stdout}
  count:
    in: {text: shout/out}
    out: [out]
    run:
      class: CommandLineTool
      requirements: {DockerRequirement: {dockerPull: lab/debian}}
      baseCommand: [sh, -c, 'cat - > out; id -u >> out']
      stdin: $(inputs.text.path)
      inputs: {text: File}
      outputs: {out: {type: File, outputBinding: {glob: out}}}
"""
NEXTFLOW = """
echo 'echo $NXF_TASK_WORKDIR $A > result; touch /tmp/scratch; whoami; exit 3' > .command.sh; mkdir tmp
export NXF_BOXID=nxf-one NXF_TASK_WORKDIR=task
emulation="-u $(id -u) -e HOME=$HOME -v /etc/passwd:/etc/passwd:ro -v /etc/shadow:/etc/shadow:ro"
emulation+=" -v /etc/group:/etc/group:ro -v $HOME:$HOME"
docker run -i --cpu-shares 1024 --memory 200m -e NXF_TASK_WORKDIR -e "A=b c" -v $PWD/tmp:/tmp $emulation -w "$PWD" \\
    --name $NXF_BOXID lab/debian /bin/bash -ue .command.sh | sed s/$USER/me/ || echo $?
docker rm $NXF_BOXID; cat result; ls tmp
for cancel in stop "kill -s USR2"; do
    rm -f up
    docker run -i -u $(id -u) -v $PWD:$PWD -w $PWD --name $NXF_BOXID lab/debian /bin/bash -c \\
        'trap "exit 9" TERM USR2; touch up; sleep 600 & wait' &
    until [ -e up ]; do sleep 0.1; done
    docker $cancel $NXF_BOXID; wait $! || echo $?; docker rm $NXF_BOXID
done
"""
CROMWELL = """
mkdir work; echo 'cd /cromwell-executions; echo made > out; exit 4' > work/script; echo 'sleep 600' > work/long
submit() { docker run --cidfile $1 -i --user $EUID --entrypoint /bin/bash -v $PWD/work:/cromwell-executions \\
    lab/debian $2; }
submit cid /cromwell-executions/script || echo $?
docker wait $(cat cid); test "$(docker rm $(cat cid))" = "$(cat cid)"; cat work/out
submit long /cromwell-executions/long &
until [ -s long ] && [ "$(docker ps -q)" ]; do sleep 0.1; done
docker kill $(cat long) > /dev/null; wait $! || echo $?; docker wait $(cat long); docker rm $(cat long) | wc -c
"""
MINIWDL = """
docker --version > /dev/null; mkdir work
docker run --rm --workdir /mnt/work --cpus 1 --memory 200000000 --user $(id -u):$(id -g) --privileged \\
    -v $PWD/work:/mnt/work -v /etc/hostname:/mnt/input:ro lab/debian /bin/sh -c 'cat /mnt/input > out'
cat work/out
"""
MLPERF = """
each() { srun --ntasks=$SLURM_JOB_NUM_NODES --ntasks-per-node=1 "$@"; }
each docker container rm -f bench
each docker run --rm --init --detach --gpus all --net=host --uts=host --ipc=host --security-opt=seccomp=unconfined \\
    --ulimit=stack=67108864 --ulimit=memlock=$(($(ulimit -l) * 1024)) --name=bench -v $PWD:/results \\
    -e SEED=7 lab/debian sleep infinity | wc -l
each docker exec bench true
export BATCH=32
srun -l bash -c 'docker exec --env=BATCH --env SLURM_PROCID bench \\
    sh -c "echo \\$SLURM_PROCID \\$BATCH \\$SEED \\$(hostname)"' | sort
each bash -c 'docker container rm -f $(docker ps -aq) | wc -l'
"""
RAY = """
node() { srun --nodes=1 --ntasks=1 --overlap --nodelist="$@"; }
mkdir site; echo cluster > site/address
node node1 docker run -d --network host --name ray --shm-size 100m -v $PWD/site:/site \\
    --entrypoint /bin/sh lab/busybox -c 'httpd -f -p 16379 -h /site' > /dev/null
node node2 docker run -dit --network host --name ray -e HEAD=node1:16379 lab/busybox > /dev/null
node node2 docker exec -d ray \\
    sh -c 'until wget -qO /tmp/got http://$HEAD/address; do sleep 0.1; done; mv /tmp/got /tmp/joined'
until node node2 docker exec ray cat /tmp/joined 2> /dev/null; do sleep 0.2; done
for host in node1 node2; do node $host docker stop -t 1 ray; node $host docker rm ray; done
"""


def test_cwltool_runs_a_workflow(user):
    options = "--relax-path-checks --strict-memory-limit --strict-cpu-limit"
    user.write("flow.cwl", WORKFLOW)
    user.write("a, b.txt", "quiet\n")
    user.write("inputs.json", json.dumps({"text": {"class": "File", "path": "a, b.txt"}}))
    user.job(f"{AS_DOCKER}cwltool {options} --outdir results flow.cwl inputs.json")
    assert user.read("results/out") == "QUIET\nbusybox\n2001\n"
    assert "Max memory used" in user.read("errors") and "sdocker:" not in user.read("errors")


@pytest.mark.parametrize(
    ("script", "options"),
    [(NEXTFLOW, ""), (CROMWELL, ""), (MINIWDL, ""), (MLPERF, "-N2 -n4 --gres=gpu:1"), (RAY, "-N2")],
    ids=["nextflow", "cromwell", "miniwdl", "mlperf", "ray"],
)
def test_a_public_sequence_gives_dockers_results(user, docker, script, options):
    options += " --nodelist=node[1-2]" * bool(options)
    ours = user.job(AS_DOCKER + script, options)
    assert ours and ours == docker.job(script, options)


def test_completion(user):
    script = """
    eval "$(sdocker completion bash)"
    complete_line() { COMP_LINE="$*"; COMP_POINT=${#COMP_LINE}; _sdocker_completion; echo "${COMPREPLY[@]}"; }
    sdocker run -d --name completed lab/busybox sleep 600 > id
    complete_line sdocker sto; complete_line sdocker run --shm; complete_line sdocker run --rm lab/bu
    complete_line sdocker exec -it com; complete_line sdocker container rm com
    complete_line sdocker run -e A=1 lab/busybox:
    """
    assert user.job(script) == ["stop", "--shm-size", "lab/busybox:latest", "completed", "completed", "latest"]
