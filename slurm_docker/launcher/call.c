/*
 * What `srun`, `ssh` and their like are inside a container: a client again, but of a monitor outside.
 * The agent outside turns our command into the one that it will run, and then becomes that monitor.
 */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "shim.h"

static int call_agent(const char *program)
{
    const char *name = getenv("SDOCKER_AGENT");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!name || strlen(name) >= sizeof address.sun_path - 1)
        fail(EXIT_SDOCKER, "keep that variable when you clear the environment", "%s needs SDOCKER_AGENT", program);
    strcpy(address.sun_path + 1, name);
    int agent = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    struct ucred peer;
    socklen_t size = sizeof peer;
    /* Anyone can take an abstract name that has become free. */
    if (connect(agent, (struct sockaddr *)&address, offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name)) ||
        getsockopt(agent, SOL_SOCKET, SO_PEERCRED, &peer, &size) || peer.uid != getuid())
        fail(EXIT_SDOCKER, "SDOCKER_AGENT must be the one that this container was given", "%s can't reach the node",
             program);
    return agent;
}

static void add(int spec, const char *tag, const char *text)
{
    if (!write_all(spec, tag, 1) || !write_all(spec, text, strlen(text) + 1))
        fail(EXIT_SDOCKER, NULL, "can't describe the command: %m");
}

void run_call(const char *program, char **arguments)
{
    char text[PATH_MAX];
    int agent = call_agent(program), spec = memfd_create("sdocker-spec", MFD_CLOEXEC), answer;
    add(spec, "D", getcwd(text, sizeof text) ? text : "/");
    add(spec, "A", program);
    while (*arguments)
        add(spec, "A", *arguments++);
    for (char **variable = environ; *variable; variable++)
        add(spec, "E", *variable);

    struct message reply;
    if (!send_word(agent, MSG_CALL, 0, spec) || !receive_message(agent, &reply, &answer) || answer < 0)
        fail(EXIT_SDOCKER, NULL, "%s can't reach the node", program);
    close(spec);
    if (!reply.value)
        run_client(agent, -1, answer, "", NULL);
    ssize_t size = pread(answer, text, sizeof text, 0);
    write_all(STDERR_FILENO, text, size > 0 ? size : 0);
    _exit(reply.value);
}
