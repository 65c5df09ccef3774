/* The task of a step that keeps the job's end waiting for its keeper. keeper/services.py says why. */
#include <stdio.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

void run_relay(pid_t pid)
{
    int signals = block_signals(), keeper = syscall(SYS_pidfd_open, pid, 0);
    if (keeper < 0)
        fail(EXIT_SDOCKER, NULL, "can't find the job's keeper: %m");
    dprintf(STDOUT_FILENO, "%d\n", getpid());
    for (;;) {
        struct pollfd watched[] = {{keeper, POLLIN, 0}, {signals, POLLIN, 0}};
        poll(watched, 2, -1);
        if (watched[0].revents)
            _exit(0);
        struct signalfd_siginfo info;
        while (read(signals, &info, sizeof info) == sizeof info)
            if (info.ssi_signo == SIGCONT || info.ssi_signo == SIGTERM)
                syscall(SYS_pidfd_send_signal, keeper, info.ssi_signo, NULL, 0);
    }
}
