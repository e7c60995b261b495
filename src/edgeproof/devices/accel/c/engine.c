#include "engine.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "difference.h"
#include "fast.h"

enum { NO_CHECK, CHECK_FAILS, CHECK_NOTES };
enum { MOST_THREADS = 1024 };
/* Every further option of ours starts with this, so that none takes a name from a back end. */
#define RESERVED "edgeproof_"

struct Engine {
  /* Interpreters that share a delegate take turns. */
  pthread_mutex_t lock;
  const EpBackend *backend; /* NULL for our own kernels */
  EpBackend completed;      /* that of an earlier version, with zeros for what it lacks */
  bool weighted_only;
  void *self, *library;
  bool opened;
  const Kernels *kernels;
  Pool *pool;
  int rounding, check, threads;
  Observer observer;
  char mismatch[EP_ERROR_SIZE];
};

struct Prepared {
  const EpLayer *layer;
  Packed *packed;
  Unweighted *unweighted;
  void *theirs;
  bool has_theirs;
  uint8_t *expected;
};

/* The value's place among the choices, or -1. */
static int choose(const char *key, const char *value, const char *choices, char *error) {
  int place = 0;
  for (const char *next = choices; *next; place++) {
    size_t length = strcspn(next, "|");
    if (strlen(value) == length && !strncmp(next, value, length)) return place;
    next += length + (next[length] == '|');
  }
  return -ep_fail(error, "%s cannot be '%s'. Choose from %s.", key, value, choices);
}

static int load_backend(Engine *engine, const char *path, char *error) {
  if (!strcmp(path, "exact")) return 0;
  if (!(engine->library = dlopen(path, RTLD_NOW | RTLD_LOCAL)))
    return ep_fail(error, "The back end cannot be loaded: %s.", dlerror());
  const EpBackend *(*entry)(void) = (const EpBackend *(*)(void))dlsym(engine->library, "edgeproof_backend");
  engine->backend = entry ? entry() : NULL;
  return engine->backend ? 0 : ep_fail(error, "%s gives no edgeproof_backend(). See edgeproof_backend.h.", path);
}

/* 1 for a failure, and -1 for an option that is not ours. */
static int set_option(Engine *engine, const char *key, const char *value, char *error) {
  if (!strcmp(key, "backend")) return load_backend(engine, value, error);
  if (!strcmp(key, "rounding"))
    return (engine->rounding = choose(key, value, "reference|double|single|float|truncate16", error)) < 0;
  if (!strcmp(key, "check")) return (engine->check = choose(key, value, "0|1|note", error)) < 0;
  if (!strcmp(key, "kernels")) {
    int place = choose(key, value, "fast|scalar", error);
    engine->kernels = place ? NULL : ep_kernels();
    return place < 0;
  }
  if (!strcmp(key, RESERVED "kinds")) {
    int place = choose(key, value, "all|weighted", error);
    engine->weighted_only = place == 1;
    return place < 0;
  }
  if (!strcmp(key, RESERVED "instructions"))
    return !(engine->kernels = ep_kernels_named(value)) &&
           ep_fail(error, "%s cannot be '%s' on this CPU. Choose one that it has from avx2, vnni, neon and dotprod.",
                   key, value);
  char *end;
  unsigned long long number = strtoull(value, &end, 10);
  if (!strcmp(key, "threads")) {
    engine->threads = (int)number;
    return *end || number < 1 || number > MOST_THREADS ? ep_fail(error, "threads must be from 1 to %d.", MOST_THREADS)
                                                       : 0;
  }
  if (strncmp(key, RESERVED, strlen(RESERVED))) return -1;
  /* For callers in this process, such as Python through ctypes. */
  if (!strcmp(key, RESERVED "backend_address"))
    engine->backend = (const EpBackend *)(uintptr_t)number;
  else if (!strcmp(key, RESERVED "observer_address"))
    engine->observer = (Observer)(uintptr_t)number;
  else
    return ep_fail(error, "This delegate has no option '%s'. Names that start with " RESERVED " are its own.", key);
  return 0;
}

static int configure(Engine *engine, const char *const *keys, const char *const *values, size_t count,
                     const char **others, char *error) {
  size_t passed = 0;
  for (size_t k = 0; k < count; k++) {
    int outcome = set_option(engine, keys[k], values[k], error);
    if (outcome > 0) return 1;
    if (outcome < 0) others[passed] = keys[k], others[count + passed++] = values[k];
  }
  const EpBackend *backend = engine->backend;
  if (backend && backend->version > EP_BACKEND_VERSION)
    return ep_fail(error, "The back end is of version %d, and this delegate knows up to %d. Upgrade edgeproof.",
                   backend->version, EP_BACKEND_VERSION);
  if (backend && (backend->version < 1 || !backend->run))
    return ep_fail(error, "The back end must set its version to EP_BACKEND_VERSION, and have a run function.");
  if (backend) {
    memcpy(&engine->completed, backend, backend->version < 2 ? offsetof(EpBackend, kinds) : sizeof *backend);
    backend = engine->backend = &engine->completed;
  }
  if (backend && backend->kinds & (EP_KIND(EP_ADD) | EP_KIND(EP_MUL) | EP_KIND(EP_CONCATENATION)) &&
      !backend->run_several)
    return ep_fail(error, "The back end takes ADD, MUL or CONCATENATION, so it needs a run_several function.");
  if (backend && backend->allocate && !backend->deallocate)
    return ep_fail(error, "The back end has an allocate function, so it needs deallocate too.");
  if (passed && !(backend && backend->open))
    return ep_fail(error, "There is no option '%s'. Choose from backend, rounding, check, threads and kernels.",
                   others[0]);
  if (backend && backend->open && backend->open(&engine->self, others, others + count, passed, error)) return 1;
  engine->opened = backend != NULL;
  return 0;
}

Engine *ep_engine_open(const char *const *keys, const char *const *values, size_t count, char *error) {
  Engine *engine = calloc(1, sizeof *engine);
  const char **others = calloc(2 * count + 1, sizeof *others);
  int failed = !engine || !others ? ep_fail(error, "Out of memory.") : 0;
  if (engine) pthread_mutex_init(&engine->lock, NULL), engine->kernels = ep_kernels();
  failed = failed || configure(engine, keys, values, count, others, error);
  if (!failed && engine->kernels && !ep_kernels_are_sound(engine->kernels))
    failed = ep_fail(error, "The %s kernels fail their self-check. Use kernels=scalar, or another compiler.",
                     engine->kernels->name);
  free(others);
  if (failed && engine) ep_engine_close(engine);
  return failed ? NULL : engine;
}

void ep_engine_close(Engine *engine) {
  if (engine->opened && engine->backend->close) engine->backend->close(engine->self);
  if (engine->pool) ep_pool_close(engine->pool);
  if (engine->library) dlclose(engine->library);
  pthread_mutex_destroy(&engine->lock);
  free(engine);
}

bool ep_engine_knows(const Engine *engine, int32_t kind) {
  return ep_is_weighted(kind) ||
         (!engine->weighted_only && (!engine->backend || engine->backend->kinds & EP_KIND(kind)));
}

bool ep_engine_declines(Engine *engine, const EpLayer *layer) {
  pthread_mutex_lock(&engine->lock);
  bool declines = engine->backend && engine->backend->declines && engine->backend->declines(engine->self, layer);
  pthread_mutex_unlock(&engine->lock);
  return declines;
}

static int fail_in(const EpLayer *layer, const char *cause, char *error) {
  return ep_fail(error, "Layer %d (operator %d, %s): %.440s", layer->number, layer->op_index, ep_kind_name(layer),
                 *cause ? cause : "the back end failed, and gave no reason.");
}

static int prepare(Engine *engine, Prepared *prepared, int threads, char *cause) {
  const EpLayer *layer = prepared->layer;
  const EpBackend *backend = engine->backend;
  const char *problem = ep_layer_problem(layer);
  if (problem) return ep_fail(cause, "%s.", problem);
  if (engine->check && !(prepared->expected = malloc(ep_output_size(layer)))) return ep_fail(cause, "out of memory.");
  if (engine->kernels && (!backend || engine->check)) {
    threads = engine->threads ? engine->threads : threads < 1 ? 1 : threads > MOST_THREADS ? MOST_THREADS : threads;
    if (!engine->pool && !(engine->pool = ep_pool_open(threads)))
      return ep_fail(cause, "its threads cannot be started.");
    if (ep_is_weighted(layer->kind))
      prepared->packed = ep_pack(engine->kernels, layer);
    else
      prepared->unweighted = ep_prepare_unweighted(engine->kernels, layer);
    if (prepared->packed && !ep_pool_reserve(engine->pool, prepared->packed->scratch_bytes))
      return ep_fail(cause, "out of memory.");
  }
  if (backend && backend->prepare && backend->prepare(engine->self, layer, &prepared->theirs, cause)) return 1;
  prepared->has_theirs = backend && backend->prepare;
  return 0;
}

Prepared *ep_engine_prepare(Engine *engine, const EpLayer *layer, int threads, char *error) {
  char cause[EP_ERROR_SIZE] = "";
  Prepared *prepared = calloc(1, sizeof *prepared);
  if (!prepared) return fail_in(layer, "out of memory.", error), NULL;
  prepared->layer = layer;
  pthread_mutex_lock(&engine->lock);
  int failed = prepare(engine, prepared, threads, cause);
  pthread_mutex_unlock(&engine->lock);
  if (!failed) return prepared;
  ep_engine_release(engine, prepared);
  return fail_in(layer, cause, error), NULL;
}

void ep_engine_release(Engine *engine, Prepared *prepared) {
  if (!prepared) return;
  pthread_mutex_lock(&engine->lock);
  if (prepared->has_theirs && engine->backend->release) engine->backend->release(engine->self, prepared->theirs);
  pthread_mutex_unlock(&engine->lock);
  ep_unpack(prepared->packed);
  free(prepared->unweighted);
  free(prepared->expected);
  free(prepared);
}

static void run_ours(Engine *engine, const Prepared *prepared, const void *const *inputs, void *output) {
  if (prepared->packed)
    ep_run_fast(prepared->packed, engine->pool, inputs[0], output, NULL, NULL);
  else if (prepared->unweighted)
    ep_run_unweighted(prepared->unweighted, engine->pool, inputs, output);
  else
    ep_reference(prepared->layer, inputs, output);
}

static int run_theirs(Engine *engine, const Prepared *prepared, const void *const *inputs, void *output, char *cause) {
  const EpBackend *backend = engine->backend;
  const EpLayer *layer = prepared->layer;
  int failed = ep_has_several_inputs(layer->kind)
                   ? backend->run_several(engine->self, layer, prepared->theirs, inputs, output, cause)
                   : backend->run(engine->self, layer, prepared->theirs, inputs[0], output, cause);
  /* An observer times each layer on its own. */
  return failed || (engine->observer && backend->wait && backend->wait(engine->self, cause));
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

static int run(Engine *engine, Prepared *prepared, const void *const *inputs, uint8_t *output, char *cause) {
  const EpLayer *layer = prepared->layer;
  if (engine->check) {
    /* Our fast kernels are held to the specification, and any other back end to the fast kernels. */
    if (engine->backend)
      run_ours(engine, prepared, inputs, prepared->expected);
    else
      ep_reference(layer, inputs, prepared->expected);
    for (size_t k = 0, size = ep_output_size(layer); k < size; k++) output[k] = ep_unlike(prepared->expected[k]);
  }
  int64_t started = engine->observer ? now() : 0;
  if (!engine->backend)
    run_ours(engine, prepared, inputs, output);
  else if (run_theirs(engine, prepared, inputs, output, cause))
    return 1;
  if (engine->observer) engine->observer(layer, inputs, output, now() - started);
  if (!engine->check || !ep_describe_difference(layer, prepared->expected, output, cause)) return 0;
  if (engine->check == CHECK_FAILS) return 1;
  if (!*engine->mismatch) {
    fail_in(layer, cause, engine->mismatch);
    /* Wrong values can abort a later operator, such as the reference softmax. These are then the last words. */
    fprintf(stderr, "Layer %d (operator %d, %s) had differed from the reference. `edgeproof accel replay` says how.\n",
            layer->number, layer->op_index, ep_kind_name(layer));
  }
  return 0;
}

int ep_engine_run(Engine *engine, Prepared *prepared, const void *const *inputs, void *output, char *error) {
  char cause[EP_ERROR_SIZE];
  cause[0] = 0;
  pthread_mutex_lock(&engine->lock);
  int failed = run(engine, prepared, inputs, output, cause);
  pthread_mutex_unlock(&engine->lock);
  return failed && fail_in(prepared->layer, cause, error);
}

int ep_engine_wait(Engine *engine, char *error) {
  if (!engine->backend || !engine->backend->wait) return 0;
  char cause[EP_ERROR_SIZE] = "the back end failed, and gave no reason.";
  pthread_mutex_lock(&engine->lock);
  int failed = engine->backend->wait(engine->self, cause);
  pthread_mutex_unlock(&engine->lock);
  return failed && ep_fail(error, "The queued layers: %.440s", cause);
}

bool ep_engine_merges(const Engine *engine) {
  return engine->kernels && !engine->backend && !engine->check && !engine->observer;
}

bool ep_engine_folds_padding(const Engine *engine) {
  return engine->backend ? engine->backend->folds_padding && !engine->check && !engine->observer
                         : ep_engine_merges(engine);
}

bool ep_engine_fuses(const Engine *engine, const Prepared *first, const Prepared *second) {
  return ep_engine_merges(engine) && first && second && first->packed && second->unweighted &&
         ep_is_elementwise(second->layer);
}

void ep_engine_run_fused(Engine *engine, const Prepared *first, const void *input, const Prepared *second,
                         const void *const *second_inputs, void *output) {
  pthread_mutex_lock(&engine->lock);
  ep_run_fast(first->packed, engine->pool, input, output, second->unweighted, second_inputs);
  pthread_mutex_unlock(&engine->lock);
}

void *ep_engine_allocate(Engine *engine, size_t bytes) {
  if (!engine->backend || !engine->backend->allocate || engine->check) return NULL;
  pthread_mutex_lock(&engine->lock);
  void *memory = engine->backend->allocate(engine->self, bytes);
  pthread_mutex_unlock(&engine->lock);
  return memory;
}

void ep_engine_deallocate(Engine *engine, void *memory) {
  pthread_mutex_lock(&engine->lock);
  engine->backend->deallocate(engine->self, memory);
  pthread_mutex_unlock(&engine->lock);
}

bool ep_engine_checks(const Engine *engine) { return engine->check; }
void *ep_engine_self(const Engine *engine) { return engine->self; }
int32_t ep_engine_rounding(const Engine *engine) { return engine->rounding; }
const EpBackend *ep_engine_backend(const Engine *engine) { return engine->backend; }
const char *ep_engine_kernels(const Engine *engine) { return engine->kernels ? engine->kernels->name : "scalar"; }
const char *ep_engine_mismatch(const Engine *engine) { return engine->mismatch; }
