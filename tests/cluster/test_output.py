"""What a command writes below the path of a home that is not mounted."""

import re

import pytest
from lab import driving

WRITE = "mkdir -p $H/ckpt $H/.cache; echo w$SLURM_PROCID > $H/ckpt/model$SLURM_PROCID.pt; echo c > $H/.cache/c"


def saved(user):
    top = user.files.parent / "sdocker-output"
    return sorted((path.name, path.read_text(), path.stat().st_uid) for path in top.rglob("*") if path.is_file())


def test_output_reaches_the_real_home_and_overwrites_nothing(either):
    either.write("write", WRITE)
    # Ranks share a container only if they run at the same time.
    either.write("meet", "touch r$SLURM_PROCID; until [ -e r0 -a -e r1 ]; do sleep 0.1; done; sh write")
    either.job("""
    sdocker run lab/busybox sh -c 'mkdir ~/.cache; touch ~/.cache/c mounted'
    srun -n2 sdocker run -e H=$HOME lab/busybox sh meet
    srun -n1 sdocker run -u 0 -e H=$HOME lab/busybox sh -c 'sh write; chown -R 7 $H/ckpt; chmod 700 $H/ckpt'
    srun -n1 --container-image=lab/busybox --container-name=c sh -c 'echo named > ~/n'
    srun -n1 --container-name=c true
    """, "-n2")  # fmt: skip
    wanted = [("model0.pt", "w0\n"), ("model0.pt", "w0\n"), ("model1.pt", "w1\n"), ("n", "named\n")]
    assert saved(either) == [(*each, either.uid) for each in wanted]
    places = re.findall(r"sdocker: .* are in (\S+)\n", either.read("errors"))
    assert len(places) == len({*places}) == 3
    assert {*places} == {*either.out("ls -d ~/sdocker-output/*").split()}
    assert not (either.files.parent / "ckpt").exists()


def test_output_that_cannot_be_copied_fails_the_command_and_is_kept(user):
    user.job("""
    touch ~/sdocker-output
    sdocker run --rm --name kept lab/busybox sh -c 'echo w > ~/model' || echo $? > status
    rm ~/sdocker-output
    sdocker cp kept:/root/model .
    """)
    assert (user.read("status"), user.read("model")) == ("125\n", "w\n")
    assert "can't copy model" in user.read("errors")


def test_output_outlasts_scancel(either):
    """A script's child gets only SIGKILL. The task writes a checkpoint at its SIGTERM, and stays until the SIGKILL."""
    either.write("ends", "touch ~/t; echo early > ~/a; until [ -e go ]; do sleep 0.1; done; rm ~/t; sleep 600")
    either.write("stays", "trap 'echo late > ~/b' TERM; touch up; while :; do sleep 0.1; done")
    job = either.batch("sdocker run lab/busybox sh ends; true", "--mem=100")
    step = either.start("srun --mem=100 sdocker run lab/busybox sh stays")
    either.wait_for("sdocker-output")
    driving.until(
        lambda: (either.files / "up").exists() and any(either.files.parent.glob("sdocker-output/*/a")), "the commands"
    )
    either.write("go", "")
    driving.until(lambda: len([*either.files.parent.glob("sdocker-output/*/*")]) == 1, "the temporary file to go")
    either.out("scancel --me")
    either.wait_job(job)
    step.finish()
    assert [each[:2] for each in saved(either)] == [("a", "early\n"), ("b", "late\n")]
    assert step.seen.count("sdocker-output") == either.read("out").count("sdocker-output") == 1


@pytest.mark.slow
def test_output_outlasts_the_time_limit(either, root):
    step = either.start("srun -t5 sdocker run lab/busybox sh -c 'echo w > ~/a; echo job $SLURM_JOB_ID.; sleep 600'")
    job = step.expect(r"job (\d+)\.")[1]
    root.out(f"scontrol update job={job} EndTime=now+1")
    step.finish()
    assert "TIME LIMIT" in step.seen and "sdocker-output" in step.seen
    assert saved(either) == [("a", "w\n", either.uid)]
