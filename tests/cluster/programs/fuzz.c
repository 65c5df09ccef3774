/* Feeds the shim's two parsers seeded mutations of valid input. Built with the sanitizers, which do the judging. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "shim.h"

static size_t mutate(char *data, size_t size, size_t room)
{
    for (int edits = rand() % 4; edits; edits--) {
        if (rand() % 4 == 0)
            size = rand() % room;
        else if (size)
            data[rand() % size] = rand() % 2 ? "\0ADEFS"[rand() % 6] : rand();
    }
    return size;
}

static int fuzz_spec(void)
{
    char seed[64] = "D/work\0Aecho\0A\0EA=1\0F/etc/f\0Ftext\0EB=\0Alast";
    size_t size = mutate(seed, 44, sizeof seed), total = 0;
    /* Exactly sized, so that a read past the end is caught. */
    char *data = memcpy(malloc(size), seed, size);
    struct spec spec;
    int parsed = parse_spec(data, size, &spec);
    if (parsed) {
        char **lists[] = {spec.argv, spec.envp, spec.files};
        total = strlen(spec.directory) + 2 + (spec.status ? strlen(spec.status) + 2 : 0);
        for (int i = 0; i < 3; i++) {
            for (char **entry = lists[i]; *entry; entry++)
                total += strlen(*entry) + 2;
            free(lists[i]);
        }
        assert(total == size);
    }
    free(data);
    return parsed;
}

static int fuzz_message(int pair[2])
{
    char data[sizeof(struct message) + 16] = {rand() % (MSG_NOTICE + 2)}, control[CMSG_SPACE(3 * sizeof(int))] = {0};
    size_t sizes[] = {8, 8 + sizeof(uint64_t[LIMITS]), sizeof(struct message)};
    struct iovec part = {data, mutate(data, sizes[rand() % 3], sizeof data)};
    int fds[] = {0, 1, 2}, count = rand() % 4, fd, lowest = dup(0);
    close(lowest);
    struct msghdr header = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    *CMSG_FIRSTHDR(&header) = (struct cmsghdr){CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&header)), fds, sizeof fds);
    header.msg_controllen = CMSG_SPACE(count * sizeof(int));
    assert(sendmsg(pair[0], &header, 0) >= 0);
    struct message *message = malloc(sizeof *message);
    int taken = receive_message(pair[1], message, &fd);
    assert((fd >= 0) == (taken && count));
    free(message);
    close(fd);
    for (int i = 0; i < 3; i++)
        assert(close(lowest + i) < 0);
    return taken;
}

int main(void)
{
    int pair[2], specs = 0, messages = 0, rounds = 200000;
    assert(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
    srand(1);
    for (int i = 0; i < rounds; i++) {
        specs += fuzz_spec();
        messages += fuzz_message(pair);
    }
    printf("%d %d %d\n", rounds, specs, messages);
}
