/* What all parts know about a layer. */
#ifndef EDGEPROOF_LAYER_H
#define EDGEPROOF_LAYER_H

#include <stdbool.h>

#include "edgeproof_backend.h"

#ifdef __cplusplus
extern "C" {
#endif

#define EP_EXPORT __attribute__((visibility("default")))

static inline size_t ep_input_size(const EpLayer *l) { return (size_t)l->batch * l->in_h * l->in_w * l->in_c; }
static inline size_t ep_output_size(const EpLayer *l) { return (size_t)l->batch * l->out_h * l->out_w * l->out_c; }

enum { KIND_COUNT = EP_RELU_N1_TO_1 + 1, MOST_INPUTS = 256, ADD_HEADROOM = 20 };

static inline bool ep_is_weighted(int32_t kind) { return kind <= EP_FULLY_CONNECTED; }
static inline bool ep_has_several_inputs(int32_t kind) {
  return kind == EP_ADD || kind == EP_MUL || kind == EP_CONCATENATION;
}
static inline bool ep_is_table(const EpLayer *l) { return l->kind >= EP_QUANTIZE && l->input_type != EP_FLOAT32; }
static inline int ep_input_count(const EpLayer *l) { return ep_is_weighted(l->kind) ? 1 : l->input_count; }

static inline size_t ep_input_bytes(const EpLayer *l, int input) {
  if (ep_is_weighted(l->kind)) return ep_input_size(l);
  const int32_t *sizes = l->input_shapes + 4 * input;
  return (size_t)sizes[0] * sizes[1] * sizes[2] * sizes[3] * (l->input_type == EP_FLOAT32 ? sizeof(float) : 1);
}

/* Whether ADD or MUL repeats one of its inputs. */
static inline bool ep_broadcasts(const EpLayer *l) {
  return ep_input_bytes(l, 0) != ep_output_size(l) || ep_input_bytes(l, 1) != ep_output_size(l);
}

/* Whether ADD scales this input by exactly a half, as it does the one with the larger scale. */
static inline bool ep_halved_input(const EpLayer *l, int input) {
  return l->input_multipliers[input] == 1 << 30 && !l->input_shifts[input];
}

/* The part of a pooling's window that lies inside the input, along one side. */
typedef struct {
  int64_t first, end;
} Reach;

static inline Reach ep_reach(int64_t at, int64_t stride, int64_t pad, int64_t kernel, int64_t size) {
  int64_t first = at * stride - pad;
  return (Reach){first < 0 ? 0 : first, first + kernel > size ? size : first + kernel};
}

static inline int32_t ep_value(const EpLayer *layer, const void *bytes, size_t place) {
  return layer->is_unsigned ? ((const uint8_t *)bytes)[place] : ((const int8_t *)bytes)[place];
}

static inline bool ep_rounds_twice(const EpLayer *layer) {
  return layer->rounding == EP_ROUND_DOUBLE ||
         (layer->rounding == EP_ROUND_REFERENCE && layer->kind != EP_FULLY_CONNECTED);
}

/* A pointwise layer as one long column of pixels; any other as it is. */
static inline EpLayer ep_flattened(EpLayer l) {
  bool pointwise = l.kernel_h * l.kernel_w == 1 && l.stride_h * l.stride_w == 1 && !l.pad_top && !l.pad_left;
  if (pointwise && l.in_h == l.out_h && l.in_w == l.out_w) {
    l.in_h = l.out_h = l.batch * l.in_h * l.in_w;
    l.batch = l.in_w = l.out_w = 1;
  }
  return l;
}

/* Writes the text and gives 1, so that a function can end with `return ep_fail(...)`. */
int ep_fail(char *error, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *ep_kind_name(const EpLayer *layer);
/* Why the kernels cannot take the layer, or NULL. */
const char *ep_layer_problem(const EpLayer *layer);

int32_t ep_requantize(const EpLayer *layer, int32_t channel, int32_t sum);
EP_EXPORT void ep_requantize_all(const EpLayer *layer, const int32_t *sums, uint8_t *output, size_t count);
EP_EXPORT void ep_reference(const EpLayer *layer, const void *const *inputs, void *output);

#ifdef __cplusplus
}
#endif
#endif
