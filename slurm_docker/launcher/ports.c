/*
 * Publishes a port. The user's own process listens on the node and this one relays, so the node's firewall and its
 * closed ports hold, which they would not with Docker's address translation.
 */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

static int call(const void *address, socklen_t size)
{
    int fd = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM, 0);
    if (!connect(fd, address, size))
        return fd;
    close(fd);
    return -1;
}

static _Noreturn void copy(int from, int to)
{
    char data[65536];
    ssize_t size;
    setsockopt(to, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    while ((size = read(from, data, sizeof data)) > 0 && write_all(to, data, size))
        ;
    /* A clean end closes one direction. A failure also wakes the process that copies the other. */
    shutdown(to, size ? SHUT_RDWR : SHUT_WR);
    if (size)
        shutdown(from, SHUT_RDWR);
    _exit(0);
}

static _Noreturn void relay(int outside, int port)
{
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    int inside = call(&v4, sizeof v4);
    if (inside < 0 && (inside = call(&v6, sizeof v6)) < 0)
        _exit(1);
    pid_t other = fork();
    if (other < 0)
        _exit(1);
    other ? copy(outside, inside) : copy(inside, outside);
}

/* Consumes `listener`. The processes are the monitor's descendants, and so end with the command. */
void port_serve(int listener, int port)
{
    if (fork()) {
        close(listener);
        return;
    }
    if (dup2(listener, STDIN_FILENO) < 0 || syscall(SYS_close_range, 1, ~0u, 0))
        _exit(EXIT_SDOCKER);
    signal(SIGCHLD, SIG_IGN);
    for (;;) {
        int outside = accept(STDIN_FILENO, NULL, NULL);
        if (outside >= 0 && fork() == 0) {
            close(STDIN_FILENO);
            relay(outside, port);
        }
        if (outside < 0 && errno != ECONNABORTED)
            sleep(1);
        close(outside);
    }
}
