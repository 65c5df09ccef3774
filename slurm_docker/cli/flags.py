"""What becomes of each flag of `docker run`. docs/flags.md is checked against this table."""

from .options import Flag, alike


def _refuse(note: str, *flags: str) -> list[Flag]:
    return alike("refused", note, *flags)


RUN = [
    Flag("--gpus", "GPUS", "honoured", "take only some of the task's GPUs: all, a count, or device=LIST"),
    Flag("--volume -v", "SRC:DST[:OPTS]", "honoured", "mount a path that you can reach, or a volume"),
    Flag("--volumes-from", "CONTAINER[:ro]", "honoured", "mount the paths and volumes that another container has"),
    Flag(
        "--mount", "SPEC", "honoured", "mount a path, a volume, a tmpfs or a squashfs file, in Docker's key=value form"
    ),
    Flag("--tmpfs", "DST[:OPTS]", "honoured", "mount a tmpfs, which counts against the job's memory"),
    Flag("--env -e", "NAME[=VALUE]", "honoured", "set a variable, or pass on the task's"),
    Flag("--env-file", "FILE", "honoured", "read variables from a file"),
    Flag("--workdir -w", "DIR", "honoured", "start in this directory"),
    Flag("--entrypoint", "PROGRAM", "honoured", "replace the image's entrypoint"),
    Flag("--tty -t", "", "honoured", "give the command a terminal, if the task has one"),
    Flag(
        "--interactive -i", "", "honoured", "keep stdin open; it always is, apart from with -d or under the name docker"
    ),
    Flag("--detach -d", "", "honoured", "print the container's ID, and let it run until the job ends"),
    Flag("--rm", "", "honoured", "forget the container when its command ends, and not when the job does"),
    Flag("--name", "NAME", "honoured", "name the container, within this job"),
    Flag("--keep", "", "honoured", "save the container in your store, so that a later job can start it"),
    Flag("--cidfile", "FILE", "honoured", "write the container's ID to a new file"),
    Flag("--label -l", "KEY[=VALUE]", "honoured", "set a label for ps and inspect"),
    Flag("--label-file", "FILE", "honoured", "read labels from a file"),
    Flag("--stop-signal", "SIGNAL", "honoured", "what stop sends first"),
    Flag("--stop-timeout", "SECONDS", "honoured", "how long stop waits before it kills"),
    Flag(
        "--user -u",
        "USER[:GROUP]",
        "honoured",
        "appear as root or another of the image's users; or yourself, with one of your groups",
    ),
    Flag("--writable", "", "honoured", "in direct mode, make the image's files yours, as they otherwise are anyway"),
    Flag("--cpus", "N", "honoured", "use only this many of the task's CPUs, rounded up"),
    Flag("--cpuset-cpus", "LIST", "honoured", "use only these of the task's CPUs"),
    Flag("--memory -m", "SIZE", "honoured", "kill the command above this; the task's limit holds too"),
    Flag("--pids-limit", "N", "honoured", "the most processes and threads for each of its users; -1 is no limit"),
    Flag("--device", "PATH", "honoured", "take only the named ones of the task's devices of a kind"),
    Flag(
        "--generic-resource", "NAME=COUNT", "honoured", "as in Swarm: take so many of the task's, and name them inside"
    ),
    Flag(
        "--publish -p", "[IP:][PORT:]PORT", "honoured", "relay a TCP port of the node; the network defaults to bridge"
    ),
    Flag("--publish-all -P", "", "honoured", "relay a free port of the node to each exposed TCP port"),
    Flag("--expose", "PORT", "honoured", "add to the image's exposed ports, for -P"),
    Flag(
        "--hostname -h",
        "NAME",
        "honoured",
        "name the host; by default as the node, or under the name docker for the ID",
    ),
    Flag("--add-host", "NAME:IP", "honoured", "add a line to /etc/hosts"),
    Flag("--shm-size", "SIZE", "honoured", "the size of a private /dev/shm; by default the job's memory"),
    Flag("--ulimit", "NAME=SOFT[:HARD]", "honoured", "change a limit, up to the task's hard one"),
    Flag("--network --net", "NAME", "honoured", "host, none, bridge, one or more of the job's own, or container:NAME"),
    Flag("--network-alias --net-alias", "NAME", "honoured", "another name for it on its first network"),
    Flag("--ip", "IP", "honoured", "its address on its first network"),
    Flag("--dns", "IP", "honoured", "a name server in place of the node's"),
    Flag("--dns-search", "DOMAIN", "honoured", "a domain to search in place of the node's"),
    Flag("--dns-option --dns-opt", "OPTION", "honoured", "an option of resolv.conf in place of the node's"),
    Flag("--ipc", "MODE", "honoured", "host or private; by default ranks and users of a local display or MPS get host"),
    Flag("--pid", "MODE", "honoured", "host or private; by default ranks get host"),
    Flag("--uts", "host", "honoured", "only host, which is the default apart from under the name docker"),
    Flag("--read-only", "", "honoured", "make the image's files read-only"),
    Flag("--pull", "WHEN", "honoured", "missing (the default), always or never"),
    Flag("--log-driver", "DRIVER", "honoured", "keep a log of the output: json-file, local or journald; or none"),
    Flag("--log-opt", "KEY=VALUE", "honoured", "max-size and max-file; the log keeps at most their product"),
    Flag("--attach -a", "STREAM", "honoured", "give the command only these of stdin, stdout and stderr"),
    Flag("--health-cmd", "LINE", "honoured", "check the container's health with this line for its shell"),
    Flag("--health-interval", "TIME", "honoured", "the pause between checks; 30s by default"),
    Flag("--health-timeout", "TIME", "honoured", "how long a check may take; 30s by default"),
    Flag("--health-retries", "N", "honoured", "how many failures in a row make it unhealthy; 3 by default"),
    Flag("--health-start-period", "TIME", "honoured", "how long after the start failures don't count"),
    Flag("--health-start-interval", "TIME", "honoured", "the pause between checks in that time; 5s by default"),
    Flag("--no-healthcheck", "", "honoured", "don't run the image's check"),
    Flag("--slurm-commands", "", "honoured", "make srun, sbatch, squeue and the rest work inside"),
    Flag("--no-mount-cwd", "", "honoured", "don't mount the current directory"),
    Flag("--quiet -q", "", "honoured", "show no progress while pulling"),
    Flag("--dry-run", "", "honoured", "print the plan, and start nothing"),
    Flag("--json", "", "honoured", "with --dry-run, print it as JSON"),
    Flag("--help", "", "honoured", "show the flags"),
    Flag("--init", "", "accepted", "the shim always reaps, and the command is never process 1"),
    Flag("--runtime", "NAME", "accepted", "only nvidia, amd or runc; the task's GPUs and their driver come either way"),
    Flag(
        "--cap-drop", "CAPABILITY", "accepted", "the command has none on the node; under the name docker, root loses it"
    ),
    Flag("--cpu-shares -c", "N", "accepted", "the command competes for no CPUs but those that Slurm gave the task"),
    Flag("--memory-swap", "SIZE", "accepted", "the job's limit on swap holds"),
    Flag("--memory-reservation", "SIZE", "accepted", "Slurm has reserved the task's memory"),
    Flag("--cgroup-parent", "PATH", "accepted", "the command always sits in the task's cgroups"),
    Flag("--cgroupns", "host", "accepted", "only host, which is also the default"),
    Flag("--userns", "host", "accepted", "only host, which is also the default"),
    Flag("--platform", "PLATFORM", "accepted", "only the node's own"),
    Flag("--restart", "no", "accepted", "only the value no; to restart a job, see sbatch's --requeue"),
    Flag("--sig-proxy", "", "accepted", "the command always gets the task's signals"),
    Flag("--detach-keys", "KEYS", "accepted", "no keys detach, so all of them reach the command"),
    Flag("--privileged", "", "warned", "it grants nothing; the task's devices and memlock limit come anyway"),
    Flag(
        "--cap-add", "CAPABILITY", "warned", "it grants nothing on the node; under the name docker, root has it inside"
    ),
    Flag(
        "--security-opt",
        "OPTION",
        "warned",
        "seccomp=unconfined lifts any filter but the site's, and no-new-privileges is honoured",
    ),
    Flag("--group-add", "GROUP", "warned", "the command has your groups, and no others"),
    *_refuse("a container has its caller's rights and no more; leave it out", "--sysctl=", "--use-api-socket"),
    *_refuse(
        "Slurm sets the CPUs: use --cpus, or srun's --cpus-per-task and --mem-bind",
        *("--cpuset-mems=", "--cpu-period=", "--cpu-quota=", "--cpu-rt-period=", "--cpu-rt-runtime="),
    ),
    *_refuse(
        "Slurm sets the memory: use --memory, or srun's --mem",
        *("--memory-swappiness=", "--kernel-memory=", "--oom-kill-disable", "--oom-score-adj="),
    ),
    *_refuse(
        "the command sits in the task's cgroups, which Slurm manages",
        *("--blkio-weight=", "--blkio-weight-device="),
        *("--device-read-bps=", "--device-read-iops=", "--device-write-bps=", "--device-write-iops="),
    ),
    *_refuse("devices come with the allocation: use srun's --gres", "--device-cgroup-rule="),
    *_refuse("put both containers on a network of the job's own", "--link="),
    *_refuse(
        "a container has only a name and IPv4 addresses: use --hostname and --ip",
        *("--domainname=", "--ip6=", "--link-local-ip=", "--mac-address="),
    ),
    *_refuse("a volume is a directory in your store; mount any other with -v", "--volume-driver=", "--storage-opt="),
    *_refuse("Docker's runtimes act on these; use --label", "--annotation="),
    *_refuse("the site's policy applies; leave it out", "--isolation=", "--disable-content-trust"),
    *_refuse("it is for Windows containers", "--cpu-count=", "--cpu-percent=", "--io-maxbandwidth=", "--io-maxiops="),
]

# `sdocker launch` takes these too.
LAUNCH = [
    Flag("--slots", "N", "honoured", "the ranks for each of the job's tasks; 1 by default"),
    Flag("--workers", "NAME", "honoured", "call the hosts NAME-0 and so on, and run no rank beside the launcher"),
    Flag("--worker-run", "'FLAGS IMAGE'", "honoured", "what the other hosts run in, if not the same as the launcher"),
]

EXEC = [
    *(flag for flag in RUN if flag.name in ("--env", "--env-file", "--workdir", "--tty", "--interactive", "--help")),
    Flag("--detach -d", "", "honoured", "let the command run until it, the container or the job ends"),
    Flag("--user -u", "USER", "honoured", "yourself; or one of the image's users, if the container was started as one"),
    *(flag for flag in RUN if flag.name in ("--privileged", "--detach-keys")),
]
