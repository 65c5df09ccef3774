/* The stdio of a command that has no client. Its output goes to the monitor's own, which the keeper logs. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include "shim.h"

static int master = -1;

static int open_terminal(void)
{
    struct termios modes;
    master = open("/dev/ptmx", O_RDWR | O_NOCTTY | O_CLOEXEC | O_NONBLOCK);
    int slave = master < 0 || unlockpt(master) ? -1 : ioctl(master, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (slave < 0 || tcgetattr(slave, &modes))
        fail(EXIT_SDOCKER, "leave out -t", "can't open a terminal in the container: %m");
    /* Scripts read the log, and would trip over carriage returns. */
    modes.c_oflag &= ~OPOST;
    tcsetattr(slave, TCSANOW, &modes);
    ioctl(master, TIOCSWINSZ, &(struct winsize){.ws_row = 24, .ws_col = 80});
    return slave;
}

/* The far end of an open stdin stays with the monitor, so that a shell waits on it for good. */
void detach_stdio(int flags, int streams[3])
{
    int ends[2];
    if (flags & DETACH_TERMINAL)
        streams[0] = streams[1] = streams[2] = open_terminal();
    else if (flags & DETACH_OPEN_STDIN && !pipe2(ends, O_CLOEXEC))
        streams[0] = ends[0];
}

/* The terminal's master side, or -1. */
int detach_terminal(void)
{
    return master;
}

/* Returns whether there was output. */
bool detach_relay(void)
{
    char output[16384];
    ssize_t size = master < 0 ? 0 : read(master, output, sizeof output);
    if (size > 0)
        write_all(STDOUT_FILENO, output, size);
    return size > 0;
}
