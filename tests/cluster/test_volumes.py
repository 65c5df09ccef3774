"""Volumes, across jobs and nodes, and against Docker's."""

import json

import pytest
from lab import overrides

AS_DOCKER = 'eval "$(sdocker as-docker ./bin)"\n'
SEQUENCE = """
try() { "$@" 2> /dev/null || echo "status $?"; }
run() { docker run --rm --network none "$@"; }
docker volume create --label test=a --label flag one; docker volume create one; docker volume create --label test=b two
docker volume ls --filter label=test; docker volume ls -q --filter name=^tw --filter driver=local
docker volume ls --filter label=test=b --format '{{.Name}} {{.Driver}} {{.Labels}} {{.Label "test"}}'
docker volume inspect -f '{{.Name}} {{.Driver}} {{.Scope}} {{json .Labels}} {{json .Options}}' one
docker volume inspect one | grep -o '^        "[A-Za-z]*"'
try docker volume inspect missing; try docker volume rm missing; try docker volume rm -f missing
try docker volume create a; try docker volume create a/b; try run -v 'a b:/x' lab/debian true

run -v one:/etc/apt lab/debian sh -c 'ls /etc/apt; echo mine > /etc/apt/new; rm -r /etc/apt/apt.conf.d'
run -v one:/etc/apt lab/debian ls /etc/apt
run --mount type=volume,src=one,dst=/else,readonly lab/debian sh -c 'cat /else/new; touch /else/x 2> /dev/null; echo $?'
run -v two:/etc/apt:nocopy lab/debian ls -A /etc/apt
run --mount src=two,dst=/etc/apt,volume-nocopy lab/debian ls -A /etc/apt
run -v two:/tmp lab/debian stat -c %a /tmp
run -v three:/usr/sbin lab/debian sh -c 'find /usr/sbin -printf "%p %y %m %n %l\\n" | sort | md5sum'
mkdir -p project/modules; touch project/modules/of-the-host
run -v $PWD/project:/project -v /project/modules lab/debian ls -A /project/modules

docker run --name first --network none -v /data -v one:/one lab/debian sh -c 'echo shared > /data/file'
docker inspect -f '{{range .Mounts}}{{if eq .Name "one"}}{{.Type}} {{.Destination}} {{.RW}}{{end}}{{end}}' first
run --volumes-from first lab/debian cat /data/file /one/new
run --volumes-from first:ro lab/debian sh -c 'touch /data/x 2> /dev/null; echo $?'
try run --volumes-from missing lab/debian true
docker start -a first; docker cp first:/data/file copied; cat copied
docker create --name second --network none -v four:/four --volumes-from first lab/debian cat /data/file > /dev/null
try docker volume rm one; try docker volume rm -f four; docker volume ls -q --filter dangling=true --filter label=test
docker rm first; docker start -a second; docker rm -v second
docker volume prune -f --filter label=test; docker volume prune -af --filter label=test=a
docker volume rm two three four; docker volume ls -q --filter label=test
"""


def test_a_sequence_gives_dockers_results(user, docker):
    assert user.job(AS_DOCKER + SEQUENCE) == docker.job(SEQUENCE)


def test_ranks_on_two_nodes_fill_it_once_and_a_job_keeps_it(either):
    either.setup += "\nON="
    listing = "cd /usr/share; find . ! -name 'rank*' -printf '%p %y %m %l\\n' | sort | md5sum"
    either.write("list", listing)
    either.write("rank", f"{listing}; echo $SLURM_PROCID >> /usr/share/rank$SLURM_PROCID")
    # With a GPU each, no two ranks share a container.
    job = either.batch(
        """sdocker run --rm lab/debian sh list
        srun --gpus-per-task=1 sdocker run -v shared:/usr/share lab/debian sh rank
        sdocker run -v shared:/x lab/busybox sh -c 'echo $(cat /x/rank*) holding; sleep 600'""",
        "-N2 --ntasks-per-node=2 --gpus-per-node=2",
    )
    lines = [line for line in either.wait_for("holding").splitlines() if not line.startswith("sdocker:")]
    assert lines[1:] == [lines[0]] * 4 + ["0 1 2 3 holding"]
    refusal = either.run("sdocker volume rm -f shared", "node2")
    assert refusal.returncode == 1 and f"in use by job {job} on node" in refusal.stderr
    assert either.out("sdocker volume prune -af") == "Total reclaimed space: 0B"
    either.out(f"scancel --signal=KILL {job}")
    either.wait_job(job)
    path = json.loads(either.out("sdocker volume inspect shared"))[0]["Mountpoint"]
    assert either.out(f"cat {path}/rank3; sdocker volume rm shared; ls -A {path.rsplit('/', 2)[0]}") == "3\nshared"


@pytest.mark.slow
def test_the_images_owners_hold_and_the_ranges_files_can_be_removed(user):
    script = "mkdir -p /data/sub; echo x > /data/sub/f; ln -s /etc /data/out; chown -R 70:71 /data; chmod 700 /data/sub"
    with overrides.image("test/owned", f"{script}; ln -s /home /away"):
        shown = user.out("srun sdocker run -u 0 -v owned:/data test/owned stat -c '%u:%g %a %F' /data/sub /data/out")
        assert shown.splitlines() == ["70:71 700 directory", "70:71 777 symbolic link"]
        # The link leads to the image's /home, and not to the node's.
        user.out("srun sdocker run --no-mount-cwd -u 0 -v linked:/away test/owned true")
    assert user.out("ls -A $(sdocker volume inspect -f '{{.Mountpoint}}' linked)") == ""
    assert user.run("rm -r $(sdocker volume inspect -f '{{.Mountpoint}}' owned)/sub").returncode
    assert user.out("sdocker volume rm owned linked; ls -A ~/.local/share/sdocker/images/volumes") == "owned\nlinked"


@pytest.mark.slow
def test_a_filling_that_was_cut_off_is_finished(user):
    lines = user.job("""
        sdocker volume create copying; sdocker volume create moving; cd ~/.local/share/sdocker/images/volumes
        mkdir copying/partial-1 moving/filled; touch copying/partial-1/half moving/filled/second moving/_data/first
        sdocker run -q --no-mount-cwd -v copying:/etc/apt -v moving:/var lab/debian \\
            ls -d /etc/apt/half /etc/apt/apt.conf.d /var/first /var/second 2> /dev/null || :
        ls -d */partial* */filled 2> /dev/null || :
    """)
    assert lines[2:] == ["/etc/apt/apt.conf.d", "/var/first", "/var/second"]


@pytest.mark.slow
def test_refusals(user, direct):
    direct.refused("srun sdocker run -v data:/data lab/busybox true", "named volume", "direct mode")
    user.refused("srun sdocker run -v data/set:/data lab/busybox true", "not a volume's name", "./data/set")
    user.out("mkdir -m 500 closed")
    user.refused("SDOCKER_STORE=closed srun sdocker run -v data:/data lab/busybox true", "can't write to", "closed")
    with overrides.image("test/declares", changes=["VOLUME /data"]):
        script = "sdocker run --name a test/declares true; sdocker run --volumes-from a lab/busybox true"
        user.refused(f"srun sh -c '{script}'", "/data is among its own files")


def test_the_users_config(user):
    user.write("own.toml", '[stores]\nuser = "{home}/' + user.directory.rpartition("/")[2] + '/store"\n')
    more = '[mounts]\nsite = [{source = "cache", target = "/cache"}]\n[environment]\nA = "mine"\n'
    user.write("own.toml", user.read("own.toml") + more)
    lines = user.job(f"""export SDOCKER_CONFIG=$PWD/own.toml
{AS_DOCKER}sdocker run --rm lab/busybox sh -c 'echo $A > /cache/a'; cat store/volumes/cache/_data/a
docker run --rm --network none lab/busybox sh -c 'echo "${{A-unset}}"; test ! -e /cache'
sdocker run --dry-run -e B=flag lab/busybox | grep -e own.toml -e B=
""")
    origin = f"(from {user.directory}/own.toml)"
    assert [line.split(None, 1)[-1] for line in lines] == [
        "mine",
        "unset",
        f"{user.directory}/store {origin}",
        f"{user.directory}/store/volumes/cache/_data at /cache {origin}",
        f"A=mine {origin}",
        "B=flag",
    ]
