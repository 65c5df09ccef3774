"""Keeps many idle sandboxes, and then uses many images in turn. The arguments are their numbers."""

import contextlib
import os
import re
import statistics
import sys
import time
from pathlib import Path

import docker

client = docker.from_env()
sandboxes, images = map(int, sys.argv[1:])


def of_own_processes(name):
    for path in Path("/proc").glob(f"[0-9]*/{name}"):
        with contextlib.suppress(OSError):
            if f"\nUid:\t{os.getuid()}\t" in path.with_name("status").read_text():
                yield path.read_text()


def kernels_memory():
    """What is not in any process: mounts, namespaces, pipes and stacks. It is the whole machine's."""
    text = Path("/proc/meminfo").read_text()
    return sum(map(int, re.findall(r"(?m)^(?:Slab|KernelStack|PageTables|Percpu): +(\d+)", text))) / 1024


def processes_memory():
    """The monitors hide their proportional share, and the rest of it is the one program that all of them map."""
    return (
        sum(int(size) for text in of_own_processes("status") for size in re.findall(r"RssAnon:\s+(\d+)", text)) / 1024
    )


def cpu_seconds():
    threads = Path("/proc").glob("[0-9]*/task/*/schedstat")
    total = 0
    for path in threads:
        with contextlib.suppress(OSError):
            if path.parts[2] != str(os.getpid()) and path.parents[2].stat().st_uid == os.getuid():
                total += int(path.read_text().split()[0])
    return total / 1e9


def start():
    began = time.perf_counter()
    boxes.append(client.containers.run("lab/debian", "sleep 3600", detach=True, mem_limit="512m", pids_limit=256))
    return 1000 * (time.perf_counter() - began)


boxes = []
start()
before = processes_memory(), kernels_memory()
times = [start() for _ in range(sandboxes - 1)]
print("first", statistics.median(times[:20]))
print("last", statistics.median(times[-20:]))
print("processes", (processes_memory() - before[0]) / sandboxes)
print("kernel", (kernels_memory() - before[1]) / sandboxes)
used, began = cpu_seconds(), time.monotonic()
time.sleep(20)
print("idle", 100 * (cpu_seconds() - used) / (time.monotonic() - began), flush=True)
base = boxes.pop()
for box in boxes:
    box.remove(force=True)

for number in range(images):
    base.exec_run(["sh", "-c", f"echo {number} > /number"])
    base.commit("many", str(number))
servers = 0
for number in range(images):
    assert client.containers.run(f"many:{number}", "cat /number", remove=True) == b"%d\n" % number
    servers = max(servers, sum(text.startswith("squashfuse") for text in of_own_processes("comm")))
print("servers", servers)
for number in range(images):
    client.images.remove(f"many:{number}")
