#!/usr/bin/busybox sh
# The first process of test_arm.py's machine. It has no Slurm, so a cgroup with the right name stands for a job.
export PATH=/usr/bin:/usr/sbin:/applets

start() {
    # The kernel's first root can't be pivoted away from, but a bind mount of it can.
    busybox mkdir -p /new /applets /proc /sys /dev /run /tmp /home/ada
    /usr/bin/busybox --install -s /applets
    mount --bind / /new
    cd /new && mount --move . / && exec chroot . /init machine
}

machine() {
    mount -t proc proc /proc
    mount -t sysfs sysfs /sys
    mount -t devtmpfs dev /dev
    mkdir /dev/pts /dev/shm
    mount -t devpts -o ptmxmode=666 devpts /dev/pts
    mount -t tmpfs tmpfs /dev/shm
    mount -t tmpfs tmpfs /tmp
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    for module in /modules/*; do insmod "$module"; done
    chmod 666 /dev/fuse
    echo 'ada:x:1000:1000::/home/ada:/applets/sh' > /etc/passwd
    echo 'ada:x:1000:' > /etc/group
    chown ada:ada /home/ada
    job=/sys/fs/cgroup/system.slice/slurmstepd.scope/job_1/step_batch/user/task_0
    mkdir -p $job
    sh -c "echo \$\$ > $job/cgroup.procs; SLURM_JOB_ID=1 exec su ada -c '/init job'"
    poweroff -f
}

say() {
    name=$1
    shift
    echo "@$name $("$@" 2> errors | tr '\n' ' ')"
    cat errors
}

job() {
    export PATH=/usr/bin:/usr/sbin:/applets
    cd && mkdir -p tree/bin && cp /usr/bin/busybox /calls tree/bin
    for applet in sh id sleep chown touch stat grep; do ln -s busybox tree/bin/$applet; done
    tar -cf - -C tree . | sdocker import - image
    mkfifo started
    sdocker run image sh -c 'echo; exec sleep 9999' > started &
    read -r _ < started
    say processor sdocker run image busybox uname -m
    say servers pidof squashfuse_ll
    say user sdocker run image id -u
    say status sh -c 'sdocker run image sh -c "exit 7"; echo $?'
    say root sdocker run -u 0 image sh -ec 'touch /file; chown 5:5 /file; stat -c %u /file'
    say calls sdocker run image calls
}

"${1:-start}"
