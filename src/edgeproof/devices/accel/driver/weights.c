/* The order in which the engine adds up a sum, and the weights in that order. */
#include <string.h>

#include "program.h"

/* A layer without weights is a depthwise one whose weights are 1, and the same for all groups. */
static const char *lower(Program *p, const EpLayer *given) {
  EpLayer *l = &p->layer;
  p->shared = true, l->filter_zero = 0;
  if (l->kind == EP_ADD) {
    if (ep_broadcasts(given)) return "it repeats one of its inputs";
    p->scaled_input = ep_halved_input(given, 0);
    if (!ep_halved_input(given, !p->scaled_input) || given->input_shifts[p->scaled_input] < -15)
      return "its inputs' scales are too far apart";
    l->input_zero = given->input_zeros[!p->scaled_input];
    if (ep_output_size(given) % LANES == 0)
      l->in_h = l->out_h = ep_output_size(given) / LANES, l->in_c = l->out_c = LANES;
  } else if (l->kind == EP_PAD) {
    if (l->in_c != l->out_c) return "it pads the channels";
    l->input_zero = l->output_zero;
  } else if (l->kind == EP_MAX_POOL) {
    l->input_zero = l->output_zero = l->is_unsigned ? 0 : -128; /* so that padding is the lowest value */
  } else if (l->kind == EP_AVERAGE_POOL) {
    l->input_zero = l->output_zero = 0;
    bool padded = l->pad_top || l->pad_left || (int64_t)(l->out_h - 1) * l->stride_h + l->kernel_h > l->in_h ||
                  (int64_t)(l->out_w - 1) * l->stride_w + l->kernel_w > l->in_w;
    if (padded) p->divisors = (int64_t)l->kernel_h * l->kernel_w;
  }
  return NULL;
}

/* Two pixels as one, where that fills a group which would be half empty. */
static void pair_pixels(Program *p) {
  EpLayer *l = &p->layer;
  bool is_column = l->in_w == 1 && l->out_w == 1 && l->kernel_h * l->kernel_w * l->stride_h == 1 && l->in_h == l->out_h;
  if (l->kind != EP_CONV || l->out_c % LANES != LANES / 2 || (is_column ? l->out_h : l->out_w) % 2 ||
      l->out_c > 8 * LANES)
    return;
  if (is_column) l->in_h = l->out_h /= 2, l->in_w = l->out_w = 2, l->stride_w = 1;
  p->pair_step = l->stride_w, l->out_w /= 2, l->out_c *= 2, l->stride_w *= 2;
}

static void order_steps(Program *p, int64_t rows, int64_t chunk) {
  p->rows_a_step = rows, p->chunk = chunk;
  p->chunks = p->depthwise ? 1 : divide_up(p->run, chunk);
  p->steps = divide_up(p->layer.kernel_h, rows) * p->tap_columns * p->chunks;
  p->groups = divide_up(p->layer.out_c, LANES);
}

/* Of pairs, and steps over three rows, the one that takes fewer steps than the plain way. */
static void fill_lanes(Program *p) {
  Program paired = *p, three_rows = *p;
  pair_pixels(&paired), order_steps(&paired, 1, p->depth);
  order_steps(&three_rows, DEPTHWISE_ROWS, p->depth / DEPTHWISE_ROWS);
  if (steps_of(&paired) < steps_of(p)) *p = paired;
  if (steps_of(&three_rows) < steps_of(p)) *p = three_rows;
}

const char *shape_program(Program *p, const EpLayer *layer, Capacity capacity) {
  *p = (Program){.layer = ep_flattened(*layer),
                 .chained = capacity.chains,
                 .depth = capacity.macs / LANES,
                 .half_input = capacity.input_buffer / 2,
                 .half_weights = capacity.weight_buffer / 2};
  const EpLayer *l = &p->layer;
  const char *problem = ep_is_weighted(l->kind) ? rounding_problem(layer) : lower(p, layer);
  p->depthwise = p->shared || (l->kind == EP_DEPTHWISE && l->depth_multiplier == 1);
  p->sliding = p->depthwise && l->kind != EP_MAX_POOL && !p->divisors && p->depth >= 9 && l->kernel_w == 3 &&
               l->kernel_h <= DEPTHWISE_ROWS && l->dilation_w == 1 && l->stride_w <= 3;
  bool whole_rows = p->sliding || (!p->depthwise && l->dilation_w == 1);
  p->tap_columns = whole_rows ? 1 : l->kernel_w;
  p->run = (int64_t)l->in_c * (whole_rows ? l->kernel_w : 1);
  order_steps(p, p->depthwise ? DEPTHWISE_ROWS : 1, p->depth);
  if (p->chained && !p->depthwise) fill_lanes(p);
  p->stored_groups = p->shared ? larger(p->divisors, 1) : p->groups;
  p->group_bytes = BEAT * (PARAMETER_BEATS + smaller(p->steps, INT32_MAX) * p->depth);
  if (p->steps > smaller(p->half_weights / capacity.macs, UINT16_MAX) / larger(p->divisors, 1) ||
      p->divisors > MOST_GROUPS)
    return p->shared ? "its window is too large" : "the weights of 16 output channels exceed half the weight buffer";
  return problem;
}

static uint8_t weight_at(const Program *p, int64_t channel, int64_t step, int64_t product) {
  const EpLayer *l = &p->layer;
  int64_t ky = step / p->chunks / p->tap_columns * p->rows_a_step, kx = step / p->chunks % p->tap_columns,
          source = channel;
  bool used;
  if (p->depthwise) {
    ky += product % DEPTHWISE_ROWS;
    if (p->sliding) kx = 2 - product / DEPTHWISE_ROWS;
    used = product < (p->sliding ? 9 : DEPTHWISE_ROWS);
  } else {
    int64_t byte = step % p->chunks * p->chunk + product % p->chunk;
    ky += product / p->chunk, kx += byte / l->in_c, source = byte % l->in_c;
    used = byte < p->run && product / p->chunk < p->rows_a_step &&
           (l->kind != EP_DEPTHWISE || source == channel / l->depth_multiplier);
  }
  if (!used || ky >= l->kernel_h || (!p->shared && channel >= l->out_c)) return (uint8_t)l->filter_zero;
  if (p->shared) return 1;
  int64_t tap = ky * l->kernel_w + kx, taps = (int64_t)l->kernel_h * l->kernel_w;
  const uint8_t *filter = l->filter;
  return filter[l->kind == EP_DEPTHWISE ? tap * l->out_c + channel
                                        : (own_channel(p, channel) * taps + tap) * l->in_c + source];
}

void write_weights(const Program *p, uint8_t *bytes) {
  const EpLayer *l = &p->layer;
  for (int64_t group = 0, first = 0; group < p->stored_groups; group++, first += LANES) {
    struct {
      int32_t bias[LANES], multiplier[LANES];
      int8_t shift[LANES];
    } parameters = {0};
    for (int32_t lane = 0; lane < LANES && (p->shared || first + lane < l->out_c); lane++) {
      int32_t c = (int32_t)own_channel(p, first + lane), shift = p->shared ? 0 : l->shift[c];
      parameters.multiplier[lane] = p->shared ? shared_multiplier(p, group, &shift) : multiplier_of(l, c);
      parameters.bias[lane] = p->shared ? 0 : l->bias[c], parameters.shift[lane] = (int8_t)shift;
    }
    memcpy(bytes, &parameters, sizeof parameters);
    bytes += sizeof parameters;
    for (int64_t step = 0; step < p->steps; step++)
      for (int64_t product = 0; product < p->depth; product++)
        for (int lane = 0; lane < LANES; lane++) *bytes++ = weight_at(p, first + lane, step, product);
  }
}
