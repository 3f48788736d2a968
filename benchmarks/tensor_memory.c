/* Preloaded to count the bytes of CPU tensors, on every thread. Torch gets them from posix_memalign. */
#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <search.h>
#include <stdint.h>

void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *block);

long tensor_bytes, peak_tensor_bytes;

static void *blocks;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread __attribute__((tls_model("initial-exec"))) int in_tree; /* The tree calls free itself. */

static int compare(const void *a, const void *b) { return (a > b) - (a < b); }

int posix_memalign(void **block, size_t alignment, size_t size) {
    if (!(*block = __libc_memalign(alignment, size))) return ENOMEM;
    if (alignment % 64) return 0;
    pthread_mutex_lock(&lock);
    tsearch(*block, &blocks, compare);
    tensor_bytes += malloc_usable_size(*block);
    if (tensor_bytes > peak_tensor_bytes) peak_tensor_bytes = tensor_bytes;
    pthread_mutex_unlock(&lock);
    return 0;
}

void free(void *block) {
    if (block && (uintptr_t)block % 64 == 0 && !in_tree) {
        in_tree = 1;
        pthread_mutex_lock(&lock);
        if (tdelete(block, &blocks, compare)) tensor_bytes -= malloc_usable_size(block);
        pthread_mutex_unlock(&lock);
        in_tree = 0;
    }
    __libc_free(block);
}
