/* Linear layers for as few rows as a decode step has. BLAS would first copy the weights into its own order.
   Here they are read where they lie, and the inputs are copied instead: into panels of PANEL rows each, in
   which a vector holds one feature of many rows. */

#if defined(BFLOAT16) && defined(__AVX512BF16__)
/* This processor multiplies two bfloat16 features at once, so a panel keeps them side by side. */
enum { PAIRED = 2 };
#else
enum { PAIRED = 1 };
#endif
/* A tile has this many outputs of a panel's rows. Its sums fill most of the vector registers. */
enum { TILE_OUTPUTS = LANES == 16 ? 8 : 6 };

/* One feature, or a pair, of a panel's rows. */
typedef word panel_line[PANEL];

/* As `Projection` in ops/decode_layers.py. */
typedef struct {
    const element *weight, *bias, *lora_a, *lora_b;
    size outputs, depth, rank;
    double scaling;
} projection;

#define EACH_TILE(outputs) _Pragma("omp for schedule(guided, 2)") for (size top = 0; top < (outputs); top += TILE_OUTPUTS)
#define EACH_PANEL for (size first = 0; first < rows; first += PANEL)
#define EACH_LANE _Pragma("omp simd") for (int j = 0; j < PANEL; j++)

/* Where the panel that begins at row `first` lies, among those of inputs with `depth` features. */
INLINE size panel_at(size first, size depth) { return first / PANEL * ((depth + PAIRED - 1) / PAIRED); }

/* Stores feature k of a panel's rows. One thread must store both of a pair, in order. */
INLINE void put_feature(panel_line *panel, size k, const float *values) {
    if (PAIRED == 1) EACH_LANE panel[k][j].value = rounded(values[j]);
    else if (k % 2 == 0) EACH_LANE panel[k / 2][j].bits = (word){.value = rounded(values[j])}.bits >> 16;
    else EACH_LANE panel[k / 2][j].bits |= (word){.value = rounded(values[j])}.bits;
}

static void copy_to_panels(const element *inputs, size rows, size depth, panel_line *panels) {
    EACH_TILE(depth) EACH_PANEL
        for (size k = top; k < MIN(depth, top + TILE_OUTPUTS); k++) {
            ALIGNED float values[PANEL] = {0};
            for (size j = 0; j < MIN(PANEL, rows - first); j++) values[j] = widen(inputs[(first + j) * depth + k]);
            put_feature(panels + panel_at(first, depth), k, values);
        }
}

/* `sums` plus the products of a line's features with their weights. */
INLINE vector add_products(vector sums, vector features, const element *weights) {
#if defined(BFLOAT16) && defined(__AVX512BF16__)
    int32_t pair;
    memcpy(&pair, weights, sizeof pair);
    return _mm512_dpbf16_ps(sums, (__m512bh)features, (__m512bh)_mm512_set1_epi32(pair));
#else
    return sums + features * widen(*weights);
#endif
}

INLINE void multiply_vectors(const element *const *weights, const element *next, const panel_line *panel, size depth,
                             int vectors, float tile[][PANEL]) {
    vector sums[TILE_OUTPUTS][2] = {0};
#pragma GCC unroll 2
    for (size line = 0; line < depth / PAIRED; line++) {
        vector low = *(const vector *)panel[line], high = *(const vector *)(panel[line] + LANES);
#ifdef __AVX__
        __asm__("" : "+v"(low), "+v"(high)); /* Or GCC would load each of them again for every output. */
#endif
        __builtin_prefetch(next + line * PAIRED * TILE_OUTPUTS, 0, 2);
#pragma GCC unroll 8
        for (int i = 0; i < TILE_OUTPUTS; i++) {
            sums[i][0] = add_products(sums[i][0], low, weights[i] + line * PAIRED);
            if (vectors > 1) sums[i][1] = add_products(sums[i][1], high, weights[i] + line * PAIRED);
        }
    }
    for (int i = 0; i < TILE_OUTPUTS; i++) memcpy(tile[i], sums[i], sizeof tile[i]);
}

/* tile[i][j] = weight[top + i] . row j of the panel, which has `rows` rows or is full. */
static void multiply(const element *weight, size outputs, size depth, size top, const panel_line *panel, size rows,
                     float tile[][PANEL]) {
    const element *weights[TILE_OUTPUTS], *next = weight + (top + TILE_OUTPUTS) * depth;
    for (int i = 0; i < TILE_OUTPUTS; i++) weights[i] = weight + MIN(top + i, outputs - 1) * depth;
    if (rows <= LANES) multiply_vectors(weights, next, panel, depth, 1, tile);
    else multiply_vectors(weights, next, panel, depth, 2, tile);
    if (depth % PAIRED) /* The last feature has no partner. */
        for (int i = 0; i < TILE_OUTPUTS; i++)
            EACH_LANE tile[i][j] += widen(weights[i][depth - 1]) * widen(panel[depth / PAIRED][j].bits);
}

/* An adapter's first product, which `project_tile` needs as `low_rank`. */
static void reduce_rank(const projection *p, const panel_line *inputs, size rows, panel_line *low_rank) {
    if (!p->rank) return;
    EACH_TILE(p->rank) EACH_PANEL {
        ALIGNED float tile[TILE_OUTPUTS][PANEL];
        multiply(p->lora_a, p->rank, p->depth, top, inputs + panel_at(first, p->depth), rows - first, tile);
        for (size i = 0; i < MIN(TILE_OUTPUTS, p->rank - top); i++)
            put_feature(low_rank + panel_at(first, p->rank), top + i, tile[i]);
    }
}

/* tile[i][j] = output top + i of row first + j. */
INLINE void project_tile(const projection *p, const panel_line *inputs, const panel_line *low_rank, size rows, size top,
                         size first, float tile[][PANEL]) {
    multiply(p->weight, p->outputs, p->depth, top, inputs + panel_at(first, p->depth), rows - first, tile);
    if (p->bias)
        for (size i = 0; i < MIN(TILE_OUTPUTS, p->outputs - top); i++) EACH_LANE tile[i][j] += widen(p->bias[top + i]);
    if (p->rank) {
        ALIGNED float change[TILE_OUTPUTS][PANEL];
        multiply(p->lora_b, p->outputs, p->rank, top, low_rank + panel_at(first, p->rank), rows - first, change);
        for (int i = 0; i < TILE_OUTPUTS; i++) EACH_LANE tile[i][j] += change[i][j] * (float)p->scaling;
    }
}

/* `result` is (rows, outputs). */
static void project(const projection *p, const panel_line *inputs, panel_line *low_rank, size rows, element *result) {
    reduce_rank(p, inputs, rows, low_rank);
    EACH_TILE(p->outputs) EACH_PANEL {
        ALIGNED float tile[TILE_OUTPUTS][PANEL];
        ALIGNED element narrowed[TILE_OUTPUTS][PANEL];
        project_tile(p, inputs, low_rank, rows, top, first, tile);
        for (int i = 0; i < TILE_OUTPUTS; i++) EACH_LANE narrowed[i][j] = narrow(tile[i][j]);
        for (size j = 0; j < MIN(PANEL, rows - first); j++)
            for (size i = 0; i < MIN(TILE_OUTPUTS, p->outputs - top); i++)
                result[(first + j) * p->outputs + top + i] = narrowed[i][j];
    }
}

/* inputs (rows, depth) times weight (outputs, depth) transposed. */
void few_rows(const element *inputs, const element *weight, const element *bias, element *result, panel_line *panels,
              size rows, size outputs, size depth, size threads) {
    projection layer = {.weight = weight, .bias = bias, .outputs = outputs, .depth = depth};
#pragma omp parallel num_threads(threads)
    {
        copy_to_panels(inputs, rows, depth, panels);
        project(&layer, panels, 0, rows, result);
    }
}
