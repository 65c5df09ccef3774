"""The part of the benchmark that goes through docker-py: sdocker's API beside root's Docker."""

ROWS = {
    "none": "create, start, one exec and remove, with none",
    "bridge": "the same with a network of its own",
    "exec": "an exec in a running sandbox",
    "stop": "stopping tail -f",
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
