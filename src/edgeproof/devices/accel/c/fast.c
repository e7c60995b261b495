#include "fast.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

/* A band should stay in the cache while every tile passes over it. */
enum { BAND_BYTES = 96 << 10, LARGEST_BAND_BYTES = 256 << 20 };
/* Below this many multiplications, waking a thread costs more than it saves. */
enum { WORTH_SHARING = 400000 };

static size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
static size_t least(size_t a, size_t b) { return a < b ? a : b; }
static size_t span(size_t kernel, size_t dilation) { return (kernel - 1) * dilation + 1; }

static void *zeroed(size_t bytes) {
  void *memory = aligned_alloc(64, divide_up(bytes, 64) * 64);
  return memory ? memset(memory, 0, bytes) : NULL;
}

/* What stands in the band for an input at its zero point. */
static int32_t padding(const Packed *p) {
  return p->kernels->value_bytes == 1 ? p->layer.input_zero + ep_flip(&p->layer) - 128 * p->kernels->signed_bytes : 0;
}

/* Three taps of a depthwise layer are a column of the usual kernel, which neighbouring windows share. */
static size_t taken_a_step(const Packed *p) {
  return p->kernels->value_bytes == 2 ? 2 : p->layer.kind == EP_DEPTHWISE ? 3 : 4;
}

/* A depthwise layer's runs go column by column. */
static size_t tap_of(const EpLayer *l, size_t run) { return run % l->kernel_h * l->kernel_w + run / l->kernel_h; }

static void put(void *values, size_t value_bytes, size_t place, int32_t value) {
  if (value_bytes == 1)
    ((uint8_t *)values)[place] = (uint8_t)value;
  else
    ((int16_t *)values)[place] = (int16_t)value;
}

static bool plan_bands(Packed *p) {
  const EpLayer *l = &p->layer;
  size_t window_h = span(l->kernel_h, l->dilation_h);
  p->band_w = (size_t)(l->out_w - 1) * l->stride_w + span(l->kernel_w, l->dilation_w);
  p->band_c = l->kind == EP_DEPTHWISE ? l->out_c : l->in_c;
  if (2.0 * p->band_w * p->band_c * (window_h + 2.0 * TILE_PIXELS * l->stride_h) > LARGEST_BAND_BYTES) return false;
  size_t row_bytes = p->kernels->value_bytes * p->band_w * p->band_c, fitting = BAND_BYTES / row_bytes;
  /* Rows that two bands share are widened twice, so a band is never very low. */
  size_t rows = fitting > window_h ? (fitting - window_h) / l->stride_h + 1 : 1;
  p->band_rows = least(divide_up(rows, TILE_PIXELS) * TILE_PIXELS, l->out_h);
  /* Kernels read a little past the end, and multiply that by zero or drop it. */
  p->scratch_bytes = ((p->band_rows - 1) * l->stride_h + window_h) * row_bytes + SPARE_PIXELS * p->band_c + 4 * TILE;
  return true;
}

static void pack_channel(Packed *p, size_t channel, size_t run_taps) {
  const EpLayer *l = &p->layer;
  size_t taps = (size_t)l->kernel_h * l->kernel_w, tile = channel / TILE;
  int within = channel % TILE, lane = p->kernels->lane(within), shift = l->shift[channel];
  size_t size = p->kernels->value_bytes, in_step = taken_a_step(p);
  int places[STEP_BYTES];
  for (size_t k = 0; k < in_step; k++) places[k] = p->kernels->weight_place(within, (int)k);
  Channels *channels = &p->channels[tile];
  channels->multiplier[lane] = l->multiplier[channel];
  channels->left[lane] = shift > 0 ? shift : 0;
  channels->right[lane] = shift < 0 ? -shift : 0;
  channels->half[lane] = shift < 0 ? 1 << (-shift - 1) : 0;
  /* Rounding twice adds half a step, and half a unit of the first result away from zero. */
  const double middle = 0.5 + l->output_zero + ep_flip(l) - 128,
               away = ep_rounds_twice(l) && shift < 0 ? ldexp(0.5, shift) : 0;
  channels->scale[lane] =
      (float)(ep_rounds_twice(l) ? ldexp(l->multiplier[channel], shift - 31 + 16) : ldexp(l->scale[channel], 16));
  channels->offset[lane] = (float)(ldexp(middle + away, 16) + MARGIN);
  channels->negative_offset[lane] = (float)(ldexp(middle - away, 16) + MARGIN);
  p->estimates &= shift <= 0;

  bool depthwise = l->kind == EP_DEPTHWISE;
  size_t runs = depthwise ? 1 : p->runs, length = depthwise ? taps : run_taps * l->in_c;
  uint8_t *step = p->weights + tile * p->tile_bytes;
  uint32_t total = 0;
  for (size_t run = 0; run < runs; run++) {
    for (size_t k = 0; k < length; step += STEP_BYTES * TILE) {
      for (size_t nth = 0; nth < in_step && k < length; nth++, k++) {
        size_t place = depthwise ? tap_of(l, k) * l->out_c + channel : (channel * runs + run) * length + k;
        int32_t weight = ep_value(l, l->filter, place) - l->filter_zero;
        put(step, size, places[nth], weight);
        total += (uint32_t)weight;
      }
    }
  }
  channels->bias[lane] = (int32_t)((uint32_t)l->bias[channel] - total * (uint32_t)padding(p));
}

Packed *ep_pack(const Kernels *kernels, const EpLayer *layer) {
  Packed *p = calloc(1, sizeof *p);
  if (!p) return NULL;
  if (kernels->wider && layer->filter_zero + ep_flip(layer) != 128) kernels = kernels->wider;
  *p = (Packed){.kernels = kernels,
                .given = layer,
                .layer = ep_flattened(*layer),
                .estimates = layer->rounding <= EP_ROUND_DOUBLE};
  const EpLayer *l = &p->layer;
  bool depthwise = l->kind == EP_DEPTHWISE;
  /* Without dilation, the taps of a kernel's row lie side by side. */
  size_t run_taps = !depthwise && l->dilation_w == 1 ? l->kernel_w : 1;
  p->runs = (size_t)l->kernel_h * l->kernel_w / run_taps;
  p->steps = divide_up(depthwise ? p->runs : run_taps * l->in_c, taken_a_step(p));
  p->tiles = divide_up(l->out_c, TILE);
  p->tile_bytes = (depthwise ? 1 : p->runs) * p->steps * STEP_BYTES * TILE;
  if (!plan_bands(p) || !(p->offsets = calloc(p->runs + STEP_BYTES, sizeof *p->offsets)) ||
      !(p->weights = zeroed(p->tiles * p->tile_bytes)) || !(p->channels = zeroed(p->tiles * sizeof *p->channels))) {
    ep_unpack(p);
    return NULL;
  }
  for (size_t run = 0; run < p->runs; run++) {
    size_t tap = depthwise ? tap_of(l, run) : run * run_taps, ky = tap / l->kernel_w, kx = tap % l->kernel_w;
    p->offsets[run] = (ky * l->dilation_h * p->band_w + kx * l->dilation_w) * p->band_c;
  }
  for (int k = 0; k < TILE; k++) /* A lane without a channel is never in doubt. */
    p->channels[p->tiles - 1].offset[k] = p->channels[p->tiles - 1].negative_offset[k] = SURE_BITS;
  for (int32_t channel = 0; channel < l->out_c; channel++) pack_channel(p, channel, run_taps);
  return p;
}

void ep_unpack(Packed *packed) {
  if (!packed) return;
  free(packed->offsets);
  free(packed->weights);
  free(packed->channels);
  free(packed);
}

void ep_finish_slowly(const Packed *p, size_t tile, const int32_t *sums, uint8_t *output) {
  for (size_t k = 0; k < ep_tile_width(p, tile); k++)
    output[k] = (uint8_t)ep_requantize(p->given, (int32_t)(tile * TILE + k), sums[p->kernels->lane((int)k)]);
}

static void fill_band(const Packed *p, const uint8_t *image, size_t first_row, size_t rows, uint8_t *band) {
  const EpLayer *l = &p->layer;
  size_t height = (rows - 1) * l->stride_h + span(l->kernel_h, l->dilation_h), row_size = p->band_w * p->band_c;
  size_t left = least(l->pad_left, p->band_w), inside = least(l->in_w, p->band_w - left);
  size_t copies = p->band_c / l->in_c, in_row = (size_t)l->in_w * l->in_c, size = p->kernels->value_bytes;
  int64_t top = (int64_t)first_row * l->stride_h - l->pad_top;
  if (row_size == in_row && !left && copies == 1 && top >= 0 && top + (int64_t)height <= l->in_h) {
    p->kernels->copy(band, image + top * in_row, height * in_row, l);
    return;
  }
  for (int64_t y = top; y < top + (int64_t)height; y++, band += row_size * size) {
    size_t start = left * p->band_c, count = y >= 0 && y < l->in_h ? inside * p->band_c : 0;
    memset(band, padding(p), start * size);
    if (count && copies == 1) p->kernels->copy(band + start * size, image + y * in_row, count, l);
    for (size_t k = 0; copies > 1 && k < count; k++)
      put(band, size, start + k, ep_value(l, image, y * in_row + k / copies) - l->input_zero + padding(p));
    memset(band + (start + count) * size, padding(p), (row_size - start - count) * size);
  }
}

typedef struct {
  const Packed *packed;
  const uint8_t *input;
  uint8_t *output;
  size_t bands, shares; /* of one image; and of a band's tiles */
  const Unweighted *then;
  const void *const *then_inputs;
} Work;

static void apply_next_layer(const Work *work, const uint8_t *pixel, size_t count, size_t tile, size_t end) {
  if (!work->then) return;
  const size_t channels = work->packed->layer.out_c, width = least(end * TILE, channels) - tile * TILE;
  const size_t first = pixel - work->output + tile * TILE, pieces = width == channels ? 1 : count;
  for (size_t k = 0; k < pieces; k++)
    ep_run_elementwise(work->then, work->then_inputs, work->output, first + k * channels, width * count / pieces);
}

static bool goes_by_rows(const Packed *p) {
  const EpLayer *l = &p->layer;
  return p->kernels->depthwise_row && l->kind == EP_DEPTHWISE && l->kernel_h == 3 && l->kernel_w == 3 &&
         l->dilation_w == 1 && l->stride_w <= 2;
}

static void run_task(const void *argument, size_t task, void *scratch) {
  const Work *work = argument;
  const Packed *p = work->packed;
  const EpLayer *l = &p->layer;
  size_t share = task % work->shares, image = task / work->shares / work->bands;
  size_t first_row = task / work->shares % work->bands * p->band_rows, rows = least(p->band_rows, l->out_h - first_row);
  fill_band(p, work->input + image * l->in_h * l->in_w * l->in_c, first_row, rows, scratch);

  uint8_t *output = work->output + (image * l->out_h + first_row) * l->out_w * l->out_c;
  Kernel *kernel = l->kind == EP_DEPTHWISE ? p->kernels->depthwise : p->kernels->convolve;
  size_t pixel_bytes = p->band_c * p->kernels->value_bytes, end = p->tiles * (share + 1) / work->shares;
  const size_t first = p->tiles * share / work->shares;
  if (goes_by_rows(p)) {
    for (size_t y = 0; y < rows; y++, output += (size_t)l->out_w * l->out_c) {
      p->kernels->depthwise_row(p, first, end, (uint8_t *)scratch + y * l->stride_h * p->band_w * pixel_bytes, output);
      apply_next_layer(work, output, l->out_w, first, end);
    }
    return;
  }
  const void *corners[CHUNK_PIXELS + SPARE_PIXELS];
  for (size_t done = 0, pixels = rows * l->out_w, y = 0, x = 0; done < pixels; done += CHUNK_PIXELS) {
    size_t count = least(CHUNK_PIXELS, pixels - done);
    for (size_t k = 0; k < count; k++) {
      corners[k] = (const uint8_t *)scratch + (y * l->stride_h * p->band_w + x * l->stride_w) * pixel_bytes;
      if (++x == (size_t)l->out_w) x = 0, y++;
    }
    /* A last group of pixels that is not full computes these too, and drops them. */
    for (size_t k = 0; k < SPARE_PIXELS; k++) corners[count + k] = scratch;
    for (size_t tile = first; tile < end;)
      tile += kernel(p, tile, end, corners, count, output + done * l->out_c + tile * TILE);
    apply_next_layer(work, output + done * l->out_c, count, first, end);
  }
}

void ep_run_fast(const Packed *p, Pool *pool, const void *input, void *output, const Unweighted *then,
                 const void *const *then_inputs) {
  const EpLayer *l = &p->layer;
  size_t bands = divide_up(l->out_h, p->band_rows), all_bands = bands * l->batch;
  bool shared = (double)ep_output_size(l) * (double)p->tile_bytes / (2 * TILE) >= WORTH_SHARING;
  size_t threads = shared ? ep_pool_size(pool) : 1;
  /* With few bands, the threads share each band's tiles. */
  Work work = {p, input, output, bands, all_bands >= 4 * threads ? 1 : least(threads, p->tiles), then, then_inputs};
  ep_pool_run(pool, run_task, &work, all_bands * work.shares, shared);
}

const Kernels *ep_kernels_named(const char *name) {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return NULL;
  if (!strcmp(name, "avx2")) return &ep_avx2_kernels;
  if (!strcmp(name, "vnni") && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    return &ep_vnni_kernels;
#elif defined(__aarch64__)
  if (!strcmp(name, "neon")) return &ep_neon_kernels;
#if HAS_DOTPROD && defined(__linux__)
  if (!strcmp(name, "dotprod") && getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return &ep_dotprod_kernels;
#elif HAS_DOTPROD && defined(__ARM_FEATURE_DOTPROD)
  if (!strcmp(name, "dotprod")) return &ep_dotprod_kernels;
#endif
#endif
  (void)name;
  return NULL;
}

const Kernels *ep_kernels(void) {
  static const char fastest_first[][8] = {"vnni", "avx2", "dotprod", "neon"};
  const Kernels *found = NULL;
  for (size_t k = 0; !found && k < sizeof fastest_first / sizeof *fastest_first; k++)
    found = ep_kernels_named(fastest_first[k]);
  return found;
}
