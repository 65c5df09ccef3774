/*
 * world [abort|exit|exchange|bench]: rank 0 prints the world's size, an allreduce of the ranks, and each rank's host.
 * `abort` and `exit` end the last rank with 7 while the others wait. `exchange` and `bench` pass large messages.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

enum { LARGE = 8 << 20, NAME = 64 };
static char sent[LARGE], received[LARGE];
static int rank, size;

static void exchange(void)
{
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    memset(sent, rank + 1, LARGE);
    MPI_Sendrecv(sent, LARGE, MPI_CHAR, next, 0, received, LARGE, MPI_CHAR, previous, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    if (received[0] != previous + 1 || received[LARGE - 1] != previous + 1)
        exit(3);
    /* MPI would fall back to copying in silence, so cross-memory attach is also tried by hand. */
    long own[2] = {getpid(), (long)sent}, theirs[2];
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    MPI_Sendrecv(own, 2, MPI_LONG, previous, 1, theirs, 2, MPI_LONG, next, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (process_vm_readv(theirs[0], &(struct iovec){received, 1}, 1, &(struct iovec){(void *)theirs[1], 1}, 1, 0) !=
            1 ||
        received[0] != next + 1)
        exit(4);
}

static double ping_pong(int bytes, int rounds)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < 2 * rounds; i++) {
        if (i % 2 == rank)
            MPI_Send(sent, bytes, MPI_CHAR, !rank, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(received, bytes, MPI_CHAR, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    return (MPI_Wtime() - start) / rounds / 2;
}

static void bench(void)
{
    double latency = 1, transfer = 1, took;
    memset(sent, 1, LARGE);
    for (int i = 0; i < 20; i++) {
        latency = (took = ping_pong(8, 20000)) < latency ? took : latency;
        transfer = (took = ping_pong(4 << 20, 20)) < transfer ? took : transfer;
    }
    if (!rank)
        printf("latency %.1f bandwidth %.2f\n", latency * 1e9, (4 << 20) / transfer / 1e9);
}

/* A peer that is still in MPI would notice the loss, and its failure would race with the first. So the peers say
 * through the working directory that they are out. */
static void fail(int aborts)
{
    char name[NAME];
    int run = getpid();
    MPI_Bcast(&run, 1, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int peer = 0; peer < size - 1; peer++) {
        snprintf(name, NAME, "waiting-%d-%d", run, peer);
        if (rank == peer && creat(name, 0600) < 0)
            exit(5);
        if (rank == peer)
            pause();
        while (rank == size - 1 && unlink(name))
            usleep(10000);
    }
    if (aborts)
        MPI_Abort(MPI_COMM_WORLD, 7);
    exit(7);
}

int main(int argc, char **argv)
{
    const char *mode = argc > 1 ? argv[1] : "";
    char host[NAME], hosts[64][NAME];
    int sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (!strcmp(mode, "abort") || !strcmp(mode, "exit"))
        fail(*mode == 'a');
    if (!strcmp(mode, "exchange"))
        exchange();
    if (!strcmp(mode, "bench"))
        bench();
    gethostname(host, NAME);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Gather(host, NAME, MPI_CHAR, hosts, NAME, MPI_CHAR, 0, MPI_COMM_WORLD);
    if (!rank) {
        printf("size %d sum %d on", size, sum);
        for (int i = 0; i < size; i++)
            printf(" %s", hosts[i]);
        puts("");
    }
    MPI_Finalize();
}
