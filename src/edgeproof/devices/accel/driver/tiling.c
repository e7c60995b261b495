/* Cuts a layer into tiles that fit the buffers. It tries many ways, and takes the one that it expects to end first. */
#include "program.h"

/* Rough costs in cycles. They only rank tilings, and are never reported. */
enum { DESCRIPTOR_COST = 45, LATENCY_COST = 35, BURST_COST = 4, DRAIN_COST = 13 };
enum { LARGEST_OFFSET = 1 << 22 };

/* The input rows, or columns, that a tile loads. The last three count in loaded ones. */
typedef struct {
  int64_t first, count, step, start, per_output, per_tap;
} Span;

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

static Span span_of(int64_t lowest, int64_t outputs, int64_t stride, int64_t taps, int64_t dilation, int64_t size,
                    bool may_skip) {
  stride *= outputs > 1, dilation *= taps > 1;
  int64_t step = may_skip ? larger(common_divisor(stride, dilation), 1) : 1;
  int64_t outside = divide_up(larger(-lowest, 0), step);
  int64_t first = lowest + outside * step;
  int64_t last = smaller(lowest + (outputs - 1) * stride + (taps - 1) * dilation, size - 1);
  return (Span){first, first > last ? 0 : (last - first) / step + 1, step, -outside, stride / step, dilation / step};
}

/* Far enough that two runs share no word of the buffer, and at the same place within a word as in memory. */
static int64_t pitch_of(const EpLayer *l, int64_t bytes, int64_t step) {
  return divide_up(bytes, BEAT) * BEAT + (l->in_c % BEAT ? BEAT + step % BEAT : 0);
}

bool describe(const Program *p, Corner at, Tile *t) {
  const EpLayer *l = &p->layer;
  int64_t rows = smaller(p->tile_rows, l->out_h - at.row), columns = smaller(p->tile_columns, l->out_w - at.column);
  int64_t channel = at.group * LANES, channels = smaller(p->tile_groups * LANES, l->out_c - channel);
  Span y = span_of(at.row * l->stride_h - l->pad_top, rows, l->stride_h, l->kernel_h, l->dilation_h, l->in_h, true);
  const int64_t pair = p->pair_step ? 2 : 1;
  Span x = span_of(at.column * l->stride_w - l->pad_left, pair * columns, l->stride_w / pair, l->kernel_w,
                   l->dilation_w, l->in_w, pair * columns == 1);
  x.per_output *= pair;

  int64_t run = p->depthwise ? channels : l->in_c, runs = x.count, run_step = x.step * l->in_c;
  int64_t lines = x.count ? y.count : 0;
  int64_t pixel = run == run_step ? run : pitch_of(l, run, run_step), width = x.count * pixel;
  int64_t line_step = y.step * l->in_w * l->in_c, line = pitch_of(l, width, line_step);
  if (run == run_step) run = width, runs = 1;
  if (runs == 1 && run == width && run == line_step) line = run, run *= lines, lines = lines > 0;
  int64_t y_reach = (rows * y.per_output + (l->kernel_h + DEPTHWISE_ROWS) * y.per_tap - y.start) * line;
  int64_t x_reach = (columns * x.per_output + l->kernel_w * x.per_tap - x.start) * pixel;
  if (ep_input_count(l) * (y.count * line + 2 * BEAT) > p->half_input || larger(y_reach, x_reach) > LARGEST_OFFSET ||
      larger(rows, 3 * columns) > UINT16_MAX)
    return false;

  int64_t input = ((at.image * l->in_h + y.first) * l->in_w + x.first) * l->in_c + (p->depthwise ? channel : 0);
  *t = (Tile){
      .mode = p->depthwise << M_DEPTHWISE | p->sliding << M_SLIDING | l->is_unsigned << M_UNSIGNED |
              rounding_of(l) << M_ROUNDING | (p->sliding ? l->stride_w : 0) << M_STRIDE |
              (p->chunk < p->depth) << M_THREE_ROWS | (pair == 2) << M_PAIRED | p->shared << M_SHARED |
              (l->kind == EP_MAX_POOL) << M_LARGEST | (l->kind == EP_ADD) << M_ADD,
      .input_zero = l->input_zero,
      .filter_zero = l->filter_zero,
      .output_zero = l->output_zero,
      .lowest = l->act_min,
      .highest = l->act_max,
      .weights = p->tiles * sizeof(Tile) + at.group * p->group_bytes,
      .weight_bytes = divide_up(channels, LANES) * p->group_bytes,
      .input = input,
      .place = input % BEAT,
      .run_bytes = run,
      .runs = runs,
      .run_step = run_step,
      .run_pitch = pixel,
      .lines = lines,
      .line_step = line_step,
      .line_pitch = line,
      .rows = rows,
      .columns = p->sliding ? (columns - 1) * l->stride_w + 3 : columns,
      .channels = channels,
      .tap_columns = p->tap_columns,
      .chunks = p->chunks,
      .steps = p->steps,
      .y_start = y.start * line,
      .y_step = y.per_output * line,
      .y_tap = y.per_tap * line,
      .y_limit = y.count * line,
      .x_start = x.start * pixel,
      .x_step = (p->sliding ? 1 : x.per_output) * pixel,
      .x_tap = x.per_tap * pixel,
      .x_limit = width,
      .output = ((at.image * l->out_h + at.row) * l->out_w + at.column) * l->out_c + channel,
      .output_row = l->out_w * l->out_c,
      .output_column = l->out_c,
  };
  return true;
}

/* What the two halves of a buffer hold. */
typedef struct {
  int64_t held[2];
  int current;
} Halves;

/* Whether it has to be loaded. */
static bool turn_to(Halves *halves, int64_t content) {
  if (halves->held[halves->current] != content) halves->current ^= 1;
  bool missing = halves->held[halves->current] != content;
  halves->held[halves->current] = content;
  return missing;
}

int64_t input_cost(const Tile *t) {
  return larger(divide_up(t->run_bytes + t->place % BEAT, BEAT), BURST_COST) * t->runs * t->lines;
}

static int64_t load_cost(const Tile *t) {
  int64_t beats = t->weight_bytes / BEAT + input_cost(t);
  return DESCRIPTOR_COST + (beats ? LATENCY_COST + beats : 0);
}

int64_t work_cost(const Program *p, const Tile *t) {
  int64_t groups = divide_up(t->channels, LANES), pixels = (int64_t)t->rows * t->columns;
  int64_t writes = larger(groups * (p->layer.out_c % BEAT ? 2 : 1), groups < p->groups ? BURST_COST : 0);
  return larger(pixels * groups * p->steps, pixels * writes / (p->sliding ? p->layer.stride_w : 1));
}

/* The expected cycles, or -1 if a tile does not fit or they reach `most`. */
static int64_t walk(const Program *p, Tile *tiles, int64_t most) {
  const EpLayer *l = &p->layer;
  int64_t across = divide_up(l->out_w, p->tile_columns), down = divide_up(l->out_h, p->tile_rows);
  int64_t areas = l->batch * down * across, slices = p->tiles / areas, cycles = 0, work = 0;
  int64_t steps_left = (int64_t)l->batch * l->out_h * l->out_w * p->groups * p->steps;
  Halves inputs = {{-1, -1}, 1}, weights = inputs;
  for (int64_t k = 0; k < p->tiles; k++) {
    int64_t area = p->weights_outermost ? k % areas : k / slices, slice = p->weights_outermost ? k / areas : k % slices;
    Corner at = {area / across / down, area / across % down * p->tile_rows, area % across * p->tile_columns,
                 slice * p->tile_groups};
    Tile t;
    if (!describe(p, at, &t)) return -1;
    if (!turn_to(&inputs, p->depthwise ? k : area)) t.lines = 0;
    if (!turn_to(&weights, slice)) t.weight_bytes = 0;
    t.place += inputs.current * p->half_input, t.mode |= weights.current << M_WEIGHT_HALF;
    if (tiles) tiles[k] = t;
    cycles += larger(work, load_cost(&t)), work = DRAIN_COST + work_cost(p, &t);
    steps_left -= t.rows * smaller(p->tile_columns, l->out_w - at.column) * divide_up(t.channels, LANES) * p->steps;
    if (cycles + work + steps_left + (p->tiles - 1 - k) * DRAIN_COST >= most) return -1;
  }
  return cycles + work;
}

int64_t shrunk(int64_t size, int64_t whole) {
  int64_t next = size * 3 / 4;
  return next ? divide_up(whole, divide_up(whole, next)) : 0;
}

const char *choose_tiling(Program *best, bool any_will_do) {
  Program p = *best;
  const EpLayer *l = &p.layer;
  int64_t most_groups = smaller(smaller(p.groups, MOST_GROUPS), p.half_weights / (p.steps * p.depth * LANES));
  best->cycles = INT64_MAX;
  for (p.tile_groups = most_groups; p.tile_groups; p.tile_groups = shrunk(p.tile_groups, p.groups))
    for (p.tile_columns = l->out_w; p.tile_columns; p.tile_columns = shrunk(p.tile_columns, l->out_w))
      for (p.tile_rows = l->out_h; p.tile_rows; p.tile_rows = shrunk(p.tile_rows, l->out_h))
        for (int order = 0; order < 2; order++) {
          p.weights_outermost = order;
          p.tiles = l->batch * divide_up(l->out_h, p.tile_rows) * divide_up(l->out_w, p.tile_columns) *
                    divide_up(p.groups, p.tile_groups);
          if (p.tiles > MOST_TILES || (p.cycles = walk(&p, NULL, best->cycles)) < 0) continue;
          *best = p;
          if (any_will_do) return NULL;
        }
  return best->tiles ? NULL : NO_TILING;
}

void write_tiles(const Program *program, Tile *tiles) { walk(program, tiles, INT64_MAX); }
