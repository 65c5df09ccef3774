/* User namespaces: making one, and having a command appear in one as root or another of the image's users. */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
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

/* Where AppArmor limits user namespaces, a profile can allow them to this program, and can't to a Python script.
 * So this one makes them all. The caller writes the maps and opens the namespace, and then closes our stdin. */
void run_namespace(int parent)
{
    char byte;
    if ((parent >= 0 && setns(parent, CLONE_NEWUSER)) || unshare(CLONE_NEWUSER))
        _exit(errno);
    _exit(write(STDOUT_FILENO, "", 1) != 1 || read(STDIN_FILENO, &byte, 1) < 0);
}

static bool set(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    return fd >= 0 && write_all(fd, text, strlen(text)) && !close(fd);
}

/* For direct mode, where no keeper has one ready. */
static bool become_root_of_own_namespace(void)
{
    char users[32], groups[32];
    snprintf(users, sizeof users, "0 %u 1", getuid());
    snprintf(groups, sizeof groups, "0 %u 1", getgid());
    /* Its files in /proc are root's until then. */
    prctl(PR_SET_DUMPABLE, 1);
    return !unshare(CLONE_NEWUSER) && set("/proc/self/setgroups", "deny") && set("/proc/self/uid_map", users) &&
           set("/proc/self/gid_map", groups);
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

void disguise_put_on(const struct disguise *disguise)
{
    if (disguise->makes_namespace && !become_root_of_own_namespace())
        fail(EXIT_SDOCKER, "this node allows users none; run as yourself with --writable",
             "can't make the user namespace that root inside needs: %m");
    bool failed = false;
    for (int i = 0; i < disguise->count; i++)
        failed = failed || setns(disguise->namespaces[i], 0);
    struct ids ids = disguise->ids;
    /* Another user of the image's must not have root's group, which is the caller's. */
    if (disguise->has_range && ids.uid && ids.uid != getuid())
        failed = failed || setgroups(0, NULL);
    if (disguise->has_range)
        failed = failed || setresgid(ids.gid, ids.gid, ids.gid) || setresuid(ids.uid, ids.uid, ids.uid);
    if (failed || (!disguise->has_range && getuid() == 0 && pretend()))
        fail(EXIT_SDOCKER, "leave out -u", "can't become that user in the container: %m");
}
