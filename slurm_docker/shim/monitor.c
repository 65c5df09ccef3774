/* One task's parent: starts its command, passes on signals, and ends all of it if the client vanishes. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

static int client, lifeline, signals, start_failure = -1;
static struct disguise disguise = {.namespaces = {-1, -1, -1}};
static struct heritage heritage;
static int detach_flags, memory_limit;
static bool detached;
static pid_t supervisor, command;
static int *passed;
static size_t passed_count;
/* Signals that Slurm sent to every process of the step, this one and the command included. */
static unsigned seen[NSIG];

static void tell_if_files_are_lost(void)
{
    if (poll(&(struct pollfd){heritage.servers, POLLIN, 0}, 1, 0) <= 0)
        return;
    if (detached)
        dprintf(STDERR_FILENO, FILES_LOST);
    else
        send_word(client, MSG_FILES_LOST, 0, -1);
}

static _Noreturn void finish(int wait_status)
{
    if (wait_status)
        tell_if_files_are_lost();
    /* As with `docker exec`, what a guest leaves in the background goes on, until its step or the container ends. */
    if (heritage.role != ROLE_GUEST || wait_status == SIGKILL)
        end_descendants();
    while (detach_relay())
        ;
    send_word(client, MSG_EXITED, wait_status, -1);
    _exit(shell_status(wait_status));
}

static _Noreturn void give_up(void)
{
    finish(W_EXITCODE(EXIT_SDOCKER, 0));
}

/* Gives a descriptor the number that it has in the client, moving our own out of its way. */
static void place(int fd, int number)
{
    int *own[] = {&client, &lifeline, &signals, &heritage.servers,
                  &disguise.namespaces[USERS], &disguise.namespaces[MOUNTS], &disguise.namespaces[HOSTNAME]};
    for (size_t i = 0; i < sizeof own / sizeof *own; i++)
        if (*own[i] == number && (*own[i] = fcntl(number, F_DUPFD_CLOEXEC, 3)) < 0)
            give_up();
    if (fd == number ? fcntl(fd, F_SETFD, 0) : dup2(fd, number) < 0 || close(fd))
        give_up();
    if (!(passed = realloc(passed, (passed_count + 1) * sizeof *passed)))
        give_up();
    passed[passed_count++] = number;
}

static void start(const struct message *message, int spec_fd)
{
    struct spec spec;
    if (!read_spec(spec_fd, &spec))
        give_up();
    close(spec_fd);
    int streams[3] = {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO};
    if (detached) {
        complaints = start_failure;
        detach_stdio(detach_flags, streams);
    }
    if ((command = fork()) < 0)
        fail(EXIT_SDOCKER, NULL, "can't start the command: %m");
    if (command == 0) {
        if (disguise.namespaces[USERS] >= 0)
            root_enter(&disguise);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        /* Its files in /proc are root's until then. */
        prctl(PR_SET_DUMPABLE, 1);
        for (int fd = 0; detached && fd < 3; fd++)
            dup2(streams[fd], fd);
        if (!(message->value & START_TERMINAL) && detach_terminal() < 0)
            setpgid(0, 0);
        else if (setsid() < 0 || ioctl(STDIN_FILENO, TIOCSCTTY, 0))
            fail(EXIT_SDOCKER, NULL, "can't give the command its terminal: %m");
        restore_state(&message->state);
        exec_command(&spec);
    }
    complaints = STDERR_FILENO;
    close(start_failure);
    /* Whoever reads the command's output must see it end when the command closes it. */
    while (passed_count)
        close(passed[--passed_count]);
}

static void deliver(int number, bool to_group)
{
    /* The group exists only once the command has got that far. */
    if (command && (!to_group || kill(-command, number)))
        kill(command, number);
}

static void obey_supervisor(const struct signalfd_siginfo *info)
{
    if (info->ssi_code == SI_QUEUE && detached)
        dprintf(STDERR_FILENO, DOCKER_STOPS);
    else if (info->ssi_code == SI_QUEUE)
        send_word(client, MSG_DOCKER_STOPS, 0, -1);
    if (heritage.role == ROLE_MAIN)
        deliver(info->ssi_signo, false);
}

static void read_signals(void)
{
    struct signalfd_siginfo info;
    while (read(signals, &info, sizeof info) == sizeof info) {
        if (info.ssi_signo == SIGCHLD)
            continue;
        if ((pid_t)info.ssi_pid == supervisor)
            obey_supervisor(&info);
        else if (info.ssi_uid == 0)
            seen[info.ssi_signo]++;
    }
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;) {
        if (pid == command && WIFSTOPPED(status))
            send_word(client, MSG_STOPPED, 0, -1);
        else if (pid == command)
            finish(status);
    }
}

/* Slurm signals one process after another, so our copy may come a moment after the client's. */
static bool slurm_delivered(int number)
{
    read_signals();
    while (!seen[number] && poll(&(struct pollfd){signals, POLLIN, 0}, 1, 1000) > 0)
        read_signals();
    return seen[number] && seen[number]--;
}

/* Outside, the command is srun, which needs a moment to cancel its step. */
static _Noreturn void abandon(void)
{
    if (lifeline < 0 && command) {
        deliver(SIGTERM, false);
        while (poll(&(struct pollfd){signals, POLLIN, 0}, 1, 10000) > 0)
            read_signals();
    }
    finish(SIGKILL);
}

/* The requests that come before the command's descriptors, which may take the numbers of those used here. */
static bool prepare(const struct message *message, int fd)
{
    if (message->kind == MSG_VARIABLES && fd < 0) {
        send_word(client, MSG_VARIABLES, 0, heritage.variables);
    } else if (message->kind == MSG_PORT && fd >= 0) {
        port_serve(fd, message->value);
    } else if (message->kind == MSG_MEMORY && fd < 0 && message->value > 0) {
        memory_limit = message->value;
    } else if (message->kind == MSG_ROOT && fd < 0) {
        send_word(client, MSG_ROOT, root_find(&heritage, &disguise), -1);
    } else if (message->kind == MSG_BECOME && fd < 0) {
        disguise.changes_ids = true;
        disguise.ids = message->ids;
    } else if (message->kind == MSG_DETACH && fd >= 0) {
        detached = true;
        detach_flags = message->value;
        start_failure = fd;
    } else {
        return false;
    }
    return true;
}

static void read_client(void)
{
    struct message message;
    int fd;
    if (!receive_message(client, &message, &fd)) {
        if (!detached || !command)
            abandon();
        close(client);
        client = -1;
        return;
    }
    int number = message.value & SIGNAL_NUMBER;
    if (message.kind == MSG_SIGNAL && fd < 0 && number < NSIG) {
        if (!(message.value & SIGNAL_UNLESS_SEEN) || !slurm_delivered(number))
            deliver(number, message.value & SIGNAL_GROUP);
    } else if (message.kind == MSG_PTY && fd < 0 && !command) {
        int master = open("/dev/ptmx", O_RDWR | O_NOCTTY | O_CLOEXEC);
        send_word(client, MSG_PTY, errno, master);
        close(master);
    } else if (message.kind == MSG_LOG && fd < 0 && !command && !passed_count) {
        send_word(client, MSG_LOG, 0, message.value == STDOUT_FILENO ? STDOUT_FILENO : STDERR_FILENO);
    } else if (message.kind == MSG_FD && fd >= 0 && !command) {
        place(fd, message.value);
    } else if (message.kind == MSG_START && fd >= 0 && !command) {
        start(&message, fd);
    } else if (command || passed_count || !prepare(&message, fd)) {
        give_up();
    }
}

/* Returns the milliseconds until it should be called again, or -1. */
static int watch_memory(void)
{
    if (!memory_limit || !command)
        return -1;
    int pause = memory_check((uint64_t)memory_limit << 20);
    if (pause)
        return pause;
    if (detached)
        dprintf(STDERR_FILENO, TOO_LARGE, memory_limit);
    else
        send_word(client, MSG_TOO_LARGE, memory_limit, -1);
    finish(SIGKILL);
}

void run_monitor(int client_fd, const struct heritage *from_supervisor)
{
    client = client_fd;
    heritage = *from_supervisor;
    lifeline = heritage.lifeline;
    signals = block_signals();
    supervisor = lifeline < 0 ? -1 : getppid();
    fcntl(client, F_SETFD, FD_CLOEXEC);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    for (;;) {
        struct pollfd watched[] = {{client, POLLIN, 0}, {lifeline, POLLIN, 0}, {signals, POLLIN, 0},
                                   {detach_terminal(), POLLIN, 0}, {command ? heritage.servers : -1, POLLIN, 0}};
        poll(watched, 5, watch_memory());
        if (watched[3].revents)
            detach_relay();
        read_signals();
        if (watched[1].revents || watched[4].revents)
            finish(SIGKILL);
        if (watched[0].revents)
            read_client();
    }
}
