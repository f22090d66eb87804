/* The pool's loops over pages. kvstore/pool/index.py owns the memory and documents each call.
 * A page is named by the number of its record, and -1 is no page. cffi reads this file too. */

/* What outlives the daemon: see docs/format.md. */
typedef struct {
    uint8_t key[32];
    uint64_t offset;
    uint32_t size;
    uint32_t seal; /* a checksum while the page is published, else 0 */
    uint64_t used;
    int32_t parent;
    uint16_t space;
    uint8_t key_bytes; /* 0 voids the record: it can never be published */
    uint8_t encoding;
} kv_record;

/* What a new daemon works out again. The pages of one key in one family leave together, so one
 * of them, the head, holds the place of all in the tree and among the leaves. */
typedef struct {
    int32_t next; /* in the hash bucket */
    int32_t family;
    int32_t head;
    int32_t pins;
    int32_t children;
    int32_t place;  /* in its heap of leaves, or -1 */
    uint32_t visit; /* its owner */
    int32_t walked; /* scratch for kv_rebuild */
} kv_link;

typedef struct {
    float worth;
    int32_t page;
    uint64_t used;
} kv_leaf;

typedef struct {
    kv_leaf *leaves;
    int32_t count;
} kv_heap;

/* One space. */
typedef struct {
    int32_t family;
    int32_t share;  /* the quota that it counts against; 0 is none */
    uint32_t tribe; /* a hash of its namespace */
    int32_t window; /* the longest that its hits have needed, or 0 if its pages form chains */
    int64_t pages;  /* published */
    int64_t bytes;  /* published or pinned */
    int64_t evicted[9]; /* by how long they had been idle: under 1 s, 4 s, 16 s... */
    double idle_seconds;
} kv_tally;

typedef struct {
    kv_record *records;
    kv_link *links;
    kv_tally *tallies;
    kv_heap *heaps;
    kv_history *history;
    int32_t *buckets;
    int32_t *spare; /* a stack of unused records */
    int32_t count, spares, shares, pinned;
    int32_t swept, swept_leaves; /* how far kv_rerank has come: heaps, and within the next */
    uint32_t declined;           /* evictions that stopped at pages worth more than the visit */
    uint64_t mask, seed, clock;
    double now;
} kv_index;

typedef struct {
    const uint8_t *keys, *lengths;
    int32_t space;
} kv_keys;

void kv_rebuild(kv_index *ix, int32_t spaces);
int64_t kv_find(kv_index *ix, kv_keys keys, int64_t n, int leading, int32_t *pages);
uint32_t kv_visit_chain(kv_index *ix, kv_keys keys, int64_t n, const int32_t *pages, int64_t found,
                        uint32_t visit, int storing);
uint32_t kv_visit_loose(kv_index *ix, kv_keys keys, int64_t n, const int32_t *pages, int64_t found,
                        uint32_t visit);
void kv_pin(kv_index *ix, const int32_t *pages, int64_t n, int64_t *offsets);
void kv_unpin(kv_index *ix, const int32_t *pages, int64_t n);
void kv_claim(kv_index *ix, kv_keys keys, const int64_t *which, const int64_t *offsets, int64_t n,
              uint32_t size, uint8_t encoding, uint32_t visit, int32_t *pages);
void kv_publish(kv_index *ix, const int32_t *pages, int64_t n);
int kv_rerank(kv_index *ix, int32_t most);
void kv_evict(kv_index *ix, int32_t share, uint32_t visit, int64_t bytes, int64_t spares);
void kv_drop(kv_index *ix, const int32_t *pages, int64_t n);
void kv_move(kv_index *ix, char *arena, const int32_t *pages, const int64_t *offsets, int64_t n);
