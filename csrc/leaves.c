/* The pages that eviction may take: a heap of leaves for each share of the pool, with the least
 * worth on top and then the least recently used. */

#include "internal.h"

static inline int before(kv_leaf a, kv_leaf b) {
    return a.worth != b.worth ? a.worth < b.worth : a.used < b.used;
}

static inline void put(kv_index *ix, kv_heap *heap, int32_t at, kv_leaf leaf) {
    heap->leaves[L(leaf.page).place = at] = leaf;
}

static void sink(kv_index *ix, kv_heap *heap, int32_t at, kv_leaf leaf) {
    for (int32_t child; (child = 2 * at + 1) < heap->count; at = child) {
        child += child + 1 < heap->count && before(heap->leaves[child + 1], heap->leaves[child]);
        if (!before(heap->leaves[child], leaf)) break;
        put(ix, heap, at, heap->leaves[child]);
    }
    put(ix, heap, at, leaf);
}

static void place(kv_index *ix, kv_heap *heap, int32_t at, kv_leaf leaf) {
    for (; at && before(leaf, heap->leaves[(at - 1) / 2]); at = (at - 1) / 2)
        put(ix, heap, at, heap->leaves[(at - 1) / 2]);
    sink(ix, heap, at, leaf);
}

static float worth(kv_index *ix, int32_t page) {
    if (S(page).window) return window_worth(ix->history, L(page).visit, S(page).window, ix->now);
    return worth_of(ix->history, L(page).visit, ix->now);
}

void enqueue(kv_index *ix, int32_t page) {
    kv_heap *heap = ix->heaps + S(page).share;
    kv_leaf leaf = {worth(ix, page), page, R(page).used};
    place(ix, heap, L(page).place < 0 ? heap->count++ : L(page).place, leaf);
}

void dequeue(kv_index *ix, int32_t page) {
    int32_t at = L(page).place;
    if (at < 0) return;
    kv_heap *heap = ix->heaps + S(page).share;
    L(page).place = -1;
    if (at < --heap->count) place(ix, heap, at, heap->leaves[heap->count]);
}

/* A visit stamps only the end of its chain. An ancestor takes the stamp of its last child. */
void touch(kv_index *ix, int32_t page) {
    uint64_t now = ix->now * 1e9;
    R(page).used = ix->clock = now > ix->clock ? now : ix->clock + 1;
    if (!L(page).children) enqueue(ix, page);
}

void replace(kv_index *ix, int32_t leaf, int32_t parent) {
    L(parent).place = L(leaf).place;
    L(leaf).place = -1;
    enqueue(ix, parent);
}

/* The next to leave from one share, or from any if that is -1. */
int32_t victim(kv_index *ix, int32_t share) {
    kv_leaf *best = NULL;
    for (int32_t i = 0; i < ix->shares; i++)
        if (ix->heaps[i].count && (share < 0 || share == i))
            if (!best || before(*ix->heaps[i].leaves, *best)) best = ix->heaps[i].leaves;
    return best ? best->page : -1;
}

/* Leaves age, so rank up to `most` of them afresh, from where the last call stopped. Returns 0
 * at the end of a round. One that others move past that point waits for the next. */
int kv_rerank(kv_index *ix, int32_t most) {
    for (; ix->swept < ix->shares; ix->swept++, ix->swept_leaves = 0) {
        kv_heap *heap = ix->heaps + ix->swept;
        while (ix->swept_leaves < heap->count) {
            if (!most--) return 1;
            kv_leaf leaf = heap->leaves[ix->swept_leaves];
            float was = leaf.worth;
            if ((leaf.worth = worth(ix, leaf.page)) == was) ix->swept_leaves++;
            else place(ix, heap, ix->swept_leaves, leaf);
        }
    }
    return ix->swept = 0;
}
