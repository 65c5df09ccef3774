/* Like Slurm's nss_slurm, which Debian doesn't package: it knows user1, but only for the processes of a job. */
#include <grp.h>
#include <nss.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>

static int is_in_job(void)
{
    char text[4096] = "";
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (file) {
        text[fread(text, 1, sizeof text - 1, file)] = '\0';
        fclose(file);
    }
    return strstr(text, "/step_") != NULL;
}

enum nss_status _nss_job_getpwuid_r(uid_t uid, struct passwd *entry, char *buffer, size_t size, int *error)
{
    *entry = (struct passwd){"user1", "x", 2001, 2001, "", "/home/user1", "/bin/bash"};
    return uid == 2001 && is_in_job() ? NSS_STATUS_SUCCESS : NSS_STATUS_NOTFOUND;
}

enum nss_status _nss_job_getgrgid_r(gid_t gid, struct group *entry, char *buffer, size_t size, int *error)
{
    static char *none[] = {NULL};
    *entry = (struct group){gid == 2001 ? "user1" : "project", "x", gid, none};
    return (gid == 2001 || gid == 3001) && is_in_job() ? NSS_STATUS_SUCCESS : NSS_STATUS_NOTFOUND;
}
