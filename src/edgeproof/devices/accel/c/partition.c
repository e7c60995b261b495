#include "partition.h"

#include <stdlib.h>
#include <string.h>

#include "operator.h"

enum { ALIGNMENT = 64 };
/* A back end that queues layers may overlap this many, so their tensors share no memory. */
enum { OVERLAPPING_STEPS = 3 };

typedef struct Step {
  Operator op;
  Prepared *prepared; /* NULL for an empty output */
  Shape *shapes;      /* of the inputs that it was fitted to */
  bool fitted;
  struct Step **sources; /* for each input the step that makes it, or NULL for the runtime */
  int readers;
  bool leaves;        /* Its output is the runtime's tensor. */
  bool fused;         /* The next step is applied to its results as they come. */
  struct Step *owner; /* whose memory holds its output */
  /* Of an owner: the steps during which its memory is in use, and its place. */
  int first, last, slot;
  size_t bytes;
} Step;

/* Memory that tensors use in turn. A back end's own is one allocation each, since it may be a handle. */
typedef struct {
  size_t bytes;
  void *memory;
  bool on_device;
} Slot;

struct Partition {
  Engine *engine;
  void *arena;
  Slot *slots;
  int slot_count, count;
  bool planned;
  Step steps[];
};

static void free_memory(Partition *p) {
  for (int k = 0; k < p->slot_count; k++)
    if (p->slots[k].on_device) ep_engine_deallocate(p->engine, p->slots[k].memory);
  free(p->arena);
  p->arena = NULL, p->slot_count = 0, p->planned = false;
}

void ep_partition_close(Partition *p) {
  for (Step *step = p->steps; step < p->steps + p->count; step++) {
    ep_engine_release(p->engine, step->prepared);
    ep_free_operator(&step->op);
    free(step->shapes), free(step->sources);
  }
  free_memory(p);
  free(p->slots);
  free(p);
}

/* The operator that makes this tensor for `reader` alone, or NULL. */
static Operator *own_source(Partition *p, const Step *reader, int tensor) {
  Operator *found = NULL;
  for (Step *step = p->steps; step < p->steps + p->count; step++) {
    if (step < reader && step->op.output == tensor && !step->leaves) found = &step->op;
    for (int k = 0; step != reader && k < step->op.layer.input_count; k++)
      if (step->op.inputs[k] == tensor) return NULL;
  }
  return found;
}

/* `remove_dropped` then closes the gap. */
static void drop(Operator *op) { ep_free_operator(op), op->layer.input_count = 0; }

static void remove_dropped(Partition *p) {
  int kept = 0;
  for (int k = 0; k < p->count; k++)
    if (p->steps[k].op.layer.input_count) p->steps[kept++] = p->steps[k];
  p->count = kept;
}

/* PyTorch pads otherwise than TFLite does, so its models have a PAD before each window with a stride. */
static void fold_padding(Partition *p) {
  for (Step *step = p->steps; step < p->steps + p->count; step++) {
    Operator *source = own_source(p, step, step->op.inputs[0]);
    if (source && source->layer.kind == EP_PAD && ep_fold_padding(&step->op, source)) drop(source);
  }
  remove_dropped(p);
}

/* Tables, ADDs and MULs that all start from one tensor, as in x * LOGISTIC(x), are a function of its byte. */
static void fold_tables(Partition *p) {
  for (Step *step = p->steps; step < p->steps + p->count; step++) {
    const EpLayer *l = &step->op.layer;
    if (!ep_is_table(l) && l->kind != EP_ADD && l->kind != EP_MUL) continue;
    Operator *tables[2];
    int starts[2];
    for (int k = 0; k < 2; k++) {
      const int tensor = step->op.inputs[k % l->input_count];
      Operator *source = own_source(p, step, tensor);
      tables[k] = source && ep_is_table(&source->layer) ? source : NULL;
      starts[k] = tables[k] ? tables[k]->inputs[0] : tensor;
    }
    if (starts[0] != starts[1]) continue;
    ep_fold_tables(&step->op, (const Operator *[]){tables[0], tables[1]}, starts[0]);
    for (int k = 0; k < 2; k++)
      if (tables[k]) drop(tables[k]);
  }
  remove_dropped(p);
}

static bool link_step(Partition *p, Step *step) {
  const int count = step->op.layer.input_count;
  step->shapes = calloc(count, sizeof *step->shapes), step->sources = calloc(count, sizeof *step->sources);
  if (!step->shapes || !step->sources) return false;
  for (Step *earlier = p->steps; earlier < step; earlier++)
    for (int k = 0; k < count; k++)
      if (earlier->op.output == step->op.inputs[k]) step->sources[k] = earlier, earlier->readers++;
  return true;
}

Partition *ep_partition_open(TflContext *context, const TflPartition *given, Engine *engine, const int *numbers) {
  Partition *p = calloc(1, sizeof *p + given->nodes->size * sizeof(Step));
  if (!p) return NULL;
  p->engine = engine, p->count = given->nodes->size;
  bool whole = (p->slots = calloc(p->count, sizeof *p->slots)) != NULL;
  for (int k = 0; whole && k < p->count; k++) {
    Step *step = &p->steps[k];
    whole = ep_read_operator(context, given->nodes->data[k], ep_engine_rounding(engine), &step->op);
    step->op.layer.number = numbers[given->nodes->data[k]];
    for (int n = 0; n < given->outputs->size; n++) step->leaves |= given->outputs->data[n] == step->op.output;
  }
  if (whole && ep_engine_folds_padding(engine)) fold_padding(p);
  if (whole && ep_engine_merges(engine)) fold_tables(p);
  for (int k = 0; whole && k < p->count; k++) whole = link_step(p, &p->steps[k]);
  if (!whole) ep_partition_close(p);
  return whole ? p : NULL;
}

static bool reads(const Step *step, const Step *source) {
  for (int k = 0; k < step->op.layer.input_count; k++)
    if (step->sources[k] == source) return true;
  return false;
}

/* A fused step writes where the next one does, and a RESHAPE leaves its input where it is. */
static void find_owners(Partition *p) {
  for (Step *step = p->steps; step < p->steps + p->count; step++) {
    step->fused = step + 1 < p->steps + p->count && !step->leaves && step->readers == 1 && reads(step + 1, step) &&
                  ep_engine_fuses(p->engine, step->prepared, step[1].prepared);
    const Step *source = step->sources[0];
    bool in_place = step->op.layer.kind == EP_RESHAPE && source && !step->leaves && !ep_engine_checks(p->engine);
    step->owner = step->fused ? step + 1 : in_place ? source->owner : step;
    step->first = p->count, step->last = step->slot = -1;
    step->bytes = (ep_output_size(&step->op.layer) / ALIGNMENT + 1) * ALIGNMENT;
  }
  const EpBackend *backend = ep_engine_backend(p->engine);
  const int lingering = backend && backend->wait ? OVERLAPPING_STEPS - 1 : 0;
  for (int k = 0; k < p->count; k++) {
    Step *step = &p->steps[k], *owner = step->owner;
    owner->first = k < owner->first ? k : owner->first, owner->last = k + lingering;
    for (int input = 0; input < step->op.layer.input_count; input++)
      if (step->sources[input]) step->sources[input]->owner->last = k + lingering;
  }
}

static bool is_vacant(const Partition *p, int slot, const Step *wanted) {
  for (const Step *other = p->steps; other < p->steps + p->count; other++)
    if (other->slot == slot && other->first <= wanted->last && wanted->first <= other->last) return false;
  return true;
}

/* The largest tensors first, each into the first slot that is vacant while it lives. */
static void assign_slots(Partition *p) {
  for (;;) {
    Step *next = NULL;
    for (Step *step = p->steps; step < p->steps + p->count; step++)
      if (step->owner == step && !step->leaves && step->slot < 0 && (!next || step->bytes > next->bytes)) next = step;
    if (!next) return;
    int slot = 0;
    while (!is_vacant(p, slot, next)) slot++;
    if (slot == p->slot_count) p->slots[p->slot_count++] = (Slot){.bytes = next->bytes};
    next->slot = slot;
  }
}

static bool plan_memory(Partition *p) {
  find_owners(p);
  assign_slots(p);
  size_t total = ALIGNMENT;
  for (Slot *slot = p->slots; slot < p->slots + p->slot_count; slot++) {
    slot->on_device = (slot->memory = ep_engine_allocate(p->engine, slot->bytes)) != NULL;
    total += slot->on_device ? 0 : slot->bytes;
  }
  uint8_t *next = p->arena = aligned_alloc(ALIGNMENT, total);
  for (Slot *slot = p->slots; next && slot < p->slots + p->slot_count; slot++)
    if (!slot->on_device) slot->memory = next, next += slot->bytes;
  return p->planned = p->arena != NULL;
}

static int fit_step(Partition *p, Step *step, TflContext *context, char *error) {
  EpLayer *layer = &step->op.layer;
  for (int k = 0; k < layer->input_count; k++) {
    Shape now =
        step->sources[k] ? step->sources[k]->op.output_shape : ep_shape_of(&context->tensors[step->op.inputs[k]]);
    step->fitted &= !memcmp(&now, &step->shapes[k], sizeof now);
    step->shapes[k] = now;
  }
  /* After an operator whose size depends on the data, the runtime prepares us for every inference. */
  if (step->fitted) return 0;
  free_memory(p);
  ep_engine_release(p->engine, step->prepared), step->prepared = NULL;
  const char *problem = ep_fit_operator(&step->op, step->shapes);
  if (problem) return ep_fail(error, "Operator %d (%s): %s.", layer->op_index, ep_kind_name(layer), problem);
  if (ep_output_size(layer) &&
      !(step->prepared = ep_engine_prepare(p->engine, layer, context->recommended_num_threads, error)))
    return 1;
  step->fitted = true;
  return 0;
}

static int resize_output(const Step *step, TflContext *context, char *error) {
  const Shape *shape = &step->op.output_shape;
  TflInts *sizes = malloc(sizeof *sizes + shape->rank * sizeof(int)); /* The runtime frees it. */
  if (!sizes) return ep_fail(error, "Out of memory.");
  sizes->size = shape->rank;
  memcpy(sizes->data, shape->sizes, shape->rank * sizeof(int));
  return context->resize_tensor(context, &context->tensors[step->op.output], sizes) != TFL_OK &&
         ep_fail(error, "The output of operator %d cannot be resized.", step->op.layer.op_index);
}

int ep_partition_prepare(Partition *p, TflContext *context, char *error) {
  for (Step *step = p->steps; step < p->steps + p->count; step++)
    if (fit_step(p, step, context, error) || (step->leaves && resize_output(step, context, error))) return 1;
  return !p->planned && !plan_memory(p) && ep_fail(error, "Out of memory.");
}

static void *output_of(const Partition *p, const Step *step, TflContext *context) {
  const Step *owner = step->owner;
  return owner->leaves ? context->tensors[owner->op.output].data : p->slots[owner->slot].memory;
}

static bool find_inputs(const Partition *p, const Step *step, TflContext *context, const void **inputs) {
  for (int k = 0; k < step->op.layer.input_count; k++) {
    const TflTensor *given = &context->tensors[step->op.inputs[k]];
    const size_t bytes = ep_input_bytes(&step->op.layer, k);
    inputs[k] = step->sources[k] ? output_of(p, step->sources[k], context) : given->data;
    if (bytes && (!inputs[k] || (!step->sources[k] && given->bytes < bytes))) return false;
  }
  return true;
}

int ep_partition_run(Partition *p, TflContext *context, char *error) {
  const char *unallocated = "A tensor lacks its memory. Allocate the tensors again after a resize.";
  const void *inputs[MOST_INPUTS], *next_inputs[2];
  if (!p->planned) return ep_fail(error, "%s", unallocated);
  for (const Step *step = p->steps; step < p->steps + p->count; step += 1 + step->fused) {
    if (!step->prepared) continue;
    void *output = output_of(p, step, context);
    if (!output || !find_inputs(p, step, context, inputs) ||
        (step->fused && !find_inputs(p, step + 1, context, next_inputs)))
      return ep_fail(error, "%s", unallocated);
    if (step->fused)
      ep_engine_run_fused(p->engine, step->prepared, inputs[0], step[1].prepared, next_inputs, output);
    else if (ep_engine_run(p->engine, step->prepared, inputs, output, error))
      return 1;
  }
  return ep_engine_wait(p->engine, error);
}
