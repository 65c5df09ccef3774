"""Every flag that Apptainer has for our verbs, and what becomes of it. docs/apptainer.md has the same table."""

import sys
from collections.abc import Mapping, Sequence

from ...common.delegation import leave_to_task
from ...common.errors import SdockerError, tell
from ..options import Flag, Options, alike, boolean, parse

PREFIXES = ("APPTAINER_", "SINGULARITY_")
KEEP_HINT = "to keep changes, use `sdocker run --keep`, or --writable on a sandbox"


HELP = Flag("--help -h", "", "honoured", "list the flags")
FORCE = Flag("--force -F", "", "honoured", "replace what is there")
ENCRYPTION = alike("refused", "encrypted images are not supported", "--passphrase", "--pem-path=")
NO_APPS = alike("refused", "SCIF apps are not supported; name the app's program", "--app=")
FETCHING = [
    *alike("accepted", "images are fetched into your store", "--disable-cache", "--tmpdir="),
    *alike("accepted", "the node's settings name the registries that have no TLS", "--no-https --nohttps"),
    *alike(
        "warned",
        "logins come from `sdocker login`",
        *("--docker-login", "--docker-username=", "--docker-password=", "--authfile="),
    ),
    *alike("warned", "only the node's own Docker is asked", "--docker-host="),
]
GLOBAL = [
    Flag("--quiet -q", "", "honoured", "show no progress"),
    Flag("--silent -s", "", "honoured", "show no progress; warnings still show"),
    Flag("--version", "", "honoured", "print the version of Apptainer that is imitated"),
    HELP,
    *alike("accepted", "there is no more to show, and no colour", "--verbose -v", "--debug -d", "--nocolor"),
    *alike("refused", "the site's policy for sdocker applies", "--config -c=", "--build-config"),
]
ACTION = [
    Flag("--bind -B", "SRC[:DST[:OPTIONS]],...", "honoured", "mount paths; the options are ro, rw and image-src"),
    Flag("--mount", "type=bind,src=SRC,dst=DST", "honoured", "mount a path, with the same options"),
    Flag("--home -H", "SRC[:DST]", "honoured", "mount this as the home"),
    Flag("--no-home", "", "honoured", "don't mount the home"),
    Flag("--no-mount", "LIST", "honoured", "leave out home, tmp, cwd, hostfs, bind-paths, or a path of the site's"),
    Flag("--scratch -S", "DIR,...", "honoured", "mount an empty directory"),
    Flag("--workdir -W", "DIR", "honoured", "keep the directories of --contain and --scratch here, and not in memory"),
    Flag("--cwd --pwd", "DIR", "honoured", "start the command here"),
    Flag("--contain -c", "", "honoured", "have an empty home, /tmp and /var/tmp, and no other default mount"),
    Flag("--containall -C", "", "honoured", "--contain, --pid, --ipc and --cleanenv"),
    Flag("--compat", "", "honoured", "--containall, --no-umask, --no-eval and --writable-tmpfs"),
    Flag("--cleanenv -e", "", "honoured", "of your variables, pass on only TERM and the proxies"),
    Flag("--env", "NAME=VALUE,...", "honoured", "set variables"),
    Flag("--env-file", "FILE", "honoured", "set variables from a shell script that has only assignments"),
    Flag("--no-env", "NAME,...", "honoured", "don't pass on these variables"),
    Flag("--no-eval", "", "honoured", "take variables and arguments as they are"),
    Flag("--no-umask", "", "honoured", "start with the umask 022"),
    Flag("--fakeroot -f", "", "honoured", "appear as root, as with `sdocker run -u 0`"),
    Flag("--writable-tmpfs", "", "honoured", "allow changes to the image's files, and discard them at the end"),
    Flag("--writable -w", "", "honoured", "write into the image, which must be a sandbox"),
    *alike("honoured", "give the task's GPUs and their driver", "--nv", "--rocm"),
    *alike("honoured", "undo --nv or --rocm", "--no-nv", "--no-rocm"),
    Flag("--pid -p", "", "honoured", "have pids of its own"),
    Flag("--no-pid", "", "honoured", "keep the node's pids under --containall"),
    Flag("--ipc -i", "", "honoured", "have an IPC namespace and a /dev/shm of its own"),
    Flag("--net -n", "", "honoured", "have a network of its own"),
    Flag("--network", "NAME", "honoured", "none, or by default bridge; fakeroot is bridge too"),
    Flag("--dns", "LIST", "honoured", "use these name servers"),
    Flag("--hostname", "NAME", "honoured", "have this host name"),
    Flag("--uts", "", "honoured", "have a copy of the node's host name"),
    Flag("--cpus", "N", "honoured", "use only this many of the task's CPUs, rounded up"),
    Flag("--cpuset-cpus", "LIST", "honoured", "use only these of the task's CPUs"),
    Flag("--memory", "SIZE", "honoured", "kill the command above this"),
    Flag("--pids-limit", "N", "honoured", "the most processes and threads"),
    Flag("--drop-caps", "LIST", "accepted", "the command has no capability outside its namespaces"),
    HELP,
    *FETCHING,
    *alike("accepted", "every container is unprivileged, in a user namespace", "--userns -u", "--no-privs"),
    *alike("accepted", "the first process is always sdocker's", "--no-init"),
    *alike("accepted", "the ranks on a node share a container anyway", "--sharens"),
    *alike(
        "accepted",
        "sdocker has one way to do this",
        *("--nvccli", "--unsquash", "--underlay", "--ignore-subuid", "--ignore-fakeroot-command", "--ignore-userns"),
    ),
    *alike("warned", "a container has your rights and no more", "--add-caps=", "--keep-privs", "--allow-setuid"),
    *alike("refused", KEEP_HINT, "--overlay -o="),
    *NO_APPS,
    *ENCRYPTION,
    *alike("refused", "mount it with --bind", "--containlibs=", "--fusemount="),
    *alike("refused", "use `sdocker run` with --network or -p", "--network-args=", "--netns-path="),
    *alike("refused", "the site's policy for sdocker applies", "--security="),
    *alike("refused", "put `timeout` before the command", "--runscript-timeout="),
    *alike(
        "refused",
        "devices come with the allocation: use srun's --gres",
        *("--device=", "--cdi-dirs=", "--intel-hpu", "--compat32"),
    ),
    *alike(
        "refused",
        "the command sits in the task's cgroups, which Slurm manages",
        *("--apply-cgroups=", "--blkio-weight=", "--blkio-weight-device=", "--cpu-shares=", "--cpuset-mems="),
        *("--memory-reservation=", "--memory-swap=", "--oom-kill-disable"),
    ),
]
INSTANCE = [
    *(flag for flag in ACTION if flag.name != "--no-pid"),
    Flag("--pid-file", "FILE", "honoured", "write the instance's pid to this file"),
    *alike("refused", "an instance runs only its script", "--boot", "--dmtcp-launch=", "--dmtcp-restart="),
]
WRITING = [
    FORCE,
    Flag("--arch", "ARCH", "honoured", "it must be the node's"),
    HELP,
    *FETCHING,
    *alike("refused", "the node's variant is fetched", "--arch-variant="),
    *alike("refused", "images come from Docker's registries", "--library="),
    *alike("refused", "the file has the time at which it was written", "--reproducible"),
]
PULL = [
    Flag("--name", "FILE", "honoured", "write this file"),
    Flag("--dir", "DIR", "honoured", "write into this directory"),
    Flag("--sandbox", "", "honoured", "write a directory"),
    *WRITING,
    *alike("accepted", "signatures in SIF files are not checked", "--allow-unsigned -U", "--allow-unauthenticated"),
]
BUILD = [
    Flag("--sandbox -s", "", "honoured", "write a directory"),
    *WRITING,
    *alike(
        "accepted",
        "nothing is run, and every file is yours",
        *("--fakeroot -f", "--notest -T", "--fix-perms", "--no-cleanup", "--userns", "--nv", "--rocm", "--nvccli"),
        *("--compat32", "--writable-tmpfs", "--ignore-subuid", "--ignore-fakeroot-command", "--ignore-proot"),
        "--ignore-userns",
    ),
    *alike(
        "refused",
        "it is for definition files; use a Dockerfile and `sdocker build`",
        *("--section=", "--json", "--update -u", "--bind -B=", "--mount=", "--build-arg=", "--build-arg-file="),
        *("--warn-unused-build-args", "--buildkit-host=", "--remote"),
    ),
    *alike("refused", "use mksquashfs itself; its files run and mount as they are", "--data", "--mksquashfs-args="),
    *alike("refused", "encrypted images are not supported", "--encrypt -e"),
    *ENCRYPTION,
]
INSPECT = [
    *alike(
        "honoured",
        "show this part; by default the labels",
        *("--labels -l", "--runscript -r", "--startscript -s", "--test -t", "--environment -e", "--helpfile -H"),
        "--deffile -d",
    ),
    Flag("--all", "", "honoured", "show every part, as JSON"),
    Flag("--json -j", "", "honoured", "print JSON"),
    HELP,
    *NO_APPS,
    *alike("refused", NO_APPS[0].note, "--list-apps"),
]
OTHER_USERS = alike("refused", "only your own instances can be reached", "--user -u=")
LIST = [
    Flag("--json -j", "", "honoured", "print JSON"),
    HELP,
    *alike("accepted", "no instance is hidden", "--all -a"),
    *alike("refused", "use `sdocker logs`", "--logs -l"),
    *OTHER_USERS,
]
STOP = [
    Flag("--all -a", "", "honoured", "stop all instances"),
    Flag("--force -F", "", "honoured", "kill at once"),
    Flag("--signal -s", "SIGNAL", "honoured", "send this signal"),
    Flag("--timeout -t", "SECONDS", "honoured", "kill after this time; 10 by default"),
    HELP,
    *OTHER_USERS,
]
TABLES = {
    "": GLOBAL,
    "exec": ACTION,
    "run": ACTION,
    "shell": [*ACTION, Flag("--shell -s", "PATH", "honoured", "the shell to start")],
    "instance start": INSTANCE,
    "instance run": INSTANCE,
    "pull": PULL,
    "build": BUILD,
    "inspect": INSPECT,
    "instance list": LIST,
    "instance stop": STOP,
}
# Their flags may follow the other words.
INTERSPERSED = ("pull", "build", "inspect", "instance list", "instance stop")
# What follows a prefix in each flag's variables, where that is not the flag's own name.
VARIABLES = {
    "--app": "APP APPNAME",
    "--bind": "BIND BINDPATH",
    "--overlay": "OVERLAY OVERLAYIMAGE",
    "--scratch": "SCRATCH SCRATCHDIR",
    "--cwd": "CWD TARGET_CWD PWD TARGET_PWD",
    "--no-nv": "NV_OFF NO_NV",
    "--no-rocm": "ROCM_OFF NO_ROCM",
    **{f"--{name.lower()}": f"{name} UNSHARE_{name}" for name in ("PID", "IPC", "NET", "UTS")},
    "--no-env": "NOENV",
    "--fusemount": "FUSESPEC",
    "--authfile": "AUTH_FILE",
    "--config": "CONFIG_FILE",
    "--name": "PULL_NAME",
    "--dir": "PULLDIR PULLFOLDER",
    "--arch": "PULL_ARCH BUILD_ARCH",
    **dict.fromkeys(("--env", "--device", "--cdi-dirs", "--help", "--version", "--timeout", "--passphrase"), ""),
}
# Their variables add to the command line's values. Any other yields to those.
ADDING = ("--bind", "--mount")


def _variables_of(flag: Flag, verb: str) -> list[str]:
    if flag.treatment == "accepted" or verb == "inspect" or (verb == "build" and flag.treatment == "refused"):
        return []
    keys = VARIABLES.get(flag.name, flag.name[2:].upper().replace("-", "_")).split()
    return [prefix + key for key in keys for prefix in PREFIXES]


def _add_variables(options: Options, verb: str, host: Mapping[str, str]) -> None:
    for flag in TABLES[verb]:
        given = [name for name in _variables_of(flag, verb) if host.get(name, "").strip()]
        if flag.name in ADDING:
            hidden = [f"SINGULARITY_{name.partition('_')[2]}" for name in given if name.startswith("APPTAINER_")]
            used = [name for name in given if name not in hidden]
            options[flag.name] = [*options.all(flag.name), *(host[name] for name in used)]
        elif given and flag.name not in options:
            text = host[given[0]]
            options[flag.name] = [text if flag.value else str(boolean(text.strip(), given[0])).lower()]
            if flag.treatment == "refused" and (flag.value or options.on(flag.name)):
                raise SdockerError(f"{given[0]} stands for {flag.name}, which is not supported", flag.note)


def show_help(verb: str) -> None:
    print(f"Flags of apptainer {verb}".rstrip() + ":")
    for flag in TABLES[verb]:
        if flag.treatment != "refused":
            print(f"  {', '.join(flag.names.split()) + ' ' + flag.value:40} {flag.note}")


def read(verb: str, words: Sequence[str], host: Mapping[str, str]) -> tuple[Options, list[str]]:
    """Returns the flags, with those that variables stand for, and the other words."""
    command = f"as-apptainer apptainer {verb}".rstrip()
    options, rest = parse(TABLES[verb], words, command)
    arguments = []
    while rest and verb in INTERSPERSED:
        arguments.append(rest[0])
        more, rest = parse(TABLES[verb], rest[1:], command)
        options.update({name: [*options.all(name), *values] for name, values in more.items()})
    if verb and options.on("--help"):
        leave_to_task()
        show_help(verb)
        sys.exit(0)
    if any(name.startswith(PREFIXES) for name in host):
        _add_variables(options, verb, host)
    return options, [*arguments, *rest]


def warn(verb: str, options: Options, fetches: bool) -> None:
    """Names the flags that have no effect. A login that is set for all commands matters only to a fetch."""
    for flag in TABLES[verb]:
        is_given = flag.name in options and (flag.value or options.on(flag.name))
        if flag.treatment == "warned" and is_given and (fetches or flag not in FETCHING):
            tell(f"warning: going on without {flag.name}: {flag.note}")


def listed(options: Options, name: str) -> list[str]:
    """Returns the items of a flag that takes lists with commas."""
    return [item.strip() for text in options.all(name) for item in text.split(",") if item.strip()]
