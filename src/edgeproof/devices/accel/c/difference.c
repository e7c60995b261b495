/* Says how a layer's output differs from the expected one, and which slip would give that pattern. */
#include "difference.h"

#include <stdlib.h>
#include <string.h>

/* Fewer wrong values than this fall into a pattern by chance. */
enum { FEWEST_FOR_A_PATTERN = 8 };

typedef struct {
  size_t image, y, x, channel;
} Place;

/* A slip seldom comes alone, so only values that are `far` off, by more than a rounding, are sorted by their place. */
typedef struct {
  size_t wrong, first, unwritten, unclamped;
  size_t far, far_channel, far_in_channel, far_padded, far_clamped;
  int largest;
  bool some_unpadded, some_unclamped, same_values;
  /* Of found less expected, where neither is clamped. */
  int lowest_gap, highest_gap;
} Tally;

static Place place_of(const EpLayer *l, size_t k) {
  size_t pixel = k / l->out_c, row = pixel / l->out_w;
  return (Place){row / l->out_h, row % l->out_h, pixel % l->out_w, k % l->out_c};
}

static bool leaves_side(int64_t at, int64_t stride, int64_t pad, int64_t kernel, int64_t dilation, int64_t size) {
  return at * stride < pad || at * stride - pad + (kernel - 1) * dilation >= size;
}

static bool reads_padding(const EpLayer *l, Place p) {
  return leaves_side(p.y, l->stride_h, l->pad_top, l->kernel_h, l->dilation_h, l->in_h) ||
         leaves_side(p.x, l->stride_w, l->pad_left, l->kernel_w, l->dilation_w, l->in_w);
}

static bool is_clamped(const EpLayer *l, int value) { return value <= l->act_min || value >= l->act_max; }

static Tally tally_of(const EpLayer *l, const uint8_t *expected, const uint8_t *found) {
  Tally t = {.lowest_gap = 256, .highest_gap = -256, .same_values = true};
  int64_t surplus[256] = {0};
  for (size_t k = 0, size = ep_output_size(l); k < size; k++) {
    int right = ep_value(l, expected, k), given = ep_value(l, found, k), gap = given - right;
    bool padded = reads_padding(l, place_of(l, k)), clamped = is_clamped(l, right);
    t.some_unpadded |= !padded, t.some_unclamped |= !clamped;
    surplus[found[k]]++, surplus[expected[k]]--;
    if (!clamped && !is_clamped(l, given)) {
      if (gap < t.lowest_gap) t.lowest_gap = gap;
      if (gap > t.highest_gap) t.highest_gap = gap;
    }
    if (!gap) continue;
    if (!t.wrong++) t.first = k;
    if (abs(gap) > t.largest) t.largest = abs(gap);
    t.unwritten += found[k] == ep_unlike(expected[k]), t.unclamped += !clamped;
    if (abs(gap) == 1) continue;
    if (!t.far++) t.far_channel = k % l->out_c;
    t.far_in_channel += k % l->out_c == t.far_channel, t.far_padded += padded, t.far_clamped += clamped;
  }
  for (int value = 0; value < 256; value++) t.same_values &= !surplus[value];
  return t;
}

static const char *hint_for(const EpLayer *l, const Tally *t) {
  if (t->wrong >= FEWEST_FOR_A_PATTERN && t->unwritten == t->wrong) return "They were never written.";
  if (t->unclamped >= FEWEST_FOR_A_PATTERN && t->lowest_gap == t->highest_gap && t->lowest_gap)
    return "Between the limits, all are off by the same amount: look at output_zero.";
  if (t->far >= FEWEST_FOR_A_PATTERN) {
    if (t->far_in_channel == t->far && l->out_c > 1) return "Those far off are all in one channel.";
    if (t->far_padded == t->far && t->some_unpadded)
      return "Those far off all read padding: look at its value, which is input_zero.";
    if (t->far_clamped == t->far && t->some_unclamped)
      return "Those far off should all be act_min or act_max: look at the clamp.";
    if (t->same_values) return "They are right values in wrong places: look at the layout, NHWC.";
  }
  return t->largest == 1 ? "None is off by more than a step: look at the rounding." : "";
}

const char *ep_difference_hint(const EpLayer *layer, const uint8_t *expected, const uint8_t *found) {
  Tally tally = tally_of(layer, expected, found);
  return hint_for(layer, &tally);
}

int ep_describe_difference(const EpLayer *l, const uint8_t *expected, const uint8_t *found, char *text) {
  if (!memcmp(expected, found, ep_output_size(l))) return 0;
  Tally t = tally_of(l, expected, found);
  Place p = place_of(l, t.first);
  const char *hint = hint_for(l, &t);
  return ep_fail(text,
                 "its output differs from the reference first at [%zu, %zu, %zu, %zu] of %dx%dx%dx%d (NHWC): %d, where "
                 "%d is right. %zu of %zu values differ, by up to %d.%s%s",
                 p.image, p.y, p.x, p.channel, l->batch, l->out_h, l->out_w, l->out_c, ep_value(l, found, t.first),
                 ep_value(l, expected, t.first), t.wrong, ep_output_size(l), t.largest, *hint ? " " : "", hint);
}
