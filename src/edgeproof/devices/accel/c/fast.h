/* The fast path. A band of input rows is copied with padding around it, so that int8 and uint8, padding and dilation
 * all look the same to the kernels. They make tiles of 16 channels. A band holds either 16-bit values less their zero
 * point, or bytes, whose zero point is taken off the bias instead. */
#ifndef EDGEPROOF_FAST_H
#define EDGEPROOF_FAST_H

#include "layer.h"
#include "pool.h"

enum { TILE = 16, TILE_PIXELS = 6, CHUNK_PIXELS = 16 * TILE_PIXELS, STEP_BYTES = 4, SPARE_PIXELS = 8 };

/* On x86, rounding twice costs more than most layers' sums. So an output is first estimated in float32, as an int8 with
 * 16 bits of fraction: sum * scale + offset. Wherever it is not saturated, that is less than MARGIN units off: 1 each
 * for rounding the sum and the scale, and 1.25 for the offset and the result. The offset includes MARGIN, so the whole
 * part is right if one of SURE_BITS is set. If not, about once in 8,000 values and on overflow, it is worked out with
 * integers. */
enum { MARGIN = 4, SURE_BITS = 0x10000 - 2 * MARGIN };

/* What 16 output channels need beside their weights, each array in the order of the kernels' lanes. */
typedef struct {
  _Alignas(64) int32_t bias[TILE];
  int32_t multiplier[TILE], left[TILE], right[TILE], half[TILE];
  float scale[TILE], offset[TILE], negative_offset[TILE]; /* The last is for a negative sum. */
} Channels;

typedef struct Kernels Kernels;

typedef struct {
  const Kernels *kernels;
  const EpLayer *given;
  EpLayer layer; /* a pointwise layer is one long column here */
  /* A window is `runs` stretches of the band, so many values from its corner. A step is four bytes of each channel's
   * weights. A convolution's run has `steps` of them; a depthwise run is one tap, and all taps together have `steps`.
   */
  size_t *offsets, runs, steps;
  size_t band_w, band_c, band_rows, scratch_bytes;
  size_t tiles, tile_bytes;
  uint8_t *weights;
  Channels *channels;
  bool estimates;
} Packed;

/* From `tile` on, before `end`, for at most CHUNK_PIXELS consecutive output pixels whose windows have these corners.
 * `output` is at that tile. Gives the number of tiles that it made. */
typedef size_t Kernel(const Packed *, size_t tile, size_t end, const void *const *corners, size_t count,
                      uint8_t *output);

typedef struct {
  const uint8_t *bytes;
  bool repeats; /* its first value */
} Operand;

typedef struct {
  const uint8_t *corner;
  size_t rows, columns;
} Window;

struct Kernels {
  const char *name;
  size_t value_bytes; /* of the band's values and the weights */
  bool signed_bytes;
  const Kernels *wider; /* for a layer whose weights, less their zero point, may not fit a byte */
  /* Where a tile keeps a channel among 16 sums, and its nth weight among those of a step. */
  int (*lane)(int channel);
  int (*weight_place)(int channel, int nth);
  void (*copy)(void *band, const uint8_t *from, size_t count, const EpLayer *layer);
  Kernel *convolve, *depthwise;
  /* Optional: one row of a 3x3 layer with a stride of 1 or 2. `output` is at its first tile. */
  void (*depthwise_row)(const Packed *, size_t tile, size_t end, const uint8_t *row, uint8_t *output);
  /* The output of these may be one of their inputs. */
  void (*add)(const EpLayer *, const Operand *inputs, uint8_t *output, size_t count);
  void (*multiply)(const EpLayer *, const Operand *inputs, uint8_t *output, size_t count);
  void (*look_up)(const uint8_t *table, const uint8_t *input, uint8_t *output, size_t count);
  void (*quantize)(const EpLayer *, const float *input, uint8_t *output, size_t count);
  void (*pool)(const EpLayer *, Window window, uint8_t *output);
};

/* Earlier compilers cannot enable the dot-product instructions for one function. */
#if defined(__ARM_FEATURE_DOTPROD) || (defined(__clang__) ? __clang_major__ >= 16 : __GNUC__ >= 8)
#define HAS_DOTPROD 1
#else
#define HAS_DOTPROD 0
#endif

extern const Kernels ep_avx2_kernels, ep_vnni_kernels, ep_neon_kernels, ep_dotprod_kernels;

/* NULL where this CPU has none. */
const Kernels *ep_kernels(void);
const Kernels *ep_kernels_named(const char *name);
bool ep_kernels_are_sound(const Kernels *kernels);
/* NULL where a band would be absurdly large, or memory runs out. */
Packed *ep_pack(const Kernels *kernels, const EpLayer *layer);
void ep_unpack(Packed *packed);

typedef struct Unweighted Unweighted;
/* NULL where the kernels cannot take the layer, or memory runs out. free() ends it. */
Unweighted *ep_prepare_unweighted(const Kernels *kernels, const EpLayer *layer);
void ep_run_unweighted(const Unweighted *unweighted, Pool *pool, const void *const *inputs, void *output);
/* Whether each output value depends only on the inputs at its own place. Such a layer can be run in parts. */
bool ep_is_elementwise(const EpLayer *layer);
void ep_run_elementwise(const Unweighted *, const void *const *inputs, uint8_t *output, size_t first, size_t count);

/* `then`, unless it is NULL, is an elementwise layer that is applied to the results in place. */
void ep_run_fast(const Packed *packed, Pool *pool, const void *input, void *output, const Unweighted *then,
                 const void *const *then_inputs);
/* For the roundings that the kernels lack. `sums` are in the order of the lanes. */
void ep_finish_slowly(const Packed *packed, size_t tile, const int32_t *sums, uint8_t *output);

/* Flipping the top bit makes an int8 a uint8 that is 128 higher. */
static inline uint8_t ep_flip(const EpLayer *layer) { return layer->is_unsigned ? 0 : 128; }

static inline const void *ep_tile_weights(const Packed *packed, size_t tile) {
  return packed->weights + tile * packed->tile_bytes;
}

static inline size_t ep_tile_width(const Packed *packed, size_t tile) {
  size_t rest = packed->layer.out_c - tile * TILE;
  return rest < TILE ? rest : TILE;
}

#endif
