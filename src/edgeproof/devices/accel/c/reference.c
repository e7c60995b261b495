/* The specification: what a layer computes, written to be read. All faster code must equal it. */
#include <math.h>
#include <string.h>

#include "fixed_point.h"
#include "layer.h"

static int64_t scaled(const EpLayer *layer, int32_t channel, int32_t sum) {
  int64_t multiplier = layer->multiplier[channel];
  int shift = layer->shift[channel], right = shift < 0 ? -shift : 0;

  if (ep_rounds_twice(layer)) return scale_twice(sum, multiplier, shift);
  switch (layer->rounding) {
    case EP_ROUND_SINGLE:
      return shift_up(sum * multiplier, 31 - shift);
    case EP_ROUND_FLOAT: /* Ties go to the even number. */
      return llrintf((float)sum * (float)layer->scale[channel]);
    case EP_ROUND_TRUNCATE16:
      return shift_away((raised(sum, shift) * (multiplier >> 15)) >> 16, right);
    default: /* LiteRT 2.4's reference kernel for fully connected layers. */
      return llround(sum * layer->scale[channel]);
  }
}

static int32_t clamped(const EpLayer *l, int64_t value) { return (int32_t)clamp(value, l->act_min, l->act_max); }

int32_t ep_requantize(const EpLayer *layer, int32_t channel, int32_t sum) {
  int64_t value =
      ep_is_weighted(layer->kind) ? scaled(layer, channel, sum) : scale_twice(sum, *layer->multiplier, *layer->shift);
  return clamped(layer, value + layer->output_zero);
}

void ep_requantize_all(const EpLayer *layer, const int32_t *sums, uint8_t *output, size_t count) {
  for (size_t k = 0; k < count; k++) output[k] = (uint8_t)ep_requantize(layer, (int32_t)(k % layer->out_c), sums[k]);
}

typedef struct {
  int64_t image, y, x, channel;
} Place;

/* It wraps at 32 bits, as an accumulator does. */
static int32_t weighted_sum(const EpLayer *l, const void *input, Place at) {
  const int64_t y = at.y, x = at.x, channel = at.channel;
  bool depthwise = l->kind == EP_DEPTHWISE;
  uint32_t sum = (uint32_t)l->bias[channel];
  for (int64_t ky = 0; ky < l->kernel_h; ky++) {
    for (int64_t kx = 0; kx < l->kernel_w; kx++) {
      int64_t in_y = y * l->stride_h + ky * l->dilation_h - l->pad_top;
      int64_t in_x = x * l->stride_w + kx * l->dilation_w - l->pad_left;
      if (in_y < 0 || in_y >= l->in_h || in_x < 0 || in_x >= l->in_w) continue;
      size_t pixel = ((at.image * l->in_h + in_y) * l->in_w + in_x) * l->in_c, tap = ky * l->kernel_w + kx;
      size_t inputs = depthwise ? pixel + channel / l->depth_multiplier : pixel;
      size_t weights = depthwise ? tap * l->out_c + channel : (channel * l->kernel_h * l->kernel_w + tap) * l->in_c;
      for (int32_t k = 0; k < (depthwise ? 1 : l->in_c); k++)
        sum += (uint32_t)((ep_value(l, l->filter, weights + k) - l->filter_zero) *
                          (ep_value(l, input, inputs + k) - l->input_zero));
    }
  }
  return (int32_t)sum;
}

static int32_t input_at(const EpLayer *l, const void *const *inputs, int input, Place at) {
  const int32_t *sizes = l->input_shapes + 4 * input;
  const int64_t place[] = {at.image, at.y, at.x, at.channel};
  size_t offset = 0;
  for (int axis = 0; axis < 4; axis++) offset = offset * sizes[axis] + (sizes[axis] == 1 ? 0 : place[axis]);
  return ep_value(l, inputs[input], offset);
}

static int32_t added(const EpLayer *l, const void *const *inputs, Place at) {
  int64_t sum = 0;
  for (int k = 0; k < 2; k++) {
    int32_t value = (input_at(l, inputs, k, at) - l->input_zeros[k]) * (1 << ADD_HEADROOM);
    sum += scale_twice(value, l->input_multipliers[k], l->input_shifts[k]);
  }
  return ep_requantize(l, 0, (int32_t)sum);
}

static int32_t multiplied(const EpLayer *l, const void *const *inputs, Place at) {
  return ep_requantize(
      l, 0, (input_at(l, inputs, 0, at) - l->input_zeros[0]) * (input_at(l, inputs, 1, at) - l->input_zeros[1]));
}

/* Padding takes no part. MEAN's window is the whole image, and its multiplier holds the division. */
static int32_t pooled(const EpLayer *l, const void *const *inputs, Place at) {
  Reach rows = ep_reach(at.y, l->stride_h, l->pad_top, l->kernel_h, l->in_h);
  Reach columns = ep_reach(at.x, l->stride_w, l->pad_left, l->kernel_w, l->in_w);
  int64_t sum = 0, count = 0, largest = l->act_min;
  for (at.y = rows.first; at.y < rows.end; at.y++) {
    for (at.x = columns.first; at.x < columns.end; at.x++, count++) {
      int32_t value = input_at(l, inputs, 0, at);
      sum += value, largest = value > largest ? value : largest;
    }
  }
  if (l->kind == EP_MEAN) return ep_requantize(l, 0, (int32_t)(sum - count * l->input_zero));
  return clamped(l, l->kind == EP_MAX_POOL ? largest : (sum + (sum > 0 ? count : -count) / 2) / count);
}

static int32_t padded(const EpLayer *l, const void *const *inputs, Place at) {
  at.y -= l->pad_top, at.x -= l->pad_left, at.channel -= l->pad_front;
  bool inside = at.y >= 0 && at.y < l->in_h && at.x >= 0 && at.x < l->in_w && at.channel >= 0 && at.channel < l->in_c;
  return inside ? input_at(l, inputs, 0, at) : l->output_zero;
}

static int32_t concatenated(const EpLayer *l, const void *const *inputs, Place at) {
  int64_t *along = (int64_t *[]){&at.image, &at.y, &at.x, &at.channel}[l->axis];
  int input = 0;
  while (*along >= l->input_shapes[4 * input + l->axis]) *along -= l->input_shapes[4 * input++ + l->axis];
  int32_t value = input_at(l, inputs, input, at);
  return l->table ? l->table[256 * input + (uint8_t)value] : value;
}

static int32_t output_at(const EpLayer *l, const void *const *inputs, Place at) {
  switch (l->kind) {
    case EP_ADD:
      return added(l, inputs, at);
    case EP_MUL:
      return multiplied(l, inputs, at);
    case EP_MEAN:
    case EP_AVERAGE_POOL:
    case EP_MAX_POOL:
      return pooled(l, inputs, at);
    case EP_PAD:
      return padded(l, inputs, at);
    case EP_CONCATENATION:
      return concatenated(l, inputs, at);
    default:
      return ep_requantize(l, (int32_t)at.channel, weighted_sum(l, inputs[0], at));
  }
}

/* Over the channels. The sum has 19 bits of fraction. From a sum of 512 on LiteRT aborts, and all shares are 0 here. */
static void softmax(const EpLayer *l, const uint8_t *input, uint8_t *output) {
  int32_t largest = l->act_min;
  int64_t sum = 0;
  for (int32_t c = 0; c < l->out_c; c++) largest = ep_value(l, input, c) > largest ? ep_value(l, input, c) : largest;
  for (int32_t c = 0; c < l->out_c; c++) sum += shift_away(l->table[largest - ep_value(l, input, c)], 12);
  sum = clamp(sum, 1, INT32_MAX);
  int spare_bits = __builtin_clz((uint32_t)sum);
  int64_t inverse = one_over_one_plus((sum << spare_bits) - ((int64_t)1 << 31));
  for (int32_t c = 0; c < l->out_c; c++) {
    int64_t share = shift_away(times(inverse, l->table[largest - ep_value(l, input, c)]), 35 - spare_bits);
    output[c] = (uint8_t)clamped(l, share + l->act_min);
  }
}

/* LiteRT's result is undefined for NaN, and beyond 2^31 steps. Here they saturate, and NaN is the lowest. */
static int32_t quantized(const EpLayer *l, float value) {
  float steps = fminf(fmaxf(roundf(value / (float)*l->scale), -512), 512);
  return clamped(l, (isnan(value) ? -512 : (int32_t)steps) + l->output_zero);
}

void ep_reference(const EpLayer *l, const void *const *inputs, void *output) {
  const size_t size = ep_output_size(l);
  const uint8_t *bytes = inputs[0];
  uint8_t *next = output;
  if (l->kind == EP_RESHAPE) {
    memmove(output, bytes, size);
  } else if (l->kind == EP_SOFTMAX) {
    for (size_t k = 0; k < size; k += l->out_c) softmax(l, bytes + k, next + k);
  } else if (l->input_type == EP_FLOAT32) {
    for (size_t k = 0; k < size; k++) next[k] = (uint8_t)quantized(l, ((const float *)inputs[0])[k]);
  } else if (l->kind >= EP_QUANTIZE) {
    for (size_t k = 0; k < size; k++) next[k] = (uint8_t)l->table[bytes[k]];
  } else {
    for (Place at = {0}; at.image < l->batch; at.image++)
      for (at.y = 0; at.y < l->out_h; at.y++)
        for (at.x = 0; at.x < l->out_w; at.x++)
          for (at.channel = 0; at.channel < l->out_c; at.channel++) *next++ = (uint8_t)output_at(l, inputs, at);
  }
}
