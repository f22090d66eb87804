/* Hands a whole load to the GPU in one call. kvstore/transfer/dma.py fills these in.
 * cffi reads this file too. */

/* CUDA's and HIP's calls, which have the same arguments. Each returns 0 or an error. */
typedef struct {
    int (*SetDevice)(int device);
    int (*Memcpy2DAsync)(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                         size_t width, size_t height, int kind, void *stream);
    int (*EventCreateWithFlags)(void **event, unsigned flags);
    int (*EventRecord)(void *event, void *stream);
    int (*StreamWaitEvent)(void *stream, void *event, unsigned flags);
    int (*StreamSynchronize)(void *stream);
    int (*EventSynchronize)(void *event);
    int (*EventDestroy)(void *event);
    int (*ModuleLaunchKernel)(void *function, unsigned x, unsigned y, unsigned z, unsigned threads,
                              unsigned one, unsigned also_one, unsigned shared, void *stream,
                              void **arguments, void **extra);
} kv_runtime;

/* A compiled kernel and its first arguments. After them come n, first and last, as int32. */
typedef struct {
    void *function;
    uint32_t programs, threads, shared, count;
    int64_t arguments[4];
    int32_t n;
} kv_kernel;

typedef struct {
    int32_t first, last; /* rows of the piece table */
    int64_t start, end;  /* bytes of a page */
} kv_group;

typedef struct {
    int64_t address, pages;
} kv_run;

typedef struct {
    const kv_runtime *runtime;
    int32_t device;
    void *copies, *kernels; /* streams */
    void *ready;            /* the event that all of it follows */
    const kv_group *groups;
    const kv_run *runs;
    int32_t group_count, direct_count;
    int64_t room; /* from one page of a run to the next */
    int64_t staging, half;
    kv_kernel staged;    /* its n is the pages of all runs */
    kv_kernel direct[2]; /* for the other pages, which they read from the arena */
    void **events;       /* one for each group and KV_SPARE_EVENTS more */
    int32_t progress;    /* the groups whose events are recorded, for kv_wait */
    int32_t error;
} kv_load;

#define KV_SPARE_EVENTS 4

/* Returns once every byte has arrived or, with `error` set, once nothing moves any more. */
void kv_submit(kv_load *load);

/* After kv_submit, and on its thread: ends the events, and sets `events` to NULL. */
void kv_discard(kv_load *load);
