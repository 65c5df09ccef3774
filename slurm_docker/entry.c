/*
 * The programs `sdocker` and `sdocker-spank`. To start a command they have the job's keeper read their
 * command line (see cli/delegated.py), and then become the shim's client. For all else, and whenever the keeper
 * declines, they become `_sdocker`, the Python script that pip puts beside them (see cli/entry.py).
 */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

/* As wire/protocol.py and wire/addresses.py have them. */
#define REQUEST "{\"version\": 5, \"kind\": \"%s\", \"body\": {}}"
#define SDOCKERD "/run/sdocker/socket"
#define SITES_KEEPER "/run/sdocker/keepers/%s.%u.%u"
#define OWN_KEEPER "/tmp/sdocker-%u/%s.%u.%s"
/* An abstract socket, for a user, a job and a step. */
#define TURN "@sdocker-turn.%u.%s.%s"

enum { SENT_FDS = 4, MAX_RECEIVED_FDS = 3, MAX_ANSWER = 32768, TURN_MILLISECONDS = 10000 };
union rights {
    struct cmsghdr header;
    char space[CMSG_SPACE(SENT_FDS * sizeof(int))];
};

static _Noreturn void fail(const char *what, const char *path)
{
    fprintf(stderr, "sdocker: error: can't %s %s: %m\n", what, path);
    fputs("sdocker: hint: to have sdocker elsewhere, make a link and not a copy; or install it again\n", stderr);
    exit(125);
}

static char *beside(const char *directory, const char *name)
{
    char *path;
    if (asprintf(&path, "%s/%s", directory, name) < 0)
        fail("look in", directory);
    return path;
}

static char ignored(int number)
{
    struct sigaction action;
    return !sigaction(number, NULL, &action) && action.sa_handler == SIG_IGN ? '1' : '0';
}

static bool is_apptainer(const char *called)
{
    return !strcmp(basename(called), "apptainer") || !strcmp(basename(called), "singularity");
}

static bool starts_container(const char *called, char **argv)
{
    char **verb = argv + 1;
    if (strcmp(PROGRAM, "sdocker"))
        return true;
    if (!is_apptainer(called))
        return *verb && (!strcmp(*verb, "run") || !strcmp(*verb, "exec"));
    while (*verb && **verb == '-')
        verb++;
    return *verb && (!strcmp(*verb, "exec") || !strcmp(*verb, "run") || !strcmp(*verb, "shell"));
}

static bool can_delegate(const char *called, int argc, char **argv)
{
    const char *mode = getenv("SDOCKER_MODE");
    bool starts = argc && starts_container(called, argv);
    /* A closed one's number would go to a descriptor of ours. */
    for (int fd = 0; fd < 3; fd++)
        starts = starts && fcntl(fd, F_GETFD) >= 0;
    return starts && (!mode || !strcmp(mode, "site") || !strcmp(mode, "auto"));
}

/* Strings that each end with a NUL: the umask, the parent, our directory, the number of words, the words, and the
 * variables. */
static int describe_task(const char *directory, const char *called, int argc, char **argv)
{
    int fd = memfd_create("sdocker-task", MFD_CLOEXEC);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    if (!file)
        return -1;
    mode_t mask = umask(0);
    umask(mask);
    fprintf(file, "%d%c%d%c%s%c%d%c%s%c%s%c", mask, 0, getppid(), 0, directory, 0, argc + 1, 0, PROGRAM, 0, called, 0);
    for (int i = 1; i < argc; i++)
        fwrite(argv[i], strlen(argv[i]) + 1, 1, file);
    for (char **variable = environ; *variable; variable++)
        fwrite(*variable, strlen(*variable) + 1, 1, file);
    return fflush(file) || ferror(file) ? -1 : fd;
}

static struct sockaddr_un address_of(const char *format, ...)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    va_list parts;
    va_start(parts, format);
    vsnprintf(address.sun_path, sizeof address.sun_path, format, parts);
    va_end(parts);
    if (*address.sun_path == '@')
        *address.sun_path = '\0';
    return address;
}

static bool is_ours_or_roots(int fd)
{
    struct ucred peer;
    return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) && (!peer.uid || peer.uid == getuid());
}

/* Returns -1 if nobody listens there, or if someone else than root or we do. */
static int call(struct sockaddr_un address)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (!connect(fd, (struct sockaddr *)&address, sizeof address) && is_ours_or_roots(fd))
        return fd;
    close(fd);
    return -1;
}

static bool request(int fd, const char *kind)
{
    struct {
        uint32_t size;
        char text[128];
    } frame;
    size_t size = snprintf(frame.text, sizeof frame.text, REQUEST, kind);
    frame.size = htonl(size);
    return fd >= 0 && send(fd, &frame, sizeof frame.size + size, MSG_NOSIGNAL) > 0;
}

/* For a task that `env -` has left without Slurm's variables. The batch script has no step's number. */
static void read_cgroups(const char **job, const char **step)
{
    static char text[8192], job_text[16], step_text[16];
    int fd = open("/proc/self/cgroup", O_RDONLY | O_CLOEXEC);
    char *name = read(fd, text, sizeof text - 1) > 0 ? strstr(text, "/job_") : NULL;
    int count = name ? sscanf(name, "/job_%15[0-9]/step_%15[0-9]", job_text, step_text) : 0;
    *job = count > 0 ? job_text : NULL;
    *step = count > 1 ? step_text : NULL;
    close(fd);
}

/* Returns a connection to a keeper that runs already, or -1. The batch script has no `step`. */
static int find_keeper(const char *job, const char *step)
{
    int keeper = -1;
    if (step)
        keeper = call(address_of(OWN_KEEPER, getuid(), job, getgid(), step));
    if (keeper < 0)
        keeper = call(address_of(SITES_KEEPER, job, getuid(), getgid()));
    if (keeper < 0)
        keeper = call(address_of(OWN_KEEPER, getuid(), job, getgid(), "job"));
    if (keeper < 0 && !step)
        keeper = call(address_of(OWN_KEEPER, getuid(), job, getgid(), "batch"));
    return keeper;
}

static int ask_sdockerd(const char *job)
{
    int daemon = call(address_of(SDOCKERD));
    char answer;
    if (!request(daemon, "StartKeeper") || TEMP_FAILURE_RETRY(read(daemon, &answer, 1)) != 1)
        return -1;
    return call(address_of(SITES_KEEPER, job, getuid(), getgid()));
}

/*
 * To start a keeper takes a fork of sdockerd, or else Python. Of a step's ranks, one gets the turn to do so, and the
 * others wait until it closes that socket. Returns the socket, or -1 after the wait.
 */
static int take_turn(const char *job, const char *step)
{
    struct sockaddr_un address = address_of(TURN, getuid(), job, step);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (!bind(fd, (struct sockaddr *)&address, sizeof address) && !listen(fd, SOMAXCONN))
        return fd;
    /* Anyone could have taken the name, and must not be able to keep us waiting. */
    if (!connect(fd, (struct sockaddr *)&address, sizeof address) && is_ours_or_roots(fd))
        poll(&(struct pollfd){fd, POLLIN, 0}, 1, TURN_MILLISECONDS);
    close(fd);
    return -1;
}

/*
 * Returns a connection to the job's keeper, or -1. Then `turn` may be ours, for Python to close when it has started one.
 * The variables only lead the way. A keeper asks the kernel which job we are in.
 */
static int reach_keeper(int *turn)
{
    const char *job = getenv("SLURM_JOB_ID"), *step = getenv("SLURM_STEP_ID");
    if (!job)
        read_cgroups(&job, &step);
    if (!job)
        return -1;
    int keeper = find_keeper(job, step);
    if (keeper < 0 && step) {
        *turn = take_turn(job, step);
        keeper = find_keeper(job, step);
    }
    if (keeper < 0)
        keeper = ask_sdockerd(job);
    if (keeper >= 0 && *turn >= 0) {
        close(*turn);
        *turn = -1;
    }
    return keeper;
}

static bool send_task(int keeper, int description)
{
    int fds[SENT_FDS] = {description, open(".", O_PATH | O_CLOEXEC), STDERR_FILENO, open("/", O_PATH | O_CLOEXEC)};
    union rights rights = {.header = {.cmsg_len = CMSG_LEN(sizeof fds), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&rights.header), fds, sizeof fds);
    struct msghdr message = {
        .msg_iov = &(struct iovec){" ", 1}, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    return request(keeper, "Delegate") && sendmsg(keeper, &message, MSG_NOSIGNAL) > 0;
}

/* Only we are under the task's device filter. For each path, the answer has the errnos for reading and writing. */
static void probe(int keeper, const char *paths)
{
    static unsigned char errors[MAX_ANSWER];
    size_t count = 0;
    for (const char *path = paths; *path; path += strlen(path) + 1) {
        errors[count++] = access(path, R_OK) ? errno : 0;
        errors[count++] = access(path, W_OK) ? errno : 0;
    }
    send(keeper, errors, count, MSG_NOSIGNAL);
}

/* As `terminal` in devices/observe.py. */
static void tell_terminal(int keeper)
{
    pid_t foreground = tcgetpgrp(STDIN_FILENO);
    char state = getsid(0) == getpid() ? 'L' : 'F';
    if (!isatty(STDIN_FILENO))
        state = 'N';
    else if (foreground < 0)
        state = 'O';
    else if (foreground != getpgrp())
        state = 'B';
    send(keeper, &state, 1, MSG_NOSIGNAL);
}

/* The answer has the client's options, its program, and any ID to print. Its descriptors are the spec, the socket to
 * the monitor, and the line unless the command is detached. */
static void become_client(char *answer, const struct cmsghdr *rights)
{
    int fds[MAX_RECEIVED_FDS] = {-1, -1, -1};
    if (rights->cmsg_len < CMSG_LEN(2 * sizeof(int)) || rights->cmsg_len > CMSG_LEN(sizeof fds))
        return;
    memcpy(fds, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
    if (*answer == 'N')
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    char numbers[MAX_RECEIVED_FDS][16];
    for (int i = 0; i < MAX_RECEIVED_FDS; i++) {
        fcntl(fds[i], F_SETFD, 0);
        snprintf(numbers[i], sizeof numbers[i], "%d", fds[i]);
    }
    char *options = answer + 1, *shim = options + strlen(options) + 1, *id = shim + strlen(shim) + 1;
    char *words[] = {"sdocker", "client", numbers[1], numbers[2], numbers[0], options, *id ? id : NULL, NULL};
    execve(shim, words, (char *[]){NULL});
    fail("run", shim);
}

/* Returns only if the task has to do the work itself. All that it has opened closes when Python is executed. */
static void delegate(int keeper, const char *directory, const char *called, int argc, char **argv)
{
    static char answer[MAX_ANSWER + 3];
    if (keeper < 0 || !send_task(keeper, describe_task(directory, called, argc, argv)))
        return;
    union rights rights = {0};
    do {
        struct msghdr message = {.msg_iov = &(struct iovec){answer, MAX_ANSWER}, .msg_iovlen = 1,
                                 .msg_control = &rights, .msg_controllen = sizeof rights};
        ssize_t size = TEMP_FAILURE_RETRY(recvmsg(keeper, &message, MSG_CMSG_CLOEXEC));
        if (size <= 0)
            return;
        memset(answer + size, '\0', 3);
        if (*answer == 'P')
            probe(keeper, answer + 1);
        if (*answer == 'T')
            tell_terminal(keeper);
    } while (*answer == 'P' || *answer == 'T');
    if (*answer == 'F') {
        /* A keeper in this step may end now, and has to be gone before we are, or Slurm sleeps for a second. */
        poll(&(struct pollfd){keeper, POLLIN, 0}, 1, 1000);
        exit(is_apptainer(called) ? 255 : 125);
    }
    if (*answer == 'S' || *answer == 'N')
        become_client(answer, &rights.header);
}

int main(int argc, char **argv)
{
    /* The path that we were called by, as a script would get it. Its last part may be `docker`. */
    char *called = (char *)getauxval(AT_EXECFN), directory[PATH_MAX];
    if (!realpath("/proc/self/exe", directory))
        fail("find", called);
    *strrchr(directory, '/') = '\0';

    int turn = -1;
    if (can_delegate(called, argc, argv))
        delegate(reach_keeper(&turn), directory, called, argc, argv);
    char turns_number[16];
    snprintf(turns_number, sizeof turns_number, "%d", turn);

    char *words[argc + 8], **next = words;
    /* A job's PYTHONHOME and PYTHONPATH are meant for another Python. Ours needs neither in a venv or in conda's. */
    int is_environment = !access(beside(directory, "../pyvenv.cfg"), F_OK) ||
                         !access(beside(directory, "../conda-meta"), F_OK);
    if (is_environment && !access(beside(directory, "python"), F_OK)) {
        *next++ = beside(directory, "python");
        *next++ = "-E";
    }
    char *script = *next++ = beside(directory, "_sdocker");
    *next++ = PROGRAM;
    /* Python ignores both signals from its start on, and forgets how it found them. */
    *next++ = (char[]){ignored(SIGPIPE), ignored(SIGXFSZ), '\0'};
    *next++ = turns_number;
    *next++ = called;
    for (int i = 1; i < argc; i++)
        *next++ = argv[i];
    *next = NULL;

    if (access(script, R_OK))
        fail("read", script);
    execv(words[0], words);
    fail("run", words[0]);
}
