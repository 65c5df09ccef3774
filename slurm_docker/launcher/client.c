/* Stands in for the command outside: hands over what it inherited, forwards signals, and ends as it ends. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

static int monitor, line;
/* The monitor, if it is our child. */
static pid_t child;
static bool has_terminal, slurm_signals_all, is_served;
static int pending_stop;
static char **afterwards;

/* `instead` has what the command gets in place of our stdin, stdout and stderr, or -1. */
static void send_descriptors(const int instead[3])
{
    DIR *directory = opendir("/proc/self/fd");
    if (!directory)
        fail(EXIT_SDOCKER, NULL, "can't list /proc/self/fd: %m");
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (struct dirent *entry; (entry = readdir(directory));) {
        int fd = atoi(entry->d_name);
        /* Inherited descriptors are the ones that survived an exec; all of our own are marked. */
        if (*entry->d_name == '.' || fcntl(fd, F_GETFD) != 0)
            continue;
        /* Another thread of the server's may have just opened it, for another container. */
        if (is_served && fd > STDERR_FILENO) {
            close(fd);
            continue;
        }
        bool relayed = fd <= STDERR_FILENO && instead[fd] >= 0;
        if (!send_word(monitor, MSG_FD, fd, relayed ? instead[fd] : fd) && errno != EPIPE && errno != ECONNRESET) {
            terminal_close();
            fail(EXIT_SDOCKER, NULL, "can't pass descriptor %d to the container: %m", fd);
        }
        /* Our copy would hide from the other end that the command has closed it. */
        if (fd > STDERR_FILENO)
            close(fd);
        else if (!relayed && fd != STDERR_FILENO)
            dup2(null, fd);
    }
    close(null);
    closedir(directory);
}

static void suffer(int number)
{
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, number);
    signal(number, SIG_DFL);
    raise(number);
    sigprocmask(SIG_UNBLOCK, &one, NULL);
    sigprocmask(SIG_BLOCK, &one, NULL);
}

/* The container still stands, since we do. */
static bool run_afterwards(void)
{
    /* These are for the commands that still run, as ours has ended. Slurm follows its SIGTERM with a SIGKILL. */
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGTERM);
    sigaddset(&blocked, SIGUSR1);
    sigaddset(&blocked, SIGUSR2);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    pid_t pid;
    int status;
    if ((errno = posix_spawn(&pid, afterwards[0], NULL, NULL, afterwards, environ)))
        fail(EXIT_SDOCKER, NULL, "can't run %s: %m", afterwards[0]);
    return waitpid(pid, &status, 0) == pid && !status;
}

static _Noreturn void end_as(int wait_status)
{
    terminal_close();
    log_drain();
    /* Slurm counts the time that the command has used only if we collect it. */
    int own_status;
    if (child && waitpid(child, &own_status, 0) == child && own_status == W_EXITCODE(EXIT_SDOCKER, 0))
        wait_status = own_status;
    if (afterwards && !run_afterwards() && !wait_status)
        wait_status = W_EXITCODE(EXIT_SDOCKER, 0);
    if (child && !enter_release(line, wait_status) && !wait_status)
        wait_status = W_EXITCODE(EXIT_SDOCKER, 0);
    if (WIFSIGNALED(wait_status)) {
        /* Our core would overwrite the command's. */
        prctl(PR_SET_DUMPABLE, 0);
        suffer(WTERMSIG(wait_status));
    }
    _exit(shell_status(wait_status));
}

static void forward(const struct signalfd_siginfo *info)
{
    int number = info->ssi_signo, flags = 0;
    if (number == SIGCHLD && info->ssi_code > 0)
        return;
    if (number == SIGWINCH && has_terminal) {
        terminal_resize();
        return;
    }
    if (number == SIGTSTP || number == SIGTTIN || number == SIGTTOU || number == SIGCONT)
        pending_stop = number == SIGCONT ? 0 : number;
    bool from_slurm = info->ssi_code == SI_USER && info->ssi_uid == 0;
    /* A terminal signals a whole group. So did Slurm, if it reached a process that is not its child. */
    if (info->ssi_code == SI_KERNEL || number == SIGCONT || (from_slurm && (pid_t)info->ssi_pid != getppid()))
        flags |= SIGNAL_GROUP;
    if (from_slurm && slurm_signals_all)
        flags |= SIGNAL_UNLESS_SEEN;
    send_word(monitor, MSG_SIGNAL, number | flags, -1);
}

/* Ends with 0 once the command has been executed, or with the reason why it can't be. */
static _Noreturn void start_detached(struct message *start, int spec, const char *options)
{
    int flags = (strchr(options, 't') ? DETACH_TERMINAL : 0) | (strchr(options, 'r') ? DETACH_RETURNS : 0);
    int ends[2], fd;
    if (pipe2(ends, O_CLOEXEC) || !send_word(monitor, MSG_DETACH, flags, ends[1]) || !send_message(monitor, start, spec))
        fail(EXIT_SDOCKER, NULL, "the container ended before its command started");
    close(ends[1]);
    char text[2048];
    ssize_t size = read(ends[0], text, sizeof text);
    if (size <= 0) {
        if (afterwards && dprintf(STDOUT_FILENO, "%s\n", *afterwards) < 0)
            fail(EXIT_SDOCKER, "it runs; `sdocker ps` shows it", "can't print the container's ID: %m");
        _exit(0);
    }
    write_all(STDERR_FILENO, text, size);
    _exit(receive_message(monitor, start, &fd) && start->kind == MSG_EXITED ? shell_status(start->value) : EXIT_SDOCKER);
}

static void take_limits(struct state *state, const char *options)
{
    unsigned number;
    unsigned long long soft, hard;
    for (const char *at = options; (at = strchr(at, ',')); at++)
        if (sscanf(at, ",%u=%llu:%llu", &number, &soft, &hard) == 3 && number < LIMITS)
            state->limits[number] = (struct rlimit){soft, hard};
}

/* Options: `t` gives the command a terminal; `l` logs its output; `a` says that Slurm signals all of a step's
 * processes; `d` detaches, and with `r` its terminal then ends lines with a carriage return.
 * With `s` our parent is a server, so the command gets only stdio, and a terminal with the usual modes.
 * Each `,NUMBER=SOFT:HARD` after the letters gives the command a resource limit in place of ours.
 * `then` is a program to run when the command has ended, or with `d` an ID to print when it has started.
 * With a line to the keeper we start the monitor, and with -1 it runs already. */
void run_client(int monitor_fd, int line_fd, int spec, const char *options, char **then)
{
    struct message message = {.kind = MSG_START};
    capture_state(&message.state);
    take_limits(&message.state, options);
    monitor = monitor_fd;
    line = line_fd;
    afterwards = then;
    if (strchr(options, 'd'))
        start_detached(&message, spec, options);
    int signals = block_signals();
    fcntl(monitor, F_SETFD, FD_CLOEXEC);
    fcntl(spec, F_SETFD, FD_CLOEXEC);
    /* If the task ignores it, no child could be waited for. The command gets the task's setting. */
    signal(SIGCHLD, SIG_DFL);
    if (line >= 0)
        child = enter_start(line);
    has_terminal = strchr(options, 't');
    is_served = strchr(options, 's');
    slurm_signals_all = strchr(options, 'a');

    /* Our copy of the far side stays open, so the terminal never hangs up while the command runs. */
    bool logged = strchr(options, 'l');
    int slave = has_terminal ? terminal_open(monitor, logged ? log_open(monitor, STDOUT_FILENO) : -1, !is_served) : -1;
    int instead[3];
    for (int fd = 0; fd < 3; fd++) {
        instead[fd] = slave >= 0 && isatty(fd) ? slave : -1;
        if (logged && fd && instead[fd] < 0 && fcntl(fd, F_GETFD) == 0)
            instead[fd] = log_tee(fd, log_open(monitor, fd));
    }
    send_descriptors(instead);
    for (int fd = 0; fd < 3; fd++)
        if (instead[fd] != slave)
            close(instead[fd]);
    message.value = has_terminal ? START_TERMINAL : 0;
    send_message(monitor, &message, spec);
    close(spec);

    for (;;) {
        struct pollfd watched[4] = {{monitor, POLLIN, 0}, {signals, POLLIN, 0}};
        terminal_watch(watched + 2);
        poll(watched, 4, -1);
        struct signalfd_siginfo info;
        while (read(signals, &info, sizeof info) == sizeof info)
            forward(&info);
        terminal_relay(watched + 2);
        if (!watched[0].revents)
            continue;
        int fd;
        /* Only SIGKILL ends the monitor without a word, and it takes the command along. */
        if (!receive_message(monitor, &message, &fd))
            end_as(SIGKILL);
        if (message.kind == MSG_EXITED) {
            /* Slurm sweeps the step when we end, and a monitor killed then would give Docker the wrong status. */
            poll(&(struct pollfd){monitor, POLLIN, 0}, 1, 1000);
            end_as(message.value);
        }
        if (message.kind == MSG_NOTICE)
            enter_show(fd);
        if (message.kind == MSG_DOCKER_STOPS)
            dprintf(STDERR_FILENO, DOCKER_STOPS);
        if (message.kind == MSG_STOPPED && pending_stop)
            suffer(pending_stop);
    }
}
