#include "operator.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "fixed_point.h"

Shape ep_shape_of(const TflTensor *tensor) {
  Shape shape = {tensor->dims && tensor->dims->size <= MOST_AXES ? tensor->dims->size : -1, {0}};
  for (int k = 0; k < shape.rank; k++) shape.sizes[k] = tensor->dims->data[k];
  return shape;
}

double ep_count_of(Shape shape) {
  double count = 1;
  for (int k = 0; k < shape.rank; k++) count *= shape.sizes[k];
  return count;
}

bool ep_is_dense_constant(const TflTensor *tensor, int type, double bytes) {
  return tensor->type == type && tensor->allocation_type == TFL_CONSTANT && !tensor->sparsity && tensor->data &&
         (double)tensor->bytes == bytes;
}

const TflAffine *ep_scales_of(const TflTensor *tensor, int channels, int axis) {
  const TflAffine *affine = tensor->quantization.type == TFL_AFFINE ? tensor->quantization.params : NULL;
  if (!affine || !affine->scale || !affine->zero_point || affine->zero_point->size < 1) return NULL;
  if (affine->scale->size != 1 && (affine->scale->size != channels || affine->axis != axis)) return NULL;
  for (int k = 0; k < affine->scale->size; k++)
    if (!(affine->scale->data[k] >= 0 && isfinite(affine->scale->data[k]))) return NULL;
  return affine;
}

static bool read_options(const TflNode *node, Operator *op, int *activation) {
  EpLayer *l = &op->layer;
  TflConvOptions options = {TFL_VALID, 1, 1, 0, 1, 1};
  if (l->kind == EP_CONV) {
    options = *(const TflConvOptions *)node->builtin_data;
  } else if (l->kind == EP_DEPTHWISE) {
    const TflDepthwiseOptions *o = node->builtin_data;
    options = (TflConvOptions){o->padding, o->stride_w, o->stride_h, o->activation, o->dilation_w, o->dilation_h};
  } else {
    const TflFullyConnectedOptions *o = node->builtin_data;
    if (o->weights_format) return false;
    options.activation = o->activation, op->keeps_axes = o->keep_num_dims;
  }
  l->stride_h = options.stride_h, l->stride_w = options.stride_w;
  l->dilation_h = options.dilation_h, l->dilation_w = options.dilation_w;
  op->padding = options.padding, *activation = options.activation;
  bool positive = l->stride_h > 0 && l->stride_w > 0 && l->dilation_h > 0 && l->dilation_w > 0;
  return positive && (op->padding == TFL_SAME || op->padding == TFL_VALID);
}

static int32_t level(const EpLayer *layer, float value, float scale) {
  float lowest = layer->is_unsigned ? 0 : -128;
  return (int32_t)fminf(fmaxf(roundf(value / scale) + (float)layer->output_zero, lowest), lowest + 255);
}

bool ep_set_limits(EpLayer *l, int activation, float scale) {
  const float lows[] = {-INFINITY, 0, -1, 0}, highs[] = {INFINITY, INFINITY, 1, 6};
  if (activation < 0 || activation > TFL_RELU6) return false;
  l->act_min = level(l, lows[activation], scale), l->act_max = level(l, highs[activation], scale);
  return true;
}

static bool fill_tables(Operator *op, float in, const TflFloats *weights, float out, const TflTensor *bias) {
  EpLayer *l = &op->layer;
  double *scales = op->tables = calloc(l->out_c, sizeof(double) + 3 * sizeof(int32_t));
  if (!scales) return false;
  int32_t *biases = (int32_t *)(scales + l->out_c), *multipliers = biases + l->out_c, *shifts = multipliers + l->out_c;
  if (bias) memcpy(biases, bias->data, bias->bytes);
  /* Each rule has its own way to the scale, and the last bit of that can decide a rounding. */
  bool in_float = l->rounding == EP_ROUND_FLOAT || l->rounding == EP_ROUND_TRUNCATE16;
  /* As in TensorFlow Lite 2.14, which multiplies in float32 in these layers; LiteRT 2.4 never does. */
  bool float_product =
      l->rounding == EP_ROUND_DOUBLE && (l->is_unsigned || (l->kind == EP_FULLY_CONNECTED && weights->size == 1));
  for (int32_t c = 0; c < l->out_c; c++) {
    float weight = weights->data[weights->size > 1 ? c : 0], product = in * weight;
    scales[c] = in_float ? product / out : (double)in * weight / out;
    if (!(scales[c] < 1 << 29)) return false;
    split_scale(float_product ? (double)product / out : scales[c], &multipliers[c], &shifts[c]);
  }
  l->scale = scales, l->bias = biases, l->multiplier = multipliers, l->shift = shifts;
  return true;
}

static bool read_filter(const TflTensor *filter, const TflTensor *input, EpLayer *l) {
  Shape shape = ep_shape_of(filter), given = ep_shape_of(input);
  bool flat = l->kind == EP_FULLY_CONNECTED, depthwise = l->kind == EP_DEPTHWISE;
  if (shape.rank != (flat ? 2 : 4) || ep_count_of(shape) < 1 ||
      !ep_is_dense_constant(filter, input->type, ep_count_of(shape)))
    return false;
  l->filter = filter->data;
  l->kernel_h = flat ? 1 : shape.sizes[1], l->kernel_w = flat ? 1 : shape.sizes[2];
  l->out_c = shape.sizes[depthwise ? 3 : 0], l->in_c = shape.sizes[shape.rank - 1];
  /* A convolution whose filter has fewer channels than its input is a grouped one. */
  return depthwise ? shape.sizes[0] == 1 : flat || given.rank != 4 || given.sizes[3] == l->in_c;
}

static bool read_weighted(TflContext *context, const TflNode *node, Operator *op) {
  EpLayer *l = &op->layer;
  int activation;
  if (node->inputs->size < 2 || node->inputs->data[1] < 0 || !node->builtin_data ||
      !read_options(node, op, &activation))
    return false;
  const TflTensor *input = &context->tensors[op->inputs[0]], *output = &context->tensors[op->output];
  const TflTensor *filter = &context->tensors[node->inputs->data[1]];
  const TflTensor *bias =
      node->inputs->size > 2 && node->inputs->data[2] >= 0 ? &context->tensors[node->inputs->data[2]] : NULL;
  if ((input->type != TFL_INT8 && input->type != TFL_UINT8) || output->type != input->type || input->sparsity)
    return false;
  if (!read_filter(filter, input, l) || (bias && !ep_is_dense_constant(bias, TFL_INT32, 4.0 * l->out_c))) return false;
  l->is_unsigned = input->type == TFL_UINT8;

  const TflAffine *in = ep_scales_of(input, 1, 0), *out = ep_scales_of(output, 1, 0);
  const TflAffine *weights = ep_scales_of(filter, l->is_unsigned ? 1 : l->out_c, l->kind == EP_DEPTHWISE ? 3 : 0);
  if (!in || !out || !weights || in->scale->data[0] == 0 || out->scale->data[0] == 0) return false;
  /* Of LiteRT's int8 kernels, only the fully connected one with a single scale heeds a filter's zero point. */
  bool symmetric = !l->is_unsigned && (l->kind != EP_FULLY_CONNECTED || weights->scale->size > 1);
  for (int k = 0; symmetric && k < weights->zero_point->size; k++)
    if (weights->zero_point->data[k]) return false;
  l->input_zero = in->zero_point->data[0], l->filter_zero = weights->zero_point->data[0];
  l->output_zero = out->zero_point->data[0];

  return ep_set_limits(l, activation, out->scale->data[0]) &&
         fill_tables(op, in->scale->data[0], weights->scale, out->scale->data[0], bias);
}

static int kind_of(int code) {
  static const int codes[KIND_COUNT] = {TFL_CONV_2D,
                                        TFL_DEPTHWISE_CONV_2D,
                                        TFL_FULLY_CONNECTED,
                                        TFL_ADD,
                                        TFL_MUL,
                                        TFL_MEAN,
                                        TFL_AVERAGE_POOL_2D,
                                        TFL_MAX_POOL_2D,
                                        TFL_PAD,
                                        TFL_CONCATENATION,
                                        TFL_RESHAPE,
                                        TFL_SOFTMAX,
                                        TFL_QUANTIZE,
                                        TFL_LOGISTIC,
                                        TFL_TANH,
                                        TFL_HARD_SWISH,
                                        TFL_LEAKY_RELU,
                                        TFL_RELU_OPERATOR,
                                        TFL_RELU6_OPERATOR,
                                        TFL_RELU_N1_TO_1_OPERATOR};
  for (int kind = 0; kind < KIND_COUNT; kind++)
    if (codes[kind] == code) return kind;
  return code == TFL_SQUEEZE ? EP_RESHAPE : code == TFL_PADV2 ? EP_PAD : -1;
}

bool ep_read_operator(TflContext *context, int index, int rounding, Operator *op) {
  TflNode *node;
  TflRegistration *registration;
  *op = (Operator){.layer = {.op_index = index, .rounding = rounding, .depth_multiplier = 1}};
  if (context->get_node(context, index, &node, &registration) != TFL_OK) return false;
  EpLayer *l = &op->layer;
  op->code = registration->builtin_code, l->kind = kind_of(op->code);
  int count = ep_has_several_inputs(l->kind) ? node->inputs->size : 1;
  if (l->kind < 0 || node->inputs->size < 1 || count > MOST_INPUTS || node->outputs->size != 1 ||
      (op->output = node->outputs->data[0]) < 0 || !(op->inputs = calloc(count, sizeof *op->inputs)))
    return false;
  for (int k = 0; k < count; k++)
    if ((op->inputs[k] = node->inputs->data[k]) < 0) return false;
  l->input_count = count;
  return ep_is_weighted(l->kind) ? read_weighted(context, node, op) : ep_read_unweighted(context, node, op);
}

/* How many rows (side 0) or columns (side 1) a window spans. */
static int64_t span_of(const EpLayer *l, int side) {
  return side ? (int64_t)(l->kernel_w - 1) * l->dilation_w + 1 : (int64_t)(l->kernel_h - 1) * l->dilation_h + 1;
}

bool ep_fold_padding(Operator *op, const Operator *pad) {
  const EpLayer *l = &op->layer;
  const int *pairs = pad->listed.sizes;
  if (l->kind != EP_CONV && l->kind != EP_DEPTHWISE && l->kind != EP_MAX_POOL) return false;
  const int32_t neutral = l->kind != EP_MAX_POOL ? l->input_zero : l->is_unsigned ? 0 : -128;
  if (op->padding != TFL_VALID || pad->layer.output_zero != neutral || pad->listed.rank != 8 || pairs[0] || pairs[1] ||
      pairs[6] || pairs[7])
    return false;
  /* Kernels may count on each window's overlapping the image. */
  for (int k = 0; k < 4; k++)
    if (pairs[2 + k] < 0 || pairs[2 + k] >= span_of(l, k / 2)) return false;
  memcpy(op->margins, pairs + 2, sizeof op->margins);
  op->inputs[0] = pad->inputs[0];
  return true;
}

void ep_fit_window(Operator *op, Shape input) {
  EpLayer *l = &op->layer;
  for (int side = 0; side < 2; side++) {
    const int *margins = op->margins + 2 * side;
    const int64_t size = (int64_t)input.sizes[1 + side] + margins[0] + margins[1];
    const int64_t stride = side ? l->stride_w : l->stride_h, span = span_of(l, side);
    const int64_t count = (op->padding == TFL_SAME ? size + stride - 1 : size + stride - span) / stride;
    const int64_t missing = (count - 1) * stride + span - size, before = missing > 0 ? missing / 2 : margins[0];
    op->output_shape.sizes[1 + side] = count < 1 || count > INT32_MAX ? 0 : (int32_t)count;
    *(side ? &l->pad_left : &l->pad_top) = missing > INT32_MAX ? -1 : (int32_t)before;
  }
}

const char *ep_fit_operator(Operator *op, const Shape *inputs) {
  EpLayer *l = &op->layer;
  if (!ep_is_weighted(l->kind)) return ep_fit_unweighted(op, inputs);
  const Shape input = *inputs;
  if (input.rank < 1 || ep_count_of(input) < 1 || ep_count_of(input) > INT32_MAX)
    return "its input is empty or too large";
  if (l->kind == EP_FULLY_CONNECTED) {
    int32_t count = (int32_t)ep_count_of(input);
    if (count % l->in_c || (op->keeps_axes && input.sizes[input.rank - 1] != l->in_c))
      return "its input does not fit its weights";
    l->batch = count / l->in_c, l->in_h = l->in_w = l->out_h = l->out_w = 1;
    op->output_shape = op->keeps_axes ? input : (Shape){2, {l->batch}};
    op->output_shape.sizes[op->output_shape.rank - 1] = l->out_c;
    return ep_layer_problem(l);
  }
  if (input.rank != 4 || (l->kind == EP_CONV ? input.sizes[3] != l->in_c : l->out_c % input.sizes[3]))
    return "its input does not fit its filter";
  l->batch = input.sizes[0], l->in_h = input.sizes[1], l->in_w = input.sizes[2], l->in_c = input.sizes[3];
  l->depth_multiplier = l->kind == EP_DEPTHWISE ? l->out_c / l->in_c : 1;
  op->output_shape = (Shape){4, {l->batch, 0, 0, l->out_c}};
  ep_fit_window(op, input);
  l->out_h = op->output_shape.sizes[1], l->out_w = op->output_shape.sizes[2];
  return l->out_h && l->out_w ? ep_layer_problem(l) : "its input is smaller than its kernel";
}

void ep_free_operator(Operator *op) { free(op->tables), free(op->inputs), op->tables = op->inputs = NULL; }
