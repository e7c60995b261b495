/* A small layer through the fast kernels, against a compiler or a CPU that gets them wrong. */
#include <string.h>

#include "fast.h"

bool ep_kernels_are_sound(const Kernels *kernels) {
  enum { SIDE = 3, CHANNELS = 19, VALUES = SIDE * SIDE * CHANNELS };
  uint8_t data[VALUES * CHANNELS], expected[VALUES], found[VALUES];
  int32_t bias[CHANNELS], multiplier[CHANNELS], shift[CHANNELS];
  for (size_t k = 0; k < sizeof data; k++) data[k] = (uint8_t)(k * k * 31 + k / 7);
  for (int k = 0; k < CHANNELS; k++)
    bias[k] = 99 * k - 900, multiplier[k] = (1 << 30) + k * 55555555, shift[k] = -8 - k % 3;
  Pool *pool = ep_pool_open(1);
  bool sound = pool != NULL;
  for (int k = 0; sound && k < 4; k++) { /* A filter's zero point sends a layer to the wider kernels. */
    EpLayer layer = {.kind = k % 2 ? EP_DEPTHWISE : EP_CONV,
                     .filter_zero = k / 2,
                     .batch = 1,
                     .input_zero = -5,
                     .act_min = -128,
                     .act_max = 127};
    layer.in_h = layer.in_w = layer.out_h = layer.out_w = layer.kernel_h = layer.kernel_w = SIDE;
    layer.in_c = layer.out_c = CHANNELS;
    layer.stride_h = layer.stride_w = layer.dilation_h = layer.dilation_w = layer.depth_multiplier = 1;
    layer.pad_top = layer.pad_left = 1;
    layer.filter = data, layer.bias = bias, layer.multiplier = multiplier, layer.shift = shift;
    Packed *packed = ep_pack(kernels, &layer);
    if ((sound = packed && ep_pool_reserve(pool, packed->scratch_bytes))) {
      ep_reference(&layer, (const void *[]){data}, expected);
      ep_run_fast(packed, pool, data, found, NULL, NULL);
      sound = !memcmp(expected, found, VALUES);
    }
    ep_unpack(packed);
  }
  if (pool) ep_pool_close(pool);
  return sound;
}
