/* With --log-driver, copies the command's output to the monitor's own stdout and stderr, which are logged. */
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

static pid_t copiers[STDERR_FILENO + 1];

int log_open(int monitor, int stream)
{
    struct message reply;
    int log;
    if (!send_word(monitor, MSG_LOG, stream, -1) || !receive_message(monitor, &reply, &log) || log < 0)
        fail(EXIT_SDOCKER, NULL, "the container ended before its command started");
    return log;
}

/* Returns what the command writes to in place of `stream`. A process of its own, so that a slow reader holds up no
 * signal. */
int log_tee(int stream, int log)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) || (copiers[stream] = fork()) < 0)
        fail(EXIT_SDOCKER, "leave out --log-driver", "can't copy the output to the log: %m");
    if (copiers[stream]) {
        close(ends[0]);
        close(log);
        return ends[1];
    }
    /* Above all, it must not keep the monitor's socket open after the client has died. */
    if (dup2(stream, STDOUT_FILENO) < 0 || dup2(ends[0], STDIN_FILENO) < 0 || dup2(log, STDERR_FILENO) < 0 ||
        syscall(SYS_close_range, 3, ~0u, 0))
        _exit(EXIT_SDOCKER);
    char data[65536];
    for (ssize_t size; (size = read(STDIN_FILENO, data, sizeof data)) > 0 && write_all(STDOUT_FILENO, data, size);)
        write_all(STDERR_FILENO, data, size);
    _exit(0);
}

void log_drain(void)
{
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++)
        if (copiers[stream])
            waitpid(copiers[stream], NULL, 0);
}
