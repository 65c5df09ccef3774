"""The soak's jobs: what each kind runs, and what it has to give."""

import random
from dataclasses import dataclass

from .crashes import BARE, SITE

ROUNDS = 5
USERS = ("user1", "user2", "docker1")
# The node with no admin has only the images of a user's store, and MPI's is large.
MPI_USER = "user1"
# After a failure, which should come only from a kill, the job has to be able to go on.
NEXT_RUN = "the next run works"
PRELUDE = f"#!/bin/bash\nset -e\ntrap 'sdocker run --rm stored echo {NEXT_RUN} >&2' ERR\n"
ECHO = "echo $SLURM_JOB_NAME"
OWN_NAME = f"sh -c '{ECHO}'"
LASTING = "-q -u 0 stored sh write"


@dataclass(frozen=True)
class Kind:
    name: str
    weight: float
    # Slurm's command. SCRIPT stands for a file that has `script`.
    command: str
    script: str = ""
    status: int = 0
    # A regular expression for all of its stdout. NAME stands for the job's name.
    output: str = "NAME"
    needs_admin: bool = False
    user: str = ""


# Those from `volume` on leave something, which soak_data.py knows by their names.
KINDS = [
    Kind("plain", 14, f"srun sdocker run stored {OWN_NAME}"),
    Kind("gpu", 4, "srun --gres=gpu:1 sdocker run lab/debian nvidia-smi -L", output=r"GPU 0: [^\n]*"),
    Kind("ranks", 3, f"srun -n3 sdocker run stored sh -c 'sleep 0.5; {ECHO}'", output="NAME\nNAME\nNAME"),
    Kind("stray", 4, f"srun sdocker run stored sh -c '{ECHO}; sleep 100 & exit 3'", status=3),
    Kind("root", 3, f"srun sdocker run -u 0 lab/debian sh -ec 'touch /f; chown 7 /f; sleep 1; {ECHO}'"),
    Kind("no command", 2, "srun sdocker run --network none --read-only stored missing", status=127, output=""),
    Kind("no image", 0.5, "srun sdocker run node1:5000/no/such true", status=125, output=""),
    Kind("bridge", 1, f"srun sdocker run --network bridge stored {OWN_NAME}"),
    Kind("sif", 6, f"srun sdocker run ./image.sif sh -c 'sleep 1; {ECHO}'"),
    Kind("apptainer", 1, f"srun sdocker as-apptainer apptainer exec image.sif {OWN_NAME}"),
    Kind(
        "batch",
        5,
        "sbatch SCRIPT",
        f"sdocker run --rm stored sleep 2; sdocker run --rm ./image.sif {OWN_NAME}",
    ),
    Kind(
        "detached",
        2,
        "srun SCRIPT",
        f"sdocker run -d --name d stored sleep 600 > /dev/null; sdocker exec d sh -c 'sleep 1; {ECHO}'",
    ),
    Kind(
        "api",
        3,
        "srun SCRIPT",
        "sdocker as-docker /usr/bin/docker run --rm --network none -e SLURM_JOB_NAME stored " + OWN_NAME,
    ),
    Kind(
        "two nodes",
        2,
        "srun -N2 -n2 --gpus-per-task=1 sdocker run --tmpfs /t -v /etc:/e:ro lab/debian nvidia-smi -L",
        output=r"GPU 0: [^\n]*\nGPU 0: [^\n]*",
        needs_admin=True,
    ),
    Kind(
        "mpi",
        0.7,
        "srun -N2 -n2 --mpi=pmix sdocker run lab/openmpi ./app",
        output="size 2 sum 1 on node1 node2",
        needs_admin=True,
        user=MPI_USER,
    ),
    Kind("node image", 6, f"srun --container-image=lab/busybox {OWN_NAME}", needs_admin=True),
    Kind(
        "sqsh",
        4,
        f"srun --container-image=./image.sqsh --container-remap-root sh -ec 'touch /f; chown 7 /f; {ECHO}'",
        needs_admin=True,
    ),
    Kind(
        "named",
        2,
        "salloc SCRIPT",
        f"srun --container-image=./image.sqsh --container-name=c sh -c '{ECHO} > /f'\nsrun --container-name=c cat /f",
        needs_admin=True,
    ),
    Kind(
        "engine",
        0.3,
        f"srun --mem=1G sdocker with-docker --image stored docker run --rm -e SLURM_JOB_NAME stored {OWN_NAME}",
        needs_admin=True,
        user="docker1",
    ),
    Kind(
        "direct",
        1,
        f"srun env SDOCKER_MODE=direct sdocker run lab/busybox {OWN_NAME}",
        needs_admin=True,
        user="docker1",
    ),
    Kind("volume", 8, "srun SCRIPT", f"sdocker run -v $HOLDER:/data {LASTING}"),
    Kind("commit", 4, "srun SCRIPT", f"sdocker run --name c {LASTING}; sdocker commit c $HOLDER > /dev/null"),
    Kind(
        "kept",
        5,
        "srun SCRIPT",
        "if [ -d $SDOCKER_STORE/kept/$HOLDER ]; then sdocker start -a $HOLDER\n"
        f"else sdocker run --keep --name $HOLDER {LASTING}; fi",
    ),
]


@dataclass(frozen=True)
class Job:
    number: int
    kind: Kind
    user: str
    node: str

    @property
    def name(self):
        return f"soak{self.number}"

    @property
    def nodes(self):
        return (SITE, BARE) if "-N2" in self.kind.command else (self.node,)

    @property
    def holder(self):
        """The name of its volume, its image or its kept container. Jobs that run at once share only volumes."""
        series = self.number // ROUNDS
        names = {"volume": f"volume{series % 4}", "commit": f"made{self.number}", "kept": f"kept{series}"}
        return names.get(self.kind.name, "")

    def line(self):
        """Returns the shell's line that runs it, with its output and its status."""
        program, arguments = self.kind.command.replace("SCRIPT", f"./{self.kind.name}.sh").split(" ", 1)
        line = f"HOLDER={self.holder} {program} --quiet --time=2 --job-name={self.name}"
        line += f" --nodelist={','.join(self.nodes)}"
        if program != "sbatch":
            return f"{line} {arguments}"
        out, errors = f"logs/{self.name}.out", f"logs/{self.name}.errors"
        line += f" --wait --output={out} --error={errors} {arguments}"
        return f"(touch {out} {errors}; {line}; status=$?; cat {out}; cat {errors} >&2; exit $status)"


def _choose(dice, kinds):
    return dice.choices(kinds, [kind.weight for kind in kinds])[0]


def job(number):
    """The jobs of a series have one kind and one user. It has a job in each round, and they alternate between nodes."""
    dice = random.Random(number // ROUNDS)
    # A short soak starts with the kinds that leave something, and goes on with each of the others.
    kind = KINDS[-1 - number // ROUNDS] if number // ROUNDS < len(KINDS) else _choose(dice, KINDS)
    user = dice.choice(USERS)
    node = (SITE, BARE)[number % 2]
    if kind.needs_admin and node == BARE:
        kind = _choose(dice, [each for each in KINDS if not each.needs_admin and each.name != "kept"])
    return Job(number, kind, kind.user or user, node)


def prepare(user):
    for kind in KINDS:
        if kind.script:
            user.write(f"{kind.name}.sh", f"{PRELUDE}{kind.script}\n", 0o755)
    if user.name == MPI_USER:
        user.program("world.c", "mpicc.openmpi", "app")
        user.out("sdocker tag lab/openmpi lab/openmpi")
    user.out("""
        set -e; mkdir logs
        sdocker tag lab/busybox stored
        sdocker tag lab/busybox lab/busybox
        sdocker tag lab/debian lab/debian
        sdocker save -o image.sqsh stored
        sdocker save -o image.sif stored
    """)
