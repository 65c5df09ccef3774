/* `keys COMMAND...` runs the command with a new session keyring that holds a key. `keys` alone looks for that key. */
#include <linux/keyctl.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    if (argc == 1)
        return syscall(SYS_keyctl, KEYCTL_SEARCH, KEY_SPEC_SESSION_KEYRING, "user", "ticket", 0) < 0;
    if (syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, NULL) < 0 ||
        syscall(SYS_add_key, "user", "ticket", "secret", 6, KEY_SPEC_SESSION_KEYRING) < 0) {
        perror("keys");
        return 2;
    }
    execvp(argv[1], argv + 1);
    return 127;
}
