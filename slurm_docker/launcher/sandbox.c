/* What a sandbox's command gives up: capabilities, and its caller's keyring and descriptors. */
#include <errno.h>
#include <linux/keyctl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

void sandbox_take_order(struct confinement *confinement, const struct message *order)
{
    confinement->is_sandbox = true;
    confinement->capabilities = (uint64_t)order->capabilities[1] << 32 | order->capabilities[0];
}

/* Root gets the bounding set's capabilities from each program that it executes, and nobody can get any other. */
void sandbox_limit_capabilities(const struct confinement *confinement)
{
    for (int number = 0; number < 64 && prctl(PR_CAPBSET_READ, number) >= 0; number++)
        if (!(confinement->capabilities >> number & 1) && prctl(PR_CAPBSET_DROP, number, 0, 0, 0))
            fail(EXIT_SDOCKER, NULL, "can't give up capabilities: %m");
}

/*
 * The task's session keyring may hold Kerberos tickets. Our filter refuses every call on keys, and then the command gets
 * no new keyring: a user may have only 200 keys on a node. A filter that refuses this call refuses the command's too.
 */
void sandbox_leave_keyring(const struct confinement *confinement)
{
    if (confinement->is_filtered)
        return;
    if (syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, NULL) < 0 && errno != ENOSYS && errno != EPERM)
        fail(EXIT_SDOCKER, "leave out seccomp=unconfined, or wait for some containers to end",
             "can't give the command a keyring of its own: %m");
}

/* A rank keeps its socket to Slurm's PMI server. */
bool sandbox_keeps(int fd, const struct spec *spec)
{
    for (char **variable = spec->envp; *variable; variable++)
        if (!strncmp(*variable, "PMI_FD=", 7) && atoi(*variable + 7) == fd)
            return true;
    return fd <= STDERR_FILENO;
}
