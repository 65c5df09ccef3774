/*
 * One static program, which stays beside each command in two parts:
 *
 *   client   what `sdocker run` becomes. It stays outside, and stands in for the command towards Slurm.
 *   monitor  the client's child, which has entered the container. It starts the command and watches it.
 *
 * So the command never leaves its task. A detached command's monitor is the keeper's child instead. In direct mode it
 * is the child of a supervisor that Docker has started, and for `srun` and its like inside a container, client and
 * monitor change sides (call.c). For these three the client sends along all that the command would have inherited.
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
#define DOCKER_STOPS \
    "sdocker: Docker is stopping this container: an admin has stopped it, or restarted Docker without live-restore\n"

enum { LIMITS = 16, CPU_WORDS = 128, NODE_WORDS = 16 };

enum kind {
    /* in direct mode, between sdocker and the supervisor */
    MSG_TASK = 1,   /* with a socket and hard_limits: fork a monitor for it */
    MSG_HELD,       /* any monitor's first word; the kernel stamps it with the monitor's pid */
    MSG_PROBE,      /* asks for the image's files that it reads; answered once for each */
    /* a command inside and the agent outside */
    MSG_CALL,       /* with a spec; answered with the one to run, or with a status and an error's text */
    /* client to monitor */
    MSG_PORT,       /* with a listening socket, whose connections go to the port `value` inside */
    MSG_ROOT,       /* in direct mode, the command is to appear as root */
    MSG_DETACH,     /* the command outlives the client; with a pipe for why it couldn't start, and DETACH_ flags */
    MSG_PTY,        /* asks for a terminal; answered with its master side */
    MSG_LOG,        /* asks for the log's end of stdout or stderr, as `value` says; the keeper provides these and stdin */
    MSG_FD,         /* with a descriptor that the command gets as number `value` */
    MSG_START,      /* with the spec's file and `state`; `value` holds START_ flags */
    MSG_SIGNAL,     /* `value` is the signal, with SIGNAL_ flags; the keeper sends this too */
    /* monitor to client */
    MSG_STOPPED,
    MSG_EXITED,     /* `value` is the wait status; the keeper gets this too */
    MSG_DOCKER_STOPS,
    /* the keeper's orders, which wait on a task's line */
    MSG_NAMESPACE,  /* with a namespace for the monitor, whose CLONE_ flag is `value` */
    MSG_DISGUISE,   /* with a namespace for the command alone */
    MSG_GROUP,      /* `value` is the monitor's group */
    MSG_BECOME,     /* with the command's `ids`; `value` holds BECOME_ flags */
    MSG_PROCESSES,  /* `value` is the command's limit on processes, or 0 */
    MSG_EXPENDABLE, /* if the job's memory runs out, the kernel is to end this command first */
    MSG_PROGRAM,    /* with this program on a read-only mount, which is to take the further orders */
    MSG_FILTER,     /* the command gets the filter of system calls; `value` is `may_mount` */
    MSG_CLIENT,     /* the last order, with the monitor's end of the client's socket; `value` is `is_guest` */
    /* keeper to client */
    MSG_RELEASED,   /* it has dealt with the task's end; with a file of lines for stderr, if there are any */
    MSG_NOTICE,     /* with such a file, while the command runs; the monitor passes it on */
    /* keeper to monitor */
    MSG_RESIZE,     /* `value` has a detached terminal's rows in its upper half, and the columns in its lower */
    /* an order of the keeper's, or in direct mode of the client's */
    MSG_SANDBOX,    /* the command gets only these `capabilities`, and neither the task's keyring nor its descriptors */
};

/* The user namespace, and those of mounts and host name that root inside may change. */
enum { DISGUISES = 3 };
enum { BECOME_WITH_RANGE = 1, BECOME_WITH_SETUID = 2 };
enum { START_TERMINAL = 1 };
enum { DETACH_TERMINAL = 1, DETACH_RETURNS = 2 };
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
        uint32_t capabilities[2];
        uint64_t hard_limits[LIMITS];
        struct state state;
    };
};

/* The command. On the wire: strings that each start with a tag (A, E, F or D) and end with a NUL. */
struct spec {
    /* `files` alternates paths and contents, which are written before the command starts. */
    char **argv, **envp, **files;
    const char *directory;
    /* If it is given, the exit status for a command that can't be started. */
    const char *status;
};
/* Unless it is 0, `fail` ends with this in place of its own status. */
extern int failure_status;

/* How a command comes to appear as another user. */
struct disguise {
    int namespaces[DISGUISES], count;
    bool makes_namespace, has_range, has_setuid;
    struct ids ids;
};

/* What a command is kept from. */
struct confinement {
    bool is_filtered, may_mount, is_sandbox;
    uint64_t capabilities;
    rlim_t processes;
};

/* Whom a monitor answers to, besides its client. */
enum master { MASTER_NONE, MASTER_KEEPER, MASTER_SUPERVISOR };

struct orders {
    enum master master;
    int client, line;
    /* Whether it is a command of `exec`, for which the container does not wait. */
    bool is_guest;
    struct confinement confinement;
    struct disguise disguise;
};

/* wire.c */
extern int complaints; /* where `fail` writes */
bool send_message(int socket, const struct message *message, int fd);
bool send_word(int socket, enum kind kind, int value, int fd);
bool receive_message(int socket, struct message *message, int *fd);
bool write_all(int fd, const char *data, size_t size);
_Noreturn void fail(int status, const char *hint, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* spec.c */
bool parse_spec(char *data, size_t size, struct spec *spec);
bool read_spec(int fd, struct spec *spec);

/* process.c */
void capture_state(struct state *state);
void set_oom_score(int adjustment);
void limit_processes(rlim_t count);
void restore_state(const struct state *state);
int block_signals(void);
void end_descendants(void);
int shell_status(int wait_status);
_Noreturn void exec_command(const struct spec *spec);

/* logging.c */
int log_open(int monitor, int stream);
int log_tee(int stream, int log);
void log_drain(void);

/* enter.c */
pid_t enter_start(int line);
void enter_show(int file);
bool enter_release(int line, bool has_failed);

/* filter.c */
void filter_install(bool may_mount, bool has_stand_ins);

/* sandbox.c */
void sandbox_take_order(struct confinement *confinement, const struct message *order);
void sandbox_limit_capabilities(const struct confinement *confinement);
void sandbox_leave_keyring(const struct confinement *confinement);
bool sandbox_keeps(int fd, const struct spec *spec);

/* ports.c */
void port_serve(int listener, int port);

/* users.c */
void take_on_rights(const struct disguise *disguise, const struct confinement *confinement);
void pass_capabilities_on(void);
_Noreturn void run_stand_in(char **argv);

/* terminal.c */
int terminal_open(int monitor, int log_fd, bool copies_modes);
int terminal_open_detached(bool writes_returns);
void terminal_set_size(int rows, int columns);
void terminal_watch(struct pollfd watched[2]);
void terminal_relay(const struct pollfd watched[2]);
void terminal_resize(void);
void terminal_close(void);

_Noreturn void run_call(const char *program, char **arguments);
_Noreturn void run_report(void);
_Noreturn void run_namespace(int parent);
_Noreturn void run_network(int users, int network);
_Noreturn void run_init(void);
_Noreturn void run_copier(void);
_Noreturn void run_server(char **argv);
_Noreturn void run_mounting_server(const char *directory, char **argv);
_Noreturn void run_relay(pid_t keeper);
_Noreturn void run_enter(int line);
_Noreturn void run_supervisor(const char *path);
_Noreturn void run_monitor(const struct orders *orders);
_Noreturn void run_client(int monitor, int line, int spec, const char *options, char **afterwards);

#endif
