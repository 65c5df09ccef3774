/* A seccomp filter that allows what Docker's default does, and the calls for NUMA and for another rank's memory. */
#include <errno.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

#if defined(__x86_64__) || defined(__aarch64__)
#ifdef __x86_64__
#define ARCHITECTURE AUDIT_ARCH_X86_64
#else
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#endif

/* Since Linux 5.1 a new call has one number on all processors. With these, the age of the headers doesn't matter. */
enum {
    PIDFD_SEND_SIGNAL = 424, OPEN_TREE = 428, MOVE_MOUNT, FSOPEN, FSCONFIG, FSMOUNT, FSPICK,
    PIDFD_OPEN, CLONE3, CLOSE_RANGE, OPENAT2, PIDFD_GETFD, FACCESSAT2, PROCESS_MADVISE, EPOLL_PWAIT2, MOUNT_SETATTR,
    LANDLOCK_CREATE_RULESET = 444, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF, MEMFD_SECRET,
    PROCESS_MRELEASE, FUTEX_WAITV, SET_MEMPOLICY_HOME_NODE, CACHESTAT, FCHMODAT2, MAP_SHADOW_STACK, FUTEX_WAKE,
    FUTEX_WAIT, FUTEX_REQUEUE, STATMOUNT, LISTMOUNT, MSEAL = 462, SETXATTRAT, GETXATTRAT, LISTXATTRAT, REMOVEXATTRAT,
    NEWEST = REMOVEXATTRAT,
};

static const unsigned short allowed[] = {
    /* descriptors */
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_preadv2,
    SYS_pwritev2, SYS_lseek, SYS_ioctl, SYS_fcntl, SYS_flock, SYS_close, CLOSE_RANGE, SYS_dup, SYS_dup3, SYS_pipe2,
    SYS_sendfile, SYS_splice, SYS_tee, SYS_vmsplice, SYS_copy_file_range, SYS_readahead, SYS_fadvise64, CACHESTAT,
    SYS_io_setup, SYS_io_destroy, SYS_io_submit, SYS_io_cancel, SYS_io_getevents, SYS_io_pgetevents,
    /* files */
    SYS_openat, OPENAT2, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs, STATMOUNT, LISTMOUNT,
    SYS_faccessat, FACCESSAT2, SYS_getdents64, SYS_getcwd, SYS_chdir, SYS_fchdir, SYS_chroot, SYS_umask, SYS_mkdirat,
    SYS_mknodat, SYS_linkat, SYS_symlinkat, SYS_readlinkat, SYS_unlinkat, SYS_renameat, SYS_renameat2, SYS_fchmod,
    SYS_fchmodat, FCHMODAT2, SYS_fchown, SYS_fchownat, SYS_utimensat, SYS_truncate, SYS_ftruncate, SYS_fallocate,
    SYS_sync, SYS_syncfs, SYS_fsync, SYS_fdatasync, SYS_sync_file_range, SYS_name_to_handle_at,
    SYS_getxattr, SYS_lgetxattr, SYS_fgetxattr, GETXATTRAT, SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SETXATTRAT,
    SYS_listxattr, SYS_llistxattr, SYS_flistxattr, LISTXATTRAT, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr,
    REMOVEXATTRAT,
    /* waiting */
    SYS_futex, FUTEX_WAITV, FUTEX_WAKE, FUTEX_WAIT, FUTEX_REQUEUE, SYS_get_robust_list, SYS_set_robust_list, SYS_ppoll,
    SYS_pselect6, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, EPOLL_PWAIT2, SYS_eventfd2, SYS_inotify_init1,
    SYS_inotify_add_watch, SYS_inotify_rm_watch, SYS_fanotify_mark,
    /* memory */
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_msync, SYS_mincore, SYS_mlock, SYS_mlock2,
    SYS_munlock, SYS_mlockall, SYS_munlockall, SYS_remap_file_pages, SYS_membarrier, SYS_memfd_create, MEMFD_SECRET,
    SYS_pkey_alloc, SYS_pkey_free, SYS_pkey_mprotect, MAP_SHADOW_STACK, MSEAL,
    /* processes */
    SYS_execve, SYS_execveat, SYS_exit, SYS_exit_group, SYS_wait4, SYS_waitid, SYS_getpid, SYS_getppid, SYS_gettid,
    SYS_set_tid_address, SYS_getpgid, SYS_setpgid, SYS_getsid, SYS_setsid, SYS_prctl, SYS_rseq, SYS_getrlimit,
    SYS_setrlimit, SYS_prlimit64, SYS_getrusage, SYS_times, PIDFD_OPEN, PROCESS_MRELEASE, SYS_ptrace,
    SYS_process_vm_readv, SYS_process_vm_writev, SYS_uname, SYS_sysinfo, SYS_getrandom,
    /* scheduling */
    SYS_sched_yield, SYS_getcpu, SYS_getpriority, SYS_setpriority, SYS_ioprio_get, SYS_ioprio_set,
    SYS_sched_getaffinity, SYS_sched_setaffinity, SYS_sched_getattr, SYS_sched_setattr, SYS_sched_getparam,
    SYS_sched_setparam, SYS_sched_getscheduler, SYS_sched_setscheduler, SYS_sched_get_priority_min,
    SYS_sched_get_priority_max, SYS_sched_rr_get_interval,
    /* identity, and giving up rights */
    SYS_getuid, SYS_geteuid, SYS_getresuid, SYS_getgid, SYS_getegid, SYS_getresgid, SYS_getgroups, SYS_setuid,
    SYS_setreuid, SYS_setresuid, SYS_setfsuid, SYS_setgid, SYS_setregid, SYS_setresgid, SYS_setfsgid, SYS_setgroups,
    SYS_capget, SYS_capset, SYS_seccomp, LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF,
    /* signals */
    SYS_kill, SYS_tkill, SYS_tgkill, PIDFD_SEND_SIGNAL, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn,
    SYS_rt_sigpending, SYS_rt_sigsuspend, SYS_rt_sigtimedwait, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo,
    SYS_sigaltstack, SYS_signalfd4, SYS_restart_syscall,
    /* time */
    SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday, SYS_adjtimex, SYS_clock_adjtime, SYS_nanosleep,
    SYS_clock_nanosleep, SYS_getitimer, SYS_setitimer, SYS_timer_create, SYS_timer_delete, SYS_timer_gettime,
    SYS_timer_settime, SYS_timer_getoverrun, SYS_timerfd_create, SYS_timerfd_gettime, SYS_timerfd_settime,
    /* sockets */
    SYS_socketpair, SYS_bind, SYS_listen, SYS_accept, SYS_accept4, SYS_connect, SYS_shutdown, SYS_sendto, SYS_sendmsg,
    SYS_sendmmsg, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_getsockname, SYS_getpeername, SYS_getsockopt,
    SYS_setsockopt,
    /* IPC */
    SYS_shmget, SYS_shmat, SYS_shmdt, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl, SYS_msgget,
    SYS_msgsnd, SYS_msgrcv, SYS_msgctl, SYS_mq_open, SYS_mq_unlink, SYS_mq_timedsend, SYS_mq_timedreceive,
    SYS_mq_notify, SYS_mq_getsetattr,
    /* Docker wants SYS_NICE or SYS_PTRACE for these, though the kernel allows them on one's own processes. */
    SYS_get_mempolicy, SYS_set_mempolicy, SYS_mbind, SET_MEMPOLICY_HOME_NODE, SYS_kcmp, PIDFD_GETFD, PROCESS_MADVISE,
#ifdef __x86_64__
    /* the older forms of the above, which ARM never had */
    SYS_open, SYS_creat, SYS_stat, SYS_lstat, SYS_access, SYS_getdents, SYS_mkdir, SYS_rmdir, SYS_mknod, SYS_link,
    SYS_symlink, SYS_readlink, SYS_unlink, SYS_rename, SYS_chmod, SYS_chown, SYS_lchown, SYS_utime, SYS_utimes,
    SYS_futimesat, SYS_dup2, SYS_pipe, SYS_poll, SYS_select, SYS_epoll_create, SYS_epoll_wait, SYS_eventfd,
    SYS_inotify_init, SYS_signalfd, SYS_fork, SYS_vfork, SYS_getpgrp, SYS_pause, SYS_alarm, SYS_time,
    /* the processor's own */
    SYS_arch_prctl, SYS_modify_ldt, SYS_get_thread_area, SYS_set_thread_area,
#endif
};

/* Those of the calls that Docker allows with SYS_ADMIN which can do something in a user namespace. */
static const unsigned short for_admins[] = {
    SYS_clone, CLONE3, SYS_unshare, SYS_setns, SYS_sethostname, SYS_setdomainname, SYS_mount, SYS_umount2,
    OPEN_TREE, MOVE_MOUNT, FSOPEN, FSCONFIG, FSMOUNT, FSPICK, MOUNT_SETATTR,
};

#define NAMESPACES \
    (CLONE_NEWNS | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWCGROUP)
#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define RETURN(verdict) BPF_STMT(BPF_RET | BPF_K, verdict)
#define IF(test, value, verdict) BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, 1), RETURN(verdict)
/* Skips the next `count` instructions, unless that value is loaded. An IF has two. */
#define ONLY(value, count) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, count)
#define ALLOW SECCOMP_RET_ALLOW
#define REFUSE (SECCOMP_RET_ERRNO | EPERM)
/* With this answer a libc falls back on an older call. */
#define UNKNOWN (SECCOMP_RET_ERRNO | ENOSYS)

static const struct sock_filter first_rules[] = {
    /* In a 32-bit program the numbers mean other calls. Those of x32 are above NEWEST. */
    LOAD(arch), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ARCHITECTURE, 1, 0), RETURN(SECCOMP_RET_KILL_PROCESS),
    LOAD(nr), IF(BPF_JGT, NEWEST, UNKNOWN),
};

/* users.c stands in for gosu with a user namespace. All that its capabilities could do stays refused. */
static const struct sock_filter rules_for_stand_ins[] = {
    ONLY(SYS_unshare, 4), LOAD(args[0]), IF(BPF_JEQ, CLONE_NEWUSER, ALLOW), RETURN(REFUSE),
};

/* Of an argument these read the lower half, which is all that the kernel uses in these calls. */
static const struct sock_filter rules[] = {
    /* Its flags are behind a pointer, where no filter can read them. */
    IF(BPF_JEQ, CLONE3, UNKNOWN),
    ONLY(SYS_clone, 4), LOAD(args[0]), IF(BPF_JSET, NAMESPACES, REFUSE), RETURN(ALLOW),
    ONLY(SYS_socket, 6), LOAD(args[0]), IF(BPF_JEQ, AF_ALG, REFUSE), IF(BPF_JEQ, AF_VSOCK, REFUSE), RETURN(ALLOW),
    /* A query, or any mix of PER_LINUX32 and UNAME26. */
    ONLY(SYS_personality, 6), LOAD(args[0]), IF(BPF_JEQ, 0xffffffff, ALLOW), IF(BPF_JSET, ~0x20008u, REFUSE),
    RETURN(ALLOW),
};

#define COUNT(array) (sizeof array / sizeof *array)

static void add_rules(struct sock_fprog *program, const struct sock_filter *more, size_t count)
{
    memcpy(program->filter + program->len, more, count * sizeof *more);
    program->len += count;
}

static void allow(struct sock_fprog *program, const unsigned short *calls, size_t count)
{
    for (size_t i = 0; i < count; i++)
        add_rules(program, (struct sock_filter[]){IF(BPF_JEQ, calls[i], ALLOW)}, 2);
}

void filter_install(bool may_mount, bool has_stand_ins)
{
    struct sock_filter filter[BPF_MAXINSNS];
    struct sock_fprog program = {0, filter};
    add_rules(&program, first_rules, COUNT(first_rules));
    if (may_mount)
        allow(&program, for_admins, COUNT(for_admins));
    if (has_stand_ins)
        add_rules(&program, rules_for_stand_ins, COUNT(rules_for_stand_ins));
    add_rules(&program, rules, COUNT(rules));
    allow(&program, allowed, COUNT(allowed));
    add_rules(&program, (struct sock_filter[]){RETURN(REFUSE)}, 1);
    /* Without the flag, kernels before 5.16 slow a filtered process down with defences against Spectre. */
    if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &program))
        fail(EXIT_SDOCKER, "tell the admins", "can't install the filter of system calls: %m");
}
#else
void filter_install(bool may_mount __attribute__((unused)), bool has_stand_ins __attribute__((unused)))
{
    fail(EXIT_SDOCKER, "add --security-opt seccomp=unconfined; for an admin: set privileges.filter to \"none\"",
         "sdocker has no filter for this processor");
}
#endif
