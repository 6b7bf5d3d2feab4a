/* The twin of ops/attention.py, in float32 only. No score leaves the cache, and backward computes them again. */
#ifndef BFLOAT16

typedef struct {
    /* Queries and the output are (queries, heads, width). Keys and values are (key heads, keys, width). */
    const float *query, *key, *value, *sinks;
    float *output, *logsumexp;
    const int32_t *first, *end, *positions;
    /* The keys' and values' gradients have `parts` zeroed copies, so that their sums are made in a fixed order. */
    const float *grad;
    float *for_query, *for_key, *for_value;
    size parts, queries, keys, heads, key_heads, key_width, value_width, window, threads;
    double scale, cap;
} tree;

/* PANEL pairs of a query and a head that share a key head. Those past `count` repeat the last. */
typedef struct {
    size count, rows[PANEL];
    int32_t query[PANEL], oldest[PANEL], oldest_of_all;
} panel;

INLINE panel panel_from(const tree *t, size key_head, size start) {
    size sharing = t->heads / t->key_heads;
    panel p = {.count = MIN(PANEL, t->queries * sharing - start), .oldest_of_all = INT32_MAX};
    for (size j = 0; j < PANEL; j++) {
        size pair = start + MIN(j, p.count - 1), query = pair / sharing;
        p.query[j] = query, p.rows[j] = query * t->heads + key_head * sharing + pair % sharing;
        p.oldest[j] = MAX(0, t->positions[t->keys - t->queries + query] + 1 - t->window);
        p.oldest_of_all = MIN(p.oldest_of_all, p.oldest[j]);
    }
    return p;
}

/* Moves `start` to the next key that the panel may see, and counts the run of such keys there. */
INLINE size next_run(const tree *t, const panel *p, size *start) {
    size low = p->query[0], high = p->query[PANEL - 1], stop = t->keys - t->queries + high + 1, at = *start;
#define MAY_SEE(key) (t->end[key] > low && t->first[key] <= high && t->positions[key] >= p->oldest_of_all)
    while (at < stop && !MAY_SEE(at)) at++;
    for (*start = at; at < MIN(stop, *start + KEYS_AT_ONCE) && MAY_SEE(at);) at++;
    return at - *start;
}

INLINE void mask_scores(const tree *t, const panel *p, size start, size count, float scores[][PANEL]) {
    for (size at = 0; at < count; at++) {
        int32_t first = t->first[start + at], end = t->end[start + at], position = t->positions[start + at];
#pragma omp simd
        for (int j = 0; j < PANEL; j++)
            scores[at][j] = (first <= p->query[j]) & (p->query[j] < end) & (position >= p->oldest[j]) ? scores[at][j] : -INFINITY;
    }
}

INLINE void read_columns(const float *from, const panel *p, size width, float factor, float columns[][PANEL]) {
    for (size j = 0; j < PANEL; j++)
        for (size k = 0; k < width; k++) columns[k][j] = from[p->rows[j] * width + k] * factor;
}

static void attend_from(const tree *t, size key_head, size first_pair) {
    panel p = panel_from(t, key_head, first_pair);
    size key_width = t->key_width, width = t->value_width, offset = key_head * t->keys;
    ALIGNED float queries[key_width][PANEL], weighted[width + TILE_ROWS][PANEL], top[PANEL], total[PANEL];
    read_columns(t->query, &p, key_width, t->scale, queries);
    memset(weighted, 0, sizeof weighted);
    for (size j = 0; j < PANEL; j++) top[j] = t->sinks ? MAX(LOWEST, t->sinks[p.rows[j] % t->heads]) : LOWEST, total[j] = t->sinks != 0;
    for (size start = 0, count; (count = next_run(t, &p, &start)); start += count) {
        ALIGNED float scores[KEYS_AT_ONCE][PANEL], shrink[PANEL];
        score_keys(t->key + (offset + start) * key_width, count, key_width, queries[0], 0, 0, scores);
        apply_cap(scores[0], count * PANEL, t->cap);
        mask_scores(t, &p, start, count, scores);
        fold_scores(scores, count, top, total, shrink);
        weigh_values(t->value + (offset + start) * width, count, width, scores[0], shrink, weighted);
    }
    for (size j = 0; j < p.count; j++) {
        float share = 1 / total[j];
        t->logsumexp[p.rows[j]] = top[j] + logf(total[j]);
        for (size k = 0; k < width; k++) t->output[p.rows[j] * width + k] = weighted[k][j] * share;
    }
}

void tree_attention(const tree *t) {
    size pairs = t->queries * (t->heads / t->key_heads);
#pragma omp parallel for collapse(2) schedule(dynamic, 4) num_threads(t->threads)
    for (size key_head = 0; key_head < t->key_heads; key_head++)
        for (size start = 0; start < pairs; start += PANEL) attend_from(t, key_head, start);
}

/* The panel's rows in strips of PANEL columns, with 0 past their width. */
INLINE void read_strips(const float *from, const panel *p, size width, float factor, float strips[][PANEL][PANEL]) {
    for (size column = 0; column < width; column += PANEL)
        for (size j = 0; j < p->count; j++)
            for (size k = 0; k < PANEL; k++)
                strips[column / PANEL][j][k] = column + k < width ? from[p->rows[j] * width + column + k] * factor : 0;
}

/* sums[at][column] += the sum over the pairs j of weights[at][j] * their row's column. */
INLINE void add_to_keys(float *sums, size count, size width, float weights[][PANEL], float strips[][PANEL][PANEL], size pairs) {
    for (size at = 0; at < count; at += TILE_ROWS)
        for (size column = 0; column < width; column += PANEL) {
            const float *rows[TILE_ROWS];
            ALIGNED float tile[TILE_ROWS][PANEL];
            for (int i = 0; i < TILE_ROWS; i++) rows[i] = weights[MIN(at + i, count - 1)];
            multiply_tile(rows, 1, strips[column / PANEL][0], pairs, 0, tile);
            for (size i = 0; i < MIN(TILE_ROWS, count - at); i++) {
                float *row = sums + (at + i) * width + column;
                if (width - column >= PANEL)
                    for (int k = 0; k < PANEL; k += LANES) *(vector *)(row + k) += *(vector *)(tile[i] + k);
                else
                    for (size k = 0; k < width - column; k++) row[k] += tile[i][k];
            }
        }
}

static void go_back_from(const tree *t, size part, size key_head, size first_pair) {
    panel p = panel_from(t, key_head, first_pair);
    size key_width = t->key_width, width = t->value_width, offset = key_head * t->keys;
    size own = part * t->key_heads * t->keys + offset;
    ALIGNED float queries[key_width][PANEL], grads[width][PANEL], for_queries[key_width + TILE_ROWS][PANEL];
    ALIGNED float query_strips[key_width / PANEL + 1][PANEL][PANEL], grad_strips[width / PANEL + 1][PANEL][PANEL];
    float logsumexp[PANEL], mean[PANEL], inverse_cap = t->cap ? 1 / t->cap : 0;
    read_columns(t->query, &p, key_width, t->scale, queries), read_strips(t->query, &p, key_width, t->scale, query_strips);
    read_columns(t->grad, &p, width, 1, grads), read_strips(t->grad, &p, width, 1, grad_strips);
    memset(for_queries, 0, sizeof for_queries);
    for (size j = 0; j < PANEL; j++) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (size k = p.rows[j] * width; k < (p.rows[j] + 1) * width; k++) sum += t->grad[k] * t->output[k];
        mean[j] = sum, logsumexp[j] = t->logsumexp[p.rows[j]];
    }
    for (size start = 0, count; (count = next_run(t, &p, &start)); start += count) {
        const float *keys = t->key + (offset + start) * key_width;
        ALIGNED float weights[KEYS_AT_ONCE][PANEL], for_scores[KEYS_AT_ONCE][PANEL];
        score_keys(keys, count, key_width, queries[0], 0, 0, weights);
        score_keys(t->value + (offset + start) * width, count, width, grads[0], 0, 0, for_scores);
        apply_cap(weights[0], count * PANEL, t->cap);
        for (size at = 0; at < count; at++)
#pragma omp simd
            for (int j = 0; j < PANEL; j++) {
                float tanh = weights[at][j] * inverse_cap;
                for_scores[at][j] = (for_scores[at][j] - mean[j]) * (1 - tanh * tanh);
            }
        mask_scores(t, &p, start, count, weights);
        for (size at = 0; at < count; at++)
#pragma omp simd
            for (int j = 0; j < PANEL; j++) for_scores[at][j] *= weights[at][j] = exponential(weights[at][j] - logsumexp[j]);
        weigh_values(keys, count, key_width, for_scores[0], 0, for_queries);
        add_to_keys(t->for_key + (own + start) * key_width, count, key_width, for_scores, query_strips, p.count);
        add_to_keys(t->for_value + (own + start) * width, count, width, weights, grad_strips, p.count);
    }
    for (size j = 0; j < p.count; j++)
        for (size k = 0; k < key_width; k++) t->for_query[p.rows[j] * key_width + k] = for_queries[k][j] * (float)t->scale;
}

void tree_attention_backward(const tree *t) {
    size pairs = t->queries * (t->heads / t->key_heads);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(t->threads)
    for (size key_head = 0; key_head < t->key_heads; key_head++)
        for (size part = 0; part < t->parts; part++)
            for (size start = part * PANEL; start < pairs; start += t->parts * PANEL) go_back_from(t, part, key_head, start);
}

#endif
