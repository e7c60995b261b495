/* The kernels for x86-64 with AVX-512 VNNI, whose 8-bit instruction does not saturate. With `words`, a band and the
 * weights hold 16-bit values, for uint8 weights that do not fit a byte without their zero point. */
#include "fast.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#define FEATURES target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#define KERNEL static __attribute__((FEATURES))
#define INLINE static inline __attribute__((FEATURES, always_inline))
#define LOAD(address) _mm512_loadu_si512(address)

/* So many sums fill the registers. They are finished four at a time, which makes 64 bytes. */
enum { SUMS = 24, MOST_TILES = 4 };

static int lane(int channel) { return channel; }
static int weight_place(int channel, int nth) { return STEP_BYTES * channel + nth; }
static int word_place(int channel, int nth) { return 2 * channel + nth; }

INLINE __mmask64 first_bytes(size_t count) { return count < 64 ? ((uint64_t)1 << count) - 1 : ~(uint64_t)0; }

KERNEL void copy_unsigned(void *band, const uint8_t *from, size_t count, const EpLayer *layer) {
  const __m512i flips = _mm512_set1_epi8((char)ep_flip(layer));
  uint8_t *to = band;
  for (; count >= 64; count -= 64, from += 64, to += 64) _mm512_storeu_si512(to, _mm512_xor_si512(LOAD(from), flips));
  __mmask64 rest = first_bytes(count);
  _mm512_mask_storeu_epi8(to, rest, _mm512_xor_si512(_mm512_maskz_loadu_epi8(rest, from), flips));
}

KERNEL void widen(void *band, const uint8_t *from, size_t count, const EpLayer *layer) {
  const __m256i flips = _mm256_set1_epi8((char)ep_flip(layer));
  const __m512i zero = _mm512_set1_epi16((short)(layer->input_zero + ep_flip(layer)));
  for (size_t k = 0; k < count; k += 32) {
    const __mmask32 used = (__mmask32)first_bytes(count - k);
    const __m256i bytes = _mm256_xor_si256(_mm256_maskz_loadu_epi8(used, from + k), flips);
    _mm512_mask_storeu_epi16((int16_t *)band + k, used, _mm512_sub_epi16(_mm512_cvtepu8_epi16(bytes), zero));
  }
}

enum { LANES = 16 };
typedef int32_t Ints __attribute__((vector_size(64)));
typedef float Floats __attribute__((vector_size(64)));
typedef struct {
  __m512i even, odd, left, right, half;
} Scaling;

INLINE __m512i odd_lanes(__m512i values) { return _mm512_shuffle_epi32(values, _MM_PERM_DDBB); }

INLINE Scaling scaling_of(int32_t multiplier, int32_t shift) {
  return (Scaling){_mm512_set1_epi32(multiplier), _mm512_set1_epi32(multiplier),
                   _mm512_set1_epi32(shift > 0 ? shift : 0), _mm512_set1_epi32(shift < 0 ? -shift : 0),
                   _mm512_set1_epi32(shift < 0 ? 1 << (-shift - 1) : 0)};
}

INLINE Ints scale_lanes(Ints values, Scaling s) {
  const __m512i half = _mm512_set1_epi64(1 << 30), zero = _mm512_setzero_si512();
  __m512i sums = _mm512_sllv_epi32((__m512i)values, s.left);
  __m512i even = _mm512_add_epi64(_mm512_mul_epi32(sums, s.even), half);
  __m512i odd = _mm512_add_epi64(_mm512_mul_epi32(odd_lanes(sums), s.odd), half);
  __m512i high = _mm512_mask_blend_epi32(0xAAAA, _mm512_srli_epi64(even, 31), _mm512_add_epi64(odd, odd));
  __m512i size = _mm512_srlv_epi32(_mm512_add_epi32(_mm512_abs_epi32(high), s.half), s.right);
  return (Ints)_mm512_mask_sub_epi32(size, _mm512_cmplt_epi32_mask(high, zero), zero, size);
}

INLINE Ints load_lanes(const uint8_t *from, size_t count, uint8_t flip) {
  __m128i bytes = count == LANES ? _mm_loadu_si128((const __m128i *)from)
                                 : _mm_maskz_loadu_epi8((__mmask16)first_bytes(count), from);
  return (Ints)_mm512_cvtepu8_epi32(_mm_xor_si128(bytes, _mm_set1_epi8((char)flip)));
}

INLINE void store_lanes(uint8_t *to, Ints values, size_t count) {
  _mm_mask_storeu_epi8(to, (__mmask16)first_bytes(count), _mm512_cvtepi32_epi8((__m512i)values));
}

INLINE Ints larger_lanes(Ints a, Ints b) { return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE Ints clamp_lanes(Ints values, Ints low, Ints high) {
  return (Ints)_mm512_min_epi32((__m512i)larger_lanes(values, low), (__m512i)high);
}
INLINE Floats to_floats(Ints values) { return (Floats)_mm512_cvtepi32_ps((__m512i)values); }
INLINE Ints truncated(Floats values) { return (Ints)_mm512_cvttps_epi32((__m512)values); }

#include "fast_lanes.h"

/* The table is 128 pairs of bytes, of which one instruction reaches half. */
KERNEL void look_up(const uint8_t *table, const uint8_t *input, uint8_t *output, size_t count) {
  const __m512i parts[] = {LOAD(table), LOAD(table + 64), LOAD(table + 128), LOAD(table + 192)};
  for (size_t k = 0; k < count; k += 32) {
    const __mmask32 used = (__mmask32)first_bytes(count - k);
    const __m256i bytes = _mm256_maskz_loadu_epi8(used, input + k);
    const __m512i places = _mm512_cvtepu8_epi16(bytes), pair = _mm512_srli_epi16(places, 1);
    __m512i pairs =
        _mm512_mask_blend_epi16(_mm256_movepi8_mask(bytes), _mm512_permutex2var_epi16(parts[0], pair, parts[1]),
                                _mm512_permutex2var_epi16(parts[2], pair, parts[3]));
    pairs = _mm512_mask_srli_epi16(pairs, _mm512_test_epi16_mask(places, _mm512_set1_epi16(1)), pairs, 8);
    _mm256_mask_storeu_epi8(output + k, used, _mm512_cvtepi16_epi8(pairs));
  }
}

/* From four sums to their bytes. The nth is of the tile `tile + nth % tiles`. */
KERNEL __attribute__((noinline)) __m512i finish_exactly(const Packed *p, size_t tile, size_t tiles,
                                                        const __m512i *sums) {
  const EpLayer *l = &p->layer;
  uint8_t bytes[4][TILE] = {0};
  for (size_t k = 0; k < 4; k++) {
    const Channels *c = &p->channels[tile + k % tiles];
    const Scaling s = {LOAD(c->multiplier), odd_lanes(LOAD(c->multiplier)), LOAD(c->left), LOAD(c->right),
                       LOAD(c->half)};
    if (ep_rounds_twice(l)) {
      Ints steps = clamp_lanes(scale_lanes((Ints)sums[k], s), all(l->act_min - l->output_zero),
                               all(l->act_max - l->output_zero));
      store_lanes(bytes[k], steps + l->output_zero, TILE);
    } else {
      int32_t each[TILE];
      memcpy(each, &sums[k], sizeof each);
      ep_finish_slowly(p, tile + k % tiles, each, bytes[k]);
    }
  }
  return LOAD(bytes);
}

typedef struct {
  const Packed *packed;
  size_t tile;
  bool estimates, negatives, plain;
  __m512i low, high, flips; /* of the output as int8 */
} Ending;

INLINE Ending ending_of(const Packed *p, size_t tile) {
  const EpLayer *l = &p->layer;
  const int middle = l->is_unsigned ? 128 : 0;
  return (Ending){p,
                  tile,
                  p->estimates,
                  l->act_min < l->output_zero,
                  l->act_min == -128 && l->act_max == 127,
                  _mm512_set1_epi8((char)(l->act_min - middle)),
                  _mm512_set1_epi8((char)(l->act_max - middle)),
                  _mm512_set1_epi8((char)middle)};
}

INLINE __m512i estimate(__m512i sums, const Channels *c, const bool negatives) {
  __m512 offset = _mm512_loadu_ps(c->offset);
  if (negatives) offset = _mm512_mask_loadu_ps(offset, _mm512_movepi32_mask(sums), c->negative_offset);
  return _mm512_cvtps_epi32(_mm512_fmadd_ps(_mm512_cvtepi32_ps(sums), _mm512_loadu_ps(c->scale), offset));
}

INLINE __m512i finish(const Ending *e, const int tiles, const __m512i *sums, const bool negatives) {
  const Channels *channels = &e->packed->channels[e->tile];
  __m512i values[4];
  __mmask16 sure = 0xFFFF;
#pragma GCC unroll 4
  for (int k = 0; k < 4; k++) {
    values[k] = estimate(sums[k], &channels[k % tiles], negatives);
    sure = _mm512_mask_test_epi32_mask(sure, values[k], _mm512_set1_epi32(SURE_BITS));
  }
  if (__builtin_expect(!_kortestc_mask16_u8(sure, sure) || !e->estimates, 0))
    return finish_exactly(e->packed, e->tile, tiles, (__m512i[]){sums[0], sums[1], sums[2], sums[3]});
  /* The upper halves of two vectors, in turn; then as bytes; then by vector again. */
  const __m512i uppers = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
  __m512i bytes = _mm512_packs_epi16(_mm512_mask_shuffle_epi8(values[1], 0x3333333333333333, values[0], uppers),
                                     _mm512_mask_shuffle_epi8(values[3], 0x3333333333333333, values[2], uppers));
  bytes = _mm512_shuffle_epi8(bytes, _mm512_set4_epi32(0x0F0D0B09, 0x0E0C0A08, 0x07050301, 0x06040200));
  if (!e->plain) bytes = _mm512_xor_si512(_mm512_min_epi8(_mm512_max_epi8(bytes, e->low), e->high), e->flips);
  return _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), bytes);
}

/* `bytes` holds 4 / tiles pixels. Only `pixels` of them are stored, and `width` bytes of each. */
INLINE void store(uint8_t *to, __m512i bytes, const int tiles, size_t width, size_t pixels, size_t step) {
  const size_t held = 4 / tiles, room = TILE * tiles;
  if (width == room && pixels >= held && (tiles == 4 || step == room)) {
    _mm512_storeu_si512(to, bytes);
  } else if (width == room && pixels >= held && tiles == 2) {
    _mm256_storeu_si256((__m256i *)to, _mm512_castsi512_si256(bytes));
    _mm256_storeu_si256((__m256i *)(to + step), _mm512_extracti64x4_epi64(bytes, 1));
  } else if (width == room && tiles == 1) {
    _mm_storeu_si128((__m128i *)to, _mm512_castsi512_si128(bytes));
    if (pixels > 1) _mm_storeu_si128((__m128i *)(to + step), _mm512_extracti32x4_epi32(bytes, 1));
    if (pixels > 2) _mm_storeu_si128((__m128i *)(to + 2 * step), _mm512_extracti32x4_epi32(bytes, 2));
    if (pixels > 3) _mm_storeu_si128((__m128i *)(to + 3 * step), _mm512_extracti32x4_epi32(bytes, 3));
  } else {
#pragma GCC unroll 4
    for (size_t k = 0; k < held; k++)
      if (k < pixels)
        _mm512_mask_storeu_epi8((void *)((uintptr_t)to + k * (step - room)), first_bytes(width) << k * room, bytes);
  }
}

/* With the intrinsic, GCC copies every sum to another register and back. */
#define ADD_PRODUCTS(sums, values, weights) __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(values), "vm"(weights))
#define ADD_WORD_PRODUCTS(sums, values, weights) \
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(values), "vm"(weights))

INLINE void sum_pixels(const Packed *p, size_t tile, const int tiles, const void *const *corners, const int pixels,
                       const bool words, __m512i *results) {
  const uint8_t *step = ep_tile_weights(p, tile);
  const size_t tile_bytes = p->tile_bytes;
  __m512i sums[SUMS], weights[MOST_TILES];
#pragma GCC unroll 24
  for (int k = 0; k < tiles * pixels; k++) sums[k] = LOAD(p->channels[tile + k % tiles].bias);
  size_t run = 0;
  do {
    size_t at = p->offsets[run] * (words ? 2 : 1), end = at + STEP_BYTES * p->steps;
    do {
#pragma GCC unroll 4
      for (int t = 0; t < tiles; t++) weights[t] = LOAD(step + t * tile_bytes);
      step += STEP_BYTES * TILE;
#pragma GCC unroll 8
      for (int k = 0; k < pixels; k++) {
        int32_t four;
        memcpy(&four, (const uint8_t *)corners[k] + at, sizeof four);
        __m512i values = _mm512_set1_epi32(four);
#pragma GCC unroll 4
        for (int t = 0; t < tiles; t++) {
          if (words)
            ADD_WORD_PRODUCTS(sums[k * tiles + t], values, weights[t]);
          else
            ADD_PRODUCTS(sums[k * tiles + t], values, weights[t]);
        }
      }
    } while ((at += STEP_BYTES) < end);
  } while (++run < p->runs);
#pragma GCC unroll 24
  for (int k = 0; k < tiles * pixels; k++) results[k] = sums[k];
}

INLINE size_t convolve_tiles(const Packed *p, size_t tile, const int tiles, const void *const *corners, size_t count,
                             uint8_t *output, const bool words) {
  const size_t step = p->layer.out_c, rest = step - tile * TILE,
               width = rest < (size_t)TILE * tiles ? rest : (size_t)TILE * tiles;
  const size_t group = tiles == MOST_TILES ? TILE_PIXELS : 8, held = 4 / tiles;
  const Ending ending = ending_of(p, tile);
  __m512i sums[SUMS];
  for (size_t done = 0; done < count; done += group) {
    const size_t pixels = count - done < group ? count - done : group;
    if (pixels > 2) {
      sum_pixels(p, tile, tiles, corners + done, group, words, sums);
    } else {
      memset(sums, 0, 4 * sizeof *sums);
      for (size_t k = 0; k < pixels; k++) sum_pixels(p, tile, tiles, corners + done + k, 1, words, sums + k * tiles);
    }
    for (size_t k = 0; k < pixels; k += held) {
      const __m512i *four = sums + k * tiles;
      __m512i bytes = ending.negatives ? finish(&ending, tiles, four, true) : finish(&ending, tiles, four, false);
      store(output + (done + k) * step, bytes, tiles, width, pixels - k, step);
    }
  }
  return tiles;
}

INLINE size_t convolve_widest(const Packed *p, size_t tile, size_t end, const void *const *corners, size_t count,
                              uint8_t *output, const bool words) {
  if (end - tile >= MOST_TILES) return convolve_tiles(p, tile, MOST_TILES, corners, count, output, words);
  if (end - tile >= 2) return convolve_tiles(p, tile, 2, corners, count, output, words);
  return convolve_tiles(p, tile, 1, corners, count, output, words);
}

KERNEL size_t convolve(const Packed *p, size_t tile, size_t end, const void *const *corners, size_t count,
                       uint8_t *output) {
  if (p->kernels->value_bytes == 2) return convolve_widest(p, tile, end, corners, count, output, true);
  return convolve_widest(p, tile, end, corners, count, output, false);
}

/* Each channel's values at three taps, side by side in its lane. */
INLINE __m512i three_taps(const uint8_t *corner, const size_t *offsets) {
  const __m512i own_byte = _mm512_mullo_epi32(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15),
                                              _mm512_set1_epi32(0x01010101));
  __m512i taps[3];
#pragma GCC unroll 3
  for (int k = 0; k < 3; k++) taps[k] = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)(corner + offsets[k])));
  __m512i values =
      _mm512_mask_shuffle_epi8(_mm512_shuffle_epi8(taps[0], own_byte), 0x2222222222222222, taps[1], own_byte);
  return _mm512_mask_shuffle_epi8(values, 0x4444444444444444, taps[2], own_byte);
}

/* The same of two taps of 16 bits. */
INLINE __m512i two_taps(const int16_t *corner, const size_t *offsets) {
  const __m512i first = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(corner + offsets[0])));
  const __m512i second = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(corner + offsets[1])));
  return _mm512_or_si512(first, _mm512_slli_epi32(second, 16));
}

INLINE void depthwise_tile(const Packed *p, size_t tile, const void *const *corners, size_t count, uint8_t *output,
                           const bool words) {
  const __m512i *const weights = ep_tile_weights(p, tile), bias = LOAD(p->channels[tile].bias);
  const size_t step = p->layer.out_c, width = ep_tile_width(p, tile);
  const Ending ending = ending_of(p, tile);
  for (size_t done = 0; done < count; done += 4) {
    __m512i sums[] = {bias, bias, bias, bias};
    for (size_t taps = 0; taps < p->steps; taps++)
#pragma GCC unroll 4
      for (int k = 0; k < 4; k++) {
        if (words)
          ADD_WORD_PRODUCTS(sums[k], two_taps((const int16_t *)corners[done + k] + tile * TILE, p->offsets + 2 * taps),
                            weights[taps]);
        else
          ADD_PRODUCTS(sums[k], three_taps((const uint8_t *)corners[done + k] + tile * TILE, p->offsets + 3 * taps),
                       weights[taps]);
      }
    store(output + done * step, finish(&ending, 1, sums, true), 1, width, count - done, step);
  }
}

KERNEL size_t depthwise(const Packed *p, size_t tile, size_t end, const void *const *corners, size_t count,
                        uint8_t *output) {
  (void)end;
  if (p->kernels->value_bytes == 2)
    depthwise_tile(p, tile, corners, count, output, true);
  else
    depthwise_tile(p, tile, corners, count, output, false);
  return 1;
}

/* A window takes over the columns that it shares with the one before. */
INLINE void slide(const Packed *p, size_t tile, size_t end, const uint8_t *row, uint8_t *output, const int stride,
                  const bool negatives) {
  const size_t rows[] = {0, p->offsets[1], p->offsets[2]}, step = p->layer.out_c, count = p->layer.out_w;
  for (Ending ending = ending_of(p, tile); ending.tile < end; ending.tile++) {
    const __m512i *const packed = ep_tile_weights(p, ending.tile), bias = LOAD(p->channels[ending.tile].bias);
    const __m512i weights[] = {packed[0], packed[1], packed[2]};
    const size_t width = ep_tile_width(p, ending.tile);
    const uint8_t *next = row + ending.tile * TILE;
    __m512i columns[3] = {bias, bias, bias};
#pragma GCC unroll 2
    for (int k = stride; k < 3; k++, next += step) columns[k] = three_taps(next, rows);
    for (size_t done = 0; done < count; done += 4) {
      __m512i sums[] = {bias, bias, bias, bias};
#pragma GCC unroll 4
      for (int k = 0; k < 4; k++) {
#pragma GCC unroll 2
        for (int moved = 0; moved < stride; moved++, next += step)
          columns[0] = columns[1], columns[1] = columns[2], columns[2] = three_taps(next, rows);
#pragma GCC unroll 3
        for (int x = 0; x < 3; x++) ADD_PRODUCTS(sums[k], columns[x], weights[x]);
      }
      store(output + done * step + ending.tile * TILE, finish(&ending, 1, sums, negatives), 1, width, count - done,
            step);
    }
  }
}

KERNEL void depthwise_row(const Packed *p, size_t tile, size_t end, const uint8_t *row, uint8_t *output) {
  if (p->layer.stride_w == 2)
    slide(p, tile, end, row, output, 2, true);
  else if (p->layer.act_min < p->layer.output_zero)
    slide(p, tile, end, row, output, 1, true);
  else
    slide(p, tile, end, row, output, 1, false);
}

static const Kernels ep_vnni_word_kernels = {
    .value_bytes = 2,
    .lane = lane,
    .weight_place = word_place,
    .copy = widen,
    .convolve = convolve,
    .depthwise = depthwise,
};

const Kernels ep_vnni_kernels = {
    .name = "AVX-512 VNNI",
    .value_bytes = 1,
    .wider = &ep_vnni_word_kernels,
    .lane = lane,
    .weight_place = weight_place,
    .copy = copy_unsigned,
    .convolve = convolve,
    .depthwise = depthwise,
    .depthwise_row = depthwise_row,
    UNWEIGHTED_KERNELS,
};
#endif
