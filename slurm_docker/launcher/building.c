/*
 * The steps of building a container that need a process of their own. The rest is done by threads (rootfs/worker.py),
 * and a thread can enter neither a user namespace nor a pid namespace.
 *
 * Each step answers on stdout, which is a socket, with descriptors or with an errno.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

/* As in <linux/mount.h>, which an older libc lacks. */
enum { CALL_OPEN_TREE = 428, CALL_FSOPEN = 430, CALL_FSCONFIG, CALL_FSMOUNT, CALL_PIDFD_OPEN = 434 };
enum { SET_FLAG = 0, SET_STRING = 1, CREATE = 6, CLOSE_ON_EXEC = 1, CLONE_TREE = 1, FUSE_MAGIC = 0x65735546 };

/* Returns `result`, or ends after answering with the reason why it is negative. */
static int checked(long result)
{
    if (result < 0) {
        send_word(STDOUT_FILENO, MSG_FD, errno, -1);
        _exit(EXIT_SDOCKER);
    }
    return result;
}

static void answer(int fd)
{
    send_word(STDOUT_FILENO, MSG_FD, 0, checked(fd));
    close(fd);
}

/* Answers with a new mount that is attached nowhere. `options` alternates keys and values, and a flag has NULL. */
static void answer_with_mount(const char *kind, const char **options)
{
    int context = checked(syscall(CALL_FSOPEN, kind, CLOSE_ON_EXEC));
    checked(syscall(CALL_FSCONFIG, context, SET_STRING, "source", kind, 0));
    for (; *options; options += 2)
        checked(syscall(CALL_FSCONFIG, context, options[1] ? SET_STRING : SET_FLAG, options[0], options[1], 0));
    checked(syscall(CALL_FSCONFIG, context, CREATE, NULL, NULL, 0));
    answer(syscall(CALL_FSMOUNT, context, CLOSE_ON_EXEC, 0));
    close(context);
}

/*
 * The first process of a container with pids of its own. It answers with their /proc, for which it was given
 * CAP_SYS_ADMIN. The kernel ends all the others when the keeper lets it go by closing stdin.
 */
void run_init(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[2] = {0};
    char byte;
    signal(SIGCHLD, SIG_IGN);
    prctl(PR_SET_DUMPABLE, 0);
    answer_with_mount("proc", (const char *[]){NULL});
    checked(syscall(SYS_capset, &header, none));
    syscall(SYS_close_range, STDOUT_FILENO, ~0u, 0);
    _exit(TEMP_FAILURE_RETRY(read(STDIN_FILENO, &byte, 1)) != 0);
}

/*
 * Root inside can change only namespaces that were made in its own user namespace, which is our stdin. When the
 * container is built, the builder names the kinds, and we answer with a copy of each. The copy has its mounts locked.
 * Our /proc/PID/ns comes with the order, since our root may have changed before we first run.
 */
void run_copier(void)
{
    struct message order;
    int own;
    if (!receive_message(STDOUT_FILENO, &order, &own))
        _exit(0);
    prctl(PR_SET_DUMPABLE, 0);
    checked(setns(STDIN_FILENO, CLONE_NEWUSER));
    checked(unshare(order.value));
    answer(openat(own, "mnt", O_RDONLY));
    if (order.value & CLONE_NEWUTS)
        answer(openat(own, "uts", O_RDONLY));
    _exit(0);
}

/* Takes the file that comes with our order as descriptor 3, and enters the user namespace that is our stdin. */
static void prepare_to_serve(void)
{
    struct message order;
    int file;
    syscall(SYS_close_range, STDERR_FILENO + 1, ~0u, 0);
    if (!receive_message(STDOUT_FILENO, &order, &file))
        _exit(0);
    checked(fcntl(file, F_SETFD, 0));
    checked(setns(STDIN_FILENO, CLONE_NEWUSER));
    checked(unshare(CLONE_NEWNS));
}

static _Noreturn void become_server(char **argv)
{
    dup2(STDERR_FILENO, STDOUT_FILENO);
    execv(argv[0], argv);
    fail(EXIT_SDOCKER, NULL, "can't run %s: %m", argv[0]);
}

/* Answers with a FUSE mount, and becomes its server. That has /dev/fuse as descriptor 4. */
void run_server(char **argv)
{
    char uid[16], gid[16];
    prepare_to_serve();
    checked(open("/dev/fuse", O_RDWR));
    snprintf(uid, sizeof uid, "%u", getuid());
    snprintf(gid, sizeof gid, "%u", getgid());
    const char *options[] = {"fd", "4", "rootmode", "40000", "ro", NULL, "user_id", uid, "group_id", gid, NULL};
    answer_with_mount("fuse", options);
    become_server(argv);
}

/* The same for a server that has to make its own mount, on `directory`. A child takes it from there, and answers. */
void run_mounting_server(const char *directory, char **argv)
{
    prepare_to_serve();
    close(checked(open("/dev/fuse", O_RDWR)));
    struct pollfd events[] = {
        {.fd = checked(open("/proc/self/mountinfo", O_RDONLY | O_CLOEXEC)), .events = POLLPRI},
        {.fd = checked(syscall(CALL_PIDFD_OPEN, getpid(), 0)), .events = POLLIN},
    };
    /* The server would never reap the child. */
    signal(SIGCHLD, SIG_IGN);
    if (checked(fork())) {
        pass_capabilities_on();
        become_server(argv);
    }
    /* The node's own mounts may change meanwhile, and those show here too. */
    struct statfs found = {0};
    while (found.f_type != FUSE_MAGIC) {
        checked(TEMP_FAILURE_RETRY(poll(events, 2, -1)));
        if (events[1].revents) {
            errno = EIO;
            checked(-1);
        }
        checked(statfs(directory, &found));
    }
    int tree = checked(syscall(CALL_OPEN_TREE, AT_FDCWD, directory, CLONE_TREE));
    /* Otherwise the server would outlast the last overlay. */
    checked(umount2(directory, MNT_DETACH));
    answer(tree);
    _exit(0);
}
