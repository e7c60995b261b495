/* The kernels of the layers without weights, written once for any vector. A file of kernels includes this after it has
 * defined KERNEL, INLINE, LANES, the vector types Ints and Floats, and these functions:
 *
 *   load_lanes(from, count, flip)   up to LANES bytes, each after an exclusive or with `flip`, as unsigned numbers
 *   store_lanes(to, values, count)  their lowest bytes
 *   scale_lanes(values, scaling)    as scale_twice(); scaling_of(multiplier, shift) makes a Scaling
 *   clamp_lanes(values, low, high), larger_lanes(a, b), to_floats(values) and truncated(values) */

/* It runs `body` on whole vectors, and then on the rest, with `k` as the place and `n` as the count. */
#define FOR_LANES(count, body)                                   \
  do {                                                           \
    size_t k = 0;                                                \
    for (const size_t n = LANES; k + n <= (count); k += n) body; \
    const size_t n = (count) - k;                                \
    if (n) body;                                                 \
  } while (0)

INLINE Ints all(int32_t value) { return (Ints){0} + value; }

/* A copy of what a layer's last step needs, which stores to bytes cannot alias. */
typedef struct {
  Scaling scaling;
  Ints low, high, zero;
} Levels;

INLINE Levels levels_of(const EpLayer *l) {
  return (Levels){scaling_of(*l->multiplier, *l->shift), all(l->act_min - l->output_zero),
                  all(l->act_max - l->output_zero), all(l->output_zero)};
}

INLINE Ints requantized(Ints sums, const Levels *levels) {
  return clamp_lanes(scale_lanes(sums, levels->scaling), levels->low, levels->high) + levels->zero;
}

INLINE Ints operand(Operand from, size_t place, size_t count, uint8_t flip, Ints zero) {
  return (from.repeats ? all(*from.bytes ^ flip) : load_lanes(from.bytes + place, count, flip)) - zero;
}

/* The input with the larger scale is only halved, which needs no rounding. */
KERNEL void add(const EpLayer *l, const Operand *inputs, uint8_t *output, size_t count) {
  const int other = ep_halved_input(l, 0);
  const uint8_t flip = ep_flip(l);
  const Operand a = inputs[!other], b = inputs[other];
  const Ints a_zero = all(l->input_zeros[!other] + flip), b_zero = all(l->input_zeros[other] + flip);
  const Scaling b_scaling = scaling_of(l->input_multipliers[other], l->input_shifts[other]);
  const Levels levels = levels_of(l);
  FOR_LANES(count, {
    Ints sums = operand(a, k, n, flip, a_zero) * (1 << (ADD_HEADROOM - 1)) +
                scale_lanes(operand(b, k, n, flip, b_zero) * (1 << ADD_HEADROOM), b_scaling);
    store_lanes(output + k, requantized(sums, &levels), n);
  });
}

KERNEL void multiply(const EpLayer *l, const Operand *inputs, uint8_t *output, size_t count) {
  const uint8_t flip = ep_flip(l);
  const Operand a = inputs[0], b = inputs[1];
  const Ints a_zero = all(l->input_zeros[0] + flip), b_zero = all(l->input_zeros[1] + flip);
  const Levels levels = levels_of(l);
  FOR_LANES(count,
            store_lanes(output + k,
                        requantized(operand(a, k, n, flip, a_zero) * operand(b, k, n, flip, b_zero), &levels), n));
}

KERNEL void quantize(const EpLayer *l, const float *input, uint8_t *output, size_t count) {
  const float scale = (float)*l->scale;
  const Levels levels = levels_of(l);
  FOR_LANES(count, {
    Floats steps = {0};
    memcpy(&steps, input + k, n * sizeof(float));
    steps /= scale;
    /* A comparison gives -1 where it holds, and none holds for NaN. */
    Ints above = steps >= 512.0f;
    Ints within = (steps > -512.0f) & ~above;
    steps = (Floats)((Ints)steps & within);
    Ints whole = truncated(steps);
    Floats rest = steps - to_floats(whole);
    whole += (rest <= -0.5f) - (rest >= 0.5f) + (above & 512) - (~(above | within) & 512);
    store_lanes(output + k, clamp_lanes(whole, levels.low, levels.high) + levels.zero, n);
  });
}

INLINE Ints pool_lanes(const EpLayer *l, Window w, size_t count, const bool largest) {
  const size_t pixel = l->in_c, row = pixel * l->in_w;
  Ints found = {0};
  for (size_t y = 0; y < w.rows; y++) {
    for (size_t x = 0; x < w.columns; x++) {
      Ints values = load_lanes(w.corner + y * row + x * pixel, count, ep_flip(l));
      found = largest ? larger_lanes(found, values) : found + values;
    }
  }
  return found;
}

/* Up to MOST_POOLED values, a float32 quotient is never rounded up to the next whole number. */
INLINE Ints averaged(Ints sums, int32_t count) {
  Ints away = ((sums > 0) & (count / 2 * 2)) - count / 2;
  return truncated(to_floats(sums + away) / (float)count);
}

KERNEL void pool(const EpLayer *given, Window window, uint8_t *output) {
  const EpLayer layer = *given, *l = &layer;
  const int32_t count = (int32_t)(window.rows * window.columns), flip = ep_flip(l);
  const Levels levels = levels_of(l);
  const Ints low = all(l->act_min), high = all(l->act_max);
  FOR_LANES((size_t)l->out_c, {
    Window w = window;
    w.corner += k;
    Ints values = l->kind == EP_MAX_POOL ? clamp_lanes(pool_lanes(l, w, n, true) - flip, low, high)
                  : l->kind == EP_MEAN
                      ? requantized(pool_lanes(l, w, n, false) - count * (flip + l->input_zero), &levels)
                      : clamp_lanes(averaged(pool_lanes(l, w, n, false) - count * flip, count), low, high);
    store_lanes(output + k, values, n);
  });
}

#define UNWEIGHTED_KERNELS .add = add, .multiply = multiply, .quantize = quantize, .pool = pool, .look_up = look_up
