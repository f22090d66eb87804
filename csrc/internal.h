/* What the index's files share, and Python does not see. */

#include <stdint.h>
#include <string.h>

#include "history.h"
#include "index.h"

#define R(page) (ix->records[page])
#define L(page) (ix->links[page])
#define S(page) (ix->tallies[R(page).space])

#pragma GCC visibility push(hidden)

static inline uint64_t fold(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint64_t hash(const uint8_t *key, uint64_t h) {
    for (int i = 0; i < 32; i += 8) {
        uint64_t word;
        memcpy(&word, key + i, 8);
        h = fold(h ^ word, 0x9E3779B97F4A7C15u);
    }
    return h;
}

/* history.c */
static inline uint32_t known(kv_history *h, uint32_t visit) {
    return h->last - visit < h->last - h->first ? visit : 0;
}
uint32_t begin_visit(kv_history *h, double now);
void resume_visit(kv_history *h, uint32_t visit, double now);
double age_of(kv_history *h, uint32_t visit, double now);
void hand_over(kv_history *h, uint32_t from, uint32_t to, int32_t pages, double now);
float worth_of(kv_history *h, uint32_t visit, double now);
float window_worth(kv_history *h, uint32_t visit, int64_t window, double now);

/* leaves.c */
void enqueue(kv_index *ix, int32_t page);
void dequeue(kv_index *ix, int32_t page);
void touch(kv_index *ix, int32_t page);
void replace(kv_index *ix, int32_t leaf, int32_t parent);
int32_t victim(kv_index *ix, int32_t share);

/* visit.c */
void haunt(kv_index *ix, const uint8_t *key, uint32_t tribe, uint32_t visit);

/* One key in eight has a ghost, since each costs a cache miss. */
static inline int sampled(const uint8_t *key) {
    uint64_t w[4];
    memcpy(w, key, 32);
    return !((w[0] + w[1] + w[2] + w[3]) * 0x9E3779B97F4A7C15u >> 61);
}

#pragma GCC visibility pop
