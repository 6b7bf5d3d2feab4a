/* inputs (rows, depth) times weights (outputs, depth) transposed, for as few rows as a decode step has.
   BLAS would first copy the weights into its own order. Here the inputs are copied instead. */
void few_rows(const element *inputs, const element *weights, const element *bias, element *result, float *panels,
              size rows, size outputs, size depth, size threads) {
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2)
        for (size first = 0; first < rows; first += PANEL)
            for (size start = 0; start < depth; start += 64)
                for (size j = 0; j < PANEL; j++)
                    for (size k = start; k < MIN(depth, start + 64); k++)
                        panels[first * depth + k * PANEL + j] = first + j < rows ? widen(inputs[(first + j) * depth + k]) : 0;
#pragma omp for schedule(dynamic, 8)
        for (size top = 0; top < outputs; top += TILE_ROWS) {
            const element *starts[TILE_ROWS], *next = weights + (top + TILE_ROWS) * depth;
            ALIGNED float tile[TILE_ROWS][PANEL];
            for (int i = 0; i < TILE_ROWS; i++) starts[i] = weights + MIN(top + i, outputs - 1) * depth;
            for (size first = 0; first < rows; first += PANEL) {
                const float *panel = panels + first * depth;
                if (rows - first <= LANES) multiply_tile(starts, 1, panel, depth, 1, next, tile);
                else if (first == 0) multiply_tile(starts, 1, panel, depth, 2, next, tile);
                else multiply_tile(starts, 1, panel, depth, 2, 0, tile);
                for (size j = 0; j < MIN(PANEL, rows - first); j++)
                    for (size i = 0; i < MIN(TILE_ROWS, outputs - top); i++)
                        result[(first + j) * outputs + top + i] = narrow(tile[i][j] + (bias ? widen(bias[top + i]) : 0));
            }
        }
    }
}
