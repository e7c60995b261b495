/* The 256 results of each operator that maps one value to another, with every rounding of LiteRT's reference kernels.
 */
#include "fixed_point.h"
#include "operator.h"

enum { LARGEST_RATIO = 1 << 22, SOFTMAX_FRACTION = 26 };

static int64_t rescaled(int32_t value, double scale) {
  int32_t multiplier, shift;
  split_scale(scale, &multiplier, &shift);
  return scale_twice(value, multiplier, shift);
}

/* x <= 0 has SOFTMAX_FRACTION bits. A polynomial around -1/8 covers the last quarter, and each bit above is a factor.
 */
static int64_t exponential(int64_t x) {
  if (!x) return INT32_MAX;
  const int64_t quarter = 1 << (SOFTMAX_FRACTION - 2), rest = (x & (quarter - 1)) - quarter, whole = rest - x;
  const int64_t d = rest * (1 << (31 - SOFTMAX_FRACTION)) + (1 << 28), square = times(d, d);
  const int64_t third = llround(0x1p31 / 3), middle = llround(0x1p31 * exp(-0.125));
  int64_t higher = shift_away(times(shift_away(times(square, square), 2) + times(square, d), third) + square, 1);
  int64_t result = middle + times(middle, d + higher);
  for (int bit = 0; bit < 7; bit++)
    if (whole & quarter << bit) result = times(result, llround(0x1p31 * exp(-0.25 * (1 << bit))));
  return result;
}

static bool fill_exponentials(float scale, float beta, int32_t *table) {
  double factor = fmin((double)beta * scale * (1 << SOFTMAX_FRACTION), INT32_MAX);
  if (!(factor > 1)) return false;
  int32_t multiplier, shift;
  split_scale(factor, &multiplier, &shift);
  int64_t farthest = ((int64_t)31 << SOFTMAX_FRACTION) >> shift;
  for (int distance = 0; distance < 256; distance++)
    table[distance] = distance > farthest ? 0 : (int32_t)exponential(scale_twice(-distance, multiplier, shift));
  return true;
}

static int64_t saturated16(int64_t value) { return clamp(value, INT16_MIN, INT16_MAX); }

/* With 15 bits of fraction. */
static int64_t short_multiplier(float scale, int32_t *shift) {
  int32_t multiplier;
  split_scale(scale, &multiplier, shift);
  return saturated16(shift_up(multiplier, 16));
}

/* x * relu6(x + 3) / 6, in 16 bits. */
static int64_t hard_swish(int32_t value, float in, float out) {
  int32_t out_shift, gate_shift;
  const int64_t to_output = short_multiplier(in / 128 / out, &out_shift);
  const int64_t to_gate = short_multiplier(in / 128 / (3.0f / 32768), &gate_shift);
  int64_t x = value * 128, gate = gate_shift > 0 ? saturated16(x * ((int64_t)1 << (gate_shift - 1))) : x;
  gate = shift_up(gate * to_gate, 15);
  gate = gate_shift > 0 ? saturated16(2 * gate) : shift_away(gate, -gate_shift);
  return shift_away(((gate + 32768) >> 1) * shift_up(x * to_output, 15) / 32768, -out_shift);
}

/* In the output's steps, from its zero point. */
static int64_t steps_of(int kind, int32_t given, Quantization in, Quantization out, float parameter) {
  const int32_t value = given - in.zero;
  const float real = in.scale * (float)value, inverse = 1 / out.scale, ratio = in.scale * inverse;
  switch (kind) {
    case EP_QUANTIZE:
      return rescaled(value, (double)in.scale / out.scale);
    case EP_LOGISTIC:
      return llroundf(1 / (1 + expf(-real)) * inverse);
    case EP_TANH:
      return llroundf(tanhf(real) * inverse);
    case EP_HARD_SWISH:
      return hard_swish(value, in.scale, out.scale);
    case EP_LEAKY_RELU:
      return rescaled(value, (value < 0 ? in.scale * parameter : in.scale) / out.scale);
    case EP_CONCATENATION:
      return llroundf((float)given * ratio + (float)-in.zero * ratio);
    default: /* The ReLUs, which differ in their limits. */
      return rescaled(value, in.scale / out.scale);
  }
}

bool ep_fill_table(const EpLayer *l, Quantization in, Quantization out, float parameter, int32_t *table) {
  if (l->kind == EP_SOFTMAX) return fill_exponentials(in.scale, parameter, table);
  const float ratio = in.scale / out.scale;
  if (!(ratio < LARGEST_RATIO && ratio * fabsf(parameter) < LARGEST_RATIO && in.scale < LARGEST_RATIO &&
        out.scale > 1e-15f))
    return false;
  if (l->kind == EP_HARD_SWISH && !(ratio < 127.9f && ratio > 1.0f / 128 && in.scale > 1e-6f)) return false;
  for (int byte = 0; byte < 256; byte++) {
    int64_t steps = steps_of(l->kind, in.is_unsigned ? byte : (int8_t)byte, in, out, parameter);
    table[byte] = (int32_t)clamp(steps + out.zero, l->act_min, l->act_max);
  }
  return true;
}
