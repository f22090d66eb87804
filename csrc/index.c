#include <math.h>
#include <stdatomic.h>

#include "internal.h"

/* kill -9 falls between two instructions, so keeping the compiler's order is enough. */
#define IN_ORDER() atomic_signal_fence(memory_order_seq_cst)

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
    S(page).pages++;
    return 1;
}

static void spare(kv_index *ix, int32_t page) {
    if (L(page).family >= 0) S(page).bytes -= R(page).size;
    ix->spare[ix->spares++] = page;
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
    S(page).pages--;
    if (!L(page).pins) spare(ix, page);
}

/* Expects empty buckets and heaps, and links that hold nothing but pins. */
void kv_rebuild(kv_index *ix, int32_t spaces) {
    for (int32_t page = 0; page < ix->count; page++) {
        kv_record *r = &R(page);
        int32_t ahead = page + 16 < ix->count ? page + 16 : page;
        if (R(ahead).seal && R(ahead).space < spaces)
            __builtin_prefetch(bucket(ix, R(ahead).key, S(ahead).family));
        L(page).place = L(page).walked = -1;
        if (!r->seal && !L(page).pins) continue;
        L(page).family = r->space < spaces ? S(page).family : -1;
        if (L(page).family < 0 || (r->seal && (r->seal != seal_of(r) || !insert(ix, page))))
            make_void(r);
        if (L(page).family >= 0 && (r->seal || L(page).pins)) S(page).bytes += r->size;
    }
    for (int32_t page = 0; page < ix->count; page++) { /* the heads may be other pages now */
        if (!R(page).seal) continue;
        int32_t head = L(page).head, up = R(page).parent;
        int sound = up >= 0 && up < ix->count && R(up).seal && L(up).family == L(page).family;
        if (sound) R(head).parent = L(up).head;
        if (R(page).used > R(head).used) R(head).used = R(page).used;
        IN_ORDER();
        if (!sound || head != page) R(page).parent = -1;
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
    for (int32_t page = 0; page < ix->count; page++) {
        if (!R(page).seal || L(page).head != page) continue;
        if (R(page).used > ix->clock) ix->clock = R(page).used;
        if (!L(page).children) enqueue(ix, page);
    }
}

static inline int is_page(kv_index *ix, int32_t page, kv_keys k, int64_t i) {
    return R(page).space == k.space && has_key(&R(page), k.keys + 32 * i, k.lengths[i]);
}

/* Look up n <= 32 keys side by side, so that their cache misses overlap. */
static void find_batch(kv_index *ix, kv_keys k, int64_t start, int n, int32_t *pages) {
    int32_t *at[32], family = ix->tallies[k.space].family;
    for (int j = 0; j < n; j++)
        __builtin_prefetch(at[j] = bucket(ix, k.keys + 32 * (start + j), family));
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

void kv_pin(kv_index *ix, const int32_t *pages, int64_t n, int64_t *offsets) {
    for (int64_t i = 0; i < n; i++) {
        ix->pinned += !L(pages[i]).pins++;
        offsets[i] = R(pages[i]).offset | R(pages[i]).encoding;
    }
}

void kv_unpin(kv_index *ix, const int32_t *pages, int64_t n) {
    while (n--) {
        int32_t page = pages[n], head = L(page).head;
        if (--L(page).pins) continue;
        ix->pinned--;
        if (!R(page).seal) spare(ix, page);
        else if (!L(head).children && L(head).place < 0) touch(ix, head);
    }
}

void kv_claim(kv_index *ix, kv_keys k, const int64_t *which, const int64_t *offsets, int64_t n,
              uint32_t size, uint8_t encoding, uint32_t visit, int32_t *pages) {
    ix->tallies[k.space].bytes += n * size;
    ix->pinned += n;
    for (int64_t i = 0; i < n; i++) {
        int32_t page = pages[i] = ix->spare[--ix->spares];
        R(page) = (kv_record){.offset = offsets[i], .size = size, .parent = -1, .space = k.space,
                              .key_bytes = k.lengths[which[i]], .encoding = encoding};
        memcpy(R(page).key, k.keys + 32 * which[i], 32);
        L(page) = (kv_link){
            .family = S(page).family, .head = page, .pins = 1, .place = -1, .visit = visit};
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

void kv_evict(kv_index *ix, int32_t share, uint32_t visit, int64_t bytes, int64_t spares) {
    float ceiling = visit ? 1.25 * worth_of(ix->history, visit, ix->now) : INFINITY;
    for (int32_t head; (bytes > 0 || ix->spares < spares) && (head = victim(ix, share)) >= 0;) {
        if (ix->heaps[S(head).share].leaves->worth > ceiling) {
            ix->declined++;
            return;
        }
        int32_t parent = R(head).parent, pinned = 0, *at = bucket(ix, R(head).key, L(head).family);
        if (parent >= 0) __builtin_prefetch(bucket(ix, R(parent).key, L(head).family));
        for (int32_t page = *at; page >= 0; page = L(page).next)
            if (L(page).head == head) pinned |= L(page).pins;
        if (pinned) {
            dequeue(ix, head); /* it returns when its last pin goes */
            continue;
        }
        if (parent >= 0 && !--L(parent).children) {
            if (R(head).used > R(parent).used) R(parent).used = R(head).used;
            replace(ix, head, parent);
        }
        if (sampled(R(head).key)) haunt(ix, R(head).key, S(head).tribe, L(head).visit);
        double idle = ix->now - R(head).used / 1e9;
        int age = idle < 1 ? 0 : idle >= 1 << 14 ? 8 : 1 + (63 - __builtin_clzll(idle)) / 2;
        while (*at >= 0) {
            if (L(*at).head != head) {
                at = &L(*at).next;
                continue;
            }
            S(*at).evicted[age]++, S(*at).idle_seconds += idle > 0 ? idle : 0;
            bytes -= R(*at).size;
            unlink_page(ix, at);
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
