#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#include "index.h"

#define R(page) (ix->records[page])
#define L(page) (ix->links[page])
#define RING (ix->count)
/* kill -9 falls between two instructions, so keeping the compiler's order is enough. */
#define IN_ORDER() atomic_signal_fence(memory_order_seq_cst)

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

static uint32_t seal_of(const kv_record *r) {
    uint64_t rest = (uint64_t)r->size << 32 | (uint64_t)r->space << 16 | r->key_bytes << 8;
    return (uint32_t)hash(r->key, fold(r->offset + 1, 0x9E3779B97F4A7C15u) ^ rest ^ r->encoding) | 1;
}

static inline int32_t *bucket(kv_index *ix, const uint8_t *key, int32_t family) {
    return ix->buckets + (hash(key, ix->seed + family) & ix->mask);
}

static inline int has_key(const kv_record *r, const uint8_t *key, uint8_t length) {
    return r->key_bytes == length && !memcmp(r->key, key, 32);
}

/* The eviction queue. A visit queues only the last page of its chain: an ancestor cannot leave
 * before its descendants, and follows the last of them unless a later visit ended on it. */

static void dequeue(kv_index *ix, int32_t page) {
    if (L(page).older < 0) return;
    L(L(page).older).newer = L(page).newer;
    L(L(page).newer).older = L(page).older;
    L(page).older = L(page).newer = -1;
}

static void enqueue(kv_index *ix, int32_t page, int32_t after) {
    L(page).older = after;
    L(page).newer = L(after).newer;
    L(L(after).newer).older = page;
    L(after).newer = page;
}

static void touch(kv_index *ix, int32_t page) {
    dequeue(ix, page);
    enqueue(ix, page, L(RING).older);
    R(page).used = ++ix->clock;
}

/* Link a parentless page, unless that closes a loop. Returns whether `parent` is its parent. */
static inline int adopt(kv_index *ix, int32_t parent, int32_t child) {
    if (R(child).parent >= 0) return R(child).parent == parent;
    for (int32_t up = parent; up >= 0; up = L(child).children ? R(up).parent : -1)
        if (up == child) return 0;
    R(child).parent = parent;
    L(parent).children++;
    return 1;
}

/* Returns 0, and leaves the index alone, if the page's space has that key already. */
static int insert(kv_index *ix, int32_t page) {
    int32_t *first = bucket(ix, R(page).key, L(page).family), head = page;
    for (int32_t other = *first; other >= 0; other = L(other).next) {
        if (L(other).family != L(page).family) continue;
        if (!has_key(&R(other), R(page).key, R(page).key_bytes)) continue;
        if (R(other).space == R(page).space) return 0;
        head = L(other).head;
    }
    L(page).head = head;
    L(page).next = *first;
    *first = page;
    return 1;
}

static void make_void(kv_record *r) {
    r->key_bytes = 0;
    IN_ORDER();
    r->seal = 0;
}

/* Unpublish the page that `at`, a link of its bucket, points to. */
static void unlink_page(kv_index *ix, int32_t *at) {
    int32_t page = *at;
    make_void(&R(page));
    *at = L(page).next;
    dequeue(ix, page);
    if (!L(page).pins) ix->spare[ix->spares++] = page;
}

/* Expects empty buckets, and links that hold nothing but pins. Leaves the queue empty. */
void kv_rebuild(kv_index *ix, const int32_t *families, int32_t spaces) {
    L(RING).older = L(RING).newer = RING;
    for (int32_t page = 0; page < ix->count; page++) {
        kv_record *r = &R(page);
        int32_t ahead = page + 16 < ix->count ? page + 16 : page;
        if (R(ahead).seal && R(ahead).space < spaces)
            __builtin_prefetch(bucket(ix, R(ahead).key, families[R(ahead).space]));
        L(page).older = L(page).newer = L(page).walked = -1;
        if (!r->seal && !L(page).pins) continue;
        L(page).family = r->space < spaces ? families[r->space] : -1;
        if (L(page).family < 0 || (r->seal && (r->seal != seal_of(r) || !insert(ix, page))))
            make_void(r);
    }
    for (int32_t page = 0; page < ix->count; page++) { /* the heads may be other pages now */
        if (!R(page).seal) continue;
        int32_t head = L(page).head, up = R(page).parent;
        int known = up >= 0 && up < ix->count && R(up).seal && L(up).family == L(page).family;
        if (known) R(head).parent = L(up).head;
        if (R(page).used > R(head).used) R(head).used = R(page).used;
        IN_ORDER();
        if (!known || head != page) R(page).parent = -1;
    }
    for (int32_t page = ix->count; page--;) {
        if (!R(page).seal && !L(page).pins) ix->spare[ix->spares++] = page;
        for (int32_t at = page; at >= 0 && R(at).seal && L(at).walked < 0; at = R(at).parent) {
            int32_t up = R(at).parent;
            L(at).walked = page;
            if (up >= 0 && L(up).walked == page) R(at).parent = -1; /* a loop, from damage */
            else if (up >= 0) L(up).children++;
        }
    }
}

static inline int is_page(kv_index *ix, int32_t page, kv_keys k, int64_t i) {
    return R(page).space == k.space && has_key(&R(page), k.keys + 32 * i, k.lengths[i]);
}

/* Look up n <= 32 keys side by side, so that their cache misses overlap. */
static void find_batch(kv_index *ix, kv_keys k, int64_t start, int n, int32_t *pages) {
    int32_t *at[32];
    for (int j = 0; j < n; j++)
        __builtin_prefetch(at[j] = bucket(ix, k.keys + 32 * (start + j), k.family));
    for (uint64_t open = (1ull << n) - 1; open;) {
        for (uint64_t rest = open; rest; rest &= rest - 1) {
            int j = __builtin_ctzll(rest);
            int32_t page = pages[start + j] = *at[j];
            if (page < 0) open ^= 1ull << j;
            else __builtin_prefetch(&R(page)), __builtin_prefetch(at[j] = &L(page).next);
        }
        for (uint64_t rest = open; rest; rest &= rest - 1) {
            int j = __builtin_ctzll(rest);
            if (is_page(ix, pages[start + j], k, start + j)) open ^= 1ull << j;
        }
    }
}

int64_t kv_find(kv_index *ix, kv_keys k, int64_t n, int leading, int32_t *pages) {
    for (int64_t i = 0, batch = 1; i < n;) {
        int64_t end = i + batch < n ? i + batch : n;
        find_batch(ix, k, i, end - i, pages);
        for (; i < end; i++)
            if (leading && pages[i] < 0) return i;
        /* Pages stored together mostly have neighbouring records, which saves the hashing. */
        int32_t page = pages[i - 1];
        while (i < n && ++page < ix->count && R(page).seal && is_page(ix, page, k, i))
            pages[i++] = page;
        batch = i - end >= 16 ? 1 : batch < 32 ? 2 * batch : 32;
    }
    return n;
}

void kv_visit(kv_index *ix, const int32_t *pages, int64_t n, int chained, uint64_t now) {
    int32_t child = -1;
    if (now > ix->clock) ix->clock = now;
    while (n--) { /* backwards, so that what lies beyond a gap leaves first */
        int32_t head = pages[n] < 0 ? -1 : L(pages[n]).head;
        if (head >= 0 && (child < 0 || !adopt(ix, head, child))) touch(ix, head);
        if (chained) child = head;
    }
}

void kv_pin(kv_index *ix, const int32_t *pages, int64_t n, int64_t *offsets) {
    for (int64_t i = 0; i < n; i++) {
        L(pages[i]).pins++;
        offsets[i] = R(pages[i]).offset;
    }
}

void kv_unpin(kv_index *ix, const int32_t *pages, int64_t n) {
    while (n--) {
        int32_t page = pages[n], head = L(page).head;
        if (--L(page).pins) continue;
        if (!R(page).seal) ix->spare[ix->spares++] = page;
        else if (!L(head).children && L(head).older < 0) touch(ix, head);
    }
}

void kv_claim(kv_index *ix, kv_keys k, const int64_t *which, const int64_t *offsets, int64_t n,
              uint32_t size, int32_t *pages) {
    for (int64_t i = 0; i < n; i++) {
        int32_t page = pages[i] = ix->spare[--ix->spares];
        R(page) = (kv_record){.offset = offsets[i], .size = size, .parent = -1, .space = k.space,
                              .key_bytes = k.lengths[which[i]]};
        memcpy(R(page).key, k.keys + 32 * which[i], 32);
        L(page) = (kv_link){.family = k.family, .head = page, .pins = 1, .older = -1, .newer = -1};
    }
}

void kv_publish(kv_index *ix, const int32_t *pages, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        kv_record *r = &R(pages[i]);
        if (i + 8 < n) __builtin_prefetch(bucket(ix, R(pages[i + 8]).key, L(pages[i + 8]).family));
        if (r->seal || !r->key_bytes) continue;
        if (insert(ix, pages[i])) r->seal = seal_of(r);
        else make_void(r); /* another writer won */
    }
}

void kv_evict(kv_index *ix, int64_t bytes, int64_t spares) {
    while ((bytes > 0 || ix->spares < spares) && L(RING).newer != RING) {
        int32_t head = L(RING).newer, parent = R(head).parent, kept = L(head).children;
        int32_t *at = bucket(ix, R(head).key, L(head).family);
        if (parent >= 0) __builtin_prefetch(bucket(ix, R(parent).key, L(head).family));
        dequeue(ix, head); /* a kept page returns when its last child or pin goes */
        for (int32_t page = *at; page >= 0; page = L(page).next)
            if (L(page).head == head) kept |= L(page).pins;
        if (kept) continue;
        if (parent >= 0 && !--L(parent).children && L(parent).older < 0) {
            R(parent).used = R(head).used;
            enqueue(ix, parent, RING);
        }
        while (*at >= 0) {
            if (L(*at).head == head) bytes -= R(*at).size, unlink_page(ix, at);
            else at = &L(*at).next;
        }
    }
}

void kv_drop(kv_index *ix, const int32_t *pages, int64_t n) {
    while (n--) {
        int32_t page = pages[n], *at = bucket(ix, R(page).key, L(page).family);
        if (!R(page).seal) {
            make_void(&R(page));
            continue;
        }
        while (*at != page) at = &L(*at).next;
        unlink_page(ix, at);
    }
}

void kv_move(kv_index *ix, char *arena, const int32_t *pages, const int64_t *offsets, int64_t n) {
    typedef uint64_t pair __attribute__((vector_size(16), aligned(8), may_alias));
    for (int64_t i = 0; i < n; i++) {
        kv_record moved = R(pages[i]);
        memcpy(arena + offsets[i], arena + moved.offset, moved.size);
        moved.offset = offsets[i];
        moved.seal = seal_of(&moved);
        IN_ORDER();
        /* One instruction writes offset, size and seal: the page is in one place or the other. */
        *(volatile pair *)&R(pages[i]).offset = *(pair *)&moved.offset;
    }
}
