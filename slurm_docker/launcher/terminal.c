/* Relays between the task's terminal and one in the container: job control needs the latter.
 * For a detached command the monitor does that, between the keeper's pipes and the terminal. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include "shim.h"

static int master = -1, logged = -1, keyboard = STDIN_FILENO, screen;
static struct termios saved;
static char typed[4096];
static size_t typed_size;

/* Returns the side that the command gets. */
int terminal_open(int monitor, int log_fd, bool copies_modes)
{
    logged = log_fd;
    struct message reply;
    if (!send_word(monitor, MSG_PTY, 0, -1) || !receive_message(monitor, &reply, &master))
        fail(EXIT_SDOCKER, NULL, "the container ended before its command started");
    errno = reply.value;
    int slave = master < 0 || unlockpt(master) ? -1 : ioctl(master, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (slave < 0 || tcgetattr(keyboard, &saved))
        fail(EXIT_SDOCKER, "leave out -t", "can't open a terminal in the container: %m");
    screen = isatty(STDOUT_FILENO) ? STDOUT_FILENO : isatty(STDERR_FILENO) ? STDERR_FILENO : keyboard;
    if (copies_modes)
        tcsetattr(slave, TCSANOW, &saved);
    terminal_resize();
    struct termios raw = saved;
    cfmakeraw(&raw);
    tcsetattr(keyboard, TCSADRAIN, &raw);
    fcntl(master, F_SETFL, O_NONBLOCK);
    return slave;
}

int terminal_open_detached(bool writes_returns)
{
    struct termios modes;
    master = open("/dev/ptmx", O_RDWR | O_NOCTTY | O_CLOEXEC | O_NONBLOCK);
    int slave = master < 0 || unlockpt(master) ? -1 : ioctl(master, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (slave < 0 || tcgetattr(slave, &modes))
        fail(EXIT_SDOCKER, "leave out -t", "can't open a terminal in the container: %m");
    /* Scripts read the log, and would trip over carriage returns. */
    if (!writes_returns)
        modes.c_oflag &= ~OPOST;
    tcsetattr(slave, TCSANOW, &modes);
    screen = STDOUT_FILENO;
    terminal_set_size(24, 80);
    return slave;
}

void terminal_set_size(int rows, int columns)
{
    ioctl(master, TIOCSWINSZ, &(struct winsize){.ws_row = rows, .ws_col = columns});
}

void terminal_resize(void)
{
    struct winsize size;
    if (!ioctl(STDIN_FILENO, TIOCGWINSZ, &size))
        ioctl(master, TIOCSWINSZ, &size);
}

void terminal_watch(struct pollfd watched[2])
{
    watched[0] = (struct pollfd){master < 0 || typed_size ? -1 : keyboard, POLLIN, 0};
    watched[1] = (struct pollfd){master, POLLIN | (typed_size ? POLLOUT : 0), 0};
}

static bool show(void)
{
    char output[16384];
    ssize_t size = read(master, output, sizeof output);
    if (size > 0)
        write_all(screen, output, size);
    if (size > 0 && logged >= 0)
        write_all(logged, output, size);
    return size > 0;
}

void terminal_relay(const struct pollfd watched[2])
{
    if (watched[0].revents) {
        ssize_t size = read(keyboard, typed, sizeof typed);
        if (size > 0)
            typed_size = size;
        else if (size == 0 || errno != EAGAIN)
            keyboard = -1; /* A hang-up reaches the command as a forwarded SIGHUP. */
    }
    ssize_t written = typed_size ? write(master, typed, typed_size) : 0;
    if (written > 0)
        memmove(typed, typed + written, typed_size -= written);
    if (watched[1].revents & POLLIN)
        show();
}

void terminal_close(void)
{
    if (master < 0)
        return;
    while (show())
        ;
    tcsetattr(STDIN_FILENO, TCSADRAIN, &saved);
}
