/* The parts of TFLite's classic delegate interface that we use. Its structures only ever grow at the end. */
#ifndef EDGEPROOF_TFLITE_ABI_H
#define EDGEPROOF_TFLITE_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TFL_OK = 0, TFL_ERROR = 1 };
enum { TFL_FLOAT32 = 1, TFL_INT32 = 2, TFL_UINT8 = 3, TFL_INT8 = 9 };
enum { TFL_CONSTANT = 1, TFL_AFFINE = 1, TFL_SAME = 1, TFL_VALID = 2, TFL_ALLOWS_DYNAMIC_TENSORS = 1 };
enum { TFL_NO_ACTIVATION, TFL_RELU, TFL_RELU_N1_TO_1, TFL_RELU6 };
enum {
  TFL_ADD = 0,
  TFL_AVERAGE_POOL_2D = 1,
  TFL_CONCATENATION = 2,
  TFL_CONV_2D = 3,
  TFL_DEPTHWISE_CONV_2D = 4,
  TFL_FULLY_CONNECTED = 9,
  TFL_LOGISTIC = 14,
  TFL_MAX_POOL_2D = 17,
  TFL_MUL = 18,
  TFL_RELU_OPERATOR = 19,
  TFL_RELU_N1_TO_1_OPERATOR = 20,
  TFL_RELU6_OPERATOR = 21,
  TFL_RESHAPE = 22,
  TFL_SOFTMAX = 25,
  TFL_TANH = 28,
  TFL_PAD = 34,
  TFL_MEAN = 40,
  TFL_SQUEEZE = 43,
  TFL_PADV2 = 60,
  TFL_LEAKY_RELU = 98,
  TFL_QUANTIZE = 114,
  TFL_HARD_SWISH = 117,
};

typedef struct {
  int size;
  int data[];
} TflInts;

typedef struct {
  int size;
  float data[];
} TflFloats;

typedef struct {
  TflFloats *scale;
  TflInts *zero_point;
  int32_t axis;
} TflAffine;

typedef struct {
  int padding, stride_w, stride_h, activation, dilation_w, dilation_h;
} TflConvOptions;

typedef struct {
  int padding, stride_w, stride_h, depth_multiplier, activation, dilation_w, dilation_h;
} TflDepthwiseOptions;

typedef struct {
  int activation, weights_format;
  bool keep_num_dims;
} TflFullyConnectedOptions;

typedef struct {
  int padding, stride_w, stride_h, kernel_w, kernel_h, activation;
} TflPoolOptions;

typedef struct {
  int axis, activation;
} TflConcatenationOptions;

/* RESHAPE's sizes, or SQUEEZE's axes. */
typedef struct {
  int values[8], count;
} TflListOptions;

typedef struct {
  int type;
  void *data;
  TflInts *dims;
  float scale;
  int32_t zero_point;
  int allocation_type;
  size_t bytes;
  const void *allocation;
  const char *name;
  void *delegate;
  int buffer_handle;
  uint8_t data_is_stale, is_variable;
  struct {
    int type;
    void *params;
  } quantization;
  void *sparsity;
  const TflInts *dims_signature;
} TflTensor;

typedef struct {
  TflInts *inputs, *outputs, *intermediates, *temporaries;
  void *user_data, *builtin_data;
  const void *custom_data;
  int custom_data_size;
} TflNode;

typedef struct TflContext TflContext;
typedef struct TflDelegate TflDelegate;

typedef struct {
  void *(*init)(TflContext *, const char *buffer, size_t length);
  void (*free)(TflContext *, void *user_data);
  int (*prepare)(TflContext *, TflNode *);
  int (*invoke)(TflContext *, TflNode *);
  void *profiling_string;
  int32_t builtin_code;
  const char *custom_name;
  int version;
  void *external, *async_kernel;
  uint64_t inplace_operator;
  /* It is passed by value, so a later runtime must find zeros for what it has added. */
  void *room_to_grow[8];
} TflRegistration;

struct TflContext {
  size_t tensors_size;
  int (*get_execution_plan)(TflContext *, TflInts **plan);
  TflTensor *tensors;
  void *impl;
  int (*resize_tensor)(TflContext *, TflTensor *, TflInts *new_size);
  void (*report_error)(TflContext *, const char *format, ...);
  int (*add_tensors)(TflContext *, int count, int *first_index);
  int (*get_node)(TflContext *, int index, TflNode **, TflRegistration **);
  int (*replace_nodes)(TflContext *, TflRegistration, const TflInts *nodes, TflDelegate *);
  int recommended_num_threads;
};

struct TflDelegate {
  void *data;
  int (*prepare)(TflContext *, TflDelegate *);
  void *copy_from_buffer_handle, *copy_to_buffer_handle, *free_buffer_handle;
  int64_t flags;
  void *opaque_builder, *room_to_grow[8];
};

typedef struct {
  TflDelegate *delegate;
  TflInts *nodes, *inputs, *outputs;
} TflPartition;

#endif
