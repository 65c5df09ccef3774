"""Under the name docker. Docker is the oracle for what a container has, and `sdocker run` is the guards' control."""

import pytest
from lab import overrides

AS_DOCKER = 'eval "$(sdocker as-docker ./bin)"\n'
WITH_USER = """
echo app:x:999:999::/srv:/bin/sh >> /etc/passwd; printf 'app:x:999:\\nwheel:x:998:app\\n' >> /etc/group
cp /usr/bin/id /setuid-id; chmod u+s /setuid-id
"""
LIKE_DOCKER = """
show='id -u; id -g; pwd; grep -E "^(Cap(Prm|Eff|Bnd)|NoNewPrivs|Seccomp:)" /proc/self/status
    env | grep -Ev "^(SLURM|SDOCKER_|NVIDIA_|CUDA_|OMPI_|HOSTNAME=)" | sort
    unshare -m true 2> /dev/null && echo admin; unshare -U true 2> /dev/null && echo unshared; true'
for flags in "" "-u 1234" "-u $(id -u):$(id -g) -w /new" "--cap-drop ALL --cap-add chown" \\
    "--cap-drop CAP_KILL -e A=1" "--cap-add SYS_ADMIN" "--security-opt seccomp=unconfined" \\
    "--security-opt no-new-privileges"; do
    docker run --rm $flags lab/debian sh -c "$show" | sed "s/^$(id -u)$/caller/"
done
id=$(docker run -d test/app sleep 600)
test "$(docker exec $id sh -c 'hostname; echo $HOSTNAME; cat /etc/hostname' | uniq)" = ${id:0:12}
docker exec $id sh -c "$show"; docker exec -u root $id sh -c "$show"
docker exec $id sh -c 'id -G; /setuid-id -u; touch /etc/new 2> /dev/null || echo closed'
docker rm -f $id > /dev/null
docker run --rm --security-opt no-new-privileges test/app /setuid-id -u
for flag in --network=host --uts=host -h=given; do
    docker run --rm $flag lab/debian hostname
done
"""
# Prints the name of each thing of the caller's that it finds.
PROBE = """
found() { name=$1; shift; if "$@" > /dev/null 2>&1; then printf '%s ' $name; fi; }
found directory test -e "$1/answers"
found site-mount test -e /site/answers
found site-variable printenv OF_THE_SITE
found token printenv SLURM_JWT
found proxy printenv https_proxy
found display printenv DISPLAY
found zone test -e /etc/zoneinfo
found descriptor test -e /proc/self/fd/7
found key /keys
found job printenv SLURM_JOB_ID
echo
"""
SECRETS = """
export SLURM_JWT=secret https_proxy=http://ada:secret@proxy.invalid DISPLAY=:7 TZ=Asia/Tokyo
touch answers; exec 7< answers
flags="--security-opt seccomp=unconfined -v $PWD/keys:/keys -v $PWD/probe:/probe"
./keys sdocker run $flags lab/debian sh /probe $PWD
./keys docker run $flags lab/debian sh /probe $PWD
"""
EXECS = """
docker run -d --name box $flags lab/debian sleep 600 > id
./keys sdocker exec box sh /probe $PWD
./keys env -u SLURM_JWT srun --container-name=box sh /probe $PWD
sdocker run -d --name plain $flags lab/debian sleep 600 > id
./keys docker exec plain sh /probe $PWD
"""
APART = """
mkdir shared
says() { if "$@" > /dev/null 2>&1; then printf 'yes '; else printf 'no '; fi; }
for shared in "--network host --pid host --ipc host" ""; do
    docker run -d --name one $shared lab/busybox sh -c 'touch /dev/shm/of-one; exec httpd -f -p 18090 -h /etc' > id
    until docker exec one wget -q -O /dev/null http://127.0.0.1:18090/group 2> /dev/null; do sleep 0.1; done
    says docker run $shared lab/busybox wget -O /dev/null http://127.0.0.1:18090/group
    says docker run $shared lab/busybox pidof httpd
    says docker run $shared lab/busybox rm /dev/shm/of-one
    docker rm -f one > id; echo
done

socket=$(find /tmp/sdocker-$UID /run/sdocker/keepers/$SLURM_JOB_ID.* -type s 2> /dev/null | head -1 || true)
says docker run -v $socket:$socket lab/busybox test -S $socket
says docker run lab/busybox test -S $socket
says srun -n1 --mpi=pmix sdocker run -u 0 lab/busybox test -e /run/munge
says srun -n1 --mpi=pmix docker run --network host lab/busybox test -e /run/munge; echo

admin="docker run --cap-add ALL -v $PWD/shared:/out:ro lab/busybox sh -ec"
says $admin 'sleep 9 & ls /proc/$!/root/ /proc/$!/fd/0'
says $admin 'ls /proc/1/root/'
says $admin 'readlink /proc/$PPID/fd/0'
says $admin 'mount -t tmpfs -o ro none /var; mount -o remount,bind,rw /var; umount /var'
says $admin 'mount -o remount,bind,rw /out'
says $admin 'umount /proc/keys'; echo

# Only the keeper can end a container whose command has stopped its parent.
docker run -d --name frozen -v $PWD/shared:/out lab/busybox sh -c 'kill -STOP $PPID; touch /out/up; sleep 600' > id
until [ -e shared/up ]; do sleep 0.1; done; docker rm -f frozen > id

write="mkdir -p $HOME; echo lost > $HOME/result"
docker run -u $USER lab/busybox sh -c "$write"; says test -e ~/sdocker-output
sdocker run lab/busybox sh -c "$write"; says test -e ~/sdocker-output; echo

for who in 0 nobody; do docker run -u $who -v $PWD/shared:/out lab/busybox touch /out/$who; done
stat -c %U shared/0 shared/nobody | uniq
docker run lab/debian setpriv --reuid nobody --regid nogroup --clear-groups id -u
srun -n2 docker run lab/busybox hostname | sort -u | wc -l
"""


def test_a_container_has_what_docker_gives_it(user, docker):
    with overrides.image("test/app", WITH_USER, ["USER app", "WORKDIR /opt", "ENV B=2"], base="lab/debian"):
        ours = user.job(AS_DOCKER + LIKE_DOCKER)
        assert ours == docker.job(LIKE_DOCKER)
    assert "admin" in ours and "999 998" in ours and "warning" not in user.read("errors")


def test_nothing_of_the_callers_gets_in(anyone):
    anyone.program("keys.c")
    anyone.write("probe", PROBE)
    site = f'[mounts]\nsite = [{{ source = "{anyone.directory}", target = "/site" }}]\n[environment]\nOF_THE_SITE = "1"'
    execs = EXECS if anyone.mode == "site" else ""
    with overrides.policy(site):
        control, sandbox, *guests = (line.split() for line in anyone.job(AS_DOCKER + SECRETS + execs))
    everything = ["directory", "site-mount", "site-variable", "token", "proxy", "display", "zone", "descriptor", "key"]
    # In direct mode every container has a keyring of Docker's making.
    assert control == [*(name for name in everything if (name, anyone.mode) != ("key", "direct")), "job"]
    assert sandbox == ["job"]
    assert guests == ([["job"], ["job"], control] if execs else [])


def test_a_sandbox_is_apart_from_the_node_and_from_others(either):
    neighbours, alone, services, rights, output, *rest = map(str.strip, either.job(AS_DOCKER + APART, "-n2"))
    assert (neighbours, alone) == ("yes yes yes", "no no no")
    assert services == "yes no yes no"
    assert rights == "yes no no yes no no"
    assert output == "no yes"
    assert rest == [either.name, "65534", "2"]


@pytest.mark.slow
def test_a_sandbox_in_direct_mode(direct):
    show = "sh -c 'ls /sys/class/net | xargs; grep -E \"^(CapBnd|Seccomp:)\" /proc/self/status | cut -f2'"
    script = f"{AS_DOCKER}docker run -u 0 --cap-drop ALL --cap-add KILL lab/debian {show}"
    assert direct.job(script) == ["eth0 lo", "0000000000000020", "2"]


@pytest.mark.slow
def test_the_sites_filter_stays_on(user):
    script = """
    for flag in --security-opt=seccomp=unconfined --cap-add=SYS_ADMIN; do
        docker run $flag lab/busybox mount -t tmpfs none /var && echo mounted || echo refused
    done
    docker run --security-opt=seccomp=unconfined lab/debian unshare -U true && echo unshared || echo refused
    """
    assert user.job(AS_DOCKER + script) == ["refused", "mounted", "unshared"]
    with overrides.policy('[privileges]\nfilter = "docker"'):
        assert user.job(AS_DOCKER + script) == ["refused"] * 3
    assert user.read("errors").count("going on without") == 3


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["/usr/bin/slirp4netns", "/dev/net/tun"])
def test_without_a_bridge_a_sandbox_does_not_start(user, missing):
    with overrides.replaced(missing, None):
        user.refused(f"{AS_DOCKER}srun docker run lab/busybox true", "the bridge network needs", "--network none")


@pytest.mark.slow
def test_ranks_form_a_world_on_the_nodes_network(user):
    user.setup += "\nON="
    for name in ("openmpi", "mpich"):
        user.program("world.c", f"mpicc.{name}", name)
    script = """
    run="docker run --network host -v $PWD:/work"
    srun --mpi=pmi2 $run lab/mpich /work/mpich
    srun --mpi=pmix $run -u $(id -u):$(id -g) lab/openmpi /work/openmpi
    srun --mpi=pmix $run -v /run/munge:/run/munge lab/openmpi /work/openmpi
    """
    assert user.job(AS_DOCKER + script, "-N2 --ntasks-per-node=2") == ["size 4 sum 6 on node1 node1 node2 node2"] * 3


@pytest.mark.slow
def test_setuid_leads_to_root_inside_under_sdockers_own_name_too(user):
    script = """
    sdocker run -u app test/app /setuid-id -u
    sdocker run -u app --security-opt no-new-privileges test/app /setuid-id -u
    sdocker run -u 0 -v .:/out test/app cp -p /setuid-id /out
    sdocker run -d -u 0 --name box -v .:/out test/app sleep 600 > id
    sdocker exec -u app -w / box sh -c 'id -G; /setuid-id -u'
    sdocker exec box setpriv --reuid app /out/setuid-id -u
    """
    with overrides.image("test/app", WITH_USER, base="lab/debian"):
        assert user.job(script) == ["0", "999", "999 998", "0", "999"]
