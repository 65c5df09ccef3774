"""Times docker-py's calls against each socket in turn. The arguments are the rounds, and NAME=HOST for each."""

import collections
import statistics
import sys
import time

import docker

IMAGE = "lab/debian"
clients = {name: docker.DockerClient(host) for name, host in (word.split("=", 1) for word in sys.argv[2:])}
times = collections.defaultdict(list)


def life(client, network):
    box = client.containers.create(IMAGE, "sleep 600", network_mode=network)
    box.start()
    assert box.exec_run("echo up") == (0, b"up\n")
    box.remove(force=True)


def timed(label, work, *arguments):
    # For what the last call has left to finish.
    time.sleep(0.3)
    began = time.perf_counter()
    work(*arguments)
    times[label].append(1000 * (time.perf_counter() - began))


for _ in range(int(sys.argv[1]) + 1):
    for name, client in clients.items():
        timed(f"none-{name}", life, client, "none")
        timed(f"bridge-{name}", life, client, "bridge")
        box = client.containers.run(IMAGE, "tail -f /dev/null", network_mode="none", detach=True)
        timed(f"exec-{name}", box.exec_run, "true")
        # Docker waits out its ten seconds, so once is enough.
        if name != "docker" or f"stop-{name}" not in times:
            timed(f"stop-{name}", box.stop)
        box.remove(force=True)
for label, each in times.items():
    # The first round warms the caches.
    print(label, statistics.median(each[1:] or each))
