/* The kernels for aarch64. One set uses only what every such CPU has, and one the dot-product instructions. */
#include "fast.h"

#ifdef __aarch64__
#include <arm_neon.h>
#include <string.h>

#define KERNEL static
#define INLINE static inline __attribute__((always_inline))

typedef struct {
  int32x4_t part[4];
} Sums;

static int lane(int channel) { return channel; }
static int weight_place(int channel, int nth) { return nth * TILE + channel; }

static void widen(void *band, const uint8_t *from, size_t count, const EpLayer *layer) {
  int16_t *to = band;
  uint8_t flip = ep_flip(layer);
  uint8x8_t flips = vdup_n_u8(flip), zero = vdup_n_u8((uint8_t)(layer->input_zero + flip));
  size_t k = 0;
  for (; k + 8 <= count; k += 8)
    vst1q_s16(to + k, vreinterpretq_s16_u16(vsubl_u8(veor_u8(vld1_u8(from + k), flips), zero)));
  for (; k < count; k++) to[k] = (int16_t)(ep_value(layer, from, k) - layer->input_zero);
}

INLINE Sums biases(const Channels *channels) {
  const int32_t *bias = channels->bias;
  return (Sums){{vld1q_s32(bias), vld1q_s32(bias + 4), vld1q_s32(bias + 8), vld1q_s32(bias + 12)}};
}

INLINE Sums add_products(Sums sums, int16x8_t low, int16x8_t high, const int16_t *weights) {
  int16x8_t first = vld1q_s16(weights), second = vld1q_s16(weights + 8);
  return (Sums){
      {vmlal_s16(sums.part[0], vget_low_s16(low), vget_low_s16(first)), vmlal_high_s16(sums.part[1], low, first),
       vmlal_s16(sums.part[2], vget_low_s16(high), vget_low_s16(second)), vmlal_high_s16(sums.part[3], high, second)}};
}

enum { LANES = 4 };
typedef int32_t Ints __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16)));
typedef struct {
  int32x4_t multiplier, left, down; /* The last is the shift to the right, negated. */
} Scaling;

INLINE Scaling scaling_of(int32_t multiplier, int32_t shift) {
  return (Scaling){vdupq_n_s32(multiplier), vdupq_n_s32(shift > 0 ? shift : 0), vdupq_n_s32(shift < 0 ? shift : 0)};
}

INLINE Ints scale_lanes(Ints values, Scaling s) {
  int32x4_t high = vqrdmulhq_s32(vshlq_s32((int32x4_t)values, s.left), s.multiplier);
  /* The instruction rounds ties upward, so a negative number that is shifted at all goes one down first. */
  return (Ints)vrshlq_s32(vqaddq_s32(high, vshrq_n_s32(vandq_s32(high, s.down), 31)), s.down);
}

INLINE Ints load_lanes(const uint8_t *from, size_t count, uint8_t flip) {
  uint32_t bytes = 0;
  memcpy(&bytes, from, count);
  return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(bytes))))) ^ flip;
}

INLINE void store_lanes(uint8_t *to, Ints values, size_t count) {
  uint32_t bytes = vget_lane_u32(vreinterpret_u32_u8(vqtbl1_u8((uint8x16_t)values, vcreate_u8(0x0C080400))), 0);
  memcpy(to, &bytes, count);
}

INLINE Ints larger_lanes(Ints a, Ints b) { return (Ints)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE Ints clamp_lanes(Ints values, Ints low, Ints high) {
  return (Ints)vminq_s32((int32x4_t)larger_lanes(values, low), (int32x4_t)high);
}
INLINE Floats to_floats(Ints values) { return (Floats)vcvtq_f32_s32((int32x4_t)values); }
INLINE Ints truncated(Floats values) { return (Ints)vcvtq_s32_f32((float32x4_t)values); }

#include "fast_lanes.h"

/* An instruction reads 64 entries, and gives 0 for a place beyond them. */
static void look_up(const uint8_t *table, const uint8_t *input, uint8_t *output, size_t count) {
  uint8x16x4_t quarters[4];
  memcpy(quarters, table, sizeof quarters);
  size_t k = 0;
  for (; k + 16 <= count; k += 16) {
    uint8x16_t places = vld1q_u8(input + k), found = vdupq_n_u8(0);
#pragma GCC unroll 4
    for (int quarter = 0; quarter < 4; quarter++, places = vsubq_u8(places, vdupq_n_u8(64)))
      found = vorrq_u8(found, vqtbl4q_u8(quarters[quarter], places));
    vst1q_u8(output + k, found);
  }
  for (; k < count; k++) output[k] = table[input[k]];
}

INLINE int16x4_t round_twice(int32x4_t sums, const Channels *c, int first) {
  Scaling s = {vld1q_s32(c->multiplier + first), vld1q_s32(c->left + first), vnegq_s32(vld1q_s32(c->right + first))};
  return vqmovn_s32((int32x4_t)scale_lanes((Ints)sums, s));
}

INLINE void finish(const Packed *p, size_t tile, Sums sums, uint8_t *output) {
  const EpLayer *l = &p->layer;
  if (!ep_rounds_twice(l)) {
    int32_t each[TILE];
    memcpy(each, &sums, sizeof each);
    ep_finish_slowly(p, tile, each, output);
    return;
  }
  uint8_t bytes[TILE];
#pragma GCC unroll 2
  for (int k = 0; k < 2; k++) {
    const Channels *channels = &p->channels[tile];
    int16x8_t values = vcombine_s16(round_twice(sums.part[2 * k], channels, 8 * k),
                                    round_twice(sums.part[2 * k + 1], channels, 8 * k + 4));
    values = vqaddq_s16(values, vdupq_n_s16((int16_t)l->output_zero));
    values = vminq_s16(vmaxq_s16(values, vdupq_n_s16((int16_t)l->act_min)), vdupq_n_s16((int16_t)l->act_max));
    vst1_u8(bytes + 8 * k, vmovn_u16(vreinterpretq_u16_s16(values)));
  }
  if (ep_tile_width(p, tile) == TILE)
    memcpy(output, bytes, TILE);
  else
    memcpy(output, bytes, ep_tile_width(p, tile));
}

INLINE void sum_pixels(const Packed *p, size_t tile, const void *const *corners, const int pixels, Sums *results) {
  const int16_t *weights = ep_tile_weights(p, tile);
  Sums sums[TILE_PIXELS];
#pragma GCC unroll 6
  for (int k = 0; k < pixels; k++) sums[k] = biases(&p->channels[tile]);
  for (size_t run = 0; run < p->runs; run++) {
    for (size_t at = p->offsets[run], end = at + 2 * p->steps; at < end; at++, weights += TILE) {
#pragma GCC unroll 6
      for (int k = 0; k < pixels; k++) {
        int16x8_t value = vld1q_dup_s16((const int16_t *)corners[k] + at);
        sums[k] = add_products(sums[k], value, value, weights);
      }
    }
  }
#pragma GCC unroll 6
  for (int k = 0; k < pixels; k++) results[k] = sums[k];
}

static size_t convolve(const Packed *p, size_t tile, size_t end, const void *const *corners, size_t count,
                       uint8_t *output) {
  (void)end;
  for (size_t done = 0; done < count;) {
    Sums sums[TILE_PIXELS];
    size_t pixels = count - done < TILE_PIXELS ? 1 : TILE_PIXELS;
    if (pixels == 1)
      sum_pixels(p, tile, corners + done, 1, sums);
    else
      sum_pixels(p, tile, corners + done, TILE_PIXELS, sums);
    for (size_t k = 0; k < pixels; k++) finish(p, tile, sums[k], output + done++ * p->layer.out_c);
  }
  return 1;
}

static size_t depthwise(const Packed *p, size_t tile, size_t end, const void *const *corners, size_t count,
                        uint8_t *output) {
  (void)end;
  const int16_t *weights = ep_tile_weights(p, tile);
  for (size_t k = 0; k < count; k++) {
    Sums sums = biases(&p->channels[tile]);
    for (size_t tap = 0; tap < p->runs; tap++) {
      const int16_t *values = (const int16_t *)corners[k] + tile * TILE + p->offsets[tap];
      sums = add_products(sums, vld1q_s16(values), vld1q_s16(values + 8), weights + tap * TILE);
    }
    finish(p, tile, sums, output + k * p->layer.out_c);
  }
  return 1;
}

const Kernels ep_neon_kernels = {
    .name = "NEON",
    .value_bytes = 2,
    .lane = lane,
    .weight_place = weight_place,
    .copy = widen,
    .convolve = convolve,
    .depthwise = depthwise,
    UNWEIGHTED_KERNELS,
};

#if HAS_DOTPROD
#if defined(__ARM_FEATURE_DOTPROD)
#define DOTPROD
#elif defined(__clang__)
#define DOTPROD __attribute__((target("dotprod")))
#else
#define DOTPROD __attribute__((target("arch=armv8.2-a+dotprod")))
#endif

/* 16 sums, with their inputs and weights, fill the registers. */
enum { DOT_PIXELS = 4 };

static int weight_place_in_fours(int channel, int nth) { return STEP_BYTES * channel + nth; }

static void copy_signed(void *band, const uint8_t *from, size_t count, const EpLayer *layer) {
  const uint8_t flip = ep_flip(layer) ^ 128;
  uint8_t *to = band;
  size_t k = 0;
  for (; k + 16 <= count; k += 16) vst1q_u8(to + k, veorq_u8(vld1q_u8(from + k), vdupq_n_u8(flip)));
  for (; k < count; k++) to[k] = from[k] ^ flip;
}

/* One step, on the nth four of each pixel's 16 values. The instruction needs that as a constant. */
#define DOT_STEP(nth)                                                             \
  _Pragma("GCC unroll 4") for (int part = 0; part < 4; part++, weights += 16) {   \
    const int8x16_t four_channels = vld1q_s8(weights);                            \
    _Pragma("GCC unroll 4") for (int k = 0; k < pixels; k++) sums[k].part[part] = \
        vdotq_laneq_s32(sums[k].part[part], four_channels, values[k], nth);       \
  }

INLINE DOTPROD void dot_pixels(const Packed *p, size_t tile, const void *const *corners, const int pixels,
                               Sums *results) {
  const int8_t *weights = ep_tile_weights(p, tile);
  Sums sums[DOT_PIXELS];
  int8x16_t values[DOT_PIXELS];
#pragma GCC unroll 4
  for (int k = 0; k < pixels; k++) sums[k] = biases(&p->channels[tile]);
  for (size_t run = 0; run < p->runs; run++) {
    size_t at = p->offsets[run], steps = p->steps;
    for (; steps >= 4; steps -= 4, at += 4 * STEP_BYTES) {
#pragma GCC unroll 4
      for (int k = 0; k < pixels; k++) values[k] = vld1q_s8((const int8_t *)corners[k] + at);
      DOT_STEP(0) DOT_STEP(1) DOT_STEP(2) DOT_STEP(3)
    }
    for (; steps; steps--, at += STEP_BYTES) {
#pragma GCC unroll 4
      for (int k = 0; k < pixels; k++) values[k] = vld1q_s8((const int8_t *)corners[k] + at);
      DOT_STEP(0)
    }
  }
#pragma GCC unroll 4
  for (int k = 0; k < pixels; k++) results[k] = sums[k];
}

static DOTPROD size_t dot_convolve(const Packed *p, size_t tile, size_t end, const void *const *corners, size_t count,
                                   uint8_t *output) {
  (void)end;
  for (size_t done = 0; done < count;) {
    Sums sums[DOT_PIXELS];
    size_t pixels = count - done < DOT_PIXELS ? 1 : DOT_PIXELS;
    if (pixels == 1)
      dot_pixels(p, tile, corners + done, 1, sums);
    else
      dot_pixels(p, tile, corners + done, DOT_PIXELS, sums);
    for (size_t k = 0; k < pixels; k++) finish(p, tile, sums[k], output + done++ * p->layer.out_c);
  }
  return 1;
}

/* Each channel's values at three taps, side by side in its lane. The fourth byte meets a weight of 0. */
INLINE int8x16x4_t three_taps(const int8_t *corner, const size_t *offsets) {
  const int8x16_t a = vld1q_s8(corner + offsets[0]), b = vld1q_s8(corner + offsets[1]),
                  c = vld1q_s8(corner + offsets[2]);
  const int8x16x2_t even = vzipq_s8(a, c), odd = vzipq_s8(b, b);
  const int8x16x2_t low = vzipq_s8(even.val[0], odd.val[0]), high = vzipq_s8(even.val[1], odd.val[1]);
  return (int8x16x4_t){{low.val[0], low.val[1], high.val[0], high.val[1]}};
}

INLINE DOTPROD Sums add_taps(Sums sums, int8x16x4_t values, const int8_t *weights) {
#pragma GCC unroll 4
  for (int k = 0; k < 4; k++) sums.part[k] = vdotq_s32(sums.part[k], values.val[k], vld1q_s8(weights + 16 * k));
  return sums;
}

static DOTPROD size_t dot_depthwise(const Packed *p, size_t tile, size_t end, const void *const *corners, size_t count,
                                    uint8_t *output) {
  (void)end;
  const int8_t *weights = ep_tile_weights(p, tile);
  for (size_t k = 0; k < count; k++) {
    Sums sums = biases(&p->channels[tile]);
    for (size_t step = 0; step < p->steps; step++)
      sums = add_taps(sums, three_taps((const int8_t *)corners[k] + tile * TILE, p->offsets + 3 * step),
                      weights + step * STEP_BYTES * TILE);
    finish(p, tile, sums, output + k * p->layer.out_c);
  }
  return 1;
}

/* Each column of the input is arranged once, and added to the three windows that hold it. */
static DOTPROD void dot_depthwise_row(const Packed *p, size_t tile, size_t end, const uint8_t *row, uint8_t *output) {
  const size_t step = p->layer.out_c, count = p->layer.out_w, column_bytes = STEP_BYTES * TILE;
  const bool strides = p->layer.stride_w == 2;
  for (; tile < end; tile++) {
    const int8_t *first = ep_tile_weights(p, tile), *second = first + column_bytes, *third = second + column_bytes;
    const int8_t *next = (const int8_t *)row + tile * TILE;
    const Channels *channels = &p->channels[tile];
    Sums one_column = add_taps(biases(channels), three_taps(next, p->offsets), first), two_columns = one_column;
    for (size_t x = 0; x < count; x++) {
      if (strides || !x) {
        const int8x16x4_t column = three_taps(next += step, p->offsets);
        two_columns = add_taps(one_column, column, second);
        if (!strides) one_column = add_taps(biases(channels), column, first);
      }
      const int8x16x4_t column = three_taps(next += step, p->offsets);
      const Sums whole = add_taps(two_columns, column, third);
      if (!strides) two_columns = add_taps(one_column, column, second);
      one_column = add_taps(biases(channels), column, first);
      finish(p, tile, whole, output + x * step + tile * TILE);
    }
  }
}

const Kernels ep_dotprod_kernels = {
    .name = "NEON dot product",
    .value_bytes = 1,
    .signed_bytes = true,
    .wider = &ep_neon_kernels,
    .lane = lane,
    .weight_place = weight_place_in_fours,
    .copy = copy_signed,
    .convolve = dot_convolve,
    .depthwise = dot_depthwise,
    .depthwise_row = dot_depthwise_row,
    UNWEIGHTED_KERNELS,
};
#endif
#endif
