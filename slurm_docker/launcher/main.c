#include <stdlib.h>
#include <string.h>

#include "shim.h"

int main(int argc, char **argv)
{
    const char *name = argc ? basename(argv[0]) : "sdocker";
    if (!strcmp(name, "gosu") || !strcmp(name, "su-exec") || !strcmp(name, "setpriv"))
        run_stand_in(argv);
    if (strcmp(name, "shim") && strncmp(name, "sdocker", 7))
        run_call(name, argv + 1);
    if (argc >= 6 && !strcmp(argv[1], "client"))
        run_client(atoi(argv[2]), atoi(argv[3]), atoi(argv[4]), argv[5], argc > 6 ? argv + 6 : NULL);
    if (argc == 3 && !strcmp(argv[1], "enter"))
        run_enter(atoi(argv[2]));
    if (argc == 3 && !strcmp(argv[1], "relay"))
        run_relay(atoi(argv[2]));
    if (argc == 2 && !strcmp(argv[1], "init"))
        run_init();
    if (argc == 2 && !strcmp(argv[1], "copy"))
        run_copier();
    if (argc > 2 && !strcmp(argv[1], "serve"))
        run_server(argv + 2);
    if (argc > 3 && !strcmp(argv[1], "serve-at"))
        run_mounting_server(argv[2], argv + 3);
    if (argc >= 2 && !strcmp(argv[1], "namespace"))
        run_namespace(argc > 2 ? atoi(argv[2]) : -1);
    if (argc == 4 && !strcmp(argv[1], "network"))
        run_network(atoi(argv[2]), atoi(argv[3]));
    if (argc == 3 && !strcmp(argv[1], "monitor"))
        run_monitor(&(struct orders){.master = MASTER_NONE, .client = atoi(argv[2]), .line = -1});
    if (argc == 3 && !strcmp(argv[1], "supervise"))
        run_supervisor(argv[2]);
    if (argc == 2 && !strcmp(argv[1], "report"))
        run_report();
    fail(EXIT_SDOCKER, "use `sdocker run`", "this program is a part of sdocker, and no command of its own");
}
