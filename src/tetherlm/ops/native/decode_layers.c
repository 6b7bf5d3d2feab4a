/* All the layers of a decode step in one call: see ops/decode_layers.py. Between the products, values stay in
   panels. They are rounded wherever the model's own forward would store them. */

typedef struct {
    const element *weight;
    double epsilon;
} norm;

typedef struct {
    norm attention_norm, query_norm, key_norm, mlp_norm;
    projection query, key, value, output, gate, up, down;
    const element *prompt_keys, *prompt_values;
    element *keys, *values;
    size rotates, window;
    double scale;
} layer;

/* `residual` has one line for each feature of a panel, in float32. */
static void normalize(const norm *n, const panel_line *residual, size rows, size width, panel_line *panels) {
#pragma omp for
    EACH_PANEL {
        const panel_line *own = residual + first / PANEL * width;
        ALIGNED float scales[PANEL] = {0}, values[PANEL];
        for (size k = 0; k < width; k++) EACH_LANE scales[j] += own[k][j].value * own[k][j].value;
        /* Lanes past the last row stay 0, even with an epsilon of 0. */
        EACH_LANE scales[j] = first + j < rows ? 1 / sqrtf(scales[j] / width + (float)n->epsilon) : 0;
        for (size k = 0; k < width; k++) {
            EACH_LANE values[j] = own[k][j].value * scales[j] * widen(n->weight[k]);
            put_feature(panels + panel_at(first, width), k, values);
        }
    }
}

static void add_projection(const projection *p, const panel_line *inputs, panel_line *low_rank, size rows,
                           panel_line *residual) {
    reduce_rank(p, inputs, rows, low_rank);
    EACH_TILE(p->outputs) EACH_PANEL {
        ALIGNED float tile[TILE_OUTPUTS][PANEL];
        panel_line *own = residual + first / PANEL * p->outputs + top;
        project_tile(p, inputs, low_rank, rows, top, first, tile);
        for (size i = 0; i < MIN(TILE_OUTPUTS, p->outputs - top); i++)
            EACH_LANE own[i][j].value = rounded(own[i][j].value + rounded(tile[i][j]));
    }
}

/* silu(gate(inputs)) * up(inputs). */
static void project_gated(const layer *l, const panel_line *inputs, panel_line *low_rank, size rows, panel_line *result) {
    panel_line *up_low_rank = low_rank + panel_at(rows + PANEL - 1, l->gate.rank);
    reduce_rank(&l->gate, inputs, rows, low_rank);
    reduce_rank(&l->up, inputs, rows, up_low_rank);
    EACH_TILE(l->gate.outputs) EACH_PANEL {
        ALIGNED float gate[TILE_OUTPUTS][PANEL], up[TILE_OUTPUTS][PANEL];
        project_tile(&l->gate, inputs, low_rank, rows, top, first, gate);
        project_tile(&l->up, inputs, up_low_rank, rows, top, first, up);
        for (size i = 0; i < MIN(TILE_OUTPUTS, l->gate.outputs - top); i++) {
            EACH_LANE gate[i][j] = rounded(gate[i][j]) / (1 + exponential(-rounded(gate[i][j]))) * rounded(up[i][j]);
            put_feature(result + panel_at(first, l->gate.outputs), top + i, gate[i]);
        }
    }
}

/* Normalizes and rotates one row's heads in place. Without `cosines` they are not rotated. */
INLINE void position_heads(element *heads, size count, size width, const norm *n, const element *cosines,
                           const element *sines) {
    for (element *head = heads; head < heads + count * width; head += width) {
        if (n->weight) normalize_row(head, n->weight, head, width, n->epsilon, 0);
        if (cosines) rotate_head(head, cosines, sines, head, width, 1);
    }
}

/* Overwrites `hidden`. `shared` is what the layers' attention has in common, including its inputs and output. */
void decode_layers(element *hidden, const element *cosines, const element *sines, const layer *layers,
                   const attention_step *shared, panel_line *residual, panel_line *inputs, panel_line *gated,
                   panel_line *low_rank, size count, size width, size threads) {
    size rows = shared->batch, head_width = shared->key_width;
#pragma omp parallel num_threads(threads)
    {
        EACH_TILE(width) EACH_PANEL
            for (size k = top; k < MIN(width, top + TILE_OUTPUTS); k++)
                for (size j = 0; j < PANEL; j++)
                    residual[first / PANEL * width + k][j].value = first + j < rows ? widen(hidden[(first + j) * width + k]) : 0;
        for (const layer *l = layers; l < layers + count; l++) {
            attention_step s = *shared;
            s.prompt_keys = l->prompt_keys, s.prompt_values = l->prompt_values, s.keys = l->keys, s.values = l->values;
            s.window = l->window, s.scale = l->scale;

            normalize(&l->attention_norm, residual, rows, width, inputs);
            project(&l->query, inputs, low_rank, rows, s.query);
            project(&l->key, inputs, low_rank, rows, s.key);
            project(&l->value, inputs, low_rank, rows, s.value);
#pragma omp for
            for (size row = 0; row < rows; row++) {
                const element *cosine = l->rotates ? cosines + row * head_width : 0, *sine = sines + row * head_width;
                position_heads(s.query + row * l->query.outputs, s.heads, head_width, &l->query_norm, cosine, sine);
                position_heads(s.key + row * l->key.outputs, s.key_heads, head_width, &l->key_norm, cosine, sine);
            }
            attend(&s);
            copy_to_panels(s.output, rows, l->output.depth, inputs);
            add_projection(&l->output, inputs, low_rank, rows, residual);

            normalize(&l->mlp_norm, residual, rows, width, inputs);
            project_gated(l, inputs, low_rank, rows, gated);
            add_projection(&l->down, gated, low_rank, rows, residual);
        }
#pragma omp for
        for (size row = 0; row < rows; row++)
            for (size k = 0; k < width; k++) hidden[row * width + k] = narrow(residual[row / PANEL * width + k][row % PANEL].value);
    }
}
