/* The parser for the command that a client asks for. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shim.h"

/* Linux takes at most 6 MiB of arguments and environment. */
#define SPEC_LIMIT (8 << 20)

/* The result points into `data`. On success the caller owns the three lists. */
bool parse_spec(char *data, size_t size, struct spec *spec)
{
    static const char tags[] = "AEF";
    size_t counts[3] = {0};
    *spec = (struct spec){0};
    if (!size || data[size - 1])
        return false;
    for (char *entry = data; entry < data + size; entry += strlen(entry) + 1) {
        if (*entry && strchr(tags, *entry))
            counts[strchr(tags, *entry) - tags]++;
        else if (*entry == 'D' && !spec->directory)
            spec->directory = entry + 1;
        else if (*entry == 'S' && !spec->status)
            spec->status = entry + 1;
        else
            return false;
    }
    if (!counts[0] || counts[2] % 2 || !spec->directory)
        return false;
    char ***lists[] = {&spec->argv, &spec->envp, &spec->files};
    for (int i = 0; i < 3; i++) {
        char **next = *lists[i] = calloc(counts[i] + 1, sizeof *next);
        if (!next)
            fail(EXIT_SDOCKER, NULL, "out of memory");
        for (char *entry = data; entry < data + size; entry += strlen(entry) + 1)
            if (*entry == tags[i])
                *next++ = entry + 1;
    }
    return true;
}

bool read_spec(int fd, struct spec *spec)
{
    struct stat file;
    if (fstat(fd, &file) || file.st_size <= 0 || file.st_size > SPEC_LIMIT)
        return false;
    char *data = malloc(file.st_size);
    if (data && pread(fd, data, file.st_size, 0) == file.st_size && parse_spec(data, file.st_size, spec))
        return true;
    free(data);
    return false;
}
