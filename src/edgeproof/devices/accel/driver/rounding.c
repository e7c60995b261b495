/* Which of the engine's rules and multipliers give the very bits that the layer asks for. */
#include <math.h>
#include <stdlib.h>

#include "program.h"

int rounding_of(const EpLayer *l) {
  if (!ep_is_weighted(l->kind)) return l->kind == EP_AVERAGE_POOL ? ROUND_ONCE_AWAY : ROUND_TWICE;
  if (l->rounding == EP_ROUND_REFERENCE && l->kind == EP_FULLY_CONNECTED) return ROUND_ONCE_AWAY;
  return l->rounding == EP_ROUND_SINGLE ? ROUND_ONCE_UP : l->rounding == EP_ROUND_TRUNCATE16 ? ROUND_CUT : ROUND_TWICE;
}

/* No input gives a sum further from 0. */
static int64_t reach_of(const EpLayer *l, int64_t channel) {
  bool depthwise = l->kind == EP_DEPTHWISE;
  int64_t reach = llabs(l->bias[channel]), count = (int64_t)l->kernel_h * l->kernel_w * (depthwise ? 1 : l->in_c);
  for (int64_t k = 0; k < count; k++) {
    int32_t weight = ep_value(l, l->filter, depthwise ? k * l->out_c + channel : channel * count + k);
    reach += 255 * abs(weight - l->filter_zero);
  }
  return smaller(reach, (int64_t)1 << 31);
}

/* Both rules only ever rise, and are symmetric, so it is enough that they step at the same sums. */
static bool steps_as_float64(const EpLayer *l, int32_t channel, int64_t multiplier, int64_t reach) {
  int bits = 31 - l->shift[channel];
  double scale = l->scale[channel];
  for (int level = 0; level < 256 && level + 0.5 <= scale * (reach + 2); level++) {
    int64_t edge = (int64_t)((level + 0.5) / scale);
    for (int64_t sum = larger(edge - 1, 0); sum <= smaller(edge + 2, reach); sum++)
      if ((sum * multiplier + ((int64_t)1 << (bits - 1))) >> bits != llround(sum * scale)) return false;
  }
  return true;
}

/* -1 if there is none. LiteRT's dense layer multiplies in float64, which the nearest multiplier may not equal. */
int32_t multiplier_of(const EpLayer *l, int32_t channel) {
  int64_t nearest = l->multiplier[channel];
  if (rounding_of(l) == ROUND_CUT) return (int32_t)(nearest >> 15 << 15);
  if (rounding_of(l) != ROUND_ONCE_AWAY) return (int32_t)nearest;
  const int64_t reach = reach_of(l, channel);
  const int64_t choices[] = {nearest, smaller(nearest + 1, INT32_MAX), larger(nearest - 1, 0)};
  for (int k = 0; k < 3; k++)
    if (steps_as_float64(l, channel, choices[k], reach)) return (int32_t)choices[k];
  return -1;
}

/* A quotient of whole numbers is a tie or far from one, so the next multiplier above 1 / count rounds as it does. */
int32_t shared_multiplier(const Program *p, int64_t group, int32_t *shift) {
  const EpLayer *l = &p->layer;
  if (l->kind == EP_ADD || l->kind == EP_MEAN) return *shift = *l->shift, *l->multiplier;
  int64_t count = l->kind != EP_AVERAGE_POOL ? 1 : p->divisors ? group + 1 : (int64_t)l->kernel_h * l->kernel_w;
  int bits = 0;
  while ((int64_t)1 << bits < count) bits++;
  *shift = 1 - bits;
  return (int32_t)divide_up((int64_t)1 << (30 + bits), count);
}

const char *rounding_problem(const EpLayer *l) {
  if (l->rounding == EP_ROUND_FLOAT) return "the engine has no float multiplier for rounding=float";
  for (int32_t c = 0; rounding_of(l) >= ROUND_ONCE_UP && c < l->out_c; c++) {
    if (l->shift[c] > 0 && reach_of(l, c) << l->shift[c] > INT32_MAX)
      return "its scale is so large that a sum could overflow";
    if (multiplier_of(l, c) < 0) return "no 31-bit multiplier rounds as its float64 scale does; rounding=double would";
  }
  return NULL;
}
