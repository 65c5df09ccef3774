/*
 * Publishes a port. The user's own process listens on the node and this one relays, so the node's firewall and its
 * closed ports hold, which they would not with Docker's address translation.
 */
#include <errno.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

/* The loopback interface, and one for each network that a container may be on. */
enum { MAX_INTERFACES = 65 };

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

/* The container's own addresses come first, since a server may trust its localhost more than other clients. */
static int call_server(int port)
{
    struct ifreq interfaces[MAX_INTERFACES];
    struct ifconf list = {.ifc_len = sizeof interfaces, .ifc_req = interfaces};
    int any = socket(AF_INET, SOCK_DGRAM, 0);
    if (ioctl(any, SIOCGIFCONF, &list))
        list.ifc_len = 0;
    close(any);
    /* The kernel lists the loopback interface first. */
    size_t count = list.ifc_len / sizeof *interfaces;
    for (size_t i = 1; i <= count; i++) {
        struct sockaddr_in v4;
        memcpy(&v4, &interfaces[i % count].ifr_addr, sizeof v4);
        v4.sin_port = htons(port);
        int fd = call(&v4, sizeof v4);
        if (fd >= 0)
            return fd;
    }
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    return call(&v6, sizeof v6);
}

static _Noreturn void relay(int outside, int port)
{
    int inside = call_server(port);
    if (inside < 0)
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
