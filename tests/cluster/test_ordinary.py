"""Images as people publish them: built as root, and counting on owning their files."""

import pytest
from lab import overrides

HOMES = """
mkdir -p /root/conda/bin /app /data /home/app/.local/bin; chmod 700 /root /home/app
for path in /root/conda/bin/tool /home/app/.local/bin/own; do
    printf '#!/bin/sh\\necho ran\\n' > $path; chmod 700 $path
done
echo app:x:999:999::/home/app:/bin/sh >> /etc/passwd; echo app:x:999: >> /etc/group; chown -R 999:999 /home/app /data
"""
# One image has all three servers, since converting a large image takes longer than the test.
PREPARE_SERVERS = """
ln -s /usr/lib/postgresql/*/bin /pg; install -d -o postgres -m 1777 /data /run/postgresql; install -d -o redis /redis
ln -sf /dev/stdout /var/log/nginx/access.log; ln -sf /dev/stderr /var/log/nginx/error.log
cat > /entrypoint <<'END'
#!/bin/sh -e
case $1:$(id -u) in
    /pg/postgres:0) chown -R postgres /data; exec gosu postgres "$0" "$@" ;;
    /pg/postgres:*) /pg/initdb -N -A trust -U postgres ;;
    redis-server:0) chown -R redis .; exec setpriv --reuid redis --regid redis --clear-groups "$0" "$@" ;;
esac
exec "$@"
END
chmod 755 /entrypoint
"""
SETTINGS = [
    'ENTRYPOINT ["/entrypoint"]',
    'CMD ["/pg/postgres"]',
    "ENV PGDATA=/data",
    "VOLUME /data /redis",
    "WORKDIR /redis",
]
# For the user that each steps down to: its command, a request, and a word of the answer.
SERVERS = {
    "postgres": ("", "psql -h localhost -U postgres -tc \"select 'served'\"", "served"),
    "redis": ("redis-server", "redis-cli save", "OK"),
    "www-data": ("nginx -g 'daemon off;'", "curl -fsS localhost", "Welcome"),
}


def test_a_server_answers_as_the_caller_and_as_root(user, other, servers):
    with overrides.image("test/server", PREPARE_SERVERS, SETTINGS, servers):
        for steps_down_to, (command, request, answer) in SERVERS.items():
            job = f"""
            for flags in "$@"; do
                sdocker run -d --name server --network none $flags test/server {command} > id
                until sdocker exec server {request} > answer 2>&1; do
                    [ -n "$(sdocker ps -q)" ] || {{ sdocker logs server >&2; exit 1; }}
                    sleep 0.5
                done
                grep -om1 {answer} answer
                sdocker exec server sh -c 'stat -c %U /proc/[0-9]*' | sort -u | xargs
                sdocker rm -f server > id
            done
            """
            lines = user.job(f"set -- '' '-u 0'{job}")
            assert lines[::2] == [answer] * 2
            assert "user1" in lines[1] and steps_down_to not in lines[1] and steps_down_to in lines[3]
            # With no range, only an entrypoint can step down. nginx does so by itself.
            if steps_down_to != "www-data":
                assert other.job(f"set -- '-u 0'{job}")[0] == answer


@pytest.mark.parametrize("caller", ["user1", "user2"])
def test_the_images_files_are_the_callers(users, docker, caller):
    user = users(caller)
    script = "sh -ec '/root/conda/bin/tool; /home/app/.local/bin/own; touch made /data/made; rm /bin/wc; id -u'"
    with overrides.image("test/homes", HOMES, ["WORKDIR /app", "VOLUME /data"]):
        assert user.out(f"srun sdocker run test/homes {script}").split() == ["ran", "ran", str(user.uid)]
        assert user.out("srun sdocker run test/homes ls /app /bin/wc").split() == ["/bin/wc", "/app:"]
        assert "denied" in docker.run(f"docker run --rm -u {user.uid} test/homes {script}").stderr
        only = "sh -c 'for path in /app /bin /data ~; do touch $path/made 2> /dev/null && echo $path; done'"
        assert user.out(f"srun sdocker run --read-only test/homes {only}").split() == ["/data", f"/home/{caller}"]


def test_home_shows_the_images_users_home_and_the_mounts(user):
    user.write("here", "current\n")
    relative = user.directory.rpartition("/")[2]
    with overrides.image("test/root", HOMES), overrides.image("test/app", HOMES, ["USER app"]):
        script = f"sh -ec 'echo $HOME; ~/.local/bin/own; cat ~/{relative}/here'"
        assert user.out(f"srun sdocker run test/app {script}").split() == ["/home/user1", "ran", "current"]
        user.out("srun sdocker run -v ./cache:/root/.cache test/root sh -ec '~/conda/bin/tool; echo kept > ~/.cache/f'")
        assert user.read("cache/f") == "kept\n"
        whole = user.out(f"srun sdocker run -v $HOME:$HOME test/root sh -c 'ls -d ~/conda ~/{relative}; true'")
        assert whole == user.directory


def test_a_named_user_is_the_caller_and_the_others_are_the_ranges(user, other):
    script = "sh -ec 'id -u; echo $HOME $USER; ~/.local/bin/own; touch made; stat -c %u /bin/busybox'"
    with overrides.image("test/homes", HOMES):
        assert user.out(f"srun sdocker run -u app test/homes {script}").split() == [
            "999",
            "/home/app",
            "app",
            "ran",
            "0",
        ]
        assert other.out(f"srun sdocker run -u app test/homes {script}").split()[::4] == ["999", "999"]
        assert (user.files / "made").stat().st_uid == user.uid
        user.refused("srun sdocker run -u nemo test/homes true", "no user nemo")
        joined = (
            "sdocker run -d --name c -u app test/homes sleep 600 > id; sdocker exec -u 0 c sh -ec 'id -u; touch /bin/x'"
        )
        assert user.job(joined) == ["0"]


def test_no_filter_unless_the_site_asks(user):
    show = "sh -c 'grep ^Seccomp: /proc/self/status; setarch -R true 2> /dev/null; echo $?"
    show += "; grep -c /proc/ /proc/mounts; true'"
    native = user.out(f"srun {show}").split()
    assert user.out(f"srun sdocker run lab/debian {show}").split()[:3] == native[:3]
    assert user.run("srun sdocker run --security-opt seccomp=unconfined lab/debian true").stderr == ""
    with overrides.policy('[privileges]\nfilter = "docker"'):
        _, mode, status, masked = user.out(f"srun sdocker run lab/debian {show}").split()
        assert (mode, status) == ("2", "1") and int(masked)
        assert user.out("srun sdocker run -u 0 lab/debian id -u") == "0"


def test_owners_and_the_home_outlast_steps_as_others_and_a_save(user):
    script = """
    srun --container-image=test/app --container-name=c --container-remap-root sh -c 'echo root > ~app/r; rm /bin/yes'
    srun --container-name=c --container-save=./a.sqsh sh -ec 'cat ~/r; echo plain > ~/p; touch /never-made/f'
    srun --container-image=./a.sqsh sh -c 'cat ~/p'
    sdocker run -u app ./a.sqsh sh -ec '~/.local/bin/own; stat -c %u /data /home/app/p /bin/busybox'
    sdocker run -d -u 0 --name d -v /sys:/sys:ro test/app sleep 600 > id; sdocker exec -u app -w / d id -G
    """
    with overrides.image("test/app", HOMES, ["USER app", "VOLUME /never-made"]):
        assert user.job(script) == ["root", "plain", "ran", "999", "999", "0", "999"]


def test_root_without_a_range_steps_down_and_can_still_replace_setpriv(other):
    other.write("script", """set -e
    setpriv --reuid=nobody --regid 7 --clear-groups --inh-caps=-all --bounding-set=-all --nnp sh -c 'id -u; id -g'
    setpriv --reuid nobody grep CapEff /proc/self/status
    cp /bin/true /usr/bin/new; mv /usr/bin/new /usr/bin/setpriv
    """)  # fmt: skip
    assert other.out("srun sdocker run -u 0 lab/debian sh script").split() == ["65534", "7", "CapEff:", "0" * 16]
