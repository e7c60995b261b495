/* Seeded random layers, extreme values among them, through the fast kernels in lockstep with the specification.
 * Buffers have their exact sizes, so that a sanitizer sees every overrun.
 * Usage: random_layers SEED COUNT INSTRUCTIONS */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine.h"

static uint64_t state;

static uint32_t bits(void) { return (uint32_t)((state = state * 6364136223846793005u + 1442695040888963407u) >> 32); }
static int32_t between(int32_t low, int32_t high) { return low + (int32_t)(bits() % (uint32_t)(high - low + 1)); }
static bool one_in(int n) { return !between(0, n - 1); }

static uint8_t *bytes(size_t count) {
  static const uint8_t extremes[] = {0, 127, 128, 255};
  uint8_t *values = malloc(count), same = extremes[between(0, 3)];
  int manner = between(0, 5);
  for (size_t k = 0; k < count; k++)
    values[k] = manner == 0 ? same : manner == 1 ? extremes[bits() % 4] : (uint8_t)bits();
  return values;
}

static void choose_side(bool large, bool pointwise, int32_t *in, int32_t *out, int32_t *kernel, int32_t *stride,
                        int32_t *dilation, int32_t *pad) {
  *kernel = pointwise ? 1 : one_in(2) ? 3 : between(1, 6);
  *stride = one_in(2) ? 1 : between(1, 4), *dilation = one_in(3) ? between(1, 4) : 1;
  int32_t span = (*kernel - 1) * *dilation + 1, after = between(0, span - 1);
  *pad = between(0, span - 1), *in = between(1, large ? 60 : 9);
  if (*in + *pad + after < span) *in = span;
  *out = (*in + *pad + after - span) / *stride + 1;
}

static int try_layer(Engine *engine, int number, char *error) {
  EpLayer l = {
      .number = number, .kind = between(0, 2), .is_unsigned = one_in(3), .batch = one_in(4) ? between(2, 7) : 1};
  bool large = one_in(25), pointwise = l.kind == EP_FULLY_CONNECTED || one_in(3);
  choose_side(large, pointwise, &l.in_h, &l.out_h, &l.kernel_h, &l.stride_h, &l.dilation_h, &l.pad_top);
  choose_side(large, pointwise, &l.in_w, &l.out_w, &l.kernel_w, &l.stride_w, &l.dilation_w, &l.pad_left);
  if (l.kind == EP_FULLY_CONNECTED) l.in_h = l.in_w = l.out_h = l.out_w = 1;
  l.in_c = one_in(3) ? 8 * between(1, 5) : between(1, l.kind == EP_FULLY_CONNECTED ? 900 : 35);
  l.depth_multiplier = l.kind == EP_DEPTHWISE && one_in(3) ? between(2, 4) : 1;
  l.out_c = l.kind == EP_DEPTHWISE ? l.in_c * l.depth_multiplier : between(1, one_in(4) ? 130 : 40);
  l.rounding = one_in(2) ? EP_ROUND_REFERENCE : between(0, 4);
  int32_t low = l.is_unsigned ? 0 : -128, *levels[] = {&l.input_zero, &l.filter_zero, &l.output_zero};
  for (int k = 0; k < 3; k++) *levels[k] = low + (one_in(3) ? 255 * between(0, 1) : between(0, 255));
  if (one_in(2)) l.filter_zero = low + 128; /* Only these go to kernels that multiply bytes. */
  l.act_min = low + (one_in(3) ? between(0, 120) : 0), l.act_max = low + (one_in(3) ? between(120, 255) : 255);

  size_t taps = (size_t)l.kernel_h * l.kernel_w * (l.kind == EP_DEPTHWISE ? 1 : l.in_c);
  int32_t *bias = malloc(4 * l.out_c), *multiplier = malloc(4 * l.out_c), *shift = malloc(4 * l.out_c);
  double *scale = malloc(8 * l.out_c);
  const int highest_shift = one_in(3) ? 30 : 0; /* Above 0, no output of the layer is estimated. */
  for (int c = 0; c < l.out_c; c++) {
    bias[c] = one_in(12) ? (int32_t)bits() : one_in(12) ? (one_in(2) ? INT32_MIN : INT32_MAX) : between(-3000, 3000);
    /* A half makes ties. */
    multiplier[c] = one_in(5) ? 1 << 30 : one_in(12) ? INT32_MAX * between(0, 1) : (int32_t)(1 << 30 | bits() >> 2);
    shift[c] = one_in(6) ? between(-31, highest_shift) : -between(5, 9) - (int)log2((double)taps) / 2;
    scale[c] = ldexp(multiplier[c], shift[c] - 31);
  }
  uint8_t *filter = bytes(taps * l.out_c), *input = bytes(ep_input_size(&l)), *output = malloc(ep_output_size(&l));
  l.filter = filter, l.bias = bias, l.multiplier = multiplier, l.shift = shift, l.scale = scale;
  Prepared *prepared = ep_engine_prepare(engine, &l, 1, error);
  int failed = !prepared || ep_engine_run(engine, prepared, (const void *[]){input}, output, error);
  ep_engine_release(engine, prepared);
  free(bias), free(multiplier), free(shift), free(scale), free(filter), free(input), free(output);
  return failed;
}

int main(int count, char **words) {
  char error[EP_ERROR_SIZE];
  const char *keys[] = {"check", "threads", "edgeproof_instructions"};
  const char *values[][3] = {{"1", "1", words[count - 1]}, {"1", "3", words[count - 1]}};
  Engine *engines[] = {ep_engine_open(keys, values[0], 3, error), ep_engine_open(keys, values[1], 3, error)};
  int layers = count == 4 ? atoi(words[2]) : 0, failed = !layers || !engines[0] || !engines[1];
  state = failed ? 0 : strtoull(words[1], NULL, 10);
  for (int number = 0; number < layers && !failed; number++) failed = try_layer(engines[number % 2], number, error);
  if (failed) return puts(error), 1;
  printf("%d layers equal on %s\n", layers, ep_engine_kernels(engines[0]));
  ep_engine_close(engines[0]), ep_engine_close(engines[1]);
  return 0;
}
