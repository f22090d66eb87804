#include <math.h>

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
    int pace = (v->pace >= 4) + (v->pace >= 5) + (v->pace >= 6);
    return ((((v->gap * 4 + pace) * 3 + grown) * 3 + shape) * 6 + v->reason) * 8 + v->output;
}

static void count_wait(kv_history *h, kv_visit *v, double from, double to, double pages) {
    for (int b = age_bucket(from); pages && b < KV_AGES && from < to; b++) {
        double until = fmin(to, bucket_end(b));
        h->waited[kind(v) * KV_AGES + b] += pages * (until - from);
        h->states[kind(v)] |= KV_SEEN;
        from = until;
    }
}

/* Count its wait so far. Call it before its kind or number of pages changes. */
static void settle(kv_history *h, kv_visit *v, double now) {
    count_wait(h, v, v->counted, now - v->time, v->pages);
    v->counted = now - v->time;
}

/* A stretch of the ring. */
void kv_settle(kv_history *h, uint32_t start, uint32_t count, double now) {
    for (uint32_t at = start; at < start + count; at++)
        if (V(at).pages && ((h->last - at) & h->visit_mask) < h->last - h->first)
            settle(h, &V(at), now);
}

uint32_t begin_visit(kv_history *h, double now) {
    do V(++h->last) = (kv_visit){.time = now};
    while (!h->last);
    if (h->last - h->first > h->visit_mask) h->first = h->last - h->visit_mask;
    return h->last;
}

/* Its request was still running, so what was counted as a wait was none. */
void resume_visit(kv_history *h, uint32_t visit, double now) {
    count_wait(h, &V(visit), 0, V(visit).counted, -V(visit).pages);
    V(visit).time = now, V(visit).counted = 0;
}

void kv_finish(kv_history *h, uint32_t visit, int reason, int64_t output, double now) {
    if (!known(h, visit)) return;
    resume_visit(h, visit, now);
    V(visit).reason = reason;
    V(visit).output = output < 64 ? 1 : output >= 2048 ? 7 : 59 - __builtin_clzll(output);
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
    double gap = fmax(now - old->time, 0);
    settle(h, old, now);
    h->states[kind(old)] |= KV_SEEN;
    if (age_bucket(gap) < KV_AGES) h->reused[kind(old) * KV_AGES + age_bucket(gap)] += pages;
    h->returns += (double)pages * pages;
    old->pages -= pages, old->lost += pages;
    if (!v->gap && pages > old->pages) { /* the next turn of a session, and not a fork of it */
        old->heir = to;
        v->gap = 1 + (gap >= 10) + (gap >= 30) + (gap >= 120);
        v->pace = old->gap ? 0.75 * old->pace + 0.25 * log2(gap + 1) : log2(gap + 1);
    }
}

float worth_of(kv_history *h, uint32_t visit, double now) {
    if (!known(h, visit)) return 0;
    kv_visit *v = &V(visit);
    int age = age_bucket(now - v->time), row = kind(v);
    if (age >= KV_AGES) return 0;
    if (!v->pages && !v->lost) return h->average[age]; /* it has no chain to learn from */
    return (h->states[row] |= KV_SEEN) & KV_RANKED ? h->worth[row * KV_AGES + age] : h->average[age];
}

/* A hit may need window pages that earlier turns stored, and no lookup behind HBM says so. They
 * stay for one more turn, and then until the session has grown by a window. */
float window_worth(kv_history *h, uint32_t visit, int64_t window, double now) {
    uint32_t heir = visit;
    for (int turns = 0; turns < 16 && window > 0 && known(h, heir) && V(heir).heir; turns++) {
        if (turns) window -= V(heir).grown;
        if (window > 0) heir = V(heir).heir;
    }
    return fmaxf(worth_of(h, visit, now), worth_of(h, heir, now));
}

void kv_sum_rows(float *restrict sums, const float *restrict rows, const int64_t *groups, int64_t n) {
    for (int64_t i = 0; i < n; i++)
        for (int age = 0; age < KV_AGES; age++) sums[groups[i] * KV_AGES + age] += *rows++;
}
