/*
 * Whom a container's processes run as. On the node that is the caller. Inside, a user namespace can make the caller
 * root or another of the image's users: one that sdockerd made, or in direct mode one with no other user in it.
 */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <linux/audit.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

#if defined(__x86_64__)
#define ARCHITECTURE AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#elif defined(__powerpc64__)
#define ARCHITECTURE AUDIT_ARCH_PPC64LE
#elif defined(__riscv)
#define ARCHITECTURE AUDIT_ARCH_RISCV64
#else
#error "add this processor's AUDIT_ARCH"
#endif

/* Returns an errno. Consumes `groups`, a file of gids. */
int take_identity(struct ids ids, int groups)
{
    static gid_t list[NGROUPS_MAX];
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[2] = {0};
    ssize_t size = pread(groups, list, sizeof list, 0);
    close(groups);
    /* Docker's pipes, which a detached command may open again as /dev/stdout. */
    bool failed = size < 0 || fchown(STDOUT_FILENO, ids.uid, ids.gid) || fchown(STDERR_FILENO, ids.uid, ids.gid) ||
                  setgroups(size / sizeof *list, list) || setresgid(ids.gid, ids.gid, ids.gid) ||
                  setresuid(ids.uid, ids.uid, ids.uid) || syscall(SYS_capset, &header, none) ||
                  prctl(PR_SET_DUMPABLE, 0);
    return failed ? errno : 0;
}

static bool set(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    return fd >= 0 && write_all(fd, text, strlen(text)) && !close(fd);
}

static _Noreturn void post_new_namespace(int mailbox)
{
    char users[32], groups[32];
    snprintf(users, sizeof users, "0 %u 1", getuid());
    snprintf(groups, sizeof groups, "0 %u 1", getgid());
    /* Its files in /proc are root's until then. */
    prctl(PR_SET_DUMPABLE, 1);
    int fd;
    bool done = !unshare(CLONE_NEWUSER) && set("/proc/self/setgroups", "deny") && set("/proc/self/uid_map", users) &&
                set("/proc/self/gid_map", groups) && (fd = open("/proc/self/ns/user", O_RDONLY)) >= 0 &&
                send_word(mailbox, MSG_ROOT, 0, fd);
    _exit(done ? 0 : errno);
}

static bool post(int mailbox, int kind, const char *path)
{
    int fd;
    return !unshare(kind) && (fd = open(path, O_RDONLY)) >= 0 && send_word(mailbox, MSG_ROOT, 0, fd);
}

static int errno_of(pid_t child)
{
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0)
        return errno;
    return WIFEXITED(status) ? WEXITSTATUS(status) : EIO;
}

/* Root can change only the mounts and the host's name of namespaces that were made inside its own. Returns an errno. */
int root_share(const struct heritage *heritage, int users, int flags)
{
    pid_t maker = fork();
    if (maker == 0) {
        bool failed = setns(users, CLONE_NEWUSER) || prctl(PR_SET_DUMPABLE, 0);
        if (flags & USERS_OWN_MOUNTS)
            failed = failed || !post(heritage->mailboxes[MOUNTS][1], CLONE_NEWNS, "/proc/self/ns/mnt");
        if (flags & USERS_OWN_HOSTNAME)
            failed = failed || !post(heritage->mailboxes[HOSTNAME][1], CLONE_NEWUTS, "/proc/self/ns/uts");
        _exit(failed || !send_word(heritage->mailboxes[USERS][1], MSG_ROOT, flags, users) ? errno : 0);
    }
    close(users);
    return errno_of(maker);
}

/* The first message stays in a mailbox for good, and each look at it gives a copy of its descriptor. */
static bool peek(const struct heritage *heritage, struct disguise *disguise, int which)
{
    struct message message;
    if (!receive_with(heritage->mailboxes[which][0], &message, &disguise->namespaces[which], MSG_PEEK | MSG_DONTWAIT))
        return false;
    disguise->flags |= message.value;
    return true;
}

/* All of a container's tasks get the same namespaces, or they couldn't read each other's memory. Returns an errno. */
int root_find(const struct heritage *heritage, struct disguise *disguise)
{
    peek(heritage, disguise, MOUNTS);
    peek(heritage, disguise, HOSTNAME);
    if (peek(heritage, disguise, USERS))
        return 0;
    pid_t maker = fork();
    if (maker == 0)
        post_new_namespace(heritage->mailboxes[USERS][1]);
    int number = errno_of(maker);
    return peek(heritage, disguise, USERS) ? 0 : number ? number : EIO;
}

#define PRETEND(call) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 0)

/* Package managers give files and processes to other users, who exist only with a range. Those calls succeed unheard. */
static int pretend(void)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, arch)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ARCHITECTURE, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
#ifdef SYS_chown
        PRETEND(chown), PRETEND(lchown),
#endif
        PRETEND(fchown), PRETEND(fchownat), PRETEND(setgroups),
        PRETEND(setuid), PRETEND(setreuid), PRETEND(setresuid),
        PRETEND(setgid), PRETEND(setregid), PRETEND(setresgid),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

void root_enter(const struct disguise *disguise)
{
    bool failed = false;
    for (int i = 0; i < NAMESPACES; i++)
        failed = failed || (disguise->namespaces[i] >= 0 && setns(disguise->namespaces[i], 0));
    struct ids ids = disguise->ids;
    /* Another user of the image's must not have root's group, which is the caller's. */
    if (disguise->changes_ids && ids.uid && ids.uid != getuid())
        failed = failed || setgroups(0, NULL);
    if (disguise->changes_ids)
        failed = failed || setresgid(ids.gid, ids.gid, ids.gid) || setresuid(ids.uid, ids.uid, ids.uid);
    if (failed || (!(disguise->flags & USERS_HAVE_RANGE) && getuid() == 0 && pretend()))
        fail(EXIT_SDOCKER, "leave out -u", "can't become that user in the container: %m");
}
