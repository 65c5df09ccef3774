/* A task's way into its container. The keeper has built that, and has left its orders on the task's line. */
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

#define KEEPER_LOST \
    "sdocker: error: %s, as this job's keeper on the node has died\n" \
    "sdocker: hint: the keeper counts against the job's memory; the next `run` starts another\n"

enum { LINE = 3 };

/* Leaves us with the line and with stderr, and with /dev/null for the other two. */
static void close_the_rest(int line)
{
    int null = open("/dev/null", O_RDWR);
    null = fcntl(null, F_DUPFD, LINE + 1);
    if (dup2(line, LINE) < 0 || dup2(null, STDIN_FILENO) < 0 || dup2(null, STDOUT_FILENO) < 0)
        _exit(EXIT_SDOCKER);
    /* If the task has no stderr, the line may have had its number. */
    if (line == STDERR_FILENO || fcntl(STDERR_FILENO, F_GETFD))
        dup2(null, STDERR_FILENO);
    fcntl(LINE, F_SETFD, FD_CLOEXEC);
    syscall(SYS_close_range, LINE + 1, ~0u, 0);
}

/*
 * A sandbox can have its command be a link to /proc/self/exe, and so get a handle on the file that we were executed
 * from. That file may be the user's own to change. So we start again from a read-only mount of it.
 */
static _Noreturn void go_on_from(int program)
{
    fcntl(LINE, F_SETFD, 0);
    fexecve(program, (char *[]){"sdocker", "enter", "3", NULL}, (char *[]){NULL});
    fail(EXIT_SDOCKER, "`sdocker doctor` checks this node", "can't execute sdocker from a read-only mount: %m");
}

/* Enters the container's namespaces. Returns whether it has pids of its own, which only a child can get. */
static bool follow_orders(struct orders *orders, int logs[3])
{
    bool has_own_pids = false;
    struct disguise *disguise = &orders->disguise;
    struct message order;
    for (int fd; receive_message(LINE, &order, &fd);) {
        if (order.kind == MSG_NAMESPACE) {
            if (setns(fd, order.value))
                fail(EXIT_SDOCKER, "run sdocker outside user namespaces of your own", "can't enter the container: %m");
            has_own_pids |= order.value == CLONE_NEWPID;
            close(fd);
        } else if (order.kind == MSG_GROUP && setresgid(order.value, order.value, order.value)) {
            fail(EXIT_SDOCKER, "leave the group out, and put `sg GROUP` in front", "can't take that group: %m");
        } else if (order.kind == MSG_DISGUISE && disguise->count < DISGUISES) {
            disguise->namespaces[disguise->count++] = fd;
        } else if (order.kind == MSG_BECOME) {
            disguise->ids = order.ids;
            disguise->has_range = order.value & BECOME_WITH_RANGE;
            disguise->has_setuid = order.value & BECOME_WITH_SETUID;
        } else if (order.kind == MSG_PROCESSES) {
            orders->confinement.processes = order.value;
        } else if (order.kind == MSG_EXPENDABLE) {
            /* This order comes first, while /proc is the node's. */
            set_oom_score(1000);
        } else if (order.kind == MSG_PROGRAM) {
            go_on_from(fd);
        } else if (order.kind == MSG_FILTER) {
            orders->confinement.is_filtered = true;
            orders->confinement.may_mount = order.value;
        } else if (order.kind == MSG_SANDBOX) {
            sandbox_take_order(&orders->confinement, &order);
        } else if (order.kind == MSG_LOG) {
            logs[order.value % 3] = fd;
        } else if (order.kind == MSG_CLIENT) {
            orders->client = fd;
            orders->is_guest = order.value;
            return has_own_pids;
        }
    }
    fail(EXIT_SDOCKER, "try again", "the container ended before its command could start");
}

/*
 * Entering the keeper's user namespace gave us every capability in it, and with those a command could undo its mounts.
 * None is needed from here on: the user owns the namespaces for root inside, and may enter those without any.
 * A program that root executes would get them back, unless they leave the bounding set too.
 *
 * Setuid programs such as sudo may work for a command that is to enter a namespace with a range. There they lead only
 * to the ids of that range, which the user has anyway, and every mount but the image's files is nosuid.
 */
static void give_up_capabilities(bool has_setuid)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[2] = {0};
    for (int capability = 0; getuid() == 0 && !prctl(PR_CAPBSET_DROP, capability, 0, 0, 0); capability++)
        ;
    /* A command that could trace us would have our line to the keeper. */
    bool failed = syscall(SYS_capset, &header, none) || prctl(PR_SET_DUMPABLE, 0);
    if (failed || (!has_setuid && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
        fail(EXIT_SDOCKER, NULL, "can't give up capabilities: %m");
}

/* Returns in a child, while this process only waits for that. */
static void go_on_as_child(void)
{
    pid_t monitor = fork();
    if (monitor < 0)
        fail(EXIT_SDOCKER, "try again", "the container ended before its command could start");
    if (monitor == 0)
        return;
    int status = 0;
    syscall(SYS_close_range, 0, ~0u, 0);
    waitpid(monitor, &status, 0);
    _exit(shell_status(status));
}

void run_enter(int line)
{
    struct orders orders = {.master = MASTER_KEEPER, .line = LINE};
    int logs[3] = {STDIN_FILENO, STDIN_FILENO, STDIN_FILENO};
    /* What is sent to the task's process group must reach the command once, through the client. */
    setsid();
    close_the_rest(line);
    bool has_own_pids = follow_orders(&orders, logs);
    give_up_capabilities(orders.disguise.has_setuid);
    if (has_own_pids)
        go_on_as_child();
    /* Stdin comes last, as until then it is the /dev/null that stands in for a missing one. */
    for (int stream = STDERR_FILENO; stream >= STDIN_FILENO; stream--) {
        dup2(logs[stream], stream);
        if (logs[stream] != STDIN_FILENO)
            close(logs[stream]);
    }
    send_word(LINE, MSG_HELD, 0, -1);
    run_monitor(&orders);
}

pid_t enter_start(int line)
{
    fcntl(line, F_SETFD, FD_CLOEXEC);
    pid_t child = fork();
    if (child < 0)
        fail(EXIT_SDOCKER, NULL, "can't start the command: %m");
    if (child == 0)
        run_enter(line);
    return child;
}

/* Writes the keeper's lines to stderr. */
void enter_show(int file)
{
    char text[8192];
    ssize_t size = pread(file, text, sizeof text, 0);
    if (size > 0)
        write_all(STDERR_FILENO, text, size);
    close(file);
}

/* A process that ends gives up its program, then closes its descriptors, and only later leaves its cgroup. */
static void await_ending_keeper(int line)
{
    struct ucred keeper = {0};
    char program[32];
    getsockopt(line, SOL_SOCKET, SO_PEERCRED, &keeper, &(socklen_t){sizeof keeper});
    snprintf(program, sizeof program, "/proc/%d/exe", keeper.pid);
    int process = access(program, F_OK) && errno == ENOENT ? syscall(SYS_pidfd_open, keeper.pid, 0) : -1;
    if (process >= 0)
        poll(&(struct pollfd){process, POLLIN, 0}, 1, 500);
}

/* Waits for the keeper, so that the next command finds the container ended. A keeper that lives in this step closes
 * the line only by ending, and must have gone before we do: Slurm sleeps for a second if it finds a process left.
 * Returns false if the keeper could not save what the command wrote, or has died before it said so. */
bool enter_release(int line, bool has_failed)
{
    struct message message;
    bool is_released = false, has_lost_output = false;
    shutdown(line, SHUT_WR);
    for (int fd; receive_message(line, &message, &fd);) {
        if (message.kind == MSG_RELEASED || message.kind == MSG_NOTICE)
            enter_show(fd);
        is_released |= message.kind == MSG_RELEASED;
        has_lost_output |= message.kind == MSG_RELEASED && message.value;
    }
    await_ending_keeper(line);
    if (!is_released)
        dprintf(STDERR_FILENO, KEEPER_LOST, has_failed ? "the container was ended" : "the container's files may be unsaved");
    return is_released && !has_lost_output;
}
