/*
 * The steps of building a container that need a process of their own. The rest is done by threads (rootfs/worker.py),
 * and a thread can enter neither a user namespace nor a pid namespace.
 *
 * Each step answers on stdout, which is a socket, with descriptors or with an errno.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

/* As in <linux/mount.h>, which an older libc lacks. */
enum { CALL_FSOPEN = 430, CALL_FSCONFIG, CALL_FSMOUNT };
enum { SET_FLAG = 0, SET_STRING = 1, CREATE = 6, CLOSE_ON_EXEC = 1 };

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

/*
 * Answers with a FUSE mount in the user namespace that is our stdin, and becomes its server. That has the file which
 * came with our order as descriptor 3, and /dev/fuse as 4.
 */
void run_server(char **argv)
{
    struct message order;
    char uid[16], gid[16];
    int file;
    syscall(SYS_close_range, STDERR_FILENO + 1, ~0u, 0);
    if (!receive_message(STDOUT_FILENO, &order, &file))
        _exit(0);
    checked(fcntl(file, F_SETFD, 0));
    checked(setns(STDIN_FILENO, CLONE_NEWUSER));
    checked(unshare(CLONE_NEWNS));
    checked(open("/dev/fuse", O_RDWR));
    snprintf(uid, sizeof uid, "%u", getuid());
    snprintf(gid, sizeof gid, "%u", getgid());
    const char *options[] = {"fd", "4", "rootmode", "40000", "ro", NULL, "user_id", uid, "group_id", gid, NULL};
    answer_with_mount("fuse", options);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    execv(argv[0], argv);
    fail(EXIT_SDOCKER, NULL, "can't run %s: %m", argv[0]);
}
