/*
 * timer [--cpu] LABEL COMMAND...: prints the label and the command's milliseconds. Its output is read and dropped.
 * With --cpu it adds the milliseconds of CPU time that the whole node has used, until 0.3 s after the command's end.
 */
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static double nodes_cpu(void)
{
    double used = 0;
    FILE *v1 = fopen("/sys/fs/cgroup/cpuacct/cpuacct.usage", "re");
    FILE *v2 = fopen("/sys/fs/cgroup/cpu.stat", "re");
    if (v1 && fscanf(v1, "%lf", &used) == 1)
        return used / 1e6;
    if (v2 && fscanf(v2, "usage_usec %lf", &used) == 1)
        return used / 1e3;
    _exit(2);
}

int main(int argc, char **argv)
{
    static char data[1 << 16];
    int output[2], status;
    int with_cpu = argc > 1 && !strcmp(argv[1], "--cpu");
    argc -= with_cpu;
    argv += with_cpu;
    double cpu = with_cpu ? nodes_cpu() : 0;
    double start = now();
    if (argc < 3 || pipe(output))
        return 2;
    if (fork() == 0) {
        dup2(output[1], STDOUT_FILENO);
        close(output[0]);
        close(output[1]);
        execvp(argv[2], argv + 2);
        _exit(127);
    }
    close(output[1]);
    while (read(output[0], data, sizeof data) > 0)
        ;
    wait(&status);
    printf("%s %.1f", argv[1], now() - start);
    if (with_cpu) {
        usleep(300000);
        printf(" %.1f", nodes_cpu() - cpu);
    }
    putchar('\n');
    return status != 0;
}
