"""The engine and the store agree about names: the image that was named last wins."""

import pytest

JOB = "--mem=2G -c2"
DOCKERFILE = "FROM lab/busybox\nARG WORD=default\nRUN echo $WORD > /word\nCMD cat /word\n"
COMMON = """
docker() { sdocker with-docker docker "$@"; }
compose() { sdocker compose "$@" 2>> log | tail -1; }
# The engine's own client builds this one, so it needs no base.
in_engine() { echo $1 > word; printf 'FROM scratch\\nCOPY busybox word /\\nCMD ["/busybox", "cat", "/word"]' |
    docker build -q -t $2 -f - . > id; }
in_store() { sdocker build -q -t $2 --build-arg WORD=$1 . > id; }
cp /bin/busybox .
"""


def test_the_newest_image_of_a_name_wins(user):
    user.write("Dockerfile", DOCKERFILE)
    user.write("compose.yaml", "services: {app: {image: app}}")
    script = """
    in_store first app; in_engine second app; compose run --rm -T app
    echo FROM app | sdocker build -q -t child - > id; sdocker run child
    in_store third app; docker run --rm app
    """
    assert user.job(COMMON + script, JOB) == ["second", "second", "third"]


@pytest.mark.slow
def test_put_and_get_overwrite_nothing_newer(user):
    user.write("Dockerfile", DOCKERFILE)
    script = """
    in_store first app; in_engine second app; sdocker engine put app; docker run --rm app
    sdocker engine get app; sdocker run app
    in_store third app; sdocker engine get app 2>&1 | grep -c 'is newer' || true; sdocker run app
    """
    assert user.job(COMMON + script, JOB) == ["second", "second", "1", "third"]


@pytest.mark.slow
def test_what_compose_has_built_serves_the_next_job(user):
    user.write("Dockerfile", DOCKERFILE)
    user.write(
        "compose.yaml",
        """
        name: shop
        services:
          bare: {build: {context: ., args: [WORD]}}
          named: {build: {context: ., args: [WORD], tags: [further]}, image: named}
          tool: {build: {context: ., args: [WORD]}, profiles: [tools]}
        """,
    )
    user.job(COMMON + "WORD=one compose build; WORD=two compose run --rm -T tool", JOB)
    script = """
    export WORD=unbuilt
    sdocker compose up --no-build --no-log-prefix 2>> log | grep -c one$
    compose -f - run --rm -T tool < compose.yaml
    sdocker run further
    in_store newer named; WORD=three compose build bare > id; sdocker run named
    WORD=four compose up --build bare > id
    """
    assert user.job(COMMON + script, JOB) == ["2", "two", "one", "newer"]
    assert user.out("srun sdocker run shop-bare") == "four"
    # The base is there once.
    layers = user.files.parent.glob(".local/share/sdocker/images/layers/*")
    assert sum(path.stat().st_size > 100_000 for path in layers) == 1


@pytest.mark.slow
def test_what_up_builds_is_stored_though_the_job_is_killed(user):
    user.write("Dockerfile", DOCKERFILE)
    user.write("compose.yaml", "services: {app: {build: ., image: served, init: true, command: sleep 600}}")
    job = user.batch("exec sdocker compose up", JOB)
    user.wait_for("served is in your store")
    user.out(f"scancel --full --signal=KILL {job}")
    assert user.out("srun sdocker run served") == "default"
