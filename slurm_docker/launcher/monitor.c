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

/* `line` leads to the master, and closes when that dies. */
static int client, line, signals, start_failure = -1;
static enum master master;
static struct disguise disguise;
static struct confinement confinement;
static int detach_flags;
static bool detached, is_guest;
static pid_t supervisor, command;
static int *passed;
static size_t passed_count;
/* Signals that Slurm sent to every process of the step, this one and the command included. */
static unsigned seen[NSIG];

static _Noreturn void finish(int wait_status)
{
    /* As with `docker exec`, what a guest leaves in the background goes on, until its step or the container ends. */
    if (!is_guest || wait_status == SIGKILL)
        end_descendants();
    terminal_close();
    if (master == MASTER_KEEPER)
        send_word(line, MSG_EXITED, wait_status, -1);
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
    int *own[] = {&client, &line, &signals, disguise.namespaces, disguise.namespaces + 1, disguise.namespaces + 2};
    for (int i = 0; i < 3 + disguise.count; i++)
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
    if (detached)
        complaints = start_failure;
    int terminal = detach_flags & DETACH_TERMINAL ? terminal_open_detached(detach_flags & DETACH_RETURNS) : -1;
    if ((command = fork()) < 0)
        fail(EXIT_SDOCKER, NULL, "can't start the command: %m");
    if (command == 0) {
        for (size_t i = 0; confinement.is_sandbox && i < passed_count; i++)
            if (!sandbox_keeps(passed[i], &spec))
                close(passed[i]);
        take_on_rights(&disguise, &confinement);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        /* Its files in /proc are root's until then. A sandbox's other processes must not get at our descriptors. */
        prctl(PR_SET_DUMPABLE, !confinement.is_sandbox);
        for (int fd = 0; terminal >= 0 && fd < 3; fd++)
            dup2(terminal, fd);
        if (!(message->value & START_TERMINAL) && terminal < 0)
            setpgid(0, 0);
        else if (setsid() < 0 || ioctl(STDIN_FILENO, TIOCSCTTY, 0))
            fail(EXIT_SDOCKER, NULL, "can't give the command its terminal: %m");
        restore_state(&message->state);
        if (!confinement.is_sandbox)
            set_oom_score(message->state.oom_score_adj);
        if (confinement.processes)
            limit_processes(confinement.processes);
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
    if (info->ssi_code == SI_QUEUE)
        send_word(client, MSG_DOCKER_STOPS, 0, -1);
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
        /* In a user namespace, root has no id of its own. */
        else if (info.ssi_uid == 0 || info.ssi_uid != getuid())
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

static void give_time(int milliseconds)
{
    while (poll(&(struct pollfd){signals, POLLIN, 0}, 1, milliseconds) > 0)
        read_signals();
}

/* Outside, the command is srun. mpirun doesn't wait for one that is about to end, and any other has a step to cancel. */
static _Noreturn void abandon(void)
{
    if (master == MASTER_NONE && command) {
        give_time(2000);
        deliver(SIGTERM, false);
        give_time(10000);
    }
    finish(SIGKILL);
}

/* The requests that come before the command's descriptors, which may take the numbers of those used here. */
static bool prepare(const struct message *message, int fd)
{
    if (message->kind == MSG_PORT && fd >= 0) {
        port_serve(fd, message->value);
    } else if (message->kind == MSG_ROOT && fd < 0) {
        disguise.makes_namespace = true;
    } else if (message->kind == MSG_SANDBOX && fd < 0 && master == MASTER_SUPERVISOR) {
        sandbox_take_order(&confinement, message);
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
        /* Slurm tells only tasks that its SIGKILL is coming. */
        if (number == SIGTERM && master == MASTER_KEEPER)
            send_word(line, MSG_SIGNAL, number, -1);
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

static void read_master(void)
{
    struct message message;
    int fd;
    if (master != MASTER_KEEPER || !receive_message(line, &message, &fd))
        finish(SIGKILL);
    if (message.kind == MSG_RESIZE) {
        terminal_set_size((uint32_t)message.value >> 16, message.value & 0xffff);
        return;
    }
    if (message.kind == MSG_NOTICE) {
        send_word(client, MSG_NOTICE, 0, fd);
        close(fd);
        return;
    }
    /* A signal that comes before the command has started ends it, as it would a moment later. */
    if (!command || message.value == SIGKILL)
        finish(message.value);
    deliver(message.value, false);
}

void run_monitor(const struct orders *orders)
{
    client = orders->client;
    master = orders->master;
    line = orders->line;
    disguise = orders->disguise;
    is_guest = orders->is_guest;
    confinement = orders->confinement;
    signals = block_signals();
    supervisor = master == MASTER_SUPERVISOR ? getppid() : -1;
    fcntl(client, F_SETFD, FD_CLOEXEC);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    for (;;) {
        struct pollfd watched[5] = {{client, POLLIN, 0}, {line, POLLIN, 0}, {signals, POLLIN, 0}};
        terminal_watch(watched + 3);
        poll(watched, 5, -1);
        terminal_relay(watched + 3);
        read_signals();
        if (watched[1].revents)
            read_master();
        if (watched[0].revents)
            read_client();
    }
}
