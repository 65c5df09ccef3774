/* Prints the system calls that the process's seccomp filters let through. None of them is carried out: a filter of
 * our own hands each one that the others allow to a child, which answers EDOM. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MARK = 0x5d0c4e7 };

static int passes(long call, long argument)
{
    int has_passed = syscall(call, argument, 0L, 0L, 0L, 0L, (long)MARK) < 0 && errno == EDOM;
    /* The mark would stay in its register, and catch the next call. */
    syscall(SYS_getpid, 0L, 0L, 0L, 0L, 0L, 0L);
    return has_passed;
}

int main(void)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[5])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MARK, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    struct sock_fprog program = {4, filter};
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program);
    pid_t child = listener < 0 ? -1 : fork();
    if (child < 0)
        return 1;
    while (child == 0) {
        struct seccomp_notif call = {0};
        if (!ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call))
            ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &(struct seccomp_notif_resp){.id = call.id, .error = -EDOM});
    }
    /* From 335 on x86-64 has calls for the kernel's own probes, which pass by every filter. */
    for (int call = 0; call < 480; call = call == 334 ? 424 : call + 1)
        if (passes(call, 0))
            printf("call %d\n", call);
    for (int family = 1; family < 46; family++)
        if (passes(SYS_socket, family))
            printf("socket %d\n", family);
    for (int bit = 0; bit < 32; bit++) {
        if (passes(SYS_clone, 1L << bit))
            printf("clone %d\n", bit);
        if (passes(SYS_personality, 1L << bit))
            printf("personality %d\n", bit);
    }
#ifdef __x86_64__
    if (passes(__X32_SYSCALL_BIT | SYS_getpid, 0))
        puts("x32 0");
#endif
    return kill(child, SIGKILL);
}
