/* Norms, activations and rotary positions, each in one pass over memory. Small inputs take one thread. */
#define EACH_ROW _Pragma("omp parallel for num_threads(threads) if(rows * width > 20000)") for (size row = 0; row < rows; row++)

INLINE float inverse_size(const element *values, size width, float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (size k = 0; k < width; k++) squares += widen(values[k]) * widen(values[k]);
    return 1 / sqrtf(squares / width + epsilon);
}

/* A row over its root mean square, times `offset` + `weight`. */
INLINE void normalize_row(const element *inputs, const element *weight, element *result, size width, float epsilon,
                          float offset) {
    float scale = inverse_size(inputs, width, epsilon);
#pragma omp simd
    for (size k = 0; k < width; k++) result[k] = narrow(widen(inputs[k]) * scale * (offset + widen(weight[k])));
}

void rms_norm(const element *inputs, const element *weight, element *result, size rows, size width, double epsilon,
              double offset, size threads) {
    EACH_ROW normalize_row(inputs + row * width, weight, result + row * width, width, epsilon, offset);
}

/* `for_weight` has a zeroed row for each thread, so that its sums are made in a fixed order. */
void rms_norm_backward(const element *inputs, const element *weight, const element *grad, element *for_inputs,
                       float *for_weight, size rows, size width, double epsilon, double offset, size threads) {
#pragma omp parallel for num_threads(threads)
    for (size part = 0; part < threads; part++)
        for (size row = part * rows / threads; row < (part + 1) * rows / threads; row++) {
            const element *own = inputs + row * width, *own_grad = grad + row * width;
            float scale = inverse_size(own, width, epsilon), shift = offset, along = 0;
#pragma omp simd reduction(+ : along)
            for (size k = 0; k < width; k++) along += widen(own_grad[k]) * (shift + widen(weight[k])) * widen(own[k]);
            along *= scale * scale / width;
#pragma omp simd
            for (size k = 0; k < width; k++) {
                for_inputs[row * width + k] = narrow(scale * (widen(own_grad[k]) * (shift + widen(weight[k])) - along * widen(own[k])));
                for_weight[part * width + k] += widen(own_grad[k]) * widen(own[k]) * scale;
            }
        }
}

void swiglu(const element *gate, const element *up, element *result, size rows, size width, size threads) {
    EACH_ROW {
#pragma omp simd
        for (size k = row * width; k < (row + 1) * width; k++)
            result[k] = narrow(widen(gate[k]) / (1 + exponential(-widen(gate[k]))) * widen(up[k]));
    }
}

void swiglu_backward(const element *gate, const element *up, const element *grad, element *for_gate, element *for_up,
                     size rows, size width, size threads) {
    EACH_ROW {
#pragma omp simd
        for (size k = row * width; k < (row + 1) * width; k++) {
            float raw = widen(gate[k]), open = 1 / (1 + exponential(-raw));
            for_gate[k] = narrow(widen(grad[k]) * widen(up[k]) * open * (1 + raw * (1 - open)));
            for_up[k] = narrow(widen(grad[k]) * raw * open);
        }
    }
}

/* Turns a head's two halves by its token's angles. Its gradient is the same with a `sign` of -1. */
INLINE void rotate_head(const element *head, const element *cosines, const element *sines, element *result, size width,
                        float sign) {
    size half = width / 2;
    /* Backward takes the sines from the other half, which matters only if a model makes them differ. */
    const element *first_sines = sign > 0 ? sines : sines + half, *second_sines = sign > 0 ? sines + half : sines;
#pragma omp simd
    for (size k = 0; k < half; k++) {
        float first = widen(head[k]), second = widen(head[half + k]);
        result[k] = narrow(first * widen(cosines[k]) - sign * second * widen(first_sines[k]));
        result[half + k] = narrow(second * widen(cosines[half + k]) + sign * first * widen(second_sines[k]));
    }
}

void rotate(const element *inputs, const element *cosines, const element *sines, element *result, size rows,
            size heads, size head_width, double sign, size threads) {
    size width = heads * head_width;
    EACH_ROW for (size start = row * width; start < (row + 1) * width; start += head_width)
        rotate_head(inputs + start, cosines + row * head_width, sines + row * head_width, result + start, head_width, sign);
}
