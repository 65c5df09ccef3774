/*
 * Gives srun, sbatch and salloc the --container-* options, by putting `sdocker-spank` in front of
 * the task's command. What the options mean is decided there, as the user. Nothing here fails in a
 * context where Slurm would drain the node for it.
 *
 * Arguments in plugstack.conf: program=PATH of sdocker-spank, and prefix=WORD in place of "container".
 */
#include <ctype.h>
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <slurm/slurm_version.h>
#include <slurm/spank.h>

SPANK_PLUGIN(sdocker, 1)

/* `sdocker doctor` looks for this text, as a plugin for another Slurm can't be loaded and asked. */
#define TEXT(number) #number
#define EXPANDED(number) TEXT(number)
const char sdocker_built_for[] = "sdocker-built-for-slurm=" EXPANDED(SLURM_VERSION_NUMBER);

#define PASSED "SDOCKER_SPANK_"
/* Slurm sends only an option's last value, but it sends every SLURM_ variable, whatever --export says. */
#define ALL_MOUNTS "SLURM_SDOCKER_MOUNTS"
/* For the same reason, the options' variables travel under this prefix too. */
#define CARRIED "SLURM_SDOCKER_ENV_"
/* Slurm keeps one set of options for all parts of a heterogeneous step, so each part's travel as PART<N>_<KEY>. */
#define PART "SLURM_SDOCKER_PART"
/* How Slurm sends a batch job's options. It leaves some in the task's environment, for a later sbatch to send again. */
#define SLURMS_COPY "_SLURM_SPANK_OPTION_sdocker_"
/* srun puts this before the command, and sdocker-spank takes it away. Without the plugin, the node fails on it. */
#define GUARD "/sdocker-plugin-is-missing-on-this-node:"
/*
 * A plugin can't change a batch script. But bash expands BASH_ENV before it runs one, so sbatch puts this in front of
 * that variable, and the node's plugin takes it away. Without the plugin, bash says why and ends.
 */
#define SCRIPT_GUARD "/$(echo 'sdocker: error: " GUARD " the script would run on the host' >&2; kill -KILL $$)"

enum { IMAGE, MOUNTS, NAME };

static struct {
    const char *key, *argument, *help;
    /* `given` is the value in the part of the command line that is being read. */
    char *value, *given;
    char name[SPANK_OPTION_MAXLEN];
} options[] = {
    [IMAGE] = {.key = "image",
               .argument = "[REGISTRY#]IMAGE[:TAG]|PATH",
               .help = "run each task in a container of this image"},
    [MOUNTS] = {.key = "mounts", .argument = "SRC[:DST[:FLAGS]][,...]", .help = "mount these paths in the container"},
    [NAME] = {.key = "name", .argument = "NAME[:MODE]", .help = "keep the container for the job's later steps, or use it"},
    {.key = "workdir", .argument = "PATH", .help = "start in this directory of the container"},
    {.key = "env", .argument = "NAME[,...]", .help = "let the job's value of these variables win over the image's"},
    {.key = "mount-home", .help = "mount your home directory"},
    {.key = "no-mount-home", .help = "don't mount your home directory (the default)"},
    {.key = "entrypoint", .help = "run the command through the image's entrypoint"},
    {.key = "no-entrypoint", .help = "don't use the image's entrypoint (the default)"},
    {.key = "readonly", .help = "make the image's files read-only"},
    {.key = "slurm-commands", .help = "make srun and the rest work inside (the default for sbatch and salloc)"},
    {.key = "no-slurm-commands", .help = "don't bring Slurm's commands into the container"},
    {.key = "remap-root", .help = "appear as root in the container, with the image writable"},
    {.key = "no-remap-root", .help = "run as yourself (the default)"},
    {.key = "writable", .help = "make all of the image's files yours"},
    {.key = "save", .argument = "PATH", .help = "save the container's files as a .sqsh when the tasks have ended"},
    {.key = "unshare", .argument = "net,ipc,uts", .help = "give the container these namespaces of its own"},
    {.key = "entrypoint-log", .help = "show the entrypoint's output (always so)"},
};
#define OPTIONS (int)(sizeof options / sizeof *options)

static const char *program = "/usr/local/bin/sdocker-spank", *prefix = "container";

/* Whether `last` is the final entry of a list with commas. */
static bool ends_with(const char *list, const char *last)
{
    size_t size = strlen(list), tail = strlen(last);
    return size >= tail && !strcmp(list + size - tail, last) && (size == tail || list[size - tail - 1] == ',');
}

static bool starts_with(const char *text, const char *start)
{
    return !strncmp(text, start, strlen(start));
}

static char *joined(const char *one, const char *between, const char *other)
{
    char *all;
    if (asprintf(&all, "%s%s%s", one, between, other) < 0)
        abort();
    return all;
}

static char *variable_name(const char *start, const char *key)
{
    char *name = joined(start, "", key);
    for (char *letter = name; *letter; letter++)
        *letter = *letter == '-' ? '_' : toupper(*letter);
    return name;
}

/* Returns the name of the first variable whose NAME=VALUE has this start, or NULL. */
static char *first_variable(char **env, const char *start)
{
    for (; env && *env; env++)
        if (starts_with(*env, start) && strchr(*env, '='))
            return strndup(*env, strcspn(*env, "="));
    return NULL;
}

static char *with_mount(const char *earlier, const char *value)
{
    const char *inherited = getenv(ALL_MOUNTS);
    /* An enclosing sbatch hands on only its last value. */
    if (!earlier)
        return strdup(inherited && ends_with(inherited, value) ? inherited : value);
    return ends_with(earlier, value) ? strdup(earlier) : joined(earlier, ",", value);
}

/* sbatch reads a script's #SBATCH lines first, and then lets what an enclosing job has handed on win over them. */
static void forget_inherited(const char *option, const char *value)
{
    char *name = joined("SLURM_SPANK_" SLURMS_COPY, "", option);
    for (char *letter = name; *letter; letter++)
        if (*letter == '-')
            *letter = '_';
    if (getenv(name) && strcmp(getenv(name), value))
        unsetenv(name);
    free(name);
}

static int take_option(int index, const char *value, int remote)
{
    value = options[index].argument ? value : "1";
    if (!value || !*value) {
        if (!remote)
            slurm_error("sdocker: --%s needs a value: %s", options[index].name, options[index].argument);
        return remote ? 0 : -1;
    }
    if (spank_context() == S_CTX_ALLOCATOR && options[index].argument)
        forget_inherited(options[index].name, value);
    free(options[index].value);
    options[index].value = strdup(value);
    if (!remote)
        options[index].given = index == MOUNTS ? with_mount(options[index].given, value) : strdup(value);
    return 0;
}

static void carry_variables(void)
{
    for (const char **form = (const char *[]){"SDOCKER_CONTAINER_", "PYXIS_CONTAINER_", NULL}; *form; form++)
        for (int i = 0; i < OPTIONS; i++) {
            char *name = variable_name(*form, options[i].key);
            if (getenv(name))
                setenv(joined(CARRIED, "", name), getenv(name), 1);
        }
}

/* Each part's --het-group, with a colon between parts. Slurm reads a part's options once for each of its groups. */
static char *het_groups(void)
{
    FILE *file = fopen("/proc/self/cmdline", "re");
    char *groups = "", *word = NULL;
    size_t size;
    for (bool is_value = false; file && getdelim(&word, &size, '\0', file) > 0;) {
        bool is_option = starts_with(word, "--het-g") || starts_with(word, "--pack-g");
        if (is_value || !strcmp(word, ":"))
            groups = joined(groups, "", word);
        else if (is_option && strchr(word, '='))
            groups = joined(groups, "", strchr(word, '=') + 1);
        is_value = is_option && !strchr(word, '=');
    }
    if (file)
        fclose(file);
    return groups;
}

static bool has_variable(spank_t spank, const char *name)
{
    if (!spank_remote(spank))
        return getenv(name) && *getenv(name);
    char first[2] = "";
    spank_err_t result = spank_getenv(spank, name, first, sizeof first);
    return result == ESPANK_NOSPACE || (result == ESPANK_SUCCESS && *first);
}

static bool wants_container(spank_t spank)
{
    bool by_pyxis = has_variable(spank, "PYXIS_CONTAINER_IMAGE") || has_variable(spank, "PYXIS_CONTAINER_NAME");
    return options[IMAGE].value || options[NAME].value || has_variable(spank, "SDOCKER_CONTAINER_IMAGE") ||
           has_variable(spank, "SDOCKER_CONTAINER_NAME") || (by_pyxis && !strcmp(prefix, "container"));
}

static void guard_script(void)
{
    const char *own = getenv("BASH_ENV");
    setenv("BASH_ENV", joined(SCRIPT_GUARD, "", own ? own : ""), 1);
}

/* Slurm calls this after each part of a heterogeneous job's or step's options. */
int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    static int part;
    static char *of_first_part;
    if (spank_remote(spank) || spank_context() == S_CTX_SLURMD)
        return 0;
    if (!part) {
        for (char *name; (name = first_variable(environ, CARRIED)) || (name = first_variable(environ, PART));)
            unsetenv(name);
        carry_variables();
        if (options[MOUNTS].given)
            setenv(ALL_MOUNTS, options[MOUNTS].given, 1);
        /* Not for salloc, whose shell runs here. */
        if (wants_container(spank) && starts_with(program_invocation_short_name, "sbatch"))
            guard_script();
    }
    char start[64], *all = "";
    snprintf(start, sizeof start, PART "%d_", part++);
    for (int i = 0; i < OPTIONS; i++) {
        if (options[i].given) {
            all = joined(joined(all, "\n", options[i].key), "=", options[i].given);
            if (spank_context() == S_CTX_LOCAL)
                setenv(variable_name(start, options[i].key), options[i].given, 1);
        }
        options[i].given = NULL;
    }
    if (!of_first_part)
        of_first_part = all;
    if (!*all || !strcmp(all, of_first_part))
        return 0;
    if (spank_context() == S_CTX_LOCAL)
        return setenv(PART "S", het_groups(), 1);
    slurm_error("sdocker: only a job's first part can have --%s-* options; give each part's to srun", prefix);
    return -1;
}

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
    for (int i = 0; i < argc; i++) {
        if (!strncmp(argv[i], "program=/", 9))
            program = argv[i] + 8;
        else if (!strncmp(argv[i], "prefix=", 7) && argv[i][7])
            prefix = argv[i] + 7;
        else
            slurm_error("sdocker: plugstack.conf: %s is neither program=PATH nor prefix=WORD", argv[i]);
    }
    for (int i = 0; i < OPTIONS; i++) {
        const char *key = options[i].key;
        bool negative = !strncmp(key, "no-", 3);
        if (negative)
            key += strlen("no-");
        snprintf(options[i].name, sizeof options[i].name, "%s%s-%s", negative ? "no-" : "", prefix, key);
        struct spank_option option = {
            options[i].name, (char *)options[i].argument, (char *)options[i].help, !!options[i].argument, i,
            take_option,
        };
        if (spank_option_register(spank, &option) != ESPANK_SUCCESS && spank_context() != S_CTX_SLURMD)
            slurm_error("sdocker: can't add --%s; beside pyxis, set prefix= in plugstack.conf", options[i].name);
    }
    return 0;
}

/* Ends the task itself: Slurm ignores an optional plugin's error, and the command would run on the host. */
static _Noreturn void refuse(const char *cause, const char *hint)
{
    dprintf(STDERR_FILENO, "sdocker: error: %s\nsdocker: hint: %s\n", cause, hint);
    _exit(125);
}

static void pass(spank_t spank, const char *key, const char *value)
{
    if (!value)
        spank_unsetenv(spank, variable_name(PASSED, key));
    else if (spank_setenv(spank, variable_name(PASSED, key), value, 1) != ESPANK_SUCCESS)
        refuse("an option's value can't be passed to the task", "shorten it");
}

static char *first_of_task(spank_t spank, const char *start)
{
    char **env = NULL;
    spank_get_item(spank, S_JOB_ENV, &env);
    return first_variable(env, start);
}

/* Undoes what srun and sbatch did to the variables for their way here. */
static void tidy_variables(spank_t spank)
{
    static char value[128 * 1024];
    for (char *name; (name = first_of_task(spank, CARRIED));) {
        if (spank_getenv(spank, name, value, sizeof value) == ESPANK_SUCCESS && name[strlen(CARRIED)])
            spank_setenv(spank, name + strlen(CARRIED), value, 0);
        if (spank_unsetenv(spank, name) != ESPANK_SUCCESS)
            break;
    }
    for (char *name; (name = first_of_task(spank, SLURMS_COPY)) && spank_unsetenv(spank, name) == ESPANK_SUCCESS;)
        ;
}

/* SPANK doesn't say which part a task belongs to, but slurmstepd's title does: [JOB.STEP] or [JOB.STEP+PART]. */
static void pass_title(spank_t spank)
{
    char title[128] = "";
    FILE *file = fopen("/proc/self/cmdline", "re");
    pass(spank, "title", file && fgets(title, sizeof title, file) ? title : NULL);
    if (file)
        fclose(file);
}

static void wrap_command(spank_t spank)
{
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(23, 11, 0)
    pass(spank, "command", NULL);
    if (spank_prepend_task_argv(spank, 1, &program) != ESPANK_SUCCESS)
        refuse("Slurm won't let the plugin wrap this task", "use `sdocker run`");
#else
    /* There is no call for this yet, but S_JOB_ARGV is the very array that the task executes. It can't grow. */
    int argc;
    char **argv;
    if (spank_get_item(spank, S_JOB_ARGV, &argc, &argv) != ESPANK_SUCCESS || argc < 1)
        refuse("Slurm won't let the plugin wrap this task", "use `sdocker run`");
    /* Not so with --multi-prog, where the first argument is the text of its file. */
    if (argc > 1 && *argv[1] && strchr("#*0123456789 \t\n", *argv[1]) && strpbrk(argv[1], " \t") &&
        !access(argv[0], R_OK) && (access(argv[0], X_OK) || strchr(argv[1], '\n')))
        refuse("before Slurm 23.11, these options can't go with --multi-prog", "put `sdocker run IMAGE` in the file");
    pass(spank, "command", argv[0]);
    argv[0] = strdup(program);
#endif
}

static bool is_on_command_line(const char *text)
{
    FILE *file = fopen("/proc/self/cmdline", "re");
    char *word = NULL;
    size_t size;
    bool is_found = !file;
    while (!is_found && getdelim(&word, &size, '\0', file) > 0)
        is_found = !strcmp(word, text);
    if (file)
        fclose(file);
    return is_found;
}

/* Returns the text of a --multi-prog file with the guard between each line's ranks and its command. */
static char *guarded_lines(const char *text)
{
    char *all;
    size_t size;
    FILE *out = open_memstream(&all, &size);
    if (!out)
        abort();
    for (bool is_continued = false; *text;) {
        const char *ranks = text + strspn(text, " \t"), *command = ranks + strcspn(ranks, " \t\n");
        const char *end = strchrnul(command, '\n');
        bool has_command = !is_continued && *ranks != '#' && command < end;
        fprintf(out, "%.*s%s%.*s\n", (int)(command - text), text, has_command ? " " GUARD : "", (int)(end - command), command);
        is_continued = end > text && end[-1] == '\\';
        text = *end ? end + 1 : end;
    }
    fclose(out);
    return all;
}

/* Slurm only logs options that a node doesn't know, and would run the command there on the host. */
int slurm_spank_local_user_init(spank_t spank, int argc, char **argv)
{
    /* srun sends this very array. */
    if (!wants_container(spank) || spank_get_item(spank, S_JOB_ARGV, &argc, &argv) != ESPANK_SUCCESS || argc < 1)
        return 0;
    /* With --multi-prog, srun has put the text of the file after its name. */
    if (argc > 1 && !is_on_command_line(argv[1]))
        argv[1] = guarded_lines(argv[1]);
    else
        argv[0] = joined(GUARD, "", argv[0]);
    return 0;
}

/* Not in the task, since the site's TaskEpilog gets the step's variables, and may be a bash script too. */
int slurm_spank_user_init(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    static char value[128 * 1024];
    if (spank_getenv(spank, "BASH_ENV", value, sizeof value) == ESPANK_SUCCESS && starts_with(value, SCRIPT_GUARD)) {
        const char *own = value + strlen(SCRIPT_GUARD);
        if (*own)
            spank_setenv(spank, "BASH_ENV", own, 1);
        else
            spank_unsetenv(spank, "BASH_ENV");
    }
    return 0;
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    tidy_variables(spank);
    if (first_of_task(spank, PART "S=")) {
        pass_title(spank);
    } else if (!wants_container(spank)) {
        for (int i = 0; i < OPTIONS; i++)
            if (options[i].value && strncmp(options[i].key, "no-", 3))
                dprintf(STDERR_FILENO, "sdocker: warning: ignoring --%s without --%s\n", options[i].name,
                        options[IMAGE].name);
        return 0;
    }
    if (access(program, X_OK))
        refuse("sdocker-spank is missing on this node", "an admin can mend that with `sdocker admin install`");
    for (int i = 0; i < OPTIONS; i++)
        pass(spank, options[i].key, options[i].value);
    pass(spank, "prefix", prefix);
    wrap_command(spank);
    return 0;
}
