/* Gives the keeper what it needs of containers' network namespaces. It has threads, and so can't enter one itself. */
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <sched.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "shim.h"

static void set(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY);
    dprintf(fd, "%s", text);
    close(fd);
}

/* Consumes `fd`. In place of one that could not be made, the keeper gets the reason. */
static void give(int fd)
{
    send_word(STDIN_FILENO, MSG_FD, fd < 0 ? errno : 0, fd);
    close(fd);
}

/* For each namespace that comes on stdin, sends back a netlink socket and the two files that count its sockets. */
void run_network(int users, int router)
{
    char groups[32];
    struct message message;
    int network;
    if (setns(users, CLONE_NEWUSER))
        _exit(EXIT_SDOCKER);
    snprintf(groups, sizeof groups, "%u %u", getgid(), getgid());
    while (receive_message(STDIN_FILENO, &message, &network) && !setns(network, CLONE_NEWNET)) {
        close(network);
        /* IPv6 would have each new interface announce itself to all others. A node may have no IPv6 anyway. */
        set("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        set("/proc/sys/net/ipv4/ping_group_range", groups);
        give(socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE));
        give(open("/proc/self/net/sockstat", O_RDONLY));
        give(open("/proc/self/net/sockstat6", O_RDONLY));
        /* A namespace would outlast its container if we stayed in it. */
        if (setns(router, CLONE_NEWNET))
            break;
    }
    _exit(0);
}
