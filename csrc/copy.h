/* Copies between the arena and buffers in host memory. cffi reads this file too. */

/* Copy rows `first` to `last` of the piece table (kvstore/transfer/layout.py) for n pages.
 * With `progress` it loads, and keeps there the row it has reached. Without, it stores. */
void kv_copy(const int64_t *table, int64_t columns, int64_t first, int64_t last,
             const int64_t *pages, const int64_t *slots, int64_t n, int32_t *progress);

/* Wake those who wait for `row` or less. */
void kv_reach(int32_t *progress, int32_t row);

/* Sleep until a load has reached `row`. */
void kv_wait(int32_t *progress, int32_t row);
