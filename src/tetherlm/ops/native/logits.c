/* The twins of ops/logits.py, for logits that are `scale` times the raw products, with no cap. */

/* `sums` is (3, rows): the logsumexp, the mean logit under the tile's softmax, and the target's logit. */
void tile_sums(const element *raw, const size *targets, float *sums, size rows, size width, double scale, size threads) {
    EACH_ROW {
        const element *own = raw + row * width;
        float factor = scale, top = LOWEST, total = 0, moment = 0;
#pragma omp simd reduction(max : top)
        for (size k = 0; k < width; k++) top = MAX(top, widen(own[k]) * factor);
#pragma omp simd reduction(+ : total, moment)
        for (size k = 0; k < width; k++) {
            float below = widen(own[k]) * factor - top, weight = exponential(below);
            total += weight, moment += weight * below;
        }
        sums[row] = top + logf(total), sums[rows + row] = top + moment / total;
        sums[2 * rows + row] = targets[row] >= 0 && targets[row] < width ? widen(own[targets[row]]) * factor : 0;
    }
}

/* For sampling: the logsumexp of each `block` of a row's logits, which may hold -inf. */
void block_masses(const element *raw, float *masses, size rows, size width, size block, double scale, size threads) {
    size blocks = (width + block - 1) / block;
    EACH_ROW for (size index = 0; index < blocks; index++) {
        const element *own = raw + row * width + index * block;
        size count = MIN(block, width - index * block);
        float factor = scale, top = LOWEST, total = 0;
#pragma omp simd reduction(max : top)
        for (size k = 0; k < count; k++) top = MAX(top, widen(own[k]) * factor);
#pragma omp simd reduction(+ : total)
        for (size k = 0; k < count; k++) total += exponential(widen(own[k]) * factor - top);
        masses[row * blocks + index] = top + logf(total);
    }
}

/* Overwrites `raw`. */
void tile_gradient(element *raw, const size *targets, const float *logsumexp, const float *grad, size rows, size width,
                   double scale, size threads) {
    EACH_ROW {
        element *own = raw + row * width;
        float factor = scale, slope = grad[row] * factor, total = logsumexp[row];
        int32_t target = targets[row];
#pragma omp simd
        for (int32_t k = 0; k < width; k++) own[k] = narrow(slope * ((k == target) - exponential(widen(own[k]) * factor - total)));
    }
}
