"""Docker's flags, and the caller's identity and files, in every mode."""

import json

import pytest
from lab import driving, overrides

RUN = "srun sdocker run"
# For tests that use images of the node's Docker, or the group `project`.
WITH_AN_ADMIN = pytest.mark.parametrize("anyone", ["site", "direct"], indirect=True)


@WITH_AN_ADMIN
def test_identity_and_home(anyone):
    with overrides.image(
        "test/user", "echo app:x:1000:1000::/app:/bin/sh >> /etc/passwd", ["USER 1000", "ENV HOME=/root"]
    ):
        script = "whoami; id -G; grep -c ^app: /etc/passwd; echo ~; touch ~/.new made /project/$$ && rm /project/$$"
        lines = anyone.out(f"{RUN} -v /home/project:/project test/user sh -c '{script}'").splitlines()
    assert lines[0] == anyone.name and set(lines[1].split()) == set(anyone.out("id -G").split())
    assert lines[2:] == ["1", f"/home/{anyone.name}"]
    assert (anyone.files / "made").stat().st_uid == anyone.uid
    assert not (anyone.files.parent / ".new").exists()


@WITH_AN_ADMIN
def test_user_is_oneself_on_the_node(anyone):
    assert anyone.out(f"{RUN} -u $(id -u):$(id -g) lab/busybox id -u") == str(anyone.uid)
    assert anyone.out(f"{RUN} --user $USER:project lab/busybox id -g") == "3001"
    if anyone.mode == "site":
        assert anyone.out(f"{RUN} -u 2002 lab/busybox sh -c 'id -u; touch made'; stat -c %u made") == "2002\n2001"
    else:
        anyone.refused(f"{RUN} -u 2002 lab/busybox true", "2002")
    anyone.refused(f"{RUN} -u $USER:0 lab/busybox true", "group 0")


def test_mount_spellings(anyone):
    anyone.out("mkdir 'a b' 'c,d'; echo one > 'a b/f'; echo two > 'c,d/f'; ln -s 'a b' link")
    mounts = (
        """-v "$PWD/a b:/one" --volume=./link:/ro:ro -v "$PWD/a b/f:/deep/er/file" -v ./new/dir:/new -v /anonymous """
        """--mount "type=bind,\\"src=$PWD/c,d\\",destination=/two,readonly=false" """
        """--mount type=tmpfs,dst=/t,tmpfs-size=1m """
        """-v ./c,d:/one/nested --tmpfs /scratch:rw,exec,size=2m -v /dev/null:/masked"""
    )
    script = (
        "cat /one/f /ro/f /deep/er/file /two/f /one/nested/f /masked; touch /two/w /new/w /anonymous/w /t/w;"
        'touch /ro/w 2>&1; df -k /t /scratch | tail -2 | tr -s " " | cut -d" " -f2'
    )
    lines = anyone.out(f"{RUN} {mounts} lab/busybox sh -c '{script}'").splitlines()
    assert lines == ["one", "one", "one", "two", "two", "touch: /ro/w: Read-only file system", "1024", "2048"]
    assert {path.lstat().st_uid for path in anyone.files.rglob("*")} == {anyone.uid}
    assert (anyone.files / "new/dir/w").exists()


@WITH_AN_ADMIN
def test_environment(anyone):
    anyone.write("vars", b"\xef\xbb\xbf# comment\r\n\r\nA=from file \r\nB=from file\r\nPASSED\r\n")
    with overrides.image("test/env", changes=["ENV X=image Y=image"]):
        host = "X=host Y=host PASSED=yes SECRET=no NCCL_DEBUG=INFO LD_LIBRARY_PATH=/host PATH=/host:$PATH"
        flags = """--env-file vars -e B='$(flag) "q"' -eY --env=EMPTY= -e UNSET"""
        env = dict(line.split("=", 1) for line in anyone.out(f"{host} {RUN} {flags} test/env env").splitlines())
    wanted = {
        "A": "from file ",
        "B": '$(flag) "q"',
        "X": "image",
        "Y": "host",
        "PASSED": "yes",
        "EMPTY": "",
        "NCCL_DEBUG": "INFO",
    }
    assert wanted.items() <= env.items()
    assert not {"SECRET", "UNSET", "LD_LIBRARY_PATH"} & set(env) and "/host" not in env["PATH"]


def test_text_survives_an_ascii_locale(user):
    user.write("vars", "FILE=é✓\n")
    with overrides.image("test/text", changes=["ENV IMAGE=ü"]):
        ascii_only = "LC_ALL=C PYTHONCOERCECLOCALE=0 PYTHONUTF8=0"
        assert (
            user.out(f"{ascii_only} {RUN} --env-file vars -e FLAG=ß test/text sh -c 'echo $FILE $IMAGE $FLAG ñ'")
            == "é✓ ü ß ñ"
        )


@WITH_AN_ADMIN
def test_working_directory(anyone):
    with overrides.image("test/workdir", changes=["WORKDIR /app"]):
        script = "sdocker run lab/busybox pwd; sdocker run test/workdir pwd; sdocker run -w /new/one test/workdir pwd;"
        script += "sdocker run -w $PWD/made lab/busybox pwd; cd /usr/lib; sdocker run lab/busybox pwd"
        lines = anyone.out(f"srun bash -ec '{script}'").split()
    assert lines == [anyone.directory, "/app", "/new/one", f"{anyone.directory}/made", "/"]
    assert (anyone.files / "made").stat().st_uid == anyone.uid


@WITH_AN_ADMIN
def test_entrypoint_and_command(anyone):
    with overrides.image("test/entry", changes=['ENTRYPOINT ["echo", "entry"]', 'CMD ["default"]']):
        cases = [
            "test/entry",
            "test/entry --rm -v 'a  b'",
            "--entrypoint echo test/entry",
            "--entrypoint= test/entry echo own",
        ]
        anyone.write("all", "\n".join(f"sdocker run --rm --init {case}" for case in cases))
        assert anyone.out("srun bash all").split("\n") == ["entry default", "entry --rm -v a  b", "", "own"]


def test_read_only(anyone):
    script = "touch here ~/home /t/t /dev/shm/s && touch /tmp/x"
    done = anyone.run(f"{RUN} --read-only=true --tmpfs /t -v .:/more lab/busybox sh -c '{script}'")
    assert driving.without_sruns_lines(done.stderr).startswith("touch: /tmp/x: Read-only file system")


def test_ulimit(anyone):
    limits = "sh -c 'ulimit -Sn; ulimit -Hn; ulimit -s'"
    assert anyone.out(f"{RUN} --ulimit nofile=100:200 --ulimit=stack=67108864 lab/debian {limits}").split() == [
        "100",
        "200",
        "65536",
    ]
    above = anyone.run("""srun bash -c 'ulimit -l 64; sdocker run --ulimit memlock=-1 lab/debian sh -c "ulimit -l"'""")
    assert above.stdout == "64\n" and "hard limit of 65536" in above.stderr


def test_namespaces(anyone):
    show = "readlink /proc/self/ns/net /proc/self/ns/ipc /proc/self/ns/pid /proc/self/ns/uts"
    flags = ["", "--net=host --ipc host --pid=host --uts host", "--network none", "--network bridge"]
    anyone.write("all", "\n".join([show, *(f"sdocker run {flag} lab/debian {show}" for flag in flags)]))
    lines = anyone.out("srun bash all").split()
    shared = [[name[:3] for name in lines[start : start + 4] if name in lines[:4]] for start in range(4, 20, 4)]
    assert shared == [["net", "uts"], ["net", "ipc", "pid", "uts"], ["uts"], ["uts"]]


def test_dry_run_starts_and_creates_nothing(anyone):
    flags = "--dry-run -v ./new:/data:ro -e A=1 lab/debian touch made"
    plan = json.loads(anyone.out(f"srun --gres=gpu:1 --mem=300M sdocker run --json {flags}"))
    assert (plan["mode"], plan["command"], plan["memory"], len(plan["gpus"])) == (
        "user" if anyone.mode == "alone" else anyone.mode,
        ["touch", "made"],
        300 << 20,
        1,
    )
    mount = {"type": "bind", "source": f"{anyone.directory}/new", "target": "/data", "read_only": True}
    assert mount | {"origin": "command line"} in plan["mounts"]
    assert "at /data, read-only" in anyone.out(f"{RUN} {flags}")
    assert not list(anyone.files.glob("[!.]*"))


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("sdocker run lab/busybox true", ["inside a Slurm job"]),
        ("salloc sdocker run lab/busybox true", ["no step", "srun"]),
        (f"{RUN} no/such:image true", ["no/such:image"]),
        (f"{RUN} --volum a:b lab/busybox true", ["--volum", "--volume"]),
        (f"{RUN} -v /home/user2:/x lab/busybox true", ["/home/user2", "Permission denied"]),
        (f"{RUN} --mount type=bind,src=/missing,dst=/x lab/busybox true", ["/missing"]),
        (f"{RUN} -v ./made/here:/x -v /home/user2/new:/y lab/busybox true", ["/home/user2/new"]),
        (f"{RUN} -v /etc/hostname:/etc lab/busybox true", ["/etc"]),
    ],
)
@WITH_AN_ADMIN
def test_refusals(anyone, script, words):
    anyone.refused(script, *words)
    assert not list(anyone.files.glob("[!.]*"))


def test_only_direct_mode_needs_docker(user, direct):
    user.out(f"{RUN} lab/busybox true; sdocker tag lab/busybox own")
    driving.service("stop", "dockerd")
    try:
        assert user.out(f"{RUN} own echo ran") == "ran"
        direct.refused(f"{RUN} lab/busybox true", "Docker is not running")
    finally:
        driving.service("start", "dockerd")


def test_a_stopped_sdockerd_does_not_make_the_mode_direct(docker, direct):
    dry_run = f"{RUN} --dry-run --json lab/busybox"
    driving.service("stop", "sdockerd")
    try:
        assert json.loads(docker.out(dry_run))["mode"] != "direct"
        assert json.loads(direct.out(dry_run))["mode"] == "direct"
        assert direct.out(f"{RUN} lab/busybox whoami") == "docker1"
    finally:
        driving.service("start", "sdockerd")
