/* Messages between the shim's roles, and errors for the user. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "shim.h"

union control {
    struct cmsghdr align;
    char space[CMSG_SPACE(sizeof(struct ucred)) + CMSG_SPACE(sizeof(int))];
};

int complaints = STDERR_FILENO;

static size_t message_size(int kind)
{
    size_t header = offsetof(struct message, state);
    if (kind == MSG_BECOME)
        return header + sizeof(struct ids);
    if (kind == MSG_SANDBOX)
        return header + sizeof(uint32_t[2]);
    return header + (kind == MSG_TASK ? sizeof(uint64_t[LIMITS]) : kind == MSG_START ? sizeof(struct state) : 0);
}

bool send_message(int socket, const struct message *message, int fd)
{
    union control control = {0};
    struct iovec data = {(void *)message, message_size(message->kind)};
    struct msghdr header = {.msg_iov = &data, .msg_iovlen = 1};
    if (fd >= 0) {
        header.msg_control = &control;
        header.msg_controllen = CMSG_SPACE(sizeof fd);
        control.align =
            (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(CMSG_FIRSTHDR(&header)), &fd, sizeof fd);
    }
    return TEMP_FAILURE_RETRY(sendmsg(socket, &header, MSG_NOSIGNAL)) >= 0;
}

bool send_word(int socket, enum kind kind, int value, int fd)
{
    return send_message(socket, &(struct message){.kind = kind, .value = value}, fd);
}

/* False when the peer is gone or talks nonsense. `*fd` is -1 if no descriptor came. */
bool receive_message(int socket, struct message *message, int *fd)
{
    union control control;
    struct iovec data = {message, sizeof *message};
    struct msghdr header = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    *fd = -1;
    ssize_t size;
    /* A peer that left with our last message unread is reported once, ahead of its own last words. */
    do
        size = recvmsg(socket, &header, MSG_CMSG_CLOEXEC);
    while (size < 0 && (errno == EINTR || errno == ECONNRESET));
    if (size < 0)
        return false;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(&header); part; part = CMSG_NXTHDR(&header, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t i = 0; CMSG_LEN((i + 1) * sizeof(int)) <= part->cmsg_len; i++) {
            if (*fd >= 0)
                close(*fd);
            memcpy(fd, CMSG_DATA(part) + i * sizeof(int), sizeof(int));
        }
    }
    if ((size_t)size >= message_size(0) && (size_t)size == message_size(message->kind) &&
        !(header.msg_flags & (MSG_TRUNC | MSG_CTRUNC)))
        return true;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    return false;
}

bool write_all(int fd, const char *data, size_t size)
{
    while (size) {
        ssize_t written = TEMP_FAILURE_RETRY(write(fd, data, size));
        if (written < 0 && errno == EAGAIN && poll(&(struct pollfd){fd, POLLOUT, 0}, 1, -1) >= 0)
            continue;
        if (written < 0)
            return false;
        data += written;
        size -= written;
    }
    return true;
}

int failure_status;

void fail(int status, const char *hint, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (hint)
        dprintf(complaints, "sdocker: error: %s\nsdocker: hint: %s\n", text, hint);
    else
        dprintf(complaints, "sdocker: error: %s\n", text);
    _exit(failure_status ? failure_status : status);
}
