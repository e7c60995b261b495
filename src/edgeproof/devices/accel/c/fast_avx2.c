/* The kernels for x86-64 with AVX2. They multiply 16-bit values, because the 8-bit instruction saturates. */
#include "fast.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#define KERNEL static __attribute__((target("avx2,fma")))
#define INLINE static inline __attribute__((target("avx2,fma"), always_inline))
#define LOAD(address) _mm256_loadu_si256((const __m256i *)(address))

/* Unpacking and packing work within halves of a register. In this order, they leave the channels in theirs. */
static int lane(int channel) { return (channel & 3) | (channel & 8) >> 1 | (channel & 4) << 1; }
static int weight_place(int channel, int nth) { return 2 * lane(channel) + nth; }

KERNEL void widen(void *band, const uint8_t *from, size_t count, const EpLayer *layer) {
  int16_t *to = band;
  int flip = ep_flip(layer);
  __m128i flips = _mm_set1_epi8((char)flip);
  __m256i zero = _mm256_set1_epi16((short)(layer->input_zero + flip));
  size_t k = 0;
  for (; k + 16 <= count; k += 16) {
    __m128i bytes = _mm_xor_si128(_mm_loadu_si128((const __m128i *)(from + k)), flips);
    _mm256_storeu_si256((__m256i *)(to + k), _mm256_sub_epi16(_mm256_cvtepu8_epi16(bytes), zero));
  }
  for (; k < count; k++) to[k] = (int16_t)(ep_value(layer, from, k) - layer->input_zero);
}

enum { LANES = 8 };
typedef int32_t Ints __attribute__((vector_size(32)));
typedef float Floats __attribute__((vector_size(32)));
typedef struct {
  __m256i even, odd, left, right, half;
} Scaling;

INLINE Scaling scaling_of(int32_t multiplier, int32_t shift) {
  return (Scaling){_mm256_set1_epi32(multiplier), _mm256_set1_epi32(multiplier),
                   _mm256_set1_epi32(shift > 0 ? shift : 0), _mm256_set1_epi32(shift < 0 ? -shift : 0),
                   _mm256_set1_epi32(shift < 0 ? 1 << (-shift - 1) : 0)};
}

INLINE Ints scale_lanes(Ints values, Scaling s) {
  const __m256i half = _mm256_set1_epi64x(1 << 30), sums = _mm256_sllv_epi32((__m256i)values, s.left);
  __m256i even = _mm256_add_epi64(_mm256_mul_epi32(sums, s.even), half);
  __m256i odd = _mm256_add_epi64(_mm256_mul_epi32(_mm256_shuffle_epi32(sums, 0xF5), s.odd), half);
  __m256i high = _mm256_blend_epi32(_mm256_srli_epi64(even, 31), _mm256_add_epi64(odd, odd), 0xAA);
  __m256i size = _mm256_add_epi32(_mm256_abs_epi32(high), s.half);
  return (Ints)_mm256_sign_epi32(_mm256_srlv_epi32(size, s.right), high);
}

INLINE Ints load_lanes(const uint8_t *from, size_t count, uint8_t flip) {
  int64_t bytes = 0;
  memcpy(&bytes, from, count);
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes)) ^ flip;
}

INLINE void store_lanes(uint8_t *to, Ints values, size_t count) {
  __m256i fours = _mm256_shuffle_epi8((__m256i)values, _mm256_set1_epi32(0x0C080400));
  int64_t bytes =
      _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
  memcpy(to, &bytes, count);
}

INLINE Ints larger_lanes(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Ints clamp_lanes(Ints values, Ints low, Ints high) {
  return (Ints)_mm256_min_epi32((__m256i)larger_lanes(values, low), (__m256i)high);
}
INLINE Floats to_floats(Ints values) { return (Floats)_mm256_cvtepi32_ps((__m256i)values); }
INLINE Ints truncated(Floats values) { return (Ints)_mm256_cvttps_epi32((__m256)values); }

#include "fast_lanes.h"

/* A shuffle reads 16 entries, and gives 0 for a place of 128 or more. Each round serves one row of either half. */
KERNEL void look_up(const uint8_t *table, const uint8_t *input, uint8_t *output, size_t count) {
  size_t k = 0;
  for (; k + 32 <= count; k += 32) {
    const __m256i bytes = LOAD(input + k);
    __m256i places = _mm256_and_si256(bytes, _mm256_set1_epi8(127)), halves[2] = {0};
#pragma GCC unroll 8
    for (int row = 0; row < 8; row++, places = _mm256_sub_epi8(places, _mm256_set1_epi8(16))) {
      const __m256i in_row = _mm256_adds_epu8(places, _mm256_set1_epi8(112));
#pragma GCC unroll 2
      for (int half = 0; half < 2; half++) {
        const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table + 8 * half + row));
        halves[half] = _mm256_or_si256(halves[half], _mm256_shuffle_epi8(entries, in_row));
      }
    }
    _mm256_storeu_si256((__m256i *)(output + k), _mm256_blendv_epi8(halves[0], halves[1], bytes));
  }
  for (; k < count; k++) output[k] = table[input[k]];
}

INLINE __m256i round_twice(__m256i sums, const Channels *c, int first) {
  const __m256i multipliers = LOAD(c->multiplier + first);
  return (__m256i)scale_lanes((Ints)sums,
                              (Scaling){multipliers, _mm256_srli_epi64(multipliers, 32), LOAD(c->left + first),
                                        LOAD(c->right + first), LOAD(c->half + first)});
}

INLINE __m256i estimate(__m256i sums, const Channels *c, int first, bool negatives) {
  __m256 offset = _mm256_loadu_ps(c->offset + first), values = _mm256_cvtepi32_ps(sums);
  if (negatives) offset = _mm256_blendv_ps(offset, _mm256_loadu_ps(c->negative_offset + first), values);
  return _mm256_cvtps_epi32(_mm256_fmadd_ps(values, _mm256_loadu_ps(c->scale + first), offset));
}

typedef struct {
  const Packed *packed;
  const Channels *channels;
  size_t tile, width;
  bool twice, estimates, negatives, plain;
  __m128i low, high, flips; /* of the output as int8 */
  __m256i zero;
} Ending;

INLINE Ending ending_of(const Packed *p, size_t tile) {
  const EpLayer *l = &p->layer;
  const int middle = l->is_unsigned ? 128 : 0;
  return (Ending){p,
                  &p->channels[tile],
                  tile,
                  ep_tile_width(p, tile),
                  ep_rounds_twice(l),
                  p->estimates,
                  l->act_min < l->output_zero,
                  l->act_min == -128 && l->act_max == 127,
                  _mm_set1_epi8((char)(l->act_min - middle)),
                  _mm_set1_epi8((char)(l->act_max - middle)),
                  _mm_set1_epi8((char)middle),
                  _mm256_set1_epi16((short)(l->output_zero - middle))};
}

INLINE void finish(const Ending *e, __m256i first, __m256i second, uint8_t *output) {
  const __m256i a = estimate(first, e->channels, 0, e->negatives), b = estimate(second, e->channels, 8, e->negatives);
  const __m256i doubts = _mm256_subs_epu16(_mm256_set1_epi32(2 * MARGIN), _mm256_min_epu16(a, b));
  __m256i values = _mm256_packs_epi32(_mm256_srai_epi32(a, 16), _mm256_srai_epi32(b, 16));
  if (__builtin_expect(!_mm256_testz_si256(doubts, doubts) || !e->estimates, 0)) {
    if (!e->twice) {
      int32_t sums[TILE];
      _mm256_storeu_si256((__m256i *)sums, first);
      _mm256_storeu_si256((__m256i *)(sums + 8), second);
      ep_finish_slowly(e->packed, e->tile, sums, output);
      return;
    }
    values = _mm256_adds_epi16(
        _mm256_packs_epi32(round_twice(first, e->channels, 0), round_twice(second, e->channels, 8)), e->zero);
  }
  __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));
  if (!e->plain) bytes = _mm_xor_si128(_mm_min_epi8(_mm_max_epi8(bytes, e->low), e->high), e->flips);
  if (e->width == TILE) {
    _mm_storeu_si128((__m128i *)output, bytes);
  } else if (e->width == 8) {
    _mm_storel_epi64((__m128i *)output, bytes);
  } else {
    uint8_t each[TILE];
    _mm_storeu_si128((__m128i *)each, bytes);
    for (size_t k = 0; k < e->width; k++) output[k] = each[k];
  }
}

/* With the intrinsic, compilers reorder the additions of a whole step, run out of registers, and copy every sum. */
#define ADD_PRODUCTS(sums, values, weights) \
  __asm__("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(values, weights)))

INLINE void sum_pixels(const Packed *p, size_t tile, const void *const *corners, const int pixels, __m256i sums[][2]) {
  const int16_t *weights = ep_tile_weights(p, tile);
  __m256i first[TILE_PIXELS], second[TILE_PIXELS];
#pragma GCC unroll 6
  for (int k = 0; k < pixels; k++)
    first[k] = LOAD(p->channels[tile].bias), second[k] = LOAD(p->channels[tile].bias + 8);
  for (size_t run = 0; run < p->runs; run++) {
    for (size_t at = p->offsets[run], end = at + 2 * p->steps; at < end; at += 2, weights += 2 * TILE) {
      __m256i low = LOAD(weights), high = LOAD(weights + TILE);
#pragma GCC unroll 6
      for (int k = 0; k < pixels; k++) {
        int32_t pair;
        memcpy(&pair, (const int16_t *)corners[k] + at, sizeof pair);
        __m256i values = _mm256_set1_epi32(pair);
        ADD_PRODUCTS(first[k], values, low);
        ADD_PRODUCTS(second[k], values, high);
      }
    }
  }
#pragma GCC unroll 6
  for (int k = 0; k < pixels; k++) sums[k][0] = first[k], sums[k][1] = second[k];
}

KERNEL size_t convolve(const Packed *p, size_t tile, size_t end, const void *const *corners, size_t count,
                       uint8_t *output) {
  (void)end;
  const Ending ending = ending_of(p, tile);
  const size_t step = p->layer.out_c;
  for (size_t done = 0; done < count;) {
    __m256i sums[TILE_PIXELS][2];
    size_t pixels = count - done < 3 ? 1 : count - done < TILE_PIXELS ? count - done : TILE_PIXELS;
    if (pixels == 1)
      sum_pixels(p, tile, corners + done, 1, sums);
    else
      sum_pixels(p, tile, corners + done, TILE_PIXELS, sums);
    for (size_t k = 0; k < pixels; k++) finish(&ending, sums[k][0], sums[k][1], output + done++ * step);
  }
  return 1;
}

INLINE void depthwise_pixels(const Packed *p, size_t tile, const void *const *corners, size_t count, uint8_t *output,
                             const size_t pairs) {
  const Ending ending = ending_of(p, tile);
  const int16_t *const weights = ep_tile_weights(p, tile);
  const size_t *const offsets = p->offsets, step = p->layer.out_c;
  for (size_t k = 0; k < count; k++) {
    const int16_t *corner = (const int16_t *)corners[k] + tile * TILE;
    __m256i first = LOAD(ending.channels->bias), second = LOAD(ending.channels->bias + 8);
#pragma GCC unroll 5
    for (size_t pair = 0; pair < pairs; pair++) {
      __m256i a = LOAD(corner + offsets[2 * pair]), b = LOAD(corner + offsets[2 * pair + 1]);
      ADD_PRODUCTS(first, _mm256_unpacklo_epi16(a, b), LOAD(weights + 2 * TILE * pair));
      ADD_PRODUCTS(second, _mm256_unpackhi_epi16(a, b), LOAD(weights + 2 * TILE * pair + TILE));
    }
    finish(&ending, first, second, output + k * step);
  }
}

KERNEL size_t depthwise(const Packed *p, size_t tile, size_t end, const void *const *corners, size_t count,
                        uint8_t *output) {
  (void)end;
  if (p->steps == 5) /* 3x3, unrolled */
    depthwise_pixels(p, tile, corners, count, output, 5);
  else
    depthwise_pixels(p, tile, corners, count, output, p->steps);
  return 1;
}

const Kernels ep_avx2_kernels = {
    .name = "AVX2",
    .value_bytes = 2,
    .lane = lane,
    .weight_place = weight_place,
    .copy = widen,
    .convolve = convolve,
    .depthwise = depthwise,
    UNWEIGHTED_KERNELS,
};
#endif
