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
 * of them, the head, holds the place of all in the tree and in the eviction queue. */
typedef struct {
    int32_t next; /* in the hash bucket */
    int32_t family;
    int32_t head;
    int32_t pins;
    int32_t children;
    int32_t older, newer; /* in the eviction queue; -1 when outside it */
    int32_t walked;       /* scratch for kv_rebuild */
} kv_link;

typedef struct {
    kv_record *records;
    kv_link *links; /* one more than the records: the last closes the queue into a ring */
    int32_t *buckets;
    int32_t *spare; /* a stack of unused records */
    int32_t count, spares;
    uint64_t mask, seed, clock;
} kv_index;

typedef struct {
    const uint8_t *keys, *lengths;
    int32_t space, family;
} kv_keys;

void kv_rebuild(kv_index *ix, const int32_t *families, int32_t spaces);
int64_t kv_find(kv_index *ix, kv_keys keys, int64_t n, int leading, int32_t *pages);
void kv_visit(kv_index *ix, const int32_t *pages, int64_t n, int chained, uint64_t now);
void kv_pin(kv_index *ix, const int32_t *pages, int64_t n, int64_t *offsets);
void kv_unpin(kv_index *ix, const int32_t *pages, int64_t n);
void kv_claim(kv_index *ix, kv_keys keys, const int64_t *which, const int64_t *offsets, int64_t n,
              uint32_t size, int32_t *pages);
void kv_publish(kv_index *ix, const int32_t *pages, int64_t n);
void kv_evict(kv_index *ix, int64_t bytes, int64_t spares);
void kv_drop(kv_index *ix, const int32_t *pages, int64_t n);
void kv_move(kv_index *ix, char *arena, const int32_t *pages, const int64_t *offsets, int64_t n);
