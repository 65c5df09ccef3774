/* User namespaces: making one, and having a command appear in one as root or another of the image's users. */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/audit.h>
#include <limits.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pwd.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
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

enum { GROUPS = 256 };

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

/* Enters a new user namespace, in which we have these ids. */
static bool appear_as(uid_t uid, gid_t gid)
{
    char users[32], groups[32];
    snprintf(users, sizeof users, "%u %u 1", uid, getuid());
    snprintf(groups, sizeof groups, "%u %u 1", gid, getgid());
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

/* Finds the groups that /etc/group gives the user, with their own first. Returns how many there are. */
static int find_groups(struct ids ids, gid_t groups[GROUPS])
{
    int count = 0;
    groups[count++] = ids.gid;
    FILE *users = fopen("/etc/passwd", "re"), *file = fopen("/etc/group", "re");
    struct passwd *user = NULL;
    while (users && (user = fgetpwent(users)) && user->pw_uid != ids.uid)
        ;
    for (struct group *group; user && file && (group = fgetgrent(file));)
        for (char **member = group->gr_mem; *member; member++)
            if (count < GROUPS && group->gr_gid != ids.gid && !strcmp(*member, user->pw_name))
                groups[count++] = group->gr_gid;
    return count;
}

/* The caller's other groups have no ids in here, so a process has either all of those or the image's. */
static bool choose_groups(struct ids ids, bool is_sandbox)
{
    if (!ids.uid)
        return true;
    gid_t groups[GROUPS];
    int count = find_groups(ids, groups);
    /* Another user of the image's must not have root's group, which is the caller's. */
    if (ids.uid != getuid())
        return !setgroups(count, groups) || !setgroups(0, NULL);
    gid_t own;
    int own_count = getgroups(1, &own);
    bool loses_none = own_count == 0 || (own_count == 1 && own == getgid());
    /* A group that is beyond the range makes that call fail. */
    return count == 1 || !(is_sandbox || loses_none) || !setgroups(count, groups) || errno == EINVAL;
}

static _Noreturn void fail_to_become(void)
{
    fail(EXIT_SDOCKER, "choose another with -u", "can't become that user in the container: %m");
}

/* Returns whether there is a user namespace for the command, in which we then have every capability. */
static bool enter_namespaces(const struct disguise *disguise)
{
    /* In direct mode, no keeper has one ready. */
    if (disguise->makes_namespace && !appear_as(0, 0))
        fail(EXIT_SDOCKER, "this node allows users none; run as yourself with --writable",
             "can't make the user namespace that root inside needs: %m");
    for (int i = 0; i < disguise->count; i++)
        if (setns(disguise->namespaces[i], 0))
            fail_to_become();
    return disguise->count || disguise->makes_namespace;
}

void take_on_rights(const struct disguise *disguise, const struct confinement *confinement)
{
    struct ids ids = disguise->ids;
    bool is_disguised = enter_namespaces(disguise);
    bool is_only_user = is_disguised && !disguise->has_range && getuid() == 0;
    if (confinement->is_sandbox)
        sandbox_leave_keyring(confinement);
    if (confinement->is_sandbox && is_disguised)
        sandbox_limit_capabilities(confinement);
    /* Where setuid programs work, installing it takes a capability, which goes with the change of ids. */
    if (confinement->is_filtered)
        filter_install(confinement->may_mount, is_only_user);
    if (is_only_user && pretend())
        fail_to_become();
    if (disguise->has_range && (!choose_groups(ids, confinement->is_sandbox) || setresgid(ids.gid, ids.gid, ids.gid) ||
                                setresuid(ids.uid, ids.uid, ids.uid)))
        fail_to_become();
}

static bool is_number(const char *text)
{
    return *text && !text[strspn(text, "0123456789")];
}

/* These two leave `ids` alone for an unknown name, which the real program then refuses. */
static void find_user(const char *name, struct ids *ids)
{
    if (is_number(name))
        ids->uid = strtoul(name, NULL, 10);
    FILE *file = fopen("/etc/passwd", "re");
    for (struct passwd *user; file && (user = fgetpwent(file));) {
        if (is_number(name) ? user->pw_uid == ids->uid : !strcmp(user->pw_name, name)) {
            *ids = (struct ids){user->pw_uid, user->pw_gid};
            return;
        }
    }
}

static void find_group(const char *name, struct ids *ids)
{
    FILE *file = fopen("/etc/group", "re");
    for (struct group *group; file && (group = fgetgrent(file));) {
        if (!strcmp(group->gr_name, name)) {
            ids->gid = group->gr_gid;
            return;
        }
    }
    if (is_number(name))
        ids->gid = strtoul(name, NULL, 10);
}

/* Returns the value of the first of setpriv's options that has one of these names, or "". */
static const char *option(char **words, const char *name, const char *other_name)
{
    for (; *words && strcmp(*words, "--"); words++) {
        const char *word = *words, *end = strchrnul(word, '=');
        size_t size = end - word;
        bool is_first = size == strlen(name) && !strncmp(word, name, size);
        if (is_first || (size == strlen(other_name) && !strncmp(word, other_name, size)))
            return *end ? end + 1 : words[1] ? words[1] : "";
    }
    return "";
}

/* A program that is executed by another user than root has only the ambient ones. */
void pass_capabilities_on(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2] = {0};
    syscall(SYS_capget, &header, sets);
    for (int i = 0; i < 2; i++)
        sets[i].inheritable = sets[i].permitted;
    syscall(SYS_capset, &header, sets);
    for (int capability = 0; !prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, capability, 0, 0); capability++)
        ;
}

/*
 * What gosu, su-exec and setpriv are for a root who has no range. Their setuid would succeed unheard, and an entrypoint
 * that calls itself until it is no longer root would loop. So we first enter a namespace in which the one id that
 * there is has the wanted number, and leave the rest to the real program, which rootfs/fitting.py has kept for us.
 */
void run_stand_in(char **argv)
{
    /* Some images have gosu as a link to su-exec. */
    char own[PATH_MAX] = "", real[PATH_MAX];
    if (readlink("/proc/self/exe", own, sizeof own - 1) < 0)
        snprintf(own, sizeof own, "%s", argv[0]);
    snprintf(real, sizeof real, "/dev/.sdocker/generated/%.16s", basename(own));
    struct ids ids = {0, 0};
    bool sets_capabilities = false;
    if (!strcmp(basename(own), "setpriv")) {
        find_user(option(argv, "--reuid", "--euid"), &ids);
        ids.gid = 0;
        find_group(option(argv, "--regid", "--egid"), &ids);
        sets_capabilities = *option(argv, "--inh-caps", "--ambient-caps") || *option(argv, "--bounding-set", "--securebits");
    } else if (argv[1]) {
        char *group = strdup(argv[1]), *user = strsep(&group, ":");
        find_user(user, &ids);
        find_group(group ? group : "", &ids);
    }
    if (getuid() == 0 && (ids.uid || ids.gid)) {
        if (!appear_as(ids.uid, ids.gid))
            fail(EXIT_SDOCKER, "leave out -u, or ask the admins for a range of ids", "%s can't change users: %m", argv[0]);
        if (sets_capabilities)
            pass_capabilities_on();
    }
    execv(real, argv);
    fail(EXIT_NOT_EXECUTABLE, NULL, "can't execute the image's %s: %m", argv[0]);
}
