/* What `sdocker doctor` compares between a task and its container. */
#include <ctype.h>
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "shim.h"

void run_report(void)
{
    const char *paths[] = {"/proc/self/status", "/proc/self/cgroup"};
    for (int i = 0; i < 2; i++) {
        FILE *file = fopen(paths[i], "re");
        if (!file)
            fail(EXIT_SDOCKER, NULL, "can't read %s: %m", paths[i]);
        for (int letter; (letter = getc(file)) != EOF;)
            putchar(letter);
    }
    DIR *dev = opendir("/dev");
    for (struct dirent *entry; dev && (entry = readdir(dev));) {
        if (strncmp(entry->d_name, "nvidia", 6) || !isdigit(entry->d_name[6]))
            continue;
        printf("Present: /dev/%s\n", entry->d_name);
        if (!faccessat(dirfd(dev), entry->d_name, R_OK | W_OK, 0))
            printf("Usable: /dev/%s\n", entry->d_name);
    }
    exit(0);
}
