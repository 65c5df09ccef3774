/* A libnvidia-ml.so.1 for the simulated GPUs: enough for nvidia-ml-py and Slurm's AutoDetect=nvml. */
#include <string.h>

#include "sim.h"

enum { OK, INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, NO_DRIVER = 9, LOST = 15 };
enum { TESLA = 2 };

struct pci {
    char legacy_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char id[32];
};

static const struct gpu *visible[GPUS];
static unsigned count;

/* Tests write a number to such a file to change the GPUs. */
static int setting(const char *path, int usual)
{
    FILE *file = fopen(path, "r");
    if (!file)
        return usual;
    int value;
    int is_read = fscanf(file, "%d", &value) == 1;
    fclose(file);
    return is_read ? value : usual;
}

int nvmlInit_v2(void)
{
    /* The benchmark makes this file to count the calls. */
    FILE *tally = access("/run/lab/nvml-calls", W_OK) ? NULL : fopen("/run/lab/nvml-calls", "a");
    if (tally) {
        fputc('.', tally);
        fclose(tally);
    }
    /* Tests make this file to stand for a driver that has locked up. */
    while (access("/run/lab/nvml-hangs", F_OK) == 0)
        usleep(100000);
    if (access("/dev/nvidiactl", R_OK | W_OK))
        return NO_DRIVER;
    count = usable_gpus(visible);
    return OK;
}

int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return code == NO_DRIVER ? "Driver Not Loaded" : "Not Supported"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, DRIVER), OK; }
int nvmlSystemGetNVMLVersion(char *text, unsigned size) { return snprintf(text, size, "12." DRIVER), OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = 12080, OK; }
int nvmlDeviceGetCount_v2(unsigned *result) { return *result = count, OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const struct gpu **gpu)
{
    if (index >= count)
        return INVALID;
    if ((int)visible[index]->position == setting("/run/lab/gpu-lost", -1))
        return LOST;
    return *gpu = visible[index], OK;
}

int nvmlDeviceGetBrand(const struct gpu *gpu, int *brand) { return *brand = setting("/run/lab/gpu-brand", TESLA), OK; }
int nvmlDeviceGetCudaComputeCapability(const struct gpu *gpu, int *major, int *minor) { return *major = 8, *minor = 6, OK; }

int nvmlDeviceGetName(const struct gpu *gpu, char *text, unsigned size)
{
    return snprintf(text, size, gpu->instance ? "Lab GPU MIG 1g.10gb" : "Lab GPU"), OK;
}

int nvmlDeviceGetUUID(const struct gpu *gpu, char *text, unsigned size) { return gpu_uuid(gpu, text, size), OK; }
int nvmlDeviceGetMinorNumber(const struct gpu *gpu, unsigned *minor) { return *minor = gpu->minor, OK; }

int nvmlDeviceGetPciInfo_v3(const struct gpu *gpu, struct pci *pci)
{
    *pci = (struct pci){.bus = gpu->bus};
    snprintf(pci->legacy_id, sizeof pci->legacy_id, "0000:%02X:00.0", gpu->bus & 0xff);
    snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", gpu->bus);
    return OK;
}

int nvmlDeviceGetCpuAffinity(const struct gpu *gpu, unsigned words, unsigned long *set)
{
    memset(set, 0, words * sizeof *set);
    set[0] = 0xffff;
    return OK;
}

int nvmlDeviceGetMigMode(const struct gpu *gpu, unsigned *now, unsigned *next) { return *now = *next = is_split(gpu), OK; }
int nvmlDeviceGetMaxMigDeviceCount(const struct gpu *gpu, unsigned *slots) { return *slots = SLOTS, OK; }
int nvmlDeviceGetGpuInstanceId(const struct gpu *gpu, unsigned *id) { return *id = gpu->instance, OK; }
int nvmlDeviceGetComputeInstanceId(const struct gpu *gpu, unsigned *id) { return *id = 0, OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(const struct gpu *card, unsigned index, const struct gpu **instance)
{
    const struct gpu *found[SLOTS];
    return index < usable_instances(card, found) ? (*instance = found[index], OK) : NOT_FOUND;
}

struct attributes {
    unsigned engines[6], gpu_slices, compute_slices;
    unsigned long long megabytes;
};

int nvmlDeviceGetAttributes_v2(const struct gpu *gpu, struct attributes *attributes)
{
    return *attributes = (struct attributes){.gpu_slices = 1, .compute_slices = 1, .megabytes = 9728}, OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(const struct gpu *gpu, unsigned *n, void *list) { return *n = 0, OK; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(const struct gpu *gpu, unsigned *n, void *list) { return *n = 0, OK; }
int nvmlDeviceGetNvLinkState(const struct gpu *gpu, unsigned link, unsigned *active) { return *active = 0, OK; }
int nvmlDeviceGetSupportedMemoryClocks(const struct gpu *gpu, unsigned *n, unsigned *mhz)
{
    return *n = 1, *mhz = 1000, OK;
}

int nvmlDeviceGetSupportedGraphicsClocks(const struct gpu *gpu, unsigned memory, unsigned *n, unsigned *mhz)
{
    return *n = 1, *mhz = 1000, OK;
}

#define ABSENT(name) int name(void) { return UNSUPPORTED; }
ABSENT(nvmlDeviceGetApplicationsClock)
ABSENT(nvmlDeviceGetNvLinkRemotePciInfo_v2)
ABSENT(nvmlDeviceGetProcessUtilization)
ABSENT(nvmlDeviceResetApplicationsClocks)
ABSENT(nvmlDeviceResetGpuLockedClocks)
ABSENT(nvmlDeviceResetMemoryLockedClocks)
ABSENT(nvmlDeviceSetApplicationsClocks)
ABSENT(nvmlDeviceSetGpuLockedClocks)
ABSENT(nvmlDeviceSetMemoryLockedClocks)
