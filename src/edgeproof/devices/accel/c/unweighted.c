/* Reads the operators that have no weights, and works out their shapes. */
#include <stdlib.h>
#include <string.h>

#include "fixed_point.h"
#include "operator.h"

/* The layer's arrays. Each input has four sizes, a zero point, a multiplier, a shift and a table. */
typedef struct {
  double scale;
  int32_t multiplier, shift, numbers[];
} Tables;

static bool read_quantization(const TflTensor *tensor, Quantization *found) {
  const TflAffine *affine = ep_scales_of(tensor, 1, 0);
  if ((tensor->type != TFL_INT8 && tensor->type != TFL_UINT8) || tensor->sparsity || !affine) return false;
  *found = (Quantization){affine->scale->data[0], affine->zero_point->data[0], tensor->type == TFL_UINT8};
  int32_t lowest = found->is_unsigned ? 0 : -128;
  return found->scale > 0 && found->zero >= lowest && found->zero <= lowest + 255;
}

static const TflTensor *input_of(TflContext *context, const TflNode *node, int place) {
  return place < node->inputs->size && node->inputs->data[place] >= 0 ? &context->tensors[node->inputs->data[place]]
                                                                      : NULL;
}

static bool read_list(const TflTensor *tensor, Shape *list) {
  double count = tensor ? ep_count_of(ep_shape_of(tensor)) : -1;
  if (count < 0 || count > MOST_AXES || !ep_is_dense_constant(tensor, TFL_INT32, 4 * count)) return false;
  list->rank = (int)count;
  memcpy(list->sizes, tensor->data, tensor->bytes);
  return true;
}

static bool set_scale(Operator *op, double scale) {
  Tables *t = op->tables;
  if (!(scale < 1 << 29)) return false;
  t->scale = scale;
  split_scale(scale, &t->multiplier, &t->shift);
  return true;
}

static bool read_add(Operator *op, const Quantization *in, Quantization out) {
  const double common = 2 * fmaxf(in[0].scale, in[1].scale);
  if (!isfinite(common)) return false;
  for (int k = 0; k < 2; k++)
    split_scale(in[k].scale / common, (int32_t *)op->layer.input_multipliers + k,
                (int32_t *)op->layer.input_shifts + k);
  return set_scale(op, common / ((1 << ADD_HEADROOM) * out.scale)) && *op->layer.shift <= 0;
}

static bool read_pool(Operator *op, const TflPoolOptions *o, float scale) {
  EpLayer *l = &op->layer;
  op->padding = o->padding;
  l->kernel_h = o->kernel_h, l->kernel_w = o->kernel_w, l->stride_h = o->stride_h, l->stride_w = o->stride_w;
  return l->kernel_h > 0 && l->kernel_w > 0 && l->stride_h > 0 && l->stride_w > 0 &&
         (o->padding == TFL_SAME || o->padding == TFL_VALID) && ep_set_limits(l, o->activation, scale);
}

static bool read_pad(TflContext *context, const TflNode *node, Operator *op) {
  const TflTensor *value = input_of(context, node, 2);
  if (value && !ep_is_dense_constant(value, context->tensors[op->output].type, 1)) return false;
  if (value) op->layer.output_zero = ep_value(&op->layer, value->data, 0);
  return read_list(input_of(context, node, 1), &op->listed);
}

static bool read_reshape(TflContext *context, const TflNode *node, Operator *op) {
  const TflTensor *sizes = op->code == TFL_RESHAPE ? input_of(context, node, 1) : NULL;
  if (sizes) return ep_shape_of(sizes).rank == 1 && read_list(sizes, &op->listed);
  const TflListOptions *o = node->builtin_data;
  if (!o || o->count < 0 || o->count > MOST_AXES) return false;
  op->listed.rank = o->count;
  memcpy(op->listed.sizes, o->values, o->count * sizeof(int));
  return true;
}

static bool read_concatenation(Operator *op, const TflConcatenationOptions *o, const Quantization *in, Quantization out,
                               int32_t *tables) {
  EpLayer *l = &op->layer;
  op->listed = (Shape){1, {o->axis}};
  for (int k = 0; k < l->input_count; k++) {
    bool same = in[k].scale == out.scale && in[k].zero == out.zero;
    if (!same && !(l->is_unsigned && ep_fill_table(l, in[k], out, 0, tables + 256 * k))) return false;
    for (int byte = 0; same && byte < 256; byte++) tables[256 * k + byte] = byte;
    if (!same) l->table = tables;
  }
  return o->activation == TFL_NO_ACTIVATION;
}

static bool read_table(Operator *op, const float *parameter, Quantization in, Quantization out, int32_t *table) {
  EpLayer *l = &op->layer;
  if (l->input_type == EP_FLOAT32) return set_scale(op, out.scale);
  bool has_parameter = l->kind == EP_SOFTMAX || l->kind == EP_LEAKY_RELU;
  int activation = l->kind == EP_RELU           ? TFL_RELU
                   : l->kind == EP_RELU6        ? TFL_RELU6
                   : l->kind == EP_RELU_N1_TO_1 ? TFL_RELU_N1_TO_1
                                                : 0;
  l->table = table;
  return (parameter || !has_parameter) && ep_set_limits(l, activation, out.scale) &&
         ep_fill_table(l, in, out, has_parameter ? *parameter : 0, table);
}

static bool read_inputs(TflContext *context, Operator *op, Quantization *in, Quantization out) {
  EpLayer *l = &op->layer;
  bool computed = false;
  for (int k = 0; k < l->input_count; k++) {
    const TflTensor *tensor = &context->tensors[op->inputs[k]];
    computed |= tensor->allocation_type != TFL_CONSTANT;
    if (l->kind == EP_QUANTIZE && tensor->type == TFL_FLOAT32 && !tensor->sparsity) {
      l->input_type = EP_FLOAT32, in[k] = out;
    } else if (!read_quantization(tensor, &in[k])) {
      return false;
    } else if (in[k].is_unsigned != out.is_unsigned) {
      if (l->kind != EP_QUANTIZE) return false;
      l->input_type = in[k].is_unsigned ? EP_UINT8 : EP_INT8;
    }
  }
  /* The runtime folds constants, and the operator after them may rely on that. */
  return computed;
}

bool ep_read_unweighted(TflContext *context, const TflNode *node, Operator *op) {
  EpLayer *l = &op->layer;
  const int count = l->input_count;
  Quantization in[MOST_INPUTS], out;
  if (!read_quantization(&context->tensors[op->output], &out) || !read_inputs(context, op, in, out)) return false;
  Tables *t = op->tables = calloc(1, sizeof *t + count * (7 + 256) * sizeof(int32_t));
  if (!t) return false;
  int32_t *zeros = t->numbers + 4 * count, *table = t->numbers + 7 * count;
  for (int k = 0; k < count; k++) zeros[k] = in[k].zero;
  l->scale = &t->scale, l->multiplier = &t->multiplier, l->shift = &t->shift;
  l->input_shapes = t->numbers, l->input_zeros = zeros;
  l->input_multipliers = zeros + count, l->input_shifts = zeros + 2 * count;
  l->is_unsigned = out.is_unsigned, l->output_zero = out.zero, l->input_zero = l->input_type ? 0 : in[0].zero;
  l->kernel_h = l->kernel_w = l->stride_h = l->stride_w = l->dilation_h = l->dilation_w = 1;
  set_scale(op, 1), ep_set_limits(l, TFL_NO_ACTIVATION, out.scale);

  const void *options = node->builtin_data;
  switch (l->kind) {
    case EP_ADD:
    case EP_MUL:
      if (count != 2 || !options || !ep_set_limits(l, *(const int *)options, out.scale)) return false;
      return l->kind == EP_ADD ? read_add(op, in, out) : set_scale(op, in[0].scale * in[1].scale / out.scale);
    case EP_MEAN:
      op->keeps_axes = options && *(const bool *)options, op->ratio = (double)in[0].scale / out.scale;
      return options && set_scale(op, op->ratio) && read_list(input_of(context, node, 1), &op->listed);
    case EP_AVERAGE_POOL:
    case EP_MAX_POOL:
      return options && read_pool(op, options, out.scale);
    case EP_PAD:
      return read_pad(context, node, op);
    case EP_CONCATENATION:
      return options && read_concatenation(op, options, in, out, table);
    case EP_RESHAPE:
      return read_reshape(context, node, op);
    default:
      return read_table(op, options, in[0], out, table);
  }
}

void ep_fold_tables(Operator *op, const Operator *const *tables, int input) {
  EpLayer *l = &op->layer, row = *l;
  uint8_t operands[2][256], results[256];
  for (int k = 0; k < l->input_count; k++)
    for (int byte = 0; byte < 256; byte++) operands[k][byte] = tables[k] ? tables[k]->layer.table[byte] : byte;
  row.batch = row.out_h = row.out_w = 1, row.out_c = 256;
  row.input_shapes = (const int32_t[]){1, 1, 1, 256, 1, 1, 1, 256};
  ep_reference(&row, (const void *[]){operands[0], operands[1]}, results);
  int32_t *table = ((Tables *)op->tables)->numbers + 7 * l->input_count;
  for (int byte = 0; byte < 256; byte++) table[byte] = ep_value(l, results, byte);
  l->kind = EP_QUANTIZE, l->table = table, l->input_count = 1, op->inputs[0] = input;
}

/* Fewer axes get leading ones. More are folded into the first. */
static Shape as_nhwc(Shape shape) {
  Shape four = {4, {1, 1, 1, 1}};
  for (int k = 0; k < shape.rank; k++) four.sizes[k + 4 > shape.rank ? k + 4 - shape.rank : 0] *= shape.sizes[k];
  return four;
}

static const char *fit_broadcast(Operator *op, const Shape *inputs) {
  Shape *out = &op->output_shape;
  *out = inputs[inputs[1].rank > inputs[0].rank];
  for (int k = 0; k < 2; k++) {
    for (int axis = 0; axis < inputs[k].rank; axis++) {
      int size = inputs[k].sizes[axis], *common = &out->sizes[axis + out->rank - inputs[k].rank];
      if (*common == 1) *common = size;
      if (size != 1 && size != *common) return "its inputs' shapes do not match";
    }
  }
  return out->rank > 4 ? "it has more than four axes" : NULL;
}

/* The listed axes as bits, or -1 if one is out of range. */
static int listed_axes(const Operator *op, int rank) {
  int axes = 0;
  for (int k = 0; k < op->listed.rank; k++) {
    int axis = op->listed.sizes[k];
    if (axis < -rank || axis >= rank) return -1;
    axes |= 1 << (axis < 0 ? axis + rank : axis);
  }
  return axes;
}

/* The axes before the averaged ones are seen as the batch, and those after them as the channels. */
static const char *fit_mean(Operator *op, Shape input, Shape *seen) {
  EpLayer *l = &op->layer;
  Tables *t = op->tables;
  const int axes = listed_axes(op, input.rank), first = axes > 0 ? __builtin_ctz(axes) : 0;
  if (axes <= 0 || (axes >> first & ((axes >> first) + 1))) return "the axes that it averages are not neighbours";
  *seen = (Shape){4, {1, 1, 1, 1}}, op->output_shape.rank = 0;
  for (int k = 0; k < input.rank; k++) {
    bool averaged = axes >> k & 1;
    seen->sizes[k < first ? 0 : k == first ? 1 : averaged ? 2 : 3] *= input.sizes[k];
    if (!averaged || op->keeps_axes) op->output_shape.sizes[op->output_shape.rank++] = averaged ? 1 : input.sizes[k];
  }
  l->kernel_h = seen->sizes[1], l->kernel_w = seen->sizes[2];
  const int64_t count = (int64_t)l->kernel_h * l->kernel_w;
  if (!count) return "its input is empty";
  set_scale(op, op->ratio);
  const int bits = (int)clamp(63 - __builtin_clzll(count), 0, 31 + t->shift);
  t->multiplier = (int32_t)(((int64_t)t->multiplier << bits) / count), t->shift -= bits;
  t->scale = ldexp(t->multiplier, t->shift - 31);
  return NULL;
}

static const char *fit_pool(Operator *op, Shape input) {
  if (input.rank != 4) return "its input does not have four axes";
  ep_fit_window(op, input);
  return NULL;
}

static const char *fit_pad(Operator *op, Shape input) {
  int before[4] = {0};
  if (input.rank > 4 || op->listed.rank != 2 * input.rank) return "its paddings do not fit its input";
  for (int k = 0; k < input.rank; k++) {
    const int *pair = op->listed.sizes + 2 * k, axis = k + 4 - input.rank;
    if (pair[0] < 0 || pair[1] < 0 || (int64_t)pair[0] + pair[1] + input.sizes[k] > INT32_MAX)
      return "a padding is out of range";
    if (!axis && (pair[0] || pair[1])) return "it pads the batch";
    before[axis] = pair[0], op->output_shape.sizes[k] += pair[0] + pair[1];
  }
  op->layer.pad_top = before[1], op->layer.pad_left = before[2], op->layer.pad_front = before[3];
  return NULL;
}

static const char *fit_concatenation(Operator *op, const Shape *inputs) {
  const int rank = inputs[0].rank, axes = listed_axes(op, rank);
  if (rank > 4 || axes <= 0) return "it has more than four axes, or lacks the one to join";
  const int along = __builtin_ctz(axes);
  int64_t total = 0;
  for (int k = 0; k < op->layer.input_count; total += inputs[k++].sizes[along])
    for (int axis = 0; axis < rank; axis++)
      if (inputs[k].rank != rank || (axis != along && inputs[k].sizes[axis] != inputs[0].sizes[axis]))
        return "its inputs' shapes do not match";
  op->output_shape.sizes[along] = (int)total, op->layer.axis = along + 4 - rank;
  return total > INT32_MAX ? "a tensor is too large" : NULL;
}

static const char *fit_reshape(Operator *op, Shape input) {
  Shape *out = &op->output_shape;
  if (op->code == TFL_SQUEEZE) {
    const int axes = listed_axes(op, input.rank);
    if (axes < 0) return "an axis is out of range";
    out->rank = 0;
    for (int k = 0; k < input.rank; k++)
      if (axes ? !(axes >> k & 1) : input.sizes[k] != 1) out->sizes[out->rank++] = input.sizes[k];
  } else {
    *out = op->listed;
    /* Sizes of 0 say nothing about the one that is left open. */
    double rest = 1;
    int *open = NULL;
    for (int k = 0; k < input.rank; k++) rest *= input.sizes[k] ? input.sizes[k] : 1;
    bool has_zero = false;
    for (int k = 0; k < out->rank; k++) {
      if (out->sizes[k] < -1 || (out->sizes[k] == -1 && open)) return "a size is out of range";
      if (out->sizes[k] == -1) open = &out->sizes[k];
      if (out->sizes[k] > 0) rest /= out->sizes[k];
      has_zero |= !out->sizes[k];
    }
    if (open) *open = ep_count_of(input) || has_zero ? (int)fmin(round(rest), INT32_MAX) : 0;
  }
  return ep_count_of(*out) == ep_count_of(input) ? NULL : "its input does not have as many values as its output";
}

static const char *fit_output(Operator *op, const Shape *inputs, Shape *first) {
  switch (op->layer.kind) {
    case EP_ADD:
    case EP_MUL:
      return fit_broadcast(op, inputs);
    case EP_MEAN:
      return fit_mean(op, *inputs, first);
    case EP_AVERAGE_POOL:
    case EP_MAX_POOL:
      return fit_pool(op, *inputs);
    case EP_PAD:
      return fit_pad(op, *inputs);
    case EP_CONCATENATION:
      return fit_concatenation(op, inputs);
    case EP_RESHAPE:
      return fit_reshape(op, *inputs);
    default:
      return NULL;
  }
}

static bool is_too_large(Shape shape) {
  double count = 1;
  for (int k = 0; k < shape.rank; k++) count *= shape.sizes[k] < 0 ? INFINITY : fmax(shape.sizes[k], 1);
  return shape.rank < 0 || count > INT32_MAX;
}

const char *ep_fit_unweighted(Operator *op, const Shape *inputs) {
  EpLayer *l = &op->layer;
  for (int k = 0; k < l->input_count; k++)
    if (is_too_large(inputs[k])) return "a tensor is too large";
  Shape first = as_nhwc(*inputs);
  op->output_shape = *inputs;
  const char *problem = fit_output(op, inputs, &first);
  if (problem || is_too_large(op->output_shape)) return problem ? problem : "a tensor is too large";
  Shape out = l->kind == EP_MEAN ? (Shape){4, {first.sizes[0], 1, 1, first.sizes[3]}} : as_nhwc(op->output_shape);
  for (int k = 0; k < l->input_count; k++) {
    Shape seen = k ? as_nhwc(inputs[k]) : first;
    memcpy(((Tables *)op->tables)->numbers + 4 * k, seen.sizes, 4 * sizeof(int32_t));
  }
  l->in_h = first.sizes[1], l->in_w = first.sizes[2], l->in_c = first.sizes[3];
  l->batch = out.sizes[0], l->out_h = out.sizes[1], l->out_w = out.sizes[2], l->out_c = out.sizes[3];
  return ep_layer_problem(l);
}
