/* The external delegate, on TFLite's classic interface. It imports no symbol of the runtime. */
#include <stdatomic.h>
#include <stdlib.h>

#include "operator.h"
#include "partition.h"

/* What a dynamic dimension is taken to be when a back end is asked about a layer. */
enum { LARGE_BATCH = 2, LARGE_SIDE = 256 };

typedef struct {
  TflDelegate base;
  Engine *engine;
  /* While a graph is being taken over: each of its operators' number among the layers. */
  int *numbers, layers;
  /* Its owner, and each partition: Python's collector may destroy a delegate before its interpreter. */
  atomic_int holders;
} Delegate;

typedef struct {
  Delegate *delegate;
  Partition *partition;
} Node;

static int report(TflContext *context, const char *text) {
  context->report_error(context, "edgeproof: %s\n", text); /* The runtime adds its own words right behind. */
  return TFL_ERROR;
}

static void let_go(Delegate *delegate) {
  if (--delegate->holders) return;
  ep_engine_close(delegate->engine);
  free(delegate);
}

static void free_node(TflContext *context, void *data) {
  (void)context;
  Node *node = data;
  if (!node) return;
  ep_partition_close(node->partition);
  let_go(node->delegate);
  free(node);
}

static void *init_node(TflContext *context, const char *buffer, size_t length) {
  (void)length;
  const TflPartition *given = (const TflPartition *)buffer;
  Delegate *delegate = given->delegate->data;
  Node *node = malloc(sizeof *node);
  if (!node || !(node->partition = ep_partition_open(context, given, delegate->engine, delegate->numbers)))
    return free(node), NULL;
  node->delegate = delegate, delegate->holders++;
  return node;
}

static int prepare_node(TflContext *context, TflNode *given) {
  const Node *node = given->user_data;
  char error[EP_ERROR_SIZE];
  if (!node) return report(context, "Out of memory.");
  return ep_partition_prepare(node->partition, context, error) ? report(context, error) : TFL_OK;
}

static int invoke_node(TflContext *context, TflNode *given) {
  const Node *node = given->user_data;
  char error[EP_ERROR_SIZE];
  return ep_partition_run(node->partition, context, error) ? report(context, error) : TFL_OK;
}

/* Tensors are an array, so if their structure has grown, all but the first look like nonsense. No pointer is followed
 * until the plain fields have passed. */
static bool layout_is_known(const TflContext *context) {
  for (int follows = 0; follows < 2; follows++) {
    for (size_t k = 0; k < context->tensors_size; k++) {
      const TflTensor *t = &context->tensors[k];
      if ((unsigned)t->type > 63 || (unsigned)t->allocation_type > 15 || (unsigned)t->quantization.type > 7)
        return false;
      if (t->is_variable > 1 || t->data_is_stale > 1 || (!t->delegate && t->buffer_handle != -1)) return false;
      if (!follows || t->type != TFL_INT8 || t->allocation_type != TFL_CONSTANT || t->sparsity || !t->dims) continue;
      size_t count = 1;
      for (int axis = 0; axis < t->dims->size; axis++) count *= (size_t)t->dims->data[axis];
      if (count > t->bytes) return false;
    }
  }
  return true;
}

/* With the sizes in the file, or with large ones for its dynamic dimensions. */
static bool fits(TflContext *context, Operator *op, bool enlarged) {
  Shape shapes[MOST_INPUTS];
  bool ranked = false;
  for (int k = 0; k < op->layer.input_count; k++) {
    const TflTensor *tensor = &context->tensors[op->inputs[k]];
    const TflInts *declared = tensor->dims_signature;
    shapes[k] = ep_shape_of(tensor), ranked |= shapes[k].rank > 0;
    for (int axis = 0; enlarged && declared && declared->size == shapes[k].rank && axis < declared->size; axis++)
      if (declared->data[axis] < 0) shapes[k].sizes[axis] = axis ? LARGE_SIDE : LARGE_BATCH;
  }
  return ranked && !ep_fit_operator(op, shapes) && ep_output_size(&op->layer);
}

static bool takes(TflContext *context, Engine *engine, Operator *op, const bool *ours) {
  /* The sizes in the file may be placeholders, so one that does not fit is no reason to leave a weighted layer. */
  if (ep_is_weighted(op->layer.kind)) return !fits(context, op, false) || !ep_engine_declines(engine, &op->layer);
  if (!ep_engine_knows(engine, op->layer.kind)) return false;
  /* Between the runtime's operators, it would be a trip to the device for nothing. */
  if (op->layer.kind == EP_RESHAPE && ep_engine_backend(engine) && !ours[op->inputs[0]]) return false;
  bool any_fits = false;
  for (int enlarged = 0; enlarged < 2; enlarged++) {
    if (!fits(context, op, enlarged)) continue;
    if (ep_engine_declines(engine, &op->layer)) return false;
    any_fits = true;
  }
  return any_fits;
}

/* The weighted layers are numbered first, so that their numbers do not depend on which other kinds are taken. */
static void choose_nodes(TflContext *context, Delegate *delegate, const TflInts *plan, bool *ours, TflInts *nodes) {
  for (int weighted = 1; weighted >= 0; weighted--) {
    for (int k = 0; k < plan->size; k++) {
      Operator op;
      if (ep_read_operator(context, plan->data[k], ep_engine_rounding(delegate->engine), &op) &&
          ep_is_weighted(op.layer.kind) == weighted) {
        op.layer.number = delegate->layers;
        if ((ours[op.output] = takes(context, delegate->engine, &op, ours)))
          delegate->numbers[nodes->data[nodes->size++] = plan->data[k]] = delegate->layers++;
      }
      ep_free_operator(&op);
    }
  }
}

static int take_over(TflContext *context, TflDelegate *base) {
  Delegate *delegate = base->data;
  TflInts *plan;
  if (!layout_is_known(context))
    return report(
        context,
        "This runtime's tensors are not laid out as the delegate expects. Use LiteRT 2.4, or upgrade edgeproof.");
  if (context->get_execution_plan(context, &plan) != TFL_OK) return TFL_ERROR;
  int highest = 0, status;
  for (int k = 0; k < plan->size; k++) highest = plan->data[k] > highest ? plan->data[k] : highest;
  TflInts *nodes = calloc(1 + plan->size, sizeof(int));
  delegate->numbers = calloc(1 + highest, sizeof(int));
  bool *ours = calloc(1 + context->tensors_size, sizeof *ours); /* the tensors that our layers make */
  if (nodes && delegate->numbers && ours) {
    choose_nodes(context, delegate, plan, ours, nodes);
    TflRegistration kernel = {.init = init_node,
                              .free = free_node,
                              .prepare = prepare_node,
                              .invoke = invoke_node,
                              .custom_name = "edgeproof",
                              .version = 1};
    status = context->replace_nodes(context, kernel, nodes, base);
  } else {
    status = report(context, "Out of memory.");
  }
  free(nodes);
  free(ours);
  free(delegate->numbers);
  delegate->numbers = NULL;
  return status;
}

EP_EXPORT TflDelegate *tflite_plugin_create_delegate(const char *const *keys, const char *const *values, size_t count,
                                                     void (*report_error)(const char *)) {
  char error[EP_ERROR_SIZE] = "";
  Delegate *delegate = calloc(1, sizeof *delegate);
  if (delegate && (delegate->engine = ep_engine_open(keys, values, count, error))) {
    delegate->base = (TflDelegate){.data = delegate, .prepare = take_over, .flags = TFL_ALLOWS_DYNAMIC_TENSORS};
    delegate->holders = 1;
    return &delegate->base;
  }
  if (report_error) report_error(*error ? error : "The back end could not be opened, and gave no reason.");
  free(delegate);
  return NULL;
}

EP_EXPORT void tflite_plugin_destroy_delegate(TflDelegate *base) {
  if (base) let_go((Delegate *)base);
}

EP_EXPORT Engine *ep_delegate_engine(TflDelegate *base) { return ((Delegate *)base)->engine; }
