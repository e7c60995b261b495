/* The back-end interface of edgeproof's delegate. To run layers on your own accelerator or model, build a shared
 * library that exports edgeproof_backend().
 *
 * A back end that is built against this header goes on working. Structures only ever grow at the end, which raises the
 * version; a back end gets no rounding, and is asked for no function, that its own version lacks. It gets the three
 * weighted kinds, and of the others only those that it names in `kinds`. */
#ifndef EDGEPROOF_BACKEND_H
#define EDGEPROOF_BACKEND_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define EP_BACKEND_VERSION 2
/* The size of every `error` buffer. Write the cause there, as text, before you report a failure. */
#define EP_ERROR_SIZE 512

enum { EP_CONV, EP_DEPTHWISE, EP_FULLY_CONNECTED };
/* Since version 2. Each is named after TFLite's operator. */
enum {
  EP_ADD = 3,
  EP_MUL,
  EP_MEAN,
  EP_AVERAGE_POOL,
  EP_MAX_POOL,
  EP_PAD,
  EP_CONCATENATION,
  EP_RESHAPE, /* SQUEEZE too */
  EP_SOFTMAX,
  /* From here on: out = table[the input's byte]. */
  EP_QUANTIZE,
  EP_LOGISTIC,
  EP_TANH,
  EP_HARD_SWISH,
  EP_LEAKY_RELU,
  EP_RELU,
  EP_RELU6,
  EP_RELU_N1_TO_1,
};
#define EP_KIND(kind) ((uint64_t)1 << (kind))
enum { EP_AS_OUTPUT, EP_INT8, EP_UINT8, EP_FLOAT32 };
enum { EP_ROUND_REFERENCE, EP_ROUND_DOUBLE, EP_ROUND_SINGLE, EP_ROUND_FLOAT, EP_ROUND_TRUNCATE16 };

/* One layer. Activations are [batch][h][w][c]. A fully connected layer is a 1x1 convolution of 1x1 images.
 *
 *   sum = bias[c] + the sum of (filter - filter_zero) * (input - input_zero), over the taps inside the image
 *   out = clamp(round(sum * scale[c]) + output_zero, act_min, act_max)
 *
 * The other kinds have no filter or bias, and one multiplier, shift and scale. They always round as the reference
 * does. reference.c says what each computes.
 */
typedef struct {
  int32_t number;   /* among the delegated layers, from 0: the weighted ones, and then the others */
  int32_t op_index; /* among the model's operators */
  int32_t kind;
  int32_t is_unsigned; /* input, filter and output are uint8; else int8 */
  int32_t rounding;    /* what the user asked for, and what lockstep holds you to */
  int32_t batch, in_h, in_w, in_c, out_h, out_w, out_c;
  int32_t kernel_h, kernel_w, stride_h, stride_w, dilation_h, dilation_w, pad_top, pad_left;
  int32_t depth_multiplier; /* depthwise: output channel c reads input channel c / depth_multiplier */
  int32_t input_zero, filter_zero, output_zero, act_min, act_max;
  const void *filter; /* [out_c][kernel_h][kernel_w][in_c]; depthwise: [kernel_h][kernel_w][out_c] */
  /* One entry for each output channel. scale is about multiplier * 2^(shift - 31). */
  const int32_t *bias, *multiplier, *shift;
  const double *scale;

  /* Since version 2, for the kinds without weights. `batch` is the output's, and in_h to in_c are the first input's. */
  int32_t input_count;
  int32_t input_type; /* only QUANTIZE changes the type; `is_unsigned` is then about its output */
  int32_t axis;       /* CONCATENATION: from 0 to 3 */
  int32_t pad_front;  /* PAD: the channels before the input's. It fills with output_zero. */
  /* For each input: its four sizes, of which ADD and MUL repeat those that are 1; and its zero point. */
  const int32_t *input_shapes, *input_zeros;
  /* ADD: what brings each input, less its zero point and times 2^20, to their common scale. */
  const int32_t *input_multipliers, *input_shifts;
  /* 256 entries, or NULL. CONCATENATION has that many for each input, if it rescales any. SOFTMAX has the exponential
   * of each distance from a row's largest value, with 31 bits of fraction. */
  const int32_t *table;
} EpLayer;

/* Only `run` is required. Functions that return int give 0 for success. Calls never overlap. */
typedef struct {
  int32_t version;     /* EP_BACKEND_VERSION */
  int32_t is_hardware; /* if 0, its times are labelled as those of software */
  const char *name;
  /* Once, with the options that are not the delegate's. `*self` is handed to all other calls. */
  int (*open)(void **self, const char *const *keys, const char *const *values, size_t count, char *error);
  /* Nonzero leaves the layer to the runtime. Its sizes are those that the file states. */
  int (*declines)(void *self, const EpLayer *layer);
  /* Once for a layer, and again after a resize: the place to pack or upload weights. `layer` lasts until `release`. */
  int (*prepare)(void *self, const EpLayer *layer, void **prepared, char *error);
  int (*run)(void *self, const EpLayer *layer, void *prepared, const void *input, void *output, char *error);
  void (*release)(void *self, void *prepared);
  void (*close)(void *self);
  /* Both or neither: device memory for a tensor that only your layers write and read, which `run` is then given. For
   * NULL, and in lockstep, it is kept in the host's memory. */
  void *(*allocate)(void *self, size_t bytes);
  void (*deallocate)(void *self, void *memory);

  /* Since version 2. The further kinds that you take, such as EP_KIND(EP_ADD) | EP_KIND(EP_MEAN). For RESHAPE, `input`
   * and `output` may be the same memory. */
  uint64_t kinds;
  /* In the place of `run` for ADD, MUL and CONCATENATION, and required with them. */
  int (*run_several)(void *self, const EpLayer *layer, void *prepared, const void *const *inputs, void *output,
                     char *error);
  /* With this, a layer whose output is in your memory may merely be queued. It is called after a partition's last
   * layer, and returns when all are done. */
  int (*wait)(void *self, char *error);
  /* If nonzero, and you take PAD: one that a convolution or max pooling can have as its own padding is given to you as
   * that, except in lockstep and in a profile. `declines` still sees the two layers. */
  int32_t folds_padding;
} EpBackend;

__attribute__((visibility("default"))) const EpBackend *edgeproof_backend(void);

#ifdef __cplusplus
}
#endif
#endif
