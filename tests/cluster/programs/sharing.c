/* Four processes that share 50 MiB of their parent's and a mapped file of 50 MiB in /dev/shm. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 50 << 20 };

int main(void)
{
    int file = open("/dev/shm/shared", O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, SIZE))
        return 1;
    char *shared = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    memset(mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, SIZE);
    for (int child = 0; child < 3 && fork(); child++)
        ;
    memset(shared, 1, SIZE);
    sleep(1);
    while (wait(NULL) > 0)
        ;
    return 0;
}
