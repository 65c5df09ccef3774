/*
 * The programs `sdocker` and `sdocker-spank`. They do what has to be done before Python starts, and then become
 * `_sdocker`, the script that pip puts beside them (see cli/entry.py).
 */
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

static _Noreturn void fail(const char *what, const char *path)
{
    fprintf(stderr, "sdocker: error: can't %s %s: %m\n", what, path);
    fputs("sdocker: hint: to have sdocker elsewhere, make a link and not a copy; or install it again\n", stderr);
    exit(125);
}

static char *beside(const char *directory, const char *name)
{
    char *path;
    if (asprintf(&path, "%s/%s", directory, name) < 0)
        fail("look in", directory);
    return path;
}

static char ignored(int number)
{
    struct sigaction action;
    return !sigaction(number, NULL, &action) && action.sa_handler == SIG_IGN ? '1' : '0';
}

int main(int argc, char **argv)
{
    /* The path that we were called by, as a script would get it. Its last part may be `docker`. */
    char *called = (char *)getauxval(AT_EXECFN), directory[PATH_MAX];
    if (!realpath("/proc/self/exe", directory))
        fail("find", called);
    *strrchr(directory, '/') = '\0';

    char *words[argc + 7], **next = words;
    /* A job's PYTHONHOME and PYTHONPATH are meant for another Python. Only outside a venv may ours depend on them. */
    if (!access(beside(directory, "../pyvenv.cfg"), F_OK) && !access(beside(directory, "python"), F_OK)) {
        *next++ = beside(directory, "python");
        *next++ = "-E";
    }
    char *script = *next++ = beside(directory, "_sdocker");
    *next++ = PROGRAM;
    /* Python ignores both signals from its start on, and forgets how it found them. */
    *next++ = (char[]){ignored(SIGPIPE), ignored(SIGXFSZ), '\0'};
    *next++ = called;
    for (int i = 1; i < argc; i++)
        *next++ = argv[i];
    *next = NULL;

    if (access(script, R_OK))
        fail("read", script);
    execv(words[0], words);
    fail("run", words[0]);
}
