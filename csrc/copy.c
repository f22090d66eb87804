#include <limits.h>
#include <linux/futex.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "copy.h"

enum { ADDRESS, SLOT_STRIDE, PAGE_OFFSET, BYTES, WIDE, RUN, DIMS };
enum { CACHED_BYTES = 4 << 20 }; /* a copy this small is better left in the CPU's caches */

#ifdef __x86_64__
#include <immintrin.h>

/* Streaming stores skip reading the destination, which halves the traffic to memory. The
 * hardware cannot guess the next piece, so reading ahead carries on there. */
static void stream(char *to, const char *from, int64_t bytes, const char *next) {
    enum { AHEAD = 1024 };
    int64_t i = -(uintptr_t)to & 63;
    memcpy(to, from, i);
    for (; i + 64 <= bytes; i += 64) {
        __builtin_prefetch(i + AHEAD < bytes ? from + i + AHEAD : next + (i + AHEAD - bytes));
        for (int j = 0; j < 64; j += 16)
            _mm_stream_si128((__m128i *)(to + i + j), _mm_loadu_si128((__m128i *)(from + i + j)));
    }
    memcpy(to + i, from + i, bytes - i);
}
#define DRAIN() _mm_sfence()
#else
#define stream(to, from, bytes, next) memcpy(to, from, bytes)
#define DRAIN()
#endif

typedef struct {
    int load, streaming;
    const char *next;
} how;

/* Copy one piece, whose runs lie along `dims` (size, stride) pairs. Returns its end in the page. */
static char *copy_runs(char *page, char *slot, const int64_t *piece, int64_t dims, const how *h) {
    if (dims) {
        const int64_t *dim = piece + DIMS + 2 * (dims - 1);
        for (int64_t i = 0; i < dim[0]; i++)
            page = copy_runs(page, slot + i * dim[1], piece, dims - 1, h);
        return page;
    }
    char *to = h->load ? slot : page, *from = h->load ? page : slot;
    if (h->streaming && piece[RUN] >= 1024) stream(to, from, piece[RUN], h->next);
    else memcpy(to, from, piece[RUN]);
    return page + piece[RUN];
}

void kv_copy(const int64_t *table, int64_t columns, int64_t first, int64_t last,
             const int64_t *pages, const int64_t *slots, int64_t n, int32_t *progress) {
    int64_t bytes = 0;
    for (int64_t row = first; row < last; row++) bytes += n * table[row * columns + BYTES];
    how h = {.load = progress != NULL, .streaming = bytes > CACHED_BYTES};
    for (int64_t row = first; row < last; row++) {
        const int64_t *piece = table + row * columns;
#define PAGE(i) ((char *)(pages[i] + piece[PAGE_OFFSET]))
#define SLOT(i) ((char *)(piece[ADDRESS] + slots[i] * piece[SLOT_STRIDE]))
        for (int64_t i = 0; i < n; i++) {
            int64_t next = i + 1 < n ? i + 1 : i, later = i + 2 < n ? i + 2 : i;
            for (int64_t at = 0; at < 2; at++) { /* start its page-table walks early */
                __builtin_prefetch(PAGE(later) + at * (piece[RUN] - 1));
                __builtin_prefetch(SLOT(later) + at * (piece[RUN] - 1));
            }
            h.next = h.load ? PAGE(next) : SLOT(next);
            copy_runs(PAGE(i), SLOT(i), piece, (columns - DIMS) / 2, &h);
        }
        DRAIN();
        if (!progress) continue;
        if (h.streaming || row + 1 == last) kv_reach(progress, row + 1);
        else __atomic_store_n(progress, row + 1, __ATOMIC_RELEASE);
    }
}

void kv_reach(int32_t *progress, int32_t row) {
    __atomic_store_n(progress, row, __ATOMIC_RELEASE);
    syscall(SYS_futex, progress, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

void kv_wait(int32_t *progress, int32_t row) {
    for (int32_t seen; (seen = __atomic_load_n(progress, __ATOMIC_ACQUIRE)) < row;)
        syscall(SYS_futex, progress, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
}
