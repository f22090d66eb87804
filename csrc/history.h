/* Who used which pages, and when they came back. kvstore/pool/eviction.py learns from it. */

#define KV_AGES 32 /* buckets: under a second, then growing by the square root of two */
#define KV_SEEN 1
#define KV_RANKED 2

/* One request's use of a chain. It owns the chain's pages, stored or not, until another does. */
typedef struct {
    double time;    /* when it was last active */
    double counted; /* the age up to which its wait is in `waited` */
    float pace;     /* a running mean of the log2 of its session's pauses */
    int32_t pages, grown, lost;
    uint32_t heir; /* the visit that took most of its pages */
    uint8_t gap, reason, output;
} kv_visit;

typedef struct {
    kv_visit *visits; /* a ring, by number; 0 is no visit */
    uint64_t *ghosts; /* a sample of the keys that are not stored: 32 bits of hash, and the owner */
    uint64_t ghost_mask;
    uint32_t visit_mask, first, last;
    /* By kind of visit and age: pages that were used again, page-seconds of waiting, the rank. */
    float *reused, *waited, *worth;
    float average[KV_AGES]; /* the rank of a kind that has none of its own yet */
    uint8_t *states;        /* of each kind */
    double returns; /* the sum of the squares of the numbers of pages that changed hands */
} kv_history;

void kv_settle(kv_history *h, uint32_t start, uint32_t count, double now);
void kv_finish(kv_history *h, uint32_t visit, int reason, int64_t output, double now);
void kv_sum_rows(float *sums, const float *rows, const int64_t *groups, int64_t n);
