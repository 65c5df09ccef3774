/* Prints all that is below a directory, for an image that has nothing else: tree DIRECTORY */
#define _GNU_SOURCE
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

static void hex(const char *bytes, ssize_t size)
{
    for (ssize_t at = 0; at < size; at++)
        printf("%02x", (unsigned char)bytes[at]);
}

static int show(const char *path, const struct stat *status, int kind, struct FTW *where)
{
    static char content[65536], names[4096];
    ssize_t size = 0;
    hex(path, strlen(path));
    if (kind == FTW_NS) {
        puts(" ghost");
        return 0;
    }
    FILE *file = S_ISREG(status->st_mode) ? fopen(path, "r") : NULL;
    if (file) {
        size = fread(content, 1, sizeof content, file);
        fclose(file);
    } else if (S_ISLNK(status->st_mode)) {
        size = readlink(path, content, sizeof content);
    }
    printf(" %o %u %lu.%lu =", status->st_mode, status->st_uid, status->st_dev, status->st_ino);
    hex(content, size);
    ssize_t length = llistxattr(path, names, sizeof names);
    for (char *name = names; name < names + length; name += strlen(name) + 1) {
        putchar(' ');
        hex(name, strlen(name));
        putchar('=');
        hex(content, lgetxattr(path, name, content, sizeof content));
    }
    putchar('\n');
    return 0;
}

int main(int count, char **words)
{
    return nftw(words[1], show, 16, FTW_PHYS);
}
