/* The twin of ops/decode_attention.py. First each prompt is read once for all the rows that share it. Then
   each row goes on through its own keys, from the running softmax that its prompt left. */

typedef struct {
    element *query, *key, *value;
    const element *prompt_keys, *prompt_values;
    element *keys, *values, *output;
    const size *slots, *places, *prompt_lengths, *members;
    const float *sinks;
    /* For each row and head: its highest score, its sum of weights, and its weighted values. */
    float *running;
    size batch, heads, key_heads, key_width, value_width, prompts, group_size, longest, capacity, window, threads;
    double scale, cap;
} attention_step;

static void attend_to_prompt(const attention_step *s, size prompt, size key_head, const size *pairs, size count) {
    size length = s->prompt_lengths[pairs[0] / s->heads], start = length, width = s->value_width;
    size offset = (prompt * s->key_heads + key_head) * s->longest;
    ALIGNED float queries[s->key_width][PANEL], weighted[width + TILE_ROWS][PANEL], top[PANEL], total[PANEL], oldest[PANEL];
    memset(weighted, 0, sizeof weighted);
    for (size j = 0; j < PANEL; j++) {
        size pair = pairs[MIN(j, count - 1)], first = MAX(0, length + s->places[pair / s->heads] + 1 - s->window);
        for (size k = 0; k < s->key_width; k++) queries[k][j] = widen(s->query[pair * s->key_width + k]) * s->scale;
        top[j] = LOWEST, total[j] = 0, oldest[j] = first, start = MIN(start, first);
    }
    for (; start < length; start += KEYS_AT_ONCE) {
        size keys = MIN(KEYS_AT_ONCE, length - start);
        const element *values = s->prompt_values + (offset + start) * width;
        ALIGNED float scores[KEYS_AT_ONCE][PANEL], shrink[PANEL];
        score_keys(s->prompt_keys + (offset + start) * s->key_width, keys, s->key_width, queries[0], values, width, scores);
        apply_cap(scores[0], keys * PANEL, s->cap);
        for (size at = 0; at < keys; at++)
#pragma omp simd
            for (int j = 0; j < PANEL; j++) scores[at][j] = start + at < oldest[j] ? -INFINITY : scores[at][j];
        fold_scores(scores, keys, top, total, shrink);
        weigh_values(values, keys, width, scores[0], shrink, weighted);
    }
    for (size j = 0; j < count; j++) {
        float *running = s->running + pairs[j] * (width + 2);
        running[0] = top[j], running[1] = total[j];
        for (size column = 0; column < width; column++) running[2 + column] = weighted[column][j];
    }
}

/* scores[at] = query . keys[at]. The same places of `upcoming` are fetched meanwhile. */
INLINE void score_own_keys(const float *query, const element *keys, size count, size width, const element *upcoming,
                           float *scores) {
    ALIGNED float parts[KEYS_AT_ONCE * LANES];
    size whole = width / LANES * LANES, padded = (count + LANES - 1) / LANES * LANES;
    for (size at = 0; at < count; at++) {
        vector sums = {0};
        for (size k = 0; k < whole; k += LANES) {
            __builtin_prefetch(upcoming + at * width + k, 0, 2);
            sums += *(const vector *)(query + k) * widen_vector(keys + at * width + k);
        }
        *(vector *)(parts + at * LANES) = sums;
    }
    for (size at = count; at < padded; at++) *(vector *)(parts + at * LANES) = (vector){0};
    /* Adding neighbours across many keys keeps the vectors full, which summing each key's lanes would not. */
    for (size left = padded * LANES / 2; left >= padded; left /= 2)
        for (size first = 0; first < left; first += LANES) {
            float pairs[LANES];
#pragma omp simd
            for (int j = 0; j < LANES; j++) pairs[j] = parts[2 * (first + j)] + parts[2 * (first + j) + 1];
            memcpy(left == padded ? scores + first : parts + first, pairs, sizeof pairs);
        }
    for (size k = whole; k < width; k++)
        for (size at = 0; at < count; at++) scores[at] += query[k] * widen(keys[at * width + k]);
}

/* sums[k] = itself * shrink + the sum of weights[at] * values[at][k]. Four vectors at a time stay in registers. */
INLINE void add_weighted(float *sums, float shrink, const float *weights, const element *values, size count, size width) {
    size k = 0;
    for (; k + 4 * LANES <= width; k += 4 * LANES) {
        vector *stored = (vector *)(sums + k), held[4];
        for (int i = 0; i < 4; i++) held[i] = stored[i] * shrink;
        for (size at = 0; at < count; at++)
            for (int i = 0; i < 4; i++) held[i] += weights[at] * widen_vector(values + at * width + k + i * LANES);
        for (int i = 0; i < 4; i++) stored[i] = held[i];
    }
    if (k == width) return;
    for (size rest = k; rest < width; rest++) sums[rest] *= shrink;
    for (size at = 0; at < count; at++)
#pragma omp simd
        for (size rest = k; rest < width; rest++) sums[rest] += weights[at] * widen(values[at * width + rest]);
}

static void attend_to_own(const attention_step *s, size row, size key_head) {
    size place = s->places[row], sharing = s->heads / s->key_heads, key_width = s->key_width, width = s->value_width;
    size offset = (s->slots[row] * s->key_heads + key_head) * s->capacity, new = row * s->key_heads + key_head;
    memcpy(s->keys + (offset + place) * key_width, s->key + new * key_width, key_width * sizeof(element));
    memcpy(s->values + (offset + place) * width, s->value + new * width, width * sizeof(element));
    for (size pair = new * sharing; pair < (new + 1) * sharing; pair++) {
        float *running = s->running + pair * (width + 2), query[key_width], weighted[width];
        int has_prompt = s->prompt_lengths[row] > 0;
        float top = has_prompt ? running[0] : LOWEST, total = has_prompt ? running[1] : 0;
        for (size k = 0; k < key_width; k++) query[k] = widen(s->query[pair * key_width + k]) * s->scale;
        for (size k = 0; k < width; k++) weighted[k] = has_prompt ? running[2 + k] : 0;
        for (size start = MAX(0, place + 1 - s->window); start <= place; start += KEYS_AT_ONCE) {
            size keys = MIN(KEYS_AT_ONCE, place + 1 - start);
            const element *key = s->keys + (offset + start) * key_width, *value = s->values + (offset + start) * width;
            float scores[KEYS_AT_ONCE], highest = top;
            /* The first head fetches these values, and the others the next key head's keys and values. */
            size turn = pair % sharing;
            const element *upcoming = turn == 0 ? value : turn == 1 ? key + s->capacity * key_width : value + s->capacity * width;
            score_own_keys(query, key, keys, key_width, upcoming, scores);
            apply_cap(scores, keys, s->cap);
#pragma omp simd reduction(max : highest)
            for (size at = 0; at < keys; at++) highest = MAX(highest, scores[at]);
            float shrink = exponential(top - highest), added = 0;
#pragma omp simd reduction(+ : added)
            for (size at = 0; at < keys; at++) added += scores[at] = exponential(scores[at] - highest);
            top = highest, total = total * shrink + added;
            add_weighted(weighted, shrink, scores, value, keys, width);
        }
        if (s->sinks) total += exponential(s->sinks[pair % s->heads] - top);
        for (size k = 0; k < width; k++) s->output[pair * width + k] = narrow(weighted[k] / total);
    }
}

/* Every thread of a team calls this. */
static void attend(const attention_step *s) {
    size sharing = s->heads / s->key_heads;
#pragma omp for collapse(2) schedule(dynamic)
    for (size prompt = 0; prompt < s->prompts; prompt++)
        for (size key_head = 0; key_head < s->key_heads; key_head++) {
            size pairs[PANEL], count = 0;
            for (size index = 0; index < s->group_size * sharing; index++) {
                size row = s->members[prompt * s->group_size + index / sharing];
                if (row >= 0) pairs[count++] = row * s->heads + key_head * sharing + index % sharing;
                if (count == PANEL) attend_to_prompt(s, prompt, key_head, pairs, count), count = 0;
            }
            if (count) attend_to_prompt(s, prompt, key_head, pairs, count);
        }
#pragma omp for collapse(2) schedule(dynamic, 4)
    for (size row = 0; row < s->batch; row++)
        for (size key_head = 0; key_head < s->key_heads; key_head++) attend_to_own(s, row, key_head);
}

void decode_attention(const attention_step *s) {
#pragma omp parallel num_threads(s->threads)
    attend(s);
}
