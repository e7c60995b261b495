#include "layer.h"

#include <stdarg.h>
#include <stdio.h>

enum { LARGEST_SIDE = 1 << 24, LARGEST_STEP = 1 << 15 };
static const double MOST_VALUES = 2147483647.0;

int ep_fail(char *error, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(error, EP_ERROR_SIZE, format, values);
  va_end(values);
  return 1;
}

const char *ep_kind_name(const EpLayer *layer) {
  static const char names[KIND_COUNT][20] = {"CONV_2D",
                                             "DEPTHWISE_CONV_2D",
                                             "FULLY_CONNECTED",
                                             "ADD",
                                             "MUL",
                                             "MEAN",
                                             "AVERAGE_POOL_2D",
                                             "MAX_POOL_2D",
                                             "PAD",
                                             "CONCATENATION",
                                             "RESHAPE",
                                             "SOFTMAX",
                                             "QUANTIZE",
                                             "LOGISTIC",
                                             "TANH",
                                             "HARD_SWISH",
                                             "LEAKY_RELU",
                                             "RELU",
                                             "RELU6",
                                             "RELU_N1_TO_1"};
  return names[layer->kind];
}

static bool within(const int32_t *values, size_t count, int32_t low, int32_t high) {
  for (size_t k = 0; k < count; k++)
    if (values[k] < low || values[k] > high) return false;
  return true;
}

const char *ep_layer_problem(const EpLayer *l) {
  const int32_t sizes[] = {l->batch, l->in_h, l->in_w, l->in_c, l->out_h, l->out_w, l->out_c, l->depth_multiplier};
  const int32_t steps[] = {l->kernel_h, l->kernel_w, l->stride_h, l->stride_w, l->dilation_h, l->dilation_w};
  const int32_t pads[] = {l->pad_top, l->pad_left};
  const int32_t levels[] = {l->input_zero, l->filter_zero, l->output_zero, l->act_min, l->act_max};
  const int32_t lowest = l->is_unsigned ? 0 : -128;
  const bool weighted = ep_is_weighted(l->kind);
  const int32_t scales = weighted ? l->out_c : 1;
  if (!within(sizes, 8, weighted, weighted ? LARGEST_SIDE : INT32_MAX) ||
      !within(steps, 6, 1, weighted ? LARGEST_STEP : INT32_MAX) || !within(pads, 2, 0, 1 << 30))
    return "a size, stride or dilation is out of range";
  if ((weighted && (double)l->batch * l->in_h * l->in_w * l->in_c > MOST_VALUES) ||
      (double)l->batch * l->out_h * l->out_w * l->out_c > MOST_VALUES)
    return "a tensor is too large";
  if (l->kind == EP_DEPTHWISE && (int64_t)l->in_c * l->depth_multiplier != l->out_c)
    return "its channels do not add up";
  if (!within(levels, 5, lowest, lowest + 255) || l->act_min > l->act_max)
    return "a zero point or limit is out of range";
  if (!within(l->multiplier, scales, 0, INT32_MAX) || !within(l->shift, scales, -31, 30))
    return "a multiplier or shift is out of range";
  for (int32_t c = 0; c < scales; c++)
    if (!(l->scale[c] >= 0 && l->scale[c] <= MOST_VALUES)) return "a scale is out of range";
  return NULL;
}
