/* Copying a process's inherited state, starting a command, and ending what it left. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

#define OOM_FILE "/proc/self/oom_score_adj"
#define NODE_BITS (NODE_WORDS * sizeof(long) * CHAR_BIT)

void capture_state(struct state *state)
{
    memset(state, 0, sizeof *state);
    for (int i = 0; i < LIMITS; i++)
        getrlimit(i, &state->limits[i]);
    sched_getaffinity(0, sizeof state->cpus, (cpu_set_t *)state->cpus);
    syscall(SYS_get_mempolicy, &state->memory_policy, state->nodes, NODE_BITS, NULL, 0);
    sigprocmask(SIG_BLOCK, NULL, &state->blocked);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (!sigaction(number, NULL, &action) && action.sa_handler == SIG_IGN)
            sigaddset(&state->ignored, number);
    }
    state->nice = getpriority(PRIO_PROCESS, 0);
    umask(state->umask = umask(0));
    FILE *oom = fopen(OOM_FILE, "re");
    if (oom) {
        if (fscanf(oom, "%d", &state->oom_score_adj) != 1)
            state->oom_score_adj = 0;
        fclose(oom);
    }
}

static void check(long result, const char *what)
{
    if (result < 0)
        dprintf(STDERR_FILENO, "sdocker: warning: the command can't have the task's %s: %m\n", what);
}

void set_oom_score(int adjustment)
{
    FILE *oom = fopen(OOM_FILE, "we");
    if (oom) {
        fprintf(oom, "%d", adjustment);
        fclose(oom);
    }
}

/* From Linux 5.14 on, it counts a user's processes in this user namespace alone. */
void limit_processes(rlim_t count)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NPROC, &limit);
    if (count < limit.rlim_max)
        limit.rlim_max = count;
    if (count < limit.rlim_cur)
        limit.rlim_cur = count;
    setrlimit(RLIMIT_NPROC, &limit);
}

void restore_state(const struct state *state)
{
    check(sched_setaffinity(0, sizeof state->cpus, (const cpu_set_t *)state->cpus), "CPU affinity");
    if (state->memory_policy)
        check(syscall(SYS_set_mempolicy, state->memory_policy, state->nodes, NODE_BITS), "NUMA policy");
    check(setpriority(PRIO_PROCESS, 0, state->nice), "nice value");
    umask(state->umask);
    for (int i = 0; i < LIMITS; i++) {
        struct rlimit wanted = state->limits[i], allowed;
        getrlimit(i, &allowed);
        if (wanted.rlim_max > allowed.rlim_max)
            wanted.rlim_max = allowed.rlim_max;
        check(setrlimit(i, &wanted), "resource limits");
    }
    for (int number = 1; number < NSIG; number++)
        signal(number, sigismember(&state->ignored, number) == 1 ? SIG_IGN : SIG_DFL);
    sigprocmask(SIG_SETMASK, &state->blocked, NULL);
}

/* From here on, every signal is read from the returned descriptor. */
int block_signals(void)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    int fd = signalfd(-1, &all, SFD_CLOEXEC | SFD_NONBLOCK);
    if (fd < 0)
        fail(EXIT_SDOCKER, NULL, "can't watch for signals: %m");
    return fd;
}

/* The caller is a subreaper, so each round's deaths hand it the next generation. */
void end_descendants(void)
{
    for (pid_t reaped; (reaped = waitpid(-1, NULL, WNOHANG)) >= 0;) {
        if (reaped)
            continue;
        FILE *children = fopen("/proc/thread-self/children", "re");
        if (!children)
            return;
        int killed = 0;
        for (pid_t child; fscanf(children, "%d", &child) == 1;)
            killed += kill(child, SIGKILL) == 0;
        fclose(children);
        if (!killed)
            return;
        waitpid(-1, NULL, 0);
    }
}

int shell_status(int wait_status)
{
    return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

static _Noreturn void refuse(const char *path)
{
    int cause = errno;
    if (cause == ENOENT && access(path, F_OK) == 0)
        fail(EXIT_NOT_FOUND, "check its #! line, and that the image has the libc it was built for",
             "%s: its interpreter is not in the container", path);
    errno = cause;
    if (cause == ENOENT || cause == ENOTDIR)
        fail(EXIT_NOT_FOUND, "the path must be in the image, or in a mount", "%s: %m", path);
    if (cause == EIO)
        fail(EXIT_NOT_EXECUTABLE, "if the image is a file, it may be damaged", "can't execute %s: %m", path);
    fail(EXIT_NOT_EXECUTABLE, cause == ENOEXEC ? "a script needs a #! line" : "it must be a file that you may execute",
         "can't execute %s: %m", path);
}

/* Not execvp, which would search the container's PATH instead of the command's, and guess at a shell. */
void exec_command(const struct spec *spec)
{
    const char *name = spec->argv[0], *search = "/usr/local/bin:/usr/bin:/bin";
    failure_status = spec->status ? atoi(spec->status) : 0;
    for (char **file = spec->files; *file; file += 2) {
        int fd = open(file[0], O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0755);
        if (fd < 0 || !write_all(fd, file[1], strlen(file[1])) || close(fd))
            fail(EXIT_SDOCKER, NULL, "can't write %s: %m", file[0]);
    }
    if (chdir(spec->directory))
        fail(EXIT_SDOCKER, "name one that is in the image or is mounted", "can't enter the working directory %s: %m", spec->directory);
    if (strchr(name, '/')) {
        execve(name, spec->argv, spec->envp);
        refuse(name);
    }
    for (char **variable = spec->envp; *variable; variable++)
        if (!strncmp(*variable, "PATH=", 5))
            search = *variable + 5;
    char path[PATH_MAX], denied[PATH_MAX] = "";
    for (const char *start = search, *end; *name; start = end + 1) {
        end = strchrnul(start, ':');
        int size = snprintf(path, sizeof path, "%.*s%s%s", (int)(end - start), start, end > start ? "/" : "", name);
        if (size < (int)sizeof path && access(path, F_OK) == 0) {
            execve(path, spec->argv, spec->envp);
            if (errno != EACCES)
                refuse(path);
            strcpy(denied, path);
        }
        if (!*end)
            break;
    }
    if (*name == '-')
        fail(EXIT_NOT_FOUND, "flags go before the image or container; all after it is the command", "%s: no such command", name);
    errno = EACCES;
    if (*denied)
        refuse(denied);
    if (strchr(name, ' '))
        fail(EXIT_NOT_FOUND, "leave out the quotes, or put sh -c before them", "%s: no such command", name);
    const char *hint = strcmp(name, "nvidia-smi") ? "commands are looked up in the image, not on the host"
                                                  : "it comes with the driver, which comes with a GPU: srun --gres=gpu:1 ...";
    fail(EXIT_NOT_FOUND, hint, "%s: not found in the container's PATH (%s)", name, search);
}
