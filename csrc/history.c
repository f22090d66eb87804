#include "internal.h"

#define V(number) (h->visits[(number) & h->visit_mask])

static int age_bucket(double age) {
    if (age >= 1 << 20) return KV_AGES;
    return age < 1 ? 0 : 64 - __builtin_clzll((uint64_t)(age * age));
}

static double bucket_end(int bucket) {
    return (1 << bucket / 2) * (bucket % 2 ? 1.4142135623730951 : 1);
}

/* Its row in the tables. FEATURES in kvstore/pool/eviction.py has the same order and sizes. */
static int kind(const kv_visit *v) {
    int shape = !v->lost ? 0 : v->pages > v->lost ? 1 : 2;
    int grown = (v->grown >= 8) + (v->grown >= 64);
    return ((((v->gap * 3 + v->turn) * 3 + grown) * 3 + shape) * 6 + v->reason) * 4 + v->output;
}

/* Count its wait so far. Call it before its kind, time or number of pages changes. */
static void settle(kv_history *h, kv_visit *v, double now) {
    double age = now - v->time;
    for (int b = age_bucket(v->counted); v->pages && b < KV_AGES && v->counted < age; b++) {
        double until = age < bucket_end(b) ? age : bucket_end(b);
        h->waited[kind(v) * KV_AGES + b] += v->pages * (until - v->counted);
        v->counted = until;
    }
    v->counted = age;
}

void kv_settle(kv_history *h, double now) {
    while (h->first != h->last && age_bucket(now - V(h->first + 1).time) >= KV_AGES) h->first++;
    for (uint32_t number = h->last; number != h->first; number--)
        if (V(number).pages) settle(h, &V(number), now);
}

uint32_t begin_visit(kv_history *h, double now) {
    do V(++h->last) = (kv_visit){.time = now};
    while (!h->last);
    if (h->last - h->first > h->visit_mask) h->first = h->last - h->visit_mask;
    return h->last;
}

void resume_visit(kv_history *h, uint32_t visit, double now) {
    settle(h, &V(visit), now);
    V(visit).time = now, V(visit).counted = 0;
}

void kv_finish(kv_history *h, uint32_t visit, int reason, int64_t output, double now) {
    if (!known(h, visit)) return;
    resume_visit(h, visit, now);
    V(visit).reason = reason;
    V(visit).output = 1 + (output >= 128) + (output >= 1024);
}

double age_of(kv_history *h, uint32_t visit, double now) { return now - V(visit).time; }

void hand_over(kv_history *h, uint32_t from, uint32_t to, int32_t pages, double now) {
    kv_visit *old = &V(from), *v = &V(to);
    if (from == to || !pages) return;
    v->pages += pages;
    if (!from) {
        v->grown += pages;
        return;
    }
    if (pages > old->pages) pages = old->pages; /* owners of unstored pages are partly guessed */
    double gap = now - old->time;
    settle(h, old, now);
    if (age_bucket(gap) < KV_AGES) h->reused[kind(old) * KV_AGES + age_bucket(gap)] += pages;
    h->returns += (double)pages * pages;
    old->pages -= pages, old->lost += pages;
    if (!v->gap && pages > old->pages) { /* the next turn of a session, and not a fork of it */
        v->gap = 1 + (gap >= 10) + (gap >= 30) + (gap >= 120);
        v->turn = old->turn + (old->turn < 2);
    }
}

float worth_of(kv_history *h, uint32_t visit, double now) {
    int age = known(h, visit) ? age_bucket(now - V(visit).time) : KV_AGES;
    return age < KV_AGES ? h->worth[kind(&V(visit)) * KV_AGES + age] : 0;
}
