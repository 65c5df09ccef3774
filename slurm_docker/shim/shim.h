/*
 * One static program with three roles:
 *
 *   supervisor  the container's entrypoint. It stays in Docker's cgroups and never reads a user's data.
 *   monitor     forked by the supervisor for each task, and moved into the task's cgroups before the
 *               user gets its socket. It starts the command and watches it.
 *   client      what `sdocker run` becomes outside. It stands in for the command towards Slurm.
 *
 * A holder only waits, so that Docker keeps its image's layers (images/holds.py).
 * For `srun` and its like inside a container, client and monitor change sides (call.c).
 *
 * They talk over SOCK_SEQPACKET sockets. wire/shim_protocol.py mirrors the messages that Python sends and reads.
 */
#ifndef SDOCKER_SHIM_H
#define SDOCKER_SHIM_H

#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/types.h>

enum { EXIT_SDOCKER = 125, EXIT_NOT_EXECUTABLE = 126, EXIT_NOT_FOUND = 127 };
#define TOO_LARGE "sdocker: the command was killed: it used more than its --memory of %d MiB\n"
#define DOCKER_STOPS \
    "sdocker: Docker is stopping this container: an admin has stopped it, or restarted Docker without live-restore\n"
#define FILES_LOST \
    "sdocker: error: the command was ended, as the squashfuse_ll that serves its image has died\n" \
    "sdocker: hint: it counts against the job's memory; ask for more with --mem, or check the image's file\n"

enum { LIMITS = 16, CPU_WORDS = 128, NODE_WORDS = 16 };

/* A container outlives an upgrade of sdocker, so the numbers stay. */
enum kind {
    /* launcher and supervisor */
    MSG_TASK = 1,  /* with a socket and hard_limits: fork a monitor for it; `value` is a role */
    MSG_HELD,      /* the monitor's first word; the kernel stamps it with the monitor's pid */
    MSG_PROBE,     /* in direct mode, asks for the image's files that it reads; answered once for each */
    /* a command inside and the agent outside */
    MSG_CALL,      /* with a spec; answered with the one to run, or with a status and an error's text */
    /* client to monitor */
    MSG_PTY,       /* asks for a terminal; answered with its master side */
    MSG_FD,        /* with a descriptor that the command gets as number `value` */
    MSG_START,     /* with the spec's file and `state`; `value` holds START_ flags */
    MSG_SIGNAL,    /* `value` is the signal, with SIGNAL_ flags */
    MSG_LOG,       /* asks for the container's own stdout or stderr, as `value` says */
    /* monitor to client */
    MSG_STOPPED,
    MSG_EXITED,    /* `value` is the wait status */
    MSG_TOO_LARGE, /* the command is being killed for its memory */
    /* launcher to supervisor */
    MSG_EXEC_SOCKET, /* with a listening socket, where each later connection brings one MSG_TASK or MSG_LINGER */
    /* client to monitor, before any MSG_FD */
    MSG_VARIABLES, /* asks for a file in memory that all of the container's clients share */
    MSG_PORT,      /* with a listening socket, whose connections go to the port `value` inside */
    MSG_MEMORY,    /* `value` is the command's limit in MiB */
    MSG_ROOT,      /* the command is to run in the container's user namespace; answered with an errno */
    MSG_DETACH,    /* the command outlives the client; with a pipe for why it couldn't start, and DETACH_ flags */
    /* launcher to supervisor */
    MSG_LINGER,    /* `value` says whether to stay when no task is left */
    /* monitor to client */
    MSG_DOCKER_STOPS,
    /* launcher to supervisor */
    MSG_IDENTITY,  /* with `ids` and a file of groups: give up root for them; answered with an errno */
    MSG_USERS,     /* with the container's user namespace and USERS_ flags; answered with an errno */
    /* client to monitor, after MSG_ROOT */
    MSG_BECOME,    /* with the `ids` that the command has in that namespace */
    /* launcher to supervisor */
    MSG_WATCH,     /* with the pidfd of a process that serves the container's files */
    /* monitor to client */
    MSG_FILES_LOST,
};

/* The container's status and signals are its main tasks'. It lives for them and for members, but not for guests. */
enum role { ROLE_MAIN, ROLE_MEMBER, ROLE_GUEST };
/* The namespaces that a command enters if it is not to appear as the caller. */
enum { USERS, MOUNTS, HOSTNAME, NAMESPACES };

enum { USERS_HAVE_RANGE = 1, USERS_OWN_MOUNTS = 2, USERS_OWN_HOSTNAME = 4 };
enum { START_TERMINAL = 1 };
enum { DETACH_TERMINAL = 1, DETACH_OPEN_STDIN = 2, DETACH_SILENT = 4 };
enum { SIGNAL_NUMBER = 0xff, SIGNAL_GROUP = 0x100, SIGNAL_UNLESS_SEEN = 0x200 };

/* What a process inherits from its parent, apart from descriptors. */
struct state {
    struct rlimit limits[LIMITS];
    unsigned long cpus[CPU_WORDS], nodes[NODE_WORDS];
    sigset_t blocked, ignored;
    int memory_policy, nice, oom_score_adj;
    mode_t umask;
};

struct ids {
    uint32_t uid, gid;
};

struct message {
    int32_t kind, value;
    union {
        struct ids ids;
        uint64_t hard_limits[LIMITS];
        struct state state;
    };
};

/* The command. On the wire: strings that each start with a tag (A, E, F or D) and end with a NUL. */
struct spec {
    /* `files` alternates paths and contents, which are written before the command starts. */
    char **argv, **envp, **files;
    const char *directory;
};

/* What a monitor has from the supervisor. Outside a container the descriptors are -1. */
struct heritage {
    enum role role;
    /* A pipe that closes when the supervisor dies, which `docker kill` alone would not pass on. */
    int lifeline;
    /* An epoll descriptor that is ready once a server of the container's files has died. */
    int servers;
    int variables, mailboxes[NAMESPACES][2];
};

/* How a command comes to appear as another user. */
struct disguise {
    int namespaces[NAMESPACES], flags;
    bool changes_ids;
    struct ids ids;
};

/* wire.c */
extern int complaints; /* where `fail` writes */
bool send_message(int socket, const struct message *message, int fd);
bool send_word(int socket, enum kind kind, int value, int fd);
bool receive_message(int socket, struct message *message, int *fd);
bool receive_with(int socket, struct message *message, int *fd, int flags);
bool write_all(int fd, const char *data, size_t size);
_Noreturn void fail(int status, const char *hint, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* spec.c */
bool parse_spec(char *data, size_t size, struct spec *spec);
bool read_spec(int fd, struct spec *spec);

/* process.c */
void capture_state(struct state *state);
void restore_state(const struct state *state);
int block_signals(void);
void end_descendants(void);
int shell_status(int wait_status);
_Noreturn void exec_command(const struct spec *spec);

/* logging.c */
int log_open(int monitor, int stream);
int log_tee(int stream, int log);
void log_drain(void);

/* detach.c */
void detach_stdio(int flags, int streams[3]);
int detach_terminal(void);
bool detach_relay(void);

/* memory.c */
int memory_check(uint64_t limit);

/* ports.c */
void port_serve(int listener, int port);

/* root.c */
int take_identity(struct ids ids, int groups);
int root_share(const struct heritage *heritage, int users, int flags);
int root_find(const struct heritage *heritage, struct disguise *disguise);
void root_enter(const struct disguise *disguise);

/* terminal.c */
int terminal_open(int monitor, int log_fd);
void terminal_watch(struct pollfd watched[2]);
void terminal_relay(const struct pollfd watched[2]);
void terminal_resize(void);
void terminal_close(void);

_Noreturn void run_call(const char *program, char **arguments);
_Noreturn void run_report(void);
_Noreturn void run_holder(void);
_Noreturn void run_supervisor(const char *path);
_Noreturn void run_monitor(int client, const struct heritage *heritage);
_Noreturn void run_client(int monitor, int spec, const char *options, char **afterwards);

#endif
