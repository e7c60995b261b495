/* The fast path. A band of input rows is widened to 16 bits, less its zero point and with zeros around it, so that
 * int8 and uint8, padding and dilation all look the same to the kernels. They make 16 channels at a time. */
#ifndef EDGEPROOF_FAST_H
#define EDGEPROOF_FAST_H

#include "layer.h"
#include "pool.h"

enum { TILE = 16, TILE_PIXELS = 6 };

/* What 16 output channels need beside their weights, each array in the order of the kernels' lanes. */
typedef struct {
  _Alignas(32) int32_t bias[TILE];
  int32_t multiplier[TILE], left[TILE], right[TILE], half[TILE];
} Channels;

typedef struct Kernels Kernels;

typedef struct {
  const Kernels *kernels;
  const EpLayer *given;
  EpLayer layer; /* a pointwise layer is one long column here */
  /* A window is `runs` stretches of the band, at these offsets from its corner. Values and weights go in pairs:
   * a convolution's run has `pairs` of them; a depthwise run is one tap, and two taps make a pair. */
  size_t *offsets, runs, pairs;
  size_t band_w, band_c, band_rows, scratch_bytes;
  size_t tiles, tile_weights;
  int16_t *weights;
  Channels *channels;
} Packed;

struct Kernels {
  const char *name;
  /* Where a tile keeps a channel: among 16 sums, and as the first or second of a pair among 32 weights. */
  int (*lane)(int channel);
  int (*weight_place)(int channel, int second);
  void (*widen)(int16_t *to, const uint8_t *from, size_t count, const EpLayer *layer);
  /* One tile of `count` consecutive output pixels, whose windows have these corners. */
  void (*convolve)(const Packed *, size_t tile, const int16_t *const *corners, size_t count, uint8_t *output);
  void (*depthwise)(const Packed *, size_t tile, const int16_t *const *corners, size_t count, uint8_t *output);
};

/* NULL where this CPU has none. */
const Kernels *ep_kernels(void);
bool ep_kernels_are_sound(const Kernels *kernels);
/* NULL where a band would be absurdly large, or memory runs out. */
Packed *ep_pack(const Kernels *kernels, const EpLayer *layer);
void ep_unpack(Packed *packed);
void ep_run_fast(const Packed *packed, Pool *pool, const void *input, void *output);
/* For the roundings that the kernels lack. `sums` are in the order of the lanes. */
void ep_finish_slowly(const Packed *packed, size_t tile, const int32_t *sums, uint8_t *output);

static inline size_t ep_tile_width(const Packed *packed, size_t tile) {
  size_t rest = packed->layer.out_c - tile * TILE;
  return rest < TILE ? rest : TILE;
}

#endif
