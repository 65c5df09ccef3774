"""What `build` makes, what it takes as input, and the cache that it leaves in the store."""

import json

import pytest
from lab.driving import service

pytestmark = pytest.mark.slow
JOB = "--mem=2G -c2"
RANDOM = "RUN head -c 1000000 /dev/urandom > /data && md5sum /data > /sum"


@pytest.fixture
def user(users):
    return users("user1", "export SDOCKER_STORE=$PWD/store")


def cached(user):
    return [path for path in user.files.glob("store/build-cache/**/*") if path.is_file()]


def megabytes(user):
    return sum(path.stat().st_size for path in cached(user)) // 1_000_000


def test_the_cache_has_no_base_and_goes_with_its_images(user):
    user.write("Dockerfile", f"FROM lab/busybox\n{RANDOM}\nARG NAME\nRUN echo $NAME > /name")
    user.out(f"mkdir -p store/build-cache/{'0' * 64}; head -c 5M /dev/zero > store/build-cache/{'0' * 64}/old")
    user.job("for name in a b c; do sdocker build -q -t $name --build-arg NAME=$name - < Dockerfile; done", JOB)
    assert megabytes(user) == 1
    user.out("sdocker rmi a b")
    assert megabytes(user) == 1
    user.out("sdocker rmi c")
    assert cached(user) == []


def test_the_cache_is_bounded_and_a_purged_file_is_made_again(user):
    user.write("Dockerfile", f"FROM lab/busybox\nARG NAME\n{RANDOM}")
    script = """
    export SDOCKER_BUILD_CACHE_SIZE=2500k
    for name in %s; do
        sdocker build -q -t $name --build-arg NAME=$name - < Dockerfile > id
        sdocker run $name sh -c 'md5sum -c /sum > /dev/null && cat /sum'
    done
    """
    a, _, c = user.job(script % "a b c", JOB)
    assert megabytes(user) == 2
    c_again, a_again = user.job(script % "c a", JOB)
    assert c_again == c and a_again != a
    for path in cached(user):
        if path.stat().st_size > 1_000_000:
            path.write_bytes(b"cut")
    (c_anew,) = user.job(script % "c", JOB)
    assert c_anew != c and user.job(script % "c", JOB) == [c_anew]


def test_input_on_stdin_and_push(user):
    user.out("mkdir -p context/sub; echo packed > context/file; sdocker tag lab/busybox base")
    user.write("context/Dockerfile", "FROM base\nCOPY file /\n")
    user.write("context/sub/other", "FROM base\nCOPY file /other\n")
    script = """
    printf 'FROM base\\nRUN echo text > /file' | sdocker build -q -t text - > id
    tar -C context -cz . | sdocker build -q -t packed - > id
    tar -C context -c . | sdocker build -q -t node1:5000/built/other -f sub/other --push - > id
    sdocker run text cat /file; sdocker run packed cat /file
    sdocker rmi node1:5000/built/other > id; sdocker run --pull always node1:5000/built/other cat /other
    """
    assert user.job(script, JOB) == ["text", "packed", "packed"]
    for line, cause in (
        ("sdocker build --push context", "--push needs a name"),
        ("sdocker build - < /dev/null", "stdin is empty"),
        ("sdocker build -f - - < context/Dockerfile", "stdin can't hold both"),
        ("tar -C context -c file | sdocker build -", "has no Dockerfile"),
        ("tar -C context -cz . | head -c 100 | sdocker build -", "on stdin"),
    ):
        done = user.run(line.replace("sdocker", "srun sdocker"))
        assert done.returncode == 1 and cause in done.stderr and "hint: " in done.stderr, done.stderr


def test_removed_and_linked_files(user):
    steps = ["mkdir /app && touch /app/keep /app/tmp && echo x > /etc/issue", "rm /app/tmp", "ln /etc/issue /c"]
    user.write("Dockerfile", "FROM lab/busybox\n" + "".join(f"RUN {step}\n" for step in steps))
    script = """
    sdocker build -q -t made - < Dockerfile > id
    sdocker run made sh -ec 'cp -r /app /tmp/copy; ls /app; stat -c %i /c /etc/issue | uniq | wc -l'
    """
    assert user.job(script, JOB) == ["keep", "1"]


def test_a_pulled_base_keeps_its_shell_and_triggers_and_serves_by_digest(user):
    user.write("base", 'FROM lab/debian\nSHELL ["/bin/bash", "-c"]\nONBUILD RUN echo ${BASH:-no bash} > /trigger\n')
    user.write("child", "ARG BASE\nFROM $BASE\nRUN echo ${BASH:-no bash} > /step\n")
    name = "node1:5000/built/base"
    user.job(f"sdocker build -q -t {name} --push - < base; sdocker rmi {name}; sdocker pull {name}", JOB)
    digest = user.out(f"sdocker image inspect -f '{{{{index .RepoDigests 0}}}}' {name}")
    show = "cat /trigger /step"
    user.write(
        "compose.yaml",
        f"""
        services:
          plain: {{image: "{digest}", command: echo plain}}
          built: {{build: {{context: ., dockerfile: child, args: {{BASE: "{digest}"}}}}, command: {show}}}
        """,
    )
    user.write(".dockerignore", "store")
    script = f"""
    sdocker build -q -t child --build-arg BASE={digest} - < child > id; sdocker run child {show}
    sdocker compose run --rm -T plain; sdocker compose run --rm -T built | tail -2
    """
    service("stop", "registry")
    try:
        assert user.job(script, JOB) == ["/bin/bash", "/bin/bash", "plain", "/bin/bash", "/bin/bash"]
    finally:
        service("start", "registry")


def test_a_base_that_may_be_merged_wrongly_is_pulled_anew(user):
    name = "node1:5000/built/doubtful"
    user.out(f"sdocker tag lab/busybox {name}; sdocker push {name}; sdocker rmi {name}; sdocker pull {name}")
    user.out(f"sdocker tag {name} local")
    for path in user.files.glob("store/images/*"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"is_unverified": True}))
    build = f"srun {JOB} sdocker build -t made - 2>&1"
    assert "could lose files" in user.out(build, input="FROM local\nRUN true\n")
    assert "could lose files" not in user.out(build, input=f"FROM {name}\nRUN true\n")


def test_a_base_of_many_commits_serves(user):
    script = """
    sdocker tag lab/busybox base
    for step in $(seq 9); do
        sdocker run --name c$step base touch /made$step; sdocker commit c$step base > id
    done
    printf 'FROM base\\nRUN rm /made1' | sdocker build -q -t made - > id
    sdocker run made sh -c 'ls /made* | wc -l'
    """
    assert user.job(script, JOB) == ["8"]


ATTRIBUTES = """
#include <stdio.h>
#include <sys/xattr.h>
int main(int count, char **words) {
    unsigned raw_sockets[5] = {0x02000001, 1 << 13}, read[6] = {0};
    char note[9] = "";
    if (count > 2)
        return setxattr(words[1], "security.capability", raw_sockets, sizeof raw_sockets, 0);
    getxattr(words[1], "security.capability", read, sizeof read);
    getxattr(words[1], "user.note", note, 8);
    printf("%x %s\\n", read[1], note);
}
"""
ROOT = """
import tarfile
with tarfile.open("root.tar", "w", format=tarfile.PAX_FORMAT) as archive:
    archive.add("/bin/busybox", "busybox")
    archive.add("attributes")
    info = tarfile.TarInfo("noted")
    info.uid = info.gid = 7654321
    info.pax_headers = {"SCHILY.xattr.user.note": "kept"}
    archive.addfile(info)
"""


def test_capabilities_attributes_and_large_ids_survive(user):
    user.write("attributes.c", ATTRIBUTES)
    user.out("gcc -static attributes.c -o attributes; python3 -; sdocker import root.tar base", input=ROOT)
    user.write("first", 'FROM base\nRUN ["/attributes", "/busybox", "set"]\n')
    user.write("second", 'FROM first\nRUN ["/busybox", "touch", "/new"]\n')
    user.job("for name in first second; do sdocker build -q -t $name - < $name; done", JOB)
    script = """
    for file in busybox noted; do sdocker with-docker --image second docker run --rm second /attributes /$file; done
    """
    assert user.job(script, JOB) == ["2000 ", "0 kept"]
