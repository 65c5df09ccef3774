/* In direct mode, the container's first process. It forks one monitor, and ends with that. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

static pid_t monitor;
static int launcher, signals, lifeline[2];

static int call_launcher(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    int failed = connect(fd, (struct sockaddr *)&address, sizeof address);
    /* In direct mode the launcher may have been killed, and nobody else would remove this. */
    unlink(path);
    if (failed)
        fail(EXIT_SDOCKER, NULL, "the process that started this container is gone");
    return fd;
}

static void lower_limits(const uint64_t hard[LIMITS])
{
    for (int i = 0; i < LIMITS; i++) {
        struct rlimit limit;
        getrlimit(i, &limit);
        if (hard[i] < limit.rlim_max)
            limit.rlim_max = hard[i];
        limit.rlim_cur = limit.rlim_max;
        if (setrlimit(i, &limit))
            _exit(EXIT_SDOCKER);
    }
}

static void send_probed_files(void)
{
    const char *paths[] = {"/etc/passwd", "/etc/group", "/etc/ld.so.cache", "/usr/local/cuda/compat"};
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++) {
        int fd = open(paths[i], O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
        send_word(launcher, MSG_PROBE,  i, fd);
        close(fd);
    }
}

/* For direct mode: in a writable image, a mount over the cache would make ldconfig fail. */
static void copy_loader_cache(void)
{
    int ours = open("/dev/.sdocker/ld.so.cache", O_RDONLY | O_CLOEXEC);
    if (ours < 0)
        return;
    unlink("/etc/ld.so.cache");
    int copy = open("/etc/ld.so.cache", O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    while (sendfile(copy, ours, NULL, 1 << 20) > 0)
        ;
    close(copy);
    close(ours);
}

/* Consumes `client`. */
static void start_monitor(const struct message *message, int client)
{
    if ((monitor = fork()) < 0)
        _exit(EXIT_SDOCKER);
    if (monitor == 0) {
        close(launcher);
        close(signals);
        /* `docker kill` reaches only us, so the monitor learns of it from this pipe. */
        close(lifeline[1]);
        lower_limits(message->hard_limits);
        send_word(client, MSG_HELD, 0, -1);
        run_monitor(&(struct orders){.master = MASTER_SUPERVISOR, .client = client, .line = lifeline[0]});
    }
    close(client);
}

static void read_signals(void)
{
    struct signalfd_siginfo info;
    while (read(signals, &info, sizeof info) == sizeof info) {
        /* By the queued form the monitor knows that Docker is stopping the container. */
        if (info.ssi_signo == SIGTERM && info.ssi_code == SI_USER && info.ssi_uid == 0)
            sigqueue(monitor, SIGTERM, (union sigval){0});
        else if (info.ssi_signo != SIGCHLD)
            kill(monitor, info.ssi_signo);
    }
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (pid == monitor) {
            end_descendants();
            _exit(shell_status(status));
        }
    }
}

void run_supervisor(const char *path)
{
    prctl(PR_SET_DUMPABLE, 0);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    signals = block_signals();
    copy_loader_cache();
    launcher = call_launcher(path);
    if (pipe2(lifeline, O_CLOEXEC))
        fail(EXIT_SDOCKER, NULL, "can't make a pipe: %m");
    while (!monitor) {
        struct message message;
        int fd;
        if (!receive_message(launcher, &message, &fd))
            _exit(0);
        if (message.kind == MSG_PROBE)
            send_probed_files();
        if (message.kind == MSG_TASK && fd >= 0)
            start_monitor(&message, fd);
    }
    while (poll(&(struct pollfd){signals, POLLIN, 0}, 1, -1) >= 0 || errno == EINTR)
        read_signals();
    _exit(EXIT_SDOCKER);
}
