#include <stdlib.h>
#include <string.h>

#include "shim.h"

int main(int argc, char **argv)
{
    const char *name = argc ? basename(argv[0]) : "sdocker";
    if (strcmp(name, "shim") && strncmp(name, "sdocker", 7))
        run_call(name, argv + 1);
    if (argc == 3 && !strcmp(argv[1], "monitor"))
        run_monitor(atoi(argv[2]), &(struct heritage){ROLE_MAIN, -1, -1, -1, {{-1, -1}, {-1, -1}, {-1, -1}}});
    if (argc == 3 && !strcmp(argv[1], "supervise"))
        run_supervisor(argv[2]);
    if (argc >= 5 && !strcmp(argv[1], "client"))
        run_client(atoi(argv[2]), atoi(argv[3]), argv[4], argc > 5 ? argv + 5 : NULL);
    if (argc == 2 && !strcmp(argv[1], "hold"))
        run_holder();
    if (argc == 2 && !strcmp(argv[1], "report"))
        run_report();
    fail(EXIT_SDOCKER, "use `sdocker run`", "this program is a part of sdocker, and no command of its own");
}
