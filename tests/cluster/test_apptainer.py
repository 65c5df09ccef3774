"""The commands `apptainer` and `singularity`. Real Apptainer is the oracle, and gets only local files."""

import re
import shutil

import pytest
from lab import build, cleanup, driving, overrides

OURS = 'eval "$(sdocker as-apptainer $PWD/bin)"'
SCRIPTS = {
    "env/10-docker2singularity.sh": 'export PLAIN="${PLAIN:-"image"}"\nexport PATH="/tools:/bin"\n',
    "env/90-environment.sh": "export GREETING=hello\n",
    "runscript": '#!/bin/sh\nprintf "%s|" "$GREETING" "$@"; echo\n',
    "startscript": '#!/bin/sh\necho "started $1" > /tmp/started\n',
    "labels.json": '{"maker": "lab"}',
}
# Each prints something, or fails. `show A B` prints these variables. $W is the directory, which is in the home.
LINES = r"""
apptainer exec a.sif cat data/file
singularity exec a.sif sh -c 'exit 7'
echo piped | apptainer exec a.sif cat
apptainer run a.sif 'a $b' c
apptainer run docker.sif
apptainer run docker.sif '$HOME' 'b c'
apptainer run --no-eval docker.sif '$HOME'
apptainer exec docker.sif sh -c 'pwd; echo $FROM_DOCKER $PATH'
echo 'echo $SHELL' | apptainer shell a.sif
echo 'echo $0' | apptainer shell -s /bin/ash a.sif
apptainer exec tree cat /.singularity.d/labels.json
apptainer exec a.sif sh -c 'id -u; id -un; umask; hostname; pwd'
umask 077; apptainer exec a.sif sh -c umask; apptainer exec --no-umask a.sif sh -c umask
apptainer exec a.sif touch /new
apptainer exec --writable-tmpfs a.sif sh -c 'touch /new; ls /new'; apptainer exec a.sif ls /new
cp -a tree box; apptainer exec -w --no-home -c box touch /new; ls box/new; rm -rf box
apptainer exec -w a.sif true
apptainer exec a.sif no-such-command
apptainer exec a.sif /no/such/command
apptainer exec missing.sif true
apptainer exec data/file true
apptainer exec --pwd /nowhere a.sif true
apptainer exec -B /nowhere a.sif true
apptainer exec --pwd /etc a.sif pwd
cd /etc; apptainer exec $W/a.sif sh -c 'pwd; ls slurm'
cd /usr/share/zoneinfo; apptainer exec $W/a.sif sh -c 'pwd; ls UTC'
cd /usr/share/zoneinfo; apptainer exec --no-mount cwd $W/a.sif pwd
cd data; apptainer exec --no-home $W/a.sif sh -c 'pwd; ls . ..; echo $HOME'
cd /; apptainer exec --no-home $W/a.sif sh -c 'pwd; test -e $W'
HOME=/elsewhere apptainer exec a.sif $(show HOME)
apptainer exec --home $W/data a.sif sh -c 'echo $HOME; ls ~; pwd; grep ^$(id -un): /etc/passwd | cut -d: -f6'
apptainer exec --home $W/data:/h --contain a.sif sh -c 'echo $HOME; ls; pwd'
SINGULARITY_HOME=$W/data:/h apptainer exec a.sif $(show HOME)
apptainer exec -c a.sif sh -c 'pwd; ls -A . /tmp /var/tmp; touch x /tmp/x /var/tmp/x'
apptainer exec -c --no-home a.sif pwd
mkdir work; apptainer exec -c -W work -S /s a.sif touch x /tmp/x /var/tmp/x /s/x; find work -type f | sort; rm -r work
apptainer exec -S /s a.sif sh -c 'touch /s/x; ls /s'
echo shared > /tmp/$USER-file; apptainer exec a.sif cat /tmp/$USER-file; rm /tmp/$USER-file
touch /tmp/$USER-file; apptainer exec --no-mount tmp a.sif ls /tmp; rm /tmp/$USER-file
apptainer exec -B data:/d a.sif sh -c 'cat /d/file; touch /d/file; echo $APPTAINER_BIND'
apptainer exec -B data:/d:ro a.sif touch /d/file
apptainer exec -B data:/d:ro,data/file:/f,/usr/share/zoneinfo a.sif ls /d /f /usr/share/zoneinfo/UTC
apptainer exec -B data:/d -B tree:/d a.sif ls /d
apptainer exec -B data:/tmp -C a.sif ls /tmp
APPTAINER_BIND=data:/e SINGULARITY_BINDPATH=data:/f apptainer exec -B data:/d a.sif ls /d /e /f
APPTAINER_BIND=data:/e SINGULARITY_BIND=data:/f apptainer exec a.sif sh -c 'ls /e; ls /f'
apptainer exec --mount 'type=bind,"source=data",target=/a:b,readonly' a.sif sh -c 'ls /a:b; touch /a:b/file'
apptainer exec --home data:/h -c --mount type=bind,src=$W/data/file,dst=/h/file,ro a.sif cat file
apptainer exec -B data.sqsh:/d:image-src=/ a.sif cat /d/file
apptainer exec -B data.sqsh:/d:ro,image-src=/sub a.sif ls /d
apptainer exec a.sif $(show PATH LD_LIBRARY_PATH PLAIN GREETING SLURM_JOB_NAME)
apptainer exec a.sif $(show APPTAINER_NAME SINGULARITY_CONTAINER APPTAINER_COMMAND APPTAINER_ENVIRONMENT)
OWN=host PLAIN=host LD_LIBRARY_PATH=/x TMPDIR=/none apptainer exec a.sif $(show OWN PLAIN LD_LIBRARY_PATH TMPDIR)
OWN=1 TERM=t no_proxy=p apptainer exec -e a.sif $(show OWN TERM no_proxy LANG USER SLURM_JOB_ID)
OWN=1 APPTAINER_CLEANENV=1 apptainer exec a.sif $(show OWN)
OWN=1 SINGULARITY_CONTAINALL=true apptainer exec a.sif sh -c 'echo $OWN; pwd'
SINGULARITYENV_PLAIN=s SINGULARITYENV_A=s APPTAINERENV_A=a apptainer exec -e a.sif $(show PLAIN A APPTAINERENV_A)
APPTAINERENV_A=a APPTAINERENV_B=a apptainer exec --env A=flag --env-file vars a.sif $(show A B C D)
apptainer exec --env A=1,B=2 --env C=3,4 a.sif $(show A B C)
OWN=1 apptainer exec --env 'A=$PLAIN.$OWN' --env 'PATH=/x:$PATH' a.sif $(show A PATH)
apptainer exec --no-eval --env 'A=$PLAIN' a.sif $(show A)
APPTAINERENV_PREPEND_PATH=/a SINGULARITYENV_APPEND_PATH=/z apptainer exec a.sif $(show PATH)
APPTAINERENV_PREPEND_PATH=/a APPTAINERENV_PATH=/bin apptainer exec a.sif $(show PATH)
APPTAINERENV_HOME=/x APPTAINERENV_LD_LIBRARY_PATH=/l apptainer exec a.sif $(show HOME LD_LIBRARY_PATH)
for f in '' -p -C; do apptainer exec $f a.sif sh -c "test -e /proc/$$; echo \$?"; done
for f in '' -i; do apptainer exec $f a.sif readlink /proc/self/ns/ipc | grep -cxF $(readlink /proc/self/ns/ipc); done
apptainer exec --net --network none a.sif sh -c 'grep -o "[a-z0-9]*:" /proc/net/dev'
apptainer exec --hostname box a.sif hostname
apptainer exec -f --ignore-fakeroot-command a.sif sh -c 'id -u; echo $HOME; ls -d ~/${W##*/}'
apptainer exec --compat a.sif sh -c 'touch /new; pwd; echo $LANG'
env - PATH="$PATH" SINGULARITYENV_A=1 singularity exec --no-home --pid -B $W a.sif $(show A HOME PWD SLURM_JOB_ID)
apptainer inspect --runscript a.sif
apptainer inspect a.sif | grep maker
apptainer inspect --json tree | tr -d '\t'
apptainer build b.sif tree && apptainer run b.sif x; rm b.sif
apptainer build --sandbox box a.sif && apptainer run box x; rm -rf box
apptainer pull --name c.img docker-archive:docker.tar && apptainer run c.img
apptainer pull c.img docker-archive:docker.tar
rm c.img; apptainer instance start -c a.sif one x; sleep 1; apptainer exec instance://one sh -c 'pwd; cat /tmp/started'
apptainer instance start a.sif one
apptainer instance list | awk '{print $1, $NF}'
apptainer instance stop one; apptainer instance list --json | tr -d '\t'
apptainer exec instance://one true
""".strip().splitlines()


def make_image(user, name="a.sif"):
    shutil.copy(build.image("lab/busybox"), user.files / "tree.tar")
    user.out("mkdir -p tree/.singularity.d/env data/sub; tar -xf tree.tar -C tree --exclude=./dev --no-same-owner")
    for path, text in SCRIPTS.items():
        user.write(f"tree/.singularity.d/{path}", text, 0o755)
    user.write("data/file", "content\n")
    user.out(f"sdocker as-apptainer $PWD/bin; bin/apptainer build {name} tree")


def results(user, setup):
    """Returns each line's output and status, from one job."""
    script = [setup, "set +e +o pipefail", "export W=$PWD", 'show() { echo sh $W/show "$@"; }']
    script += [f"({line}\n) < /dev/null; printf '\\nstatus %s\\n' $?" for line in LINES]
    user.write("lines", "\n".join(script))
    job = user.batch("bash lines > results; echo done", "--job-name=table --gres=gpu:1")
    for count in range(1, len(LINES), 5):
        driving.until(lambda count=count: user.read("results").count("\nstatus ") >= count, LINES[count])
    user.wait_job(job)
    found = re.findall(r"(?s).*?\nstatus \d+\n", user.read("results"))
    (user.files / "results").unlink()
    return dict(zip(LINES, found, strict=True))


def test_command_lines_do_what_they_do_under_apptainer(alone, apptainer):
    make_image(alone, "ours.sif")
    alone.write("show", 'for name; do eval "echo $name=\\${$name-unset}"; done')
    alone.write("vars", "# A comment\nA=file\nexport B='from file'\nC=\"$B too\" # Another\nD=$HOME/x\n")
    changes = """-c 'ENV FROM_DOCKER=yes PATH=/bin' -c 'WORKDIR /etc' -c 'ENTRYPOINT ["echo", "e"]' -c 'CMD ["c"]'"""
    alone.out(f"sdocker import {changes} tree.tar made; sdocker save -o docker.tar made")
    alone.out("touch data/sub/inner; mksquashfs data data.sqsh -quiet -no-progress")
    alone.out(f"{apptainer} build base.sif docker-archive:docker.tar; cp base.sif docker.sif; rm -r tree")
    # This gives the tree all that Apptainer itself puts into an image.
    alone.out(f"{apptainer} build --sandbox tree base.sif")
    for path, text in SCRIPTS.items():
        alone.write(f"tree/.singularity.d/{path}", text, 0o755)
    alone.out(f"{apptainer} build a.sif tree")
    theirs = results(alone, f"export PATH={build.apptainer()}/env/bin:$PATH APPTAINER_DISABLE_CACHE=1")
    ours = results(alone, OURS)
    shutil.rmtree(alone.files.parent / ".apptainer", ignore_errors=True)
    differences = [f"{line}\n  {theirs[line]!r}\n  {ours[line]!r}" for line in LINES if ours[line] != theirs[line]]
    assert not differences, "\n".join(differences) + alone.read("out")[-3000:]
    assert sum(result.endswith("status 0\n") for result in theirs.values()) > len(LINES) * 2 // 3


GPUS = 'sh -c \'nvidia-smi -L 2> /dev/null | grep -o "GPU-[0-9a-f-]*"; ls /dev | grep -c "^nvidia[0-9]"; true\''
NATIVE = "nvidia-smi -L | grep -o 'GPU-[0-9a-f-]*'"


def test_nv_gives_the_tasks_gpus_with_or_without_variables(either):
    script = f"""
        {OURS}
        sdocker save -o debian.sif lab/debian
        {NATIVE} | xargs
        apptainer exec --nv debian.sif {GPUS} | xargs
        apptainer exec debian.sif {GPUS} | xargs
        APPTAINERENV_CUDA_VISIBLE_DEVICES=1 apptainer exec --nv debian.sif {GPUS} | xargs
        env - PATH="$PATH" singularity exec --no-home --pid --nv debian.sif {GPUS} | xargs
        srun --gres=gpu:1 {NATIVE}
        srun --gres=gpu:1 env - PATH="$PATH" singularity exec --nv debian.sif {GPUS} | xargs
        env - PATH="$PATH" singularity exec debian.sif sh -c 'echo $HOME; ls ~/${{PWD##*/}}/job'
    """
    both, asked, unasked, chosen, bare, one, in_step, *home = either.job(script, "--gres=gpu:2")
    assert asked == bare == f"{both} 2" and unasked == "0"
    assert chosen == f"{both.split()[1]} 1" and in_step == f"{one} 1"
    assert home == [f"/home/{either.name}", f"{either.directory}/job"]


@pytest.mark.slow
def test_without_a_device_filter_a_step_under_env_gets_only_its_gpus(user):
    user.write("task", f'echo $CUDA_VISIBLE_DEVICES; env - PATH="$PATH" singularity exec --nv a.sif {GPUS}; true')
    script = f"{OURS}; sdocker save -o a.sif lab/debian; srun --gres=gpu:1 bash task"
    with overrides.reconfigured("/etc/slurm/cgroup.conf", lambda text: re.sub("ConstrainDevices.*", "", text)):
        index, uuid, count = user.job(script, "--gres=gpu:2")
    assert count == "1" and uuid == user.out(NATIVE).split()[int(index)]


def test_a_start_needs_no_python_in_the_task(user):
    make_image(user)
    script = """
        PATH=$PWD/bin:$PATH
        apptainer -s exec -B data:/d a.sif cat /d/file
        env - PATH="$PATH" singularity run --no-home --pid a.sif x
        apptainer exec --pwd /nowhere a.sif true || echo $?
        apptainer --version || echo $?
    """
    with overrides.replaced(user.out("realpath bin/apptainer").replace("/bin/sdocker", "/bin/_sdocker"), None):
        assert user.job(script) == ["content", "hello|x|", "255", "125"]


def test_outside_a_job_it_runs_with_no_gpu_and_leaves_nothing(either):
    make_image(either)
    either.setup += "\nPATH=$PWD/bin:$PATH"
    assert either.out("ls /dev/nvidia0")
    done = either.run(f"CUDA_VISIBLE_DEVICES=0 apptainer exec --nv a.sif {GPUS}")
    assert done.stdout == "0\n" and "gives no GPU" in done.stderr
    assert either.out("singularity exec -C -f docker://lab/busybox id -u") == "0"
    assert either.out("for i in 1 2 3 4; do apptainer run a.sif & done; wait").count("hello|") == 4
    either.out("apptainer instance start -c a.sif web x")
    driving.until(lambda: either.run("apptainer exec instance://web cat /tmp/started").stdout == "started x\n", "it")
    either.refused("sdocker run a.sif", "only inside a Slurm job")
    either.refused("sdocker exec web true", "only inside a Slurm job")
    either.out("apptainer instance stop --timeout 1000 web")
    driving.until(lambda: not cleanup.processes(), cleanup.processes)
    assert either.out(f"ls /tmp/sdocker-{either.uid}/ | grep '^0[.-]' || true") == ""


def test_a_typed_command_has_a_terminal_and_a_scripts_leaves_it_alone(user):
    make_image(user)
    terminal = user.terminal("PATH=$PWD/bin:$PATH PS1='outside> ' bash --norc -i")
    for line in ("apptainer shell a.sif", "apptainer exec a.sif sh"):
        terminal.expect("outside> ")
        terminal.type(f"{line}\n")
        terminal.expect("Apptainer> ")
        terminal.type("tty; exit\n")
        terminal.expect("/dev/pts/0")
    terminal.expect("outside> ")
    terminal.type("sh -c 'apptainer exec a.sif tty; true'; exit\n")
    terminal.expect("not a tty")
    terminal.finish()


def test_neither_keeper_serves_the_others_processes(user):
    make_image(user)
    user.setup += f"\nPATH=$PWD/bin:$PATH; own=/tmp/sdocker-{user.uid}; login=$own/0.$(id -g).login"
    job = user.batch("apptainer instance start a.sif inside; sleep 1000", "--gres=gpu:1")
    user.wait_for("started successfully")
    step = f"srun --jobid={job} --overlap"
    assert user.out(f"{step} apptainer exec instance://inside echo joined") == "joined"
    done = user.run(f"SLURM_JOB_ID={job} apptainer exec --pwd / instance://inside true")
    assert done.returncode == 255 and "inside" in done.stderr
    driving.until(lambda: user.run("test -e $login").returncode, "the keeper outside to end")
    done = user.run(f"ln -s /run/sdocker/keepers/{job}.* $login; apptainer instance list; echo $?; rm $login")
    assert done.stdout == "255\n" and "only inside a Slurm job" in done.stderr
    assert "outside" in user.out("apptainer instance start a.sif outside; apptainer instance list")
    done = user.run(f"ln -s $login $own/{job}.$(id -g).job; {step} apptainer instance list; rm $own/{job}.*.job")
    user.out("apptainer instance stop --all")
    assert "outside" not in done.stdout and "only processes that are in no job" in done.stderr


def test_what_cannot_be_done_is_refused_with_255(user):
    make_image(user)
    user.write("tool.def", "Bootstrap: docker\nFrom: debian\n")
    user.write("vars", "A=$(touch ran)\n")
    before = sorted(user.files.iterdir())
    for line, words in {
        "apptainer exec --overlay data/file a.sif true": "--keep",
        "APPTAINER_OVERLAY=x apptainer exec a.sif true": "APPTAINER_OVERLAY",
        "apptainer exec --env-file vars a.sif true": "line 1",
        "apptainer exec library://a/b true": "docker://NAME",
        "apptainer build new.sif tool.def": "Dockerfile",
        "apptainer build a.sif tree": "--force",
        "apptainer build --force --sandbox data a.sif": "no sandbox",
        "apptainer pull docker://node1:5000/no/such:1": "no/such",
        "apptainer overlay create x": "--keep",
        "SDOCKER_MODE=direct apptainer run a.sif": "direct mode",
    }.items():
        done = user.run(f"PATH=$PWD/bin:$PATH; {line}")
        assert done.returncode == 255 and words in done.stderr and "hint: " in done.stderr, done.stderr
    assert sorted(user.files.iterdir()) == before
    user.out("bin/apptainer build -F -s a.sif tree && test -d a.sif/bin")
    user.out("bin/apptainer build a.sif tree -F && test -f a.sif")
    assert sorted(user.files.iterdir()) == before
