/* What a list of keys teaches: which page follows which, and whose they are now. */

#include "internal.h"

enum { NEAR = 32 };          /* a chain's end lies this near its last sampled key, nearly always */
enum { SAME_REQUEST_S = 1 }; /* a lookup that is repeated this soon, with no request id */
enum { SAME_STORE_S = 120 }; /* a store belongs to the lookup before it for this long */

static uint32_t ghost(kv_index *ix, const uint8_t *key, uint32_t tribe) {
    uint64_t h = hash(key, tribe), entry = ix->history->ghosts[h & ix->history->ghost_mask];
    return entry >> 32 == h >> 32 ? known(ix->history, entry) : 0;
}

void haunt(kv_index *ix, const uint8_t *key, uint32_t tribe, uint32_t visit) {
    uint64_t h = hash(key, tribe);
    ix->history->ghosts[h & ix->history->ghost_mask] = h >> 32 << 32 | visit;
}

/* Link a parentless page, unless that closes a loop. Returns whether `parent` is its parent. */
static inline int adopt(kv_index *ix, int32_t parent, int32_t child) {
    if (R(child).parent >= 0) return R(child).parent == parent;
    for (int32_t up = parent; up >= 0; up = L(child).children ? R(up).parent : -1)
        if (up == child) return 0;
    R(child).parent = parent;
    L(parent).children++;
    dequeue(ix, parent);
    return 1;
}

#define HEAD(i) ((i) < found && pages[i] >= 0 ? L(pages[i]).head : -1)
#define KEY(i) (k.keys + 32 * (i))

/* The last key that has an owner, or -1. */
static int64_t deepest_known(kv_index *ix, kv_keys k, int64_t n, const int32_t *pages,
                             int64_t found, uint32_t *owner) {
    kv_history *h = ix->history;
    uint32_t tribe = ix->tallies[k.space].tribe;
    int64_t deepest = n;
    for (*owner = 0; !*owner && --deepest >= 0;) {
        if (HEAD(deepest) >= 0) *owner = known(h, L(HEAD(deepest)).visit);
        else if (n - deepest <= 2 || sampled(KEY(deepest))) *owner = ghost(ix, KEY(deepest), tribe);
    }
    /* The last key of every list has a ghost too, though it may name a visit that is spent. */
    for (int64_t i = deepest + 1, stop = i + NEAR; i < n && i < stop; i++) {
        uint32_t ender = ghost(ix, KEY(i), tribe);
        if (ender && h->visits[ender & h->visit_mask].pages) *owner = ender, deepest = i;
    }
    return deepest;
}

uint32_t kv_visit_chain(kv_index *ix, kv_keys k, int64_t n, const int32_t *pages, int64_t found,
                        uint32_t visit, int storing) {
    kv_history *h = ix->history;
    uint32_t tribe = ix->tallies[k.space].tribe, from;
    int64_t deepest = deepest_known(ix, k, n, pages, found, &from);
    double patience = storing ? SAME_STORE_S : deepest == n - 1 ? SAME_REQUEST_S : 0;
    if (!known(h, visit))
        visit = from && age_of(h, from, ix->now) < patience ? from : begin_visit(h, ix->now);
    resume_visit(h, visit, ix->now);

    int32_t child = -1, run = 0;
    from = 0;
#define TAKE(owner) \
    if ((owner) != from) hand_over(h, from, visit, run, ix->now), from = (owner), run = 0; \
    run++
    for (int64_t i = n; i--;) { /* backwards, so that what lies beyond a gap leaves first */
        int32_t head = HEAD(i);
        uint32_t owner = head >= 0 ? known(h, L(head).visit) : 0;
        if (i == n - 1 || (head < 0 && (i == deepest || sampled(KEY(i))))) {
            if (head < 0 && i <= deepest) owner = ghost(ix, KEY(i), tribe);
            haunt(ix, KEY(i), tribe, visit);
        }
        if (head < 0 && !owner) owner = from; /* guessed from its neighbour */
        TAKE(owner);
        if (head >= 0) {
            L(head).visit = visit;
            if (child < 0 || !adopt(ix, head, child)) touch(ix, head);
        }
        child = head;
    }
    /* An engine may send only a chain's tail. */
    while (child >= 0 && (child = R(child).parent) >= 0 && L(child).visit != visit) {
        TAKE(known(h, L(child).visit));
        L(child).visit = visit;
    }
    hand_over(h, from, visit, run, ix->now);
    return visit;
}

uint32_t kv_visit_loose(kv_index *ix, kv_keys k, int64_t n, const int32_t *pages, int64_t found,
                        uint32_t visit) {
    if (!known(ix->history, visit) && n) visit = ghost(ix, KEY(n - 1), ix->tallies[k.space].tribe);
    for (int64_t i = found; i--;)
        if (pages[i] >= 0) {
            if (!visit) visit = begin_visit(ix->history, ix->now);
            L(HEAD(i)).visit = visit;
            touch(ix, HEAD(i));
        }
    return visit;
}
