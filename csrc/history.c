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
        float *waited = h->waited + kind(v) * KV_AGES + b;
        *waited = fmax(*waited + pages * (until - from), 0);
        h->states[kind(v)] |= KV_SEEN;
        from = until;
    }
}

/* Count its wait so far. Call it before its kind or number of pages changes. */
static void settle(kv_history *h, kv_visit *v, double now) {
    count_wait(h, v, v->counted, now - v->time, v->pages);
    v->counted = now - v->time;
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
        v->gap = 1 + (gap >= 10) + (gap >= 30) + (gap >= 120);
        v->pace = old->gap ? 0.75 * old->pace + 0.25 * log2(gap + 1) : log2(gap + 1);
    }
}

float worth_of(kv_history *h, uint32_t visit, double now) {
    if (!known(h, visit)) return 0;
    int age = age_bucket(now - V(visit).time), row = kind(&V(visit));
    if (!((h->states[row] |= KV_SEEN) & KV_RANKED)) return age < KV_AGES ? h->average[age] : 0;
    return age < KV_AGES ? h->worth[row * KV_AGES + age] : 0;
}
