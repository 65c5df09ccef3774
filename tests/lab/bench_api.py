"""The part of the benchmark that goes through docker-py: sdocker's API beside root's Docker."""

from . import driving

ROWS = {
    "none": "create, start, one exec and remove, with none",
    "bridge": "the same with a network of its own",
    "exec": "an exec in a running sandbox",
    "stop": "stopping tail -f",
}
MANY = {
    "first": "a start among the first of 1,000 sandboxes, ms",
    "last": "a start among the last, ms",
    "processes": "each one's memory in processes, MiB",
    "kernel": "each one's memory in the kernel, MiB",
    "idle": "all of them while idle, % of a core",
    "servers": "the most FUSE servers while 200 images are used in turn",
}


def api(bench):
    bench.user.program("api_timer.py")
    hosts = "sdocker=$DOCKER_HOST docker=unix:///run/docker.sock"
    script = f'eval "$(sdocker as-docker ./bin)"\n/opt/sdocker/bin/python api_timer.py 3 {hosts}'
    times = bench.medians([script], "-c2 --mem=1G", warm=False)
    print(f"\n{'through docker-py, ms':48}{'sdocker':>11}{'docker':>11}{'/docker':>11}")
    for row, title in ROWS.items():
        ours, dockers = times[f"{row}-sdocker"], times[f"{row}-docker"]
        print(f"{title:48}{ours:11.1f}{dockers:11.1f}{ours / dockers:11.2f}", flush=True)


def sandboxes(bench):
    bench.user.program("many_sandboxes.py")
    program = "/opt/sdocker/bin/python many_sandboxes.py 1000 200"
    lines = bench.user.start(f"srun --nodelist=node1 -c2 --mem=4G sdocker as-docker {program}")
    # Its steps take minutes.
    driving.PATIENCE = max(driving.PATIENCE, 900)
    print()
    for row, title in MANY.items():
        figure = float(lines.expect(rf"(?m)^{row} (\S+)\n")[1])
        print(f"{title:72}{figure:8.2f}", flush=True)
    assert lines.finish() == 0, lines.seen
