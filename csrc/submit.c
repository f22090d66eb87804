#include <stddef.h>
#include <stdint.h>

#include "copy.h"
#include "submit.h"

enum { HOST_TO_DEVICE = 1, BLOCKING_SYNC = 1, DISABLE_TIMING = 2 };
enum { PIECES, SLOTS, BASE, PITCH }; /* the arguments of gather.staged */

#define TRY(call) \
    do { \
        int error = (call); \
        if (error) return error; \
    } while (0)

static int launch(const kv_load *l, kv_kernel k, kv_group g) {
    void *scratch = NULL, *arguments[9], **next = arguments;
    for (uint32_t i = 0; i < k.count; i++) *next++ = k.arguments + i;
    *next++ = &k.n, *next++ = &g.first, *next++ = &g.last;
    *next++ = &scratch, *next = &scratch; /* Triton adds one or two, which these do not use */
    return l->runtime->ModuleLaunchKernel(k.function, k.programs, 1, 1, k.threads, 1, 1, k.shared,
                                          l->kernels, arguments, NULL);
}

/* The copy engine fills one half of the staging memory while the kernel empties the other. */
static int stage(const kv_load *l, kv_group g, int64_t *turn) {
    const kv_runtime *r = l->runtime;
    const kv_run *run = l->runs;
    int64_t width = g.end - g.start, in_run = 0;
    for (int64_t page = 0; width && page < l->staged.n; ++*turn) {
        void **filled = l->events + l->group_count + *turn % 2, **emptied = filled + 2;
        int64_t half = l->staging + *turn % 2 * l->half, count = l->half / width;
        if (count > l->staged.n - page) count = l->staged.n - page;
        if (*turn >= 2) TRY(r->StreamWaitEvent(l->copies, *emptied, 0));
        for (int64_t done = 0, rows; done < count; done += rows) {
            rows = run->pages - in_run < count - done ? run->pages - in_run : count - done;
            TRY(r->Memcpy2DAsync((void *)(half + done * width), width,
                                 (void *)(run->address + in_run * l->room + g.start), l->room, width,
                                 rows, HOST_TO_DEVICE, l->copies));
            if ((in_run += rows) == run->pages) run++, in_run = 0;
        }
        TRY(r->EventRecord(*filled, l->copies));
        TRY(r->StreamWaitEvent(l->kernels, *filled, 0));
        kv_kernel k = l->staged;
        k.arguments[SLOTS] += page * sizeof(int64_t), k.n = count;
        k.arguments[BASE] = half - g.start, k.arguments[PITCH] = width;
        TRY(launch(l, k, g));
        TRY(r->EventRecord(*emptied, l->kernels));
        page += count;
    }
    return 0;
}

static int submit(kv_load *l) {
    const kv_runtime *r = l->runtime;
    TRY(r->SetDevice(l->device));
    for (int i = 0; i < l->group_count + KV_SPARE_EVENTS; i++)
        TRY(r->EventCreateWithFlags(l->events + i, BLOCKING_SYNC | DISABLE_TIMING));
    TRY(r->StreamWaitEvent(l->kernels, l->ready, 0));
    int64_t turn = 0;
    for (int i = 0; i < l->group_count; i++) {
        for (int k = 0; k < l->direct_count; k++) TRY(launch(l, l->direct[k], l->groups[i]));
        TRY(stage(l, l->groups[i], &turn));
        TRY(r->EventRecord(l->events[i], l->kernels));
        kv_reach(&l->progress, i + 1);
    }
    return r->EventSynchronize(l->events[l->group_count - 1]);
}

void kv_submit(kv_load *l) {
    if (!(l->error = submit(l))) return;
    l->runtime->StreamSynchronize(l->copies);
    l->runtime->StreamSynchronize(l->kernels);
    kv_reach(&l->progress, l->group_count);
}

void kv_discard(kv_load *l) {
    for (int i = 0; i < l->group_count + KV_SPARE_EVENTS; i++)
        if (l->events[i]) l->runtime->EventDestroy(l->events[i]);
    l->events = NULL;
}
