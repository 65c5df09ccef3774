"""A user's images are files that every node can read."""

import json
import re
import secrets

import pytest
from lab import cleanup, nodes, overrides

STORE = "export SDOCKER_STORE=$PWD/store"
NODE2 = "ON= srun -w node2"


@pytest.fixture
def keeper(users):
    """A user who has named a store."""
    return users("user1", STORE)


def publish(script="echo first > /version", name=None):
    name = name or f"node1:5000/test/{secrets.token_hex(4)}"
    with overrides.image(name, script):
        nodes.admin("node1", "docker", "push", name)
    return name


def downloads(name):
    """How often each layer was asked for."""
    log = nodes.path("node1", "/var/log/lab/registry.log").read_text()
    found = re.findall(rf'"GET /v2/{name.partition("/")[2]}/blobs/(\S+)', log)
    manifest = nodes.admin("node1", "skopeo", "inspect", "--raw", "--tls-verify=false", f"docker://{name}")
    return [found.count(layer["digest"]) for layer in json.loads(manifest)["layers"]]


def layers(user):
    return sorted(path.stat().st_size for path in user.files.glob("store/layers/*"))


def test_two_nodes_fetch_each_layer_once_and_a_second_tag_none(keeper):
    name = publish()
    done = keeper.run(f"ON= srun -N2 -n8 sdocker run {name} cat /version")
    assert done.stdout == "first\n" * 8 and done.stderr.count("pulling") == 1 and downloads(name) == [1, 1]
    assert name not in nodes.admin("node1", "docker", "images")
    keeper.out(
        f"skopeo --insecure-policy copy -q --src-tls-verify=0 --dest-tls-verify=0 docker://{name} docker://{name}:2"
    )
    before, files = downloads(name), layers(keeper)
    assert keeper.out(f"{NODE2} sdocker run {name}:2 cat /version") == "first"
    assert (downloads(name), layers(keeper)) == (before, files)


def test_an_array_fetches_once(keeper):
    name = publish()
    job = keeper.out(
        f"ON= sbatch --parsable --array=1-12 -o out --open-mode=append --wrap 'sdocker run -q {name} cat /version'"
    )
    assert keeper.wait_job(job) == "first\n" * 12 and downloads(name) == [1, 1]


def test_another_task_takes_over_from_a_fetch_that_is_killed(keeper):
    name = publish("head -c 4000000 /dev/urandom > /large")
    keeper.program("bad_registry.py")
    server = keeper.start("python3 bad_registry.py slow")
    slow = name.replace("5000", server.expect(r"port (\d+)\.")[1])
    first = keeper.start(f"srun --job-name=first sdocker run {slow} true")
    server.expect("(?s)blobs.*blobs")
    second = keeper.start(f"{NODE2} sdocker run {slow} echo got it")
    second.expect("waiting for another")
    keeper.out("scancel --signal=KILL --name=first")
    assert second.finish() == 0 and "pulling" in second.seen and "got it" in second.seen and first.finish()
    keeper.out("sdocker image prune")
    assert keeper.out("find store/partial store/claims -mindepth 1 2> /dev/null; true") == ""
    server.finish()


@pytest.mark.parametrize("has_digest", [True, False])
def test_all_ranks_run_one_version_or_say_so(user, has_digest):
    name = publish()
    if has_digest:
        nodes.admin("node2", "docker", "pull", name)
        publish("echo second > /version", name)
        nodes.admin("node1", "docker", "pull", name)
    else:
        nodes.admin("node1", "docker", "tag", "lab/busybox", name)
        nodes.admin("node2", "docker", "tag", "lab/debian", name)
    show = f"sdocker run {name} sh -c 'cat /version || readlink /bin/sh'"
    done = user.run(f"ON= srun -N2 -n4 {show}")
    versions = {*done.stdout.split()}
    assert done.returncode == 0 and len(versions) == 2 - has_digest and ("another image" in done.stderr) != has_digest
    # The control: by itself each node runs its own.
    assert user.out(f"srun {show}") != user.out(f"{NODE2} {show}")
    cleanup.settle()
    for node in ("node1", "node2"):
        nodes.admin(
            node,
            "sh",
            "-c",
            f"docker rmi {name} $(docker images --digests --format '{{{{.Repository}}}}@{{{{.Digest}}}}' {name}); true",
        )


@pytest.mark.parametrize("caller", ["user1", "user2"])
def test_a_commit_runs_on_another_node_and_in_plain_docker(users, docker, caller):
    user, name = users(caller, STORE), f"node1:5000/test/{secrets.token_hex(4)}:1"
    prepare = (
        "mkdir -p /srv/db /gone/sub /renamed /emptied; touch /gone/sub/f /renamed/f /emptied/old; chown 70:70 /srv/db"
    )
    change = (
        "echo new > /srv/db/f; rm -r /gone /emptied /bin/wc; mkdir /emptied; touch /emptied/new; mv /renamed /moved"
    )
    change += "; chown 9:9 /srv/db/f; ln /srv/db/f /hard; chmod 600 /etc/passwd"
    show = "sh -c 'cat /hard; ls -d /gone /renamed /bin/wc /emptied/* /moved/* 2> /dev/null"
    show += "; stat -c %u /srv/db /hard; echo $A'"
    with overrides.image("test/base", prepare, ["ENV A=kept"]):
        user.job(f"""
        sdocker run --name c -u 0 test/base sh -ec '{change}'
        sdocker commit -m 'a note' -c 'CMD ["echo", "default"]' -c 'WORKDIR /srv' c {name}
        """)
    *small, base = layers(user)
    assert small and max(small) <= 8192 < base
    wanted = ["new", "/emptied/new", "/moved/f", "70", "9" if caller == "user1" else "0", "kept"]
    assert user.out(f"{NODE2} sdocker run {name}") == "default"
    seen = user.out(f"{NODE2} sdocker run -u 0 {name} {show}").split()
    assert seen == (wanted if caller == "user1" else [*wanted[:3], "0", "0", "kept"])
    assert "a note" in user.out(f"sdocker history {name}") and "digest: sha256:" in user.out(f"sdocker push {name}")
    user.out(f"sdocker save -o a.tar {name}; sdocker save -o a.sqsh {name}")
    docker.write("a.tar", (user.files / "a.tar").read_bytes())
    for bring in (f"docker pull -q {name}", "docker load -qi a.tar"):
        assert docker.out(f"{bring} >&2; docker run --rm {name} {show}; docker rmi {name} >&2").split() == wanted
    assert user.out("srun sdocker run ./a.sqsh; unsquashfs -l a.sqsh | grep -c gone || true").split() == [
        "default",
        "0",
    ]


def test_many_commits_stay_a_short_stack(keeper):
    lines = keeper.job("""
    sdocker tag lab/busybox grown
    for n in $(seq 10); do
        sdocker run --name c grown sh -c "touch /f$n; rm -f /f$((n - 2))"
        sdocker commit c grown > id; sdocker rm c > id
    done
    sdocker run grown sh -c 'ls /f*'; sdocker image prune > id; sdocker run grown sh -c 'ls /f*'
    """)
    assert lines == ["/f10", "/f9"] * 2 and len(layers(keeper)) <= 8
    with overrides.replaced("/dev/fuse", None):
        assert keeper.out("srun sdocker run grown sh -c 'ls /f*'").split() == ["/f10", "/f9"]


def test_cp_gives_dockers_results_and_an_export_can_be_imported(user, docker):
    script = """
    mkdir -p in/sub shared; echo a > in/a; echo b > in/sub/b; ln -s a in/link; chmod 640 in/a
    docker run -d --name box -v $PWD/shared:/out lab/busybox sleep 600 > id
    docker exec box sh -c 'mkdir -p /real; ln -s /real /abs; ln -s /etc/group /glink'
    docker cp in box:/new; docker cp in box:/abs; docker cp in/. box:/abs
    docker cp in/a box:/out/; docker cp -L in/link box:/copy
    tar -c -C in sub | docker cp - box:/tmp
    docker exec box sh -c 'find /new /real /tmp /copy | sort; stat -c %a /new/a; cat /copy /out/a'
    docker kill box > id
    docker cp box:/abs/in got; docker cp box:/glink got/
    docker cp -L box:/glink got/followed; docker cp box:/real/. all
    find got all | sort; readlink got/glink; grep -c nogroup got/followed; docker cp box:/new/sub - | tar -t
    docker cp box:/absent . 2> /dev/null || echo status $?
    """
    # Docker 26.1's own export leaves a mount behind for good.
    flat = """
    docker export box | docker import -c 'ENV A="a b"' -c 'CMD echo $A; cat /new/a' - test/flat > id
    docker run --rm test/flat
    """
    ours = user.job(f'eval "$(sdocker as-docker ./bin)"\n{script}{flat}')
    assert ours == [*docker.job(f"{script}docker rm box > id"), "a b", "a"]


def test_an_image_survives_rmi_while_a_job_reads_it(keeper):
    keeper.out("sdocker tag lab/debian mine")
    task = keeper.start(f"{NODE2} sdocker run mine sh -c 'echo up; read _; tar -c /usr 2> /dev/null | wc -c'")
    task.expect("up")
    removal = keeper.run("sdocker rmi mine; sdocker image prune")
    assert "may be reading it" in removal.stderr and "Deleted" not in removal.stdout and layers(keeper)
    assert task.finish() == 0 and int(task.seen.split()[-1]) > 50e6
    cleanup.settle()
    usage = json.loads(keeper.out("sdocker system df --format json").splitlines()[0])
    assert usage["Size"] == usage["Reclaimable"] != "0B"
    assert keeper.out("sdocker image prune").endswith(usage["Size"]) and not layers(keeper)


def test_the_filter_dangling_finds_the_images_that_have_no_name(user):
    script = """
    export SDOCKER_STORE=$PWD/store
    sdocker create --name c lab/busybox > id; sdocker commit c named > id; sdocker commit c | cut -c8-19
    sdocker images -q --filter dangling=true
    sdocker images --filter dangling=false --format '{{.Repository}}' | grep named
    """
    made, dangling, others = user.job(script)
    assert (dangling, others) == (made, "named")


def test_a_few_digits_of_an_id_name_an_image(user):
    whole = user.out("sdocker tag lab/busybox mine; sdocker inspect -f '{{.Id}}' mine")
    assert user.out(f"sdocker inspect -f '{{{{.Id}}}}' {whole[7:12]}") == whole
    assert "Untagged: mine" in user.out(f"sdocker rmi {whole[7:12]}")


def test_a_login_node_needs_no_docker_and_no_daemon(user):
    name = publish()
    with overrides.no_admin():
        script = (
            f"sdocker pull -q {name}; sdocker tag {name} mine; sdocker save mine | sdocker load; sdocker rmi {name}"
        )
        user.out(script)
        assert user.out("sdocker images --format '{{.Repository}}'; sdocker inspect -f '{{.Os}}' mine") == "mine\nlinux"
    assert user.out(f"{NODE2} sdocker run mine cat /version") == "first"
    assert (user.files.parent / ".local/share/sdocker/images").stat().st_mode & 0o777 == 0o700


def test_the_sites_store_is_read_by_all_and_changed_by_none(user, root):
    name = publish()
    root.out(f"mkdir -m 755 /home/site; SDOCKER_STORE=/home/site sdocker pull {name}")
    try:
        with overrides.policy('[stores]\nsite = ["/home/site"]\nuser = "{home}/' + user.files.name + '/{user}"'):
            assert user.out(f"srun -n2 sdocker run {name} cat /version") == "first\nfirst" and downloads(name) == [1, 1]
            assert "site's store" in user.run(f"sdocker rmi {name}").stderr
            user.out(f"sdocker tag lab/busybox {name}")
            assert (
                user.run(f"srun sdocker run {name} cat /version").returncode and (user.files / "user1/names").exists()
            )
            assert "Deleted" not in root.out(f"SDOCKER_STORE=/home/site sdocker rmi {name}")
    finally:
        root.out("rm -r /home/site")


def test_many_writers_and_cleaners_leave_a_whole_store(keeper):
    keeper.out("sdocker save -o busybox.tar lab/busybox")
    script = "for n in 1 2 3; do sdocker tag ./busybox.tar t$SLURM_PROCID; sdocker rmi t$SLURM_PROCID"
    script += "; sdocker image prune; done"
    keeper.write("script", f"set -e; {script}; sdocker tag ./busybox.tar t$SLURM_PROCID")
    keeper.out("ON= srun -N2 -n6 sh script")
    assert keeper.job("for n in 0 1 2 3 4 5; do sdocker run t$n echo $n; done") == [*"012345"]


def test_a_full_store_and_bad_images_change_nothing(keeper, root):
    keeper.out("sdocker tag lab/busybox kept; sdocker save -o good.tar lab/debian")
    before = keeper.out("find store -type f | sort")
    with overrides.policy("[stores]\nmax_image_files = 500"):
        assert "more than 500 files" in keeper.run("sdocker load -i good.tar").stderr
    with overrides.policy('[stores]\nmax_image_size = "5m"'):
        assert "unpacks to more than 5 MiB" in keeper.run("sdocker load -i good.tar").stderr
    assert keeper.out("find store -type f | sort") == before
    root.out("mkdir /home/small; mount -t tmpfs -o size=4m,uid=2001 none /home/small")
    try:
        full = keeper.run("SDOCKER_STORE=/home/small sdocker load -i good.tar; find /home/small -type f")
        assert "No space left" in full.stderr and "Traceback" not in full.stderr and full.stdout == ""
    finally:
        root.out("umount /home/small; rmdir /home/small")
    keeper.out('sed -i \'s/"version": 2/"version": 3/\' store/names/*')
    keeper.refused("srun sdocker run kept true", "later release")


def test_a_pull_on_one_node_replaces_the_image_on_all_and_in_an_old_cache(user, root):
    name = publish()
    cache = f"/var/cache/sdocker/sdocker-cache-{user.uid}"
    show = f"{NODE2} sdocker run {name} cat /version"
    root.out(f"install -d -m 700 -o {user.name} {cache}", "node2")
    try:
        user.out(f"SDOCKER_STORE={cache} sdocker pull {name}", "node2")
        publish("echo second > /version", name)
        assert user.out(show) == "first"
        assert user.out(f"sdocker pull {name} >&2; {show}") == "second"
        assert user.out(f"sdocker image prune --all >&2; find {cache} -name '*.sqsh'", "node2") == ""
        # What a job has pulled by itself is no different.
        publish("echo third > /version", name)
        assert user.out(f"sdocker rmi {name} >&2; {show}") == "third"
        publish("echo fourth > /version", name)
        assert user.out(f"sdocker pull {name} >&2; {show}") == "fourth"
    finally:
        root.out(f"rm -r {cache}", "node2")
