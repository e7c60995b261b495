/* The fast path of the layers without weights: it cuts them into runs of bytes for the kernels. */
#include <stdlib.h>
#include <string.h>

#include "fast.h"
#include "fixed_point.h"

enum { PIECE_BYTES = 32 << 10, WORTH_SHARING = 4 * PIECE_BYTES, MOST_POOLED = 1 << 15, MOST_AVERAGED = 1 << 22 };

struct Unweighted {
  const Kernels *kernels;
  const EpLayer *layer;
  /* The output is `runs` of `run` bytes. For ADD and MUL, the axes from `inner` on make up a run. */
  size_t runs, run;
  int inner;
  uint8_t tables[];
};

static size_t least(size_t a, size_t b) { return a < b ? a : b; }
static bool is_pooling(int kind) { return kind == EP_MEAN || kind == EP_AVERAGE_POOL || kind == EP_MAX_POOL; }

bool ep_is_elementwise(const EpLayer *l) {
  return l->kind == EP_ADD || l->kind == EP_MUL ? !ep_broadcasts(l) : l->kind >= EP_QUANTIZE;
}

static size_t product(const int32_t *sizes, int first, int end) {
  size_t count = 1;
  while (first < end) count *= sizes[first++];
  return count;
}

static void plan_runs(Unweighted *u) {
  const EpLayer *l = u->layer;
  const int32_t out[] = {l->batch, l->out_h, l->out_w, l->out_c};
  if (ep_is_elementwise(l) || l->kind == EP_RESHAPE) {
    u->run = PIECE_BYTES;
  } else if (l->kind == EP_ADD || l->kind == EP_MUL) {
    /* Within a run, each input either moves with the output or stays on one value. */
    for (;; u->inner++) {
      size_t a = product(l->input_shapes, u->inner, 4), b = product(l->input_shapes + 4, u->inner, 4);
      u->run = product(out, u->inner, 4);
      if ((a == 1 || a == u->run) && (b == 1 || b == u->run)) break;
    }
  } else {
    u->run = product(out, l->kind == EP_CONCATENATION ? l->axis : l->kind == EP_PAD ? 2 : 3, 4);
  }
  u->runs = (ep_output_size(l) + u->run - 1) / u->run;
}

Unweighted *ep_prepare_unweighted(const Kernels *kernels, const EpLayer *l) {
  const double window = fmin(l->kernel_h, l->in_h) * fmin(l->kernel_w, l->in_w);
  if (is_pooling(l->kind) && window > (l->kind == EP_AVERAGE_POOL ? MOST_POOLED : MOST_AVERAGED)) return NULL;
  if (l->kind == EP_ADD && !ep_halved_input(l, 0) && !ep_halved_input(l, 1)) return NULL;
  const size_t entries = l->table && l->kind != EP_SOFTMAX ? 256 * (size_t)l->input_count : 0;
  Unweighted *u = calloc(1, sizeof *u + entries);
  if (!u) return NULL;
  u->kernels = kernels, u->layer = l;
  for (size_t k = 0; k < entries; k++) u->tables[k] = (uint8_t)l->table[k];
  plan_runs(u);
  return u;
}

static void combine(const Unweighted *u, const Operand *operands, uint8_t *output, size_t count) {
  (u->layer->kind == EP_ADD ? u->kernels->add : u->kernels->multiply)(u->layer, operands, output, count);
}

void ep_run_elementwise(const Unweighted *u, const void *const *inputs, uint8_t *output, size_t first, size_t count) {
  const EpLayer *l = u->layer;
  const uint8_t *input = inputs[0];
  if (l->input_count == 2)
    combine(u, (Operand[]){{input + first, false}, {(const uint8_t *)inputs[1] + first, false}}, output + first, count);
  else if (l->input_type == EP_FLOAT32)
    u->kernels->quantize(l, (const float *)inputs[0] + first, output + first, count);
  else
    u->kernels->look_up(u->tables, input + first, output + first, count);
}

static void broadcast_run(const Unweighted *u, const void *const *inputs, size_t run, uint8_t *output) {
  const EpLayer *l = u->layer;
  const uint32_t out[] = {l->batch, l->out_h, l->out_w, l->out_c};
  Operand operands[2];
  size_t steps[2];
  for (int k = 0; k < 2; k++) {
    steps[k] = product(l->input_shapes + 4 * k, u->inner, 4);
    operands[k] = (Operand){inputs[k], steps[k] != u->run};
  }
  for (uint32_t axis = u->inner, rest = (uint32_t)run; axis--; rest /= out[axis])
    for (int k = 0; k < 2; k++)
      if (l->input_shapes[4 * k + axis] > 1) operands[k].bytes += rest % out[axis] * steps[k], steps[k] *= out[axis];
  combine(u, operands, output, u->run);
}

static void pool_pixel(const Unweighted *u, const uint8_t *input, uint32_t pixel, uint8_t *output) {
  const EpLayer *l = u->layer;
  const uint32_t row = pixel / l->out_w;
  Reach y = ep_reach(row % l->out_h, l->stride_h, l->pad_top, l->kernel_h, l->in_h);
  Reach x = ep_reach(pixel % l->out_w, l->stride_w, l->pad_left, l->kernel_w, l->in_w);
  const uint8_t *corner = input + (((size_t)(row / l->out_h) * l->in_h + y.first) * l->in_w + x.first) * l->in_c;
  u->kernels->pool(l, (Window){corner, y.end - y.first, x.end - x.first}, output);
}

static void pad_row(const Unweighted *u, const uint8_t *input, size_t row, uint8_t *output) {
  const EpLayer *l = u->layer;
  const int64_t y = (int64_t)(row % l->out_h) - l->pad_top;
  memset(output, l->output_zero, u->run);
  if (y < 0 || y >= l->in_h || !l->in_w || !l->in_c) return;
  const size_t length = (size_t)l->in_w * l->in_c, piece = l->in_c == l->out_c ? length : (size_t)l->in_c;
  input += (row / l->out_h * l->in_h + y) * length, output += (size_t)l->pad_left * l->out_c + l->pad_front;
  for (size_t k = 0; k * piece < length; k++) memcpy(output + k * l->out_c, input + k * piece, piece);
}

static void concatenate_run(const Unweighted *u, const void *const *inputs, size_t run, uint8_t *output) {
  const EpLayer *l = u->layer;
  for (int k = 0; k < l->input_count; k++) {
    const size_t length = product(l->input_shapes + 4 * k, l->axis, 4);
    if (!length) continue;
    const uint8_t *from = (const uint8_t *)inputs[k] + run * length;
    if (l->table)
      u->kernels->look_up(u->tables + 256 * k, from, output, length);
    else
      memcpy(output, from, length);
    output += length;
  }
}

/* As the specification, without what it asks again for each value. */
static void softmax_row(const EpLayer *l, const uint8_t *input, uint8_t *output) {
  const uint8_t flip = ep_flip(l);
  const size_t count = l->out_c;
  const int32_t *table = l->table, lowest = l->act_min;
  uint8_t largest = 0;
  int64_t sum = 0;
  for (size_t c = 0; c < count; c++) largest = (uint8_t)(input[c] ^ flip) > largest ? input[c] ^ flip : largest;
  for (size_t c = 0; c < count; c++) sum += shift_up(table[largest - (input[c] ^ flip)], 12);
  sum = clamp(sum, 1, INT32_MAX);
  const int spare_bits = __builtin_clz((uint32_t)sum);
  const int64_t inverse = one_over_one_plus((sum << spare_bits) - ((int64_t)1 << 31));
  for (size_t c = 0; c < count; c++)
    output[c] =
        (uint8_t)(least(shift_up(times(inverse, table[largest - (input[c] ^ flip)]), 35 - spare_bits), 255) + lowest);
}

typedef struct {
  const Unweighted *u;
  const void *const *inputs;
  uint8_t *output;
  size_t runs_a_task;
} Work;

static void run_task(const void *argument, size_t task, void *scratch) {
  (void)scratch;
  const Work *w = argument;
  const Unweighted *u = w->u;
  const EpLayer *l = u->layer;
  const uint8_t *input = w->inputs[0];
  const bool elementwise = ep_is_elementwise(l);
  for (size_t run = task * w->runs_a_task, end = least(run + w->runs_a_task, u->runs); run < end; run++) {
    const size_t first = run * u->run, count = least(u->run, ep_output_size(l) - first);
    uint8_t *output = w->output + first;
    if (elementwise)
      ep_run_elementwise(u, w->inputs, w->output, first, count);
    else if (l->kind == EP_ADD || l->kind == EP_MUL)
      broadcast_run(u, w->inputs, run, output);
    else if (is_pooling(l->kind))
      pool_pixel(u, input, (uint32_t)run, output);
    else if (l->kind == EP_PAD)
      pad_row(u, input, run, output);
    else if (l->kind == EP_CONCATENATION)
      concatenate_run(u, w->inputs, run, output);
    else if (l->kind == EP_SOFTMAX)
      softmax_row(l, input + first, output);
    else if (input != w->output)
      memcpy(output, input + first, count);
  }
}

void ep_run_unweighted(const Unweighted *u, Pool *pool, const void *const *inputs, void *output) {
  Work work = {u, inputs, output, (PIECE_BYTES + u->run - 1) / u->run};
  ep_pool_run(pool, run_task, &work, (u->runs + work.runs_a_task - 1) / work.runs_a_task,
              ep_output_size(u->layer) >= WORTH_SHARING);
}
