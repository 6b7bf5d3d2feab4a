/* What both attention kernels do to a run of keys. Up to PANEL pairs of a query and a head lie along the vectors. */

enum { KEYS_AT_ONCE = 16 * TILE_ROWS };

/* scores[at][j] = keys[at] . the j-th column of `queries`. With `next`, its rows are fetched meanwhile. */
INLINE void score_keys(const element *keys, size count, size width, const float *queries, const element *next,
                       size next_width, float scores[][PANEL]) {
    for (size at = 0; at < count; at += TILE_ROWS) {
        const element *rows[TILE_ROWS];
        for (int i = 0; i < TILE_ROWS; i++) rows[i] = keys + MIN(at + i, count - 1) * width;
        multiply_tile(rows, 1, queries, width, next ? next + at * next_width : 0, scores + at);
    }
}

INLINE void apply_cap(float *scores, size count, float cap) {
    if (!cap) return;
#pragma omp simd
    for (size index = 0; index < count; index++) scores[index] = cap - 2 * cap / (1 + exponential(2 / cap * scores[index]));
}

/* Turns scores into weights, and updates the running softmax. What was summed so far must then `shrink`. */
INLINE void fold_scores(float scores[][PANEL], size count, float *top, float *total, float *shrink) {
    float highest[PANEL];
    memcpy(highest, top, sizeof highest);
    for (size at = 0; at < count; at++)
#pragma omp simd
        for (int j = 0; j < PANEL; j++) highest[j] = MAX(highest[j], scores[at][j]);
#pragma omp simd
    for (int j = 0; j < PANEL; j++) shrink[j] = exponential(top[j] - highest[j]), top[j] = highest[j], total[j] *= shrink[j];
    for (size at = 0; at < count; at++)
#pragma omp simd
        for (int j = 0; j < PANEL; j++) total[j] += scores[at][j] = exponential(scores[at][j] - highest[j]);
}

/* sums[column][j] = itself * shrink[j] + the sum of values[at][column] * weights[at][j]. It has TILE_ROWS spare rows. */
INLINE void weigh_values(const element *values, size count, size width, const float *weights, const float *shrink,
                         float sums[][PANEL]) {
    for (size column = 0; column < width; column += TILE_ROWS) {
        const element *rows[TILE_ROWS];
        ALIGNED float tile[TILE_ROWS][PANEL];
        for (int i = 0; i < TILE_ROWS; i++) rows[i] = values + MIN(column + i, width - 1);
        multiply_tile(rows, width, weights, count, 0, tile);
        for (int i = 0; i < TILE_ROWS; i++)
#pragma omp simd
            for (int j = 0; j < PANEL; j++) sums[column + i][j] = sums[column + i][j] * (shrink ? shrink[j] : 1) + tile[i][j];
    }
}
