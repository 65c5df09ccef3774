"""What the soak's jobs write into volumes, images and kept containers, and the comparison of those with it."""

import collections

from .crashes import BARE, SITE

# A job fills a directory of its own, and lists that into written/, outside the container. With the job's name
# `check`, the same command lists all that is there, since a kept container's command is fixed.
WRITE = """
set -e
list() {
    find "$1" ! -type d | sort | xargs -r stat -c '%n %F %a %u:%g %h %s %Y %N'
    find "$1" -type d | sort | xargs -r stat -c '%n %F %a %u:%g'
    find "$1" -type f | sort | xargs -r md5sum | awk '{print $2, $1}'
}
name=$SLURM_JOB_NAME here=$PWD
mkdir -p /data; cd /data
if [ $name = check ]; then
    for each in soak*; do [ ! -e $each ] || list $each; done
    [ -e /bin/yes ] || echo deleted
    exit
fi
mkdir -p $name/deep/er $name/empty; cd $name
head -c $((RANDOM * 4)) /dev/urandom > deep/er/random
echo $name > text; ln text link; ln -s ../text deep/symbolic; chmod 640 text
touch owned gone; chown 7:8 owned
# Enough for a save in the background, which the changes after it have to correct.
case $HOLDER in
    kept*[08]) head -c 17000000 /dev/zero > large; sleep 4; echo more >> text; rm large ;;
    *) sleep 0.5 ;;
esac
rm -f gone /bin/yes
cd ..; list $name > $here/written/$name
echo $name
"""
CHECKS = {
    "volume": "sdocker run --rm -q -u 0 -v {}:/data stored sh write",
    "commit": "sdocker run --rm -q -u 0 {} sh write",
    "kept": "sdocker start -a {}",
}
LISTS = "sdocker volume ls -q; sdocker images --format '{{.Repository}}'; sdocker ps -a --format '{{.Names}}'"
AT_ONCE = 20


def prepare(user):
    user.write("write", WRITE)
    user.out("mkdir written found")


def _differences(user, jobs, finished):
    """A job that was cut off may have left any part of its files, unless they are an image's, which is made whole."""
    lines = user.read(f"found/{jobs[0].holder}").splitlines()
    if lines[-1:] != ["listed"]:
        yield f"it can't be read: {user.read(f'found/{jobs[0].holder}.errors')}"
        return
    found = collections.defaultdict(list)
    for line in lines[:-1]:
        found[line.split()[0].partition("/")[0]].append(line)
    has_deletion = bool(found.pop("deleted", None))
    for job in jobs:
        own, written = found.pop(job.name, []), user.read(f"written/{job.name}").splitlines()
        if job not in finished and job.kind.name != "commit":
            continue
        if not written or own != written:
            yield f"{job.name} wrote {written}, and it has {own}"
        if job.kind.name != "volume" and not has_deletion:
            yield f"it has the file that {job.name} deleted"
    for name in found:
        yield f"it has files of {name}, which never ran in it"


def _list_contents(user, jobs):
    for start in range(0, len(jobs), AT_ONCE):
        script = "".join(
            f"{{ {CHECKS[job.kind.name].format(job.holder)} && echo listed; }}"
            f" > found/{job.holder} 2> found/{job.holder}.errors\n"
            for job in jobs[start : start + AT_ONCE]
        )
        user.write("check.sh", f"{script}true\n")
        user.out(f"srun --quiet --job-name=check --nodelist={SITE} bash check.sh")


def compare(user, jobs, finished):
    """Returns how many of each kind the user has, and a line for each fault in them."""
    by_holder = collections.defaultdict(list)
    for job in jobs:
        if job.holder and job.user == user.name:
            by_holder[job.holder].append(job)
    present = by_holder.keys() & {*user.out(f"set -e; {LISTS}").split()}
    promised = {job.holder for job in finished} & by_holder.keys()
    faults = [f"{user.name}'s {holder} is missing" for holder in promised - present]
    firsts = [by_holder[holder][0] for holder in sorted(present)]
    _list_contents(user, firsts)
    for holder in sorted(present):
        faults += [f"{user.name}'s {holder}: {line}" for line in _differences(user, by_holder[holder], finished)]
    return collections.Counter(job.kind.name for job in firsts), faults


def left_after_removal(user):
    """Removes all that the store lists, and returns the files that are still in it."""
    user.out(
        """
        set -eo pipefail
        sdocker ps -aq | xargs -r sdocker rm
        sdocker volume prune -af
        sdocker images --format '{{.Repository}}' | xargs sdocker rmi
        sdocker image prune -af
    """,
        BARE,
    )
    return user.out("find store ! -type d -o -path 'store/*/*'").splitlines()
