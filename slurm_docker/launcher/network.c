/* Gives the keeper what it needs of a container's network namespace. It has threads, and so can't enter one itself. */
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <sched.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "shim.h"

/* Sends a netlink socket, and the files that count the namespace's sockets, on stdout. The status is an errno. */
void run_network(int users, int network)
{
    if (setns(users, CLONE_NEWUSER) || setns(network, CLONE_NEWNET))
        _exit(errno);
    /* IPv6 would have each new interface announce itself to all others. A node may have no IPv6 anyway. */
    dprintf(open("/proc/sys/net/ipv6/conf/default/disable_ipv6", O_WRONLY), "1");
    dprintf(open("/proc/sys/net/ipv4/ping_group_range", O_WRONLY), "%u %u", getgid(), getgid());
    int netlink = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);
    if (netlink < 0 || !send_word(STDOUT_FILENO, MSG_FD, 0, netlink))
        _exit(errno);
    send_word(STDOUT_FILENO, MSG_FD, 0, open("/proc/self/net/sockstat", O_RDONLY));
    send_word(STDOUT_FILENO, MSG_FD, 0, open("/proc/self/net/sockstat6", O_RDONLY));
    _exit(0);
}
