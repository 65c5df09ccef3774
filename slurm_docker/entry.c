/*
 * The programs `sdocker` and `sdocker-spank`. To start a container they ask a helper of sdockerd's to read their
 * command line (see cli/delegated.py), and then become the shim's client. For all else, and whenever the helper
 * declines, they become `_sdocker`, the Python script that pip puts beside them (see cli/entry.py).
 */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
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

/* As wire/protocol.py has them. */
#define SOCKET "/run/sdocker/socket"
#define DELEGATE "{\"version\": 4, \"kind\": \"Delegate\", \"body\": {\"programs\": \"%s\"}}"

enum { SENT_FDS = 4, RECEIVED_FDS = 2 };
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

static bool can_delegate(int argc, char **argv)
{
    const char *mode = getenv("SDOCKER_MODE");
    bool starts = strcmp(PROGRAM, "sdocker") || (argc > 1 && !strcmp(argv[1], "run"));
    /* A closed one's number would go to a descriptor of ours. */
    for (int fd = 0; fd < 3; fd++)
        starts = starts && fcntl(fd, F_GETFD) >= 0;
    /* Only the task can tell whether it is in the foreground of its terminal. */
    return starts && !isatty(STDIN_FILENO) && (!mode || !strcmp(mode, "site") || !strcmp(mode, "auto"));
}

/* Strings that each end with a NUL: the umask, the parent, the number of words, the words, and the variables. */
static int describe_task(const char *called, int argc, char **argv)
{
    int fd = memfd_create("sdocker-task", MFD_CLOEXEC);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    if (!file)
        return -1;
    mode_t mask = umask(0);
    umask(mask);
    fprintf(file, "%d%c%d%c%d%c%s%c%s%c", mask, 0, getppid(), 0, argc + 1, 0, PROGRAM, 0, called, 0);
    for (int i = 1; i < argc; i++)
        fwrite(argv[i], strlen(argv[i]) + 1, 1, file);
    for (char **variable = environ; *variable; variable++)
        fwrite(*variable, strlen(*variable) + 1, 1, file);
    return fflush(file) || ferror(file) ? -1 : fd;
}

static bool send_task(int daemon, const char *directory, int description)
{
    struct {
        uint32_t size;
        char text[PATH_MAX + sizeof DELEGATE];
    } request;
    size_t size = snprintf(request.text, sizeof request.text, DELEGATE, directory);
    request.size = htonl(size);
    int fds[SENT_FDS] = {description, open(".", O_PATH | O_CLOEXEC), STDERR_FILENO, open("/", O_PATH | O_CLOEXEC)};
    union rights rights = {.header = {.cmsg_len = CMSG_LEN(sizeof fds), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&rights.header), fds, sizeof fds);
    /* sdockerd reads only the first message. The second is the helper's. */
    struct msghdr second = {
        .msg_iov = &(struct iovec){" ", 1}, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    return send(daemon, &request, sizeof request.size + size, MSG_NOSIGNAL) > 0 && sendmsg(daemon, &second, MSG_NOSIGNAL) > 0;
}

/* Returns only if the task has to do the work itself. All that it has opened closes when Python is executed. */
static void delegate(const char *directory, const char *called, int argc, char **argv)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = SOCKET};
    int daemon = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), fds[RECEIVED_FDS];
    struct ucred peer;
    if (connect(daemon, (struct sockaddr *)&address, sizeof address) ||
        getsockopt(daemon, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) || peer.uid != 0 ||
        !send_task(daemon, directory, describe_task(called, argc, argv)))
        return;
    char answer[PATH_MAX + 64] = "", monitor[16], spec[16];
    union rights rights = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){answer, sizeof answer - 2}, .msg_iovlen = 1,
                             .msg_control = &rights, .msg_controllen = sizeof rights};
    if (TEMP_FAILURE_RETRY(recvmsg(daemon, &message, MSG_CMSG_CLOEXEC)) <= 0)
        return;
    if (*answer == 'F')
        exit(125);
    if ((*answer != 'S' && *answer != 'N') || rights.header.cmsg_len != CMSG_LEN(sizeof fds))
        return;
    memcpy(fds, CMSG_DATA(&rights.header), sizeof fds);
    if (*answer == 'N')
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    for (int i = 0; i < RECEIVED_FDS; i++)
        fcntl(fds[i], F_SETFD, 0);
    snprintf(monitor, sizeof monitor, "%d", fds[0]);
    snprintf(spec, sizeof spec, "%d", fds[1]);
    char *options = answer + 1, *shim = options + strlen(options) + 1;
    execve(shim, (char *[]){"sdocker", "client", monitor, spec, options, NULL}, (char *[]){NULL});
    fail("run", shim);
}

int main(int argc, char **argv)
{
    /* The path that we were called by, as a script would get it. Its last part may be `docker`. */
    char *called = (char *)getauxval(AT_EXECFN), directory[PATH_MAX];
    if (!realpath("/proc/self/exe", directory))
        fail("find", called);
    *strrchr(directory, '/') = '\0';

    if (can_delegate(argc, argv))
        delegate(directory, called, argc, argv);

    char *words[argc + 7], **next = words;
    /* A job's PYTHONHOME and PYTHONPATH are meant for another Python. Only outside a venv may ours depend on them. */
    if (!access(beside(directory, "../pyvenv.cfg"), F_OK) && !access(beside(directory, "python"), F_OK)) {
        *next++ = beside(directory, "python");
        *next++ = "-E";
    }
    char *script = *next++ = beside(directory, "_sdocker");
    *next++ = PROGRAM;
    /* Python ignores both signals from its start on, and forgets how it found them. */
    *next++ = (char[]){ignored(SIGPIPE), ignored(SIGXFSZ), '\0'};
    *next++ = called;
    for (int i = 1; i < argc; i++)
        *next++ = argv[i];
    *next = NULL;

    if (access(script, R_OK))
        fail("read", script);
    execv(words[0], words);
    fail("run", words[0]);
}
