/* From one of TFLite's operators to a layer. */
#ifndef EDGEPROOF_OPERATOR_H
#define EDGEPROOF_OPERATOR_H

#include "layer.h"
#include "tflite_abi.h"

enum { MOST_AXES = 8 };

typedef struct {
  int rank, sizes[MOST_AXES];
} Shape;

typedef struct {
  EpLayer layer;
  int code;            /* TFLite's */
  int *inputs, output; /* the tensors' indices */
  int padding;
  int margins[4]; /* of a PAD that was folded into it: top, bottom, left, right */
  bool keeps_axes;
  Shape listed; /* RESHAPE's sizes, PAD's pairs, or the axes of MEAN, SQUEEZE and CONCATENATION */
  double ratio; /* of MEAN's two scales */
  Shape output_shape;
  void *tables; /* holds the layer's arrays */
} Operator;

/* All that does not depend on the inputs' sizes. False for an operator that we do not take. */
bool ep_read_operator(TflContext *context, int index, int rounding, Operator *op);
/* The rest. Gives why the inputs do not fit, or NULL. */
const char *ep_fit_operator(Operator *op, const Shape *inputs);
void ep_free_operator(Operator *op);
Shape ep_shape_of(const TflTensor *tensor);
double ep_count_of(Shape shape);
/* Makes a table, ADD or MUL into one table of the tensor `input`. Each of its inputs is the output of that entry of
 * `tables`, or, for NULL, the tensor itself. */
void ep_fold_tables(Operator *op, const Operator *const *tables, int input);
/* Makes the PAD before a convolution or max pooling that layer's own padding. False where that would change it. */
bool ep_fold_padding(Operator *op, const Operator *pad);

/* Between operator.c, which has the weighted kinds, unweighted.c and tables.c. */

typedef struct {
  float scale;
  int32_t zero;
  bool is_unsigned;
} Quantization;

bool ep_read_unweighted(TflContext *context, const TflNode *node, Operator *op);
const char *ep_fit_unweighted(Operator *op, const Shape *inputs);
/* The tensor's scales, if it has one or `channels` along this axis, and all are usable. */
const TflAffine *ep_scales_of(const TflTensor *tensor, int channels, int axis);
bool ep_is_dense_constant(const TflTensor *tensor, int type, double bytes);
/* False for an activation that is no clamp. */
bool ep_set_limits(EpLayer *layer, int activation, float scale);
/* Sets the padding of a convolution or pooling, and the height and width of its `output_shape`. */
void ep_fit_window(Operator *op, Shape input);
/* `parameter` is SOFTMAX's beta or LEAKY_RELU's alpha. False for scales that LiteRT's own kernel refuses. */
bool ep_fill_table(const EpLayer *layer, Quantization in, Quantization out, float parameter, int32_t *table);

#endif
