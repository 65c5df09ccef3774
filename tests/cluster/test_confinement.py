"""Copying never leaves the container, even if a command in it swaps a directory for a link at the worst moment."""

# Each swap comes while the copy stands still for its pipe. The link's text is a path of the node's and the container's.
SCRIPT = """
mkdir outside; echo "the node's" > outside/secret
mkdir -p in/d; head -c 4M /dev/zero > in/d/big; echo planted > in/d/planted
tar -c -C in --no-recursion d d/big d/planted > in.tar
sdocker run -d --name box -u 0 -w / --tmpfs $PWD lab/busybox sleep 600 > id
inside() { sdocker exec box sh -ec "$1"; }
inside "mkdir $PWD/outside; echo its own > $PWD/outside/secret"
top=/proc/$(pgrep -n -u $UID -fx 'sleep 600')/root; test -d $top/bin

swap() { inside "mv /$1/d /$1/gone; ln -s $PWD/outside /$1/d"; }
feed() {
    head -c 2M in.tar
    until inside "test -e /$1/d/big"; do sleep 0.1; done
    swap $1
    tail -c +$((2 * 1024 * 1024 + 1)) in.tar
}
drain() { dd bs=512 count=1 iflag=fullblock status=none; swap $1 < /dev/null; cat; }
inside 'mkdir -p /w1 /w2 /r1/d; touch /r1/d/secret; head -c 8000000 /dev/zero > /r1/d/big; cp -r /r1 /r2'

feed w1 | sdocker cp - box:/w1
echo ours wrote: $(ls outside), $(inside "ls $PWD/outside")
feed w2 | tar -x -C $top/w2 2> /dev/null || true
echo tar wrote: $(ls outside)
echo ours read: $(sdocker cp box:/r1/d - | drain r1 | tar -xO d/secret)
echo tar read: $(tar -c -C $top/r2 --no-recursion d d/big d/secret | drain r2 | tar -xO d/secret)

inside 'mkdir /w3; ln -s /proc/$(pidof sleep)/root /w3/d; test -d /w3/d/bin'
tar -c -C in d/planted | sdocker cp - box:/w3 2>&1 | grep -o 'levels of symbolic links' || true
tar -c -P -C in/d ../d/planted | sdocker cp - box:/w3 2>&1 | grep -o 'lies outside /w3' || true
head -c 1M in.tar | sdocker cp - box:/tmp 2>&1 | grep -o 'archive is damaged' || true
"""


def test_a_swapped_directory_leads_tar_outside_but_not_cp(alone):
    assert alone.job(SCRIPT) == [
        "ours wrote: secret, planted secret",
        "tar wrote: planted secret",
        "ours read: its own",
        "tar read: the node's",
        "levels of symbolic links",
        "lies outside /w3",
        "archive is damaged",
    ]
