/* The container's first process. It lives while the launcher may still send tasks, or a task runs. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

enum { MAX_TASKS = 4096 };

static struct {
    pid_t pid;
    enum role role;
} monitors[MAX_TASKS];
static int running, guests, first_failure;
static int launcher, exec_socket = -1, signals, lifeline[2];
static bool lingers, has_had_task;
static struct heritage heritage;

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

static void reap(void)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        for (int i = 0; i < running; i++) {
            if (monitors[i].pid != pid)
                continue;
            if (!first_failure && monitors[i].role == ROLE_MAIN)
                first_failure = shell_status(status);
            guests -= monitors[i].role == ROLE_GUEST;
            monitors[i] = monitors[--running];
        }
    }
}

/* Consumes `client`. */
static void add_task(const struct message *message, int client)
{
    pid_t pid = client >= 0 && running < MAX_TASKS ? fork() : -1;
    if (pid == 0) {
        /* With the exec socket or the launcher's socket, the user could get tasks that nobody moves into the job. */
        close(launcher);
        close(exec_socket);
        close(signals);
        close(lifeline[1]);
        lower_limits(message->hard_limits);
        heritage.role = message->value;
        send_word(client, MSG_HELD, 0, -1);
        run_monitor(client, &heritage);
    }
    if (pid > 0) {
        has_had_task = true;
        monitors[running].pid = pid;
        monitors[running++].role = message->value;
        guests += message->value == ROLE_GUEST;
    }
    close(client);
}

static void obey(const struct message *message, int fd)
{
    if (message->kind == MSG_PROBE)
        send_probed_files();
    else if (message->kind == MSG_EXEC_SOCKET)
        exec_socket = fd;
    else if (message->kind == MSG_LINGER)
        lingers = message->value;
    else if (message->kind == MSG_TASK)
        add_task(message, fd);
    else if (message->kind == MSG_IDENTITY)
        send_word(launcher, MSG_IDENTITY, take_identity(message->ids, fd), -1);
    else if (message->kind == MSG_USERS)
        send_word(launcher, MSG_USERS, root_share(&heritage, fd, message->value), -1);
    else if (message->kind == MSG_WATCH)
        epoll_ctl(heritage.servers, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});
}

static void read_launcher(void)
{
    struct message message;
    int fd;
    if (receive_message(launcher, &message, &fd)) {
        obey(&message, fd);
    } else {
        close(launcher);
        launcher = -1;
    }
}

/* Only root can reach the exec socket, and it sends its message at once. */
static void answer_exec_socket(void)
{
    struct message message;
    int visitor = accept4(exec_socket, NULL, NULL, SOCK_CLOEXEC), fd;
    bool asked = receive_message(visitor, &message, &fd);
    close(visitor);
    if (asked)
        obey(&message, fd);
}

/* sdockerd queues its signals, so root's plain SIGTERM is Docker's. The monitors get it the other way round. */
static void pass_on(const struct signalfd_siginfo *info)
{
    bool docker_stops = info->ssi_signo == SIGTERM && info->ssi_code == SI_USER && info->ssi_uid == 0;
    /* A blank sandbox must not keep Docker waiting. */
    if (docker_stops && !has_had_task)
        _exit(0);
    for (int i = 0; i < running; i++) {
        if (docker_stops)
            sigqueue(monitors[i].pid, SIGTERM, (union sigval){0});
        else if (monitors[i].role == ROLE_MAIN)
            kill(monitors[i].pid, info->ssi_signo);
    }
}

static void read_signals(void)
{
    struct signalfd_siginfo info;
    while (read(signals, &info, sizeof info) == sizeof info) {
        if (info.ssi_signo == SIGCHLD)
            reap();
        else
            pass_on(&info);
    }
}

void run_holder(void)
{
    poll(&(struct pollfd){block_signals(), POLLIN, 0}, 1, -1);
    _exit(0);
}

void run_supervisor(const char *path)
{
    /* The user must not take over a process that is outside the job's cgroups. */
    prctl(PR_SET_DUMPABLE, 0);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    signals = block_signals();
    copy_loader_cache();
    launcher = call_launcher(path);
    bool failed = pipe2(lifeline, O_CLOEXEC) || (heritage.servers = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
                  (heritage.variables = memfd_create("sdocker-variables", MFD_CLOEXEC)) < 0;
    for (int i = 0; i < NAMESPACES; i++)
        failed = failed || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, heritage.mailboxes[i]);
    if (failed)
        fail(EXIT_SDOCKER, NULL, "can't make a pipe: %m");
    heritage.lifeline = lifeline[0];

    while (launcher >= 0 || running > guests || lingers) {
        struct pollfd watched[] = {{launcher, POLLIN, 0}, {exec_socket, POLLIN, 0}, {signals, POLLIN, 0}};
        poll(watched, 3, -1);
        read_signals();
        if (watched[0].revents)
            read_launcher();
        if (watched[1].revents)
            answer_exec_socket();
    }
    end_descendants();
    _exit(first_failure);
}
