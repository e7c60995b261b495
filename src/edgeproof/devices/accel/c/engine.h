/* A back end with its options and its lockstep. The delegate runs layers through it, and so does a replay. */
#ifndef EDGEPROOF_ENGINE_H
#define EDGEPROOF_ENGINE_H

#include "layer.h"

typedef struct Engine Engine;
typedef struct Prepared Prepared;
/* Sees each layer after it ran. */
typedef void (*Observer)(const EpLayer *layer, const void *const *inputs, const void *output, int64_t nanoseconds);

/* All give NULL or nonzero for a failure, whose cause is then in `error`. */
EP_EXPORT Engine *ep_engine_open(const char *const *keys, const char *const *values, size_t count, char *error);
EP_EXPORT void ep_engine_close(Engine *engine);
EP_EXPORT bool ep_engine_knows(const Engine *engine, int32_t kind);
EP_EXPORT bool ep_engine_declines(Engine *engine, const EpLayer *layer);
/* `threads` counts only without the option, and only the first time. */
EP_EXPORT Prepared *ep_engine_prepare(Engine *engine, const EpLayer *layer, int threads, char *error);
EP_EXPORT int ep_engine_run(Engine *engine, Prepared *prepared, const void *const *inputs, void *output, char *error);
/* Until the layers that a back end has queued are done. */
int ep_engine_wait(Engine *engine, char *error);
/* Whether layers may be merged: they run on our fast kernels, and nothing looks at each one. */
bool ep_engine_merges(const Engine *engine);
bool ep_engine_folds_padding(const Engine *engine);
/* Whether `second` can be applied to the results of `first` while they are in the cache. Either may be NULL. */
bool ep_engine_fuses(const Engine *engine, const Prepared *first, const Prepared *second);
/* Both write to `output`, which is also the one of `second_inputs` that `first` makes. */
void ep_engine_run_fused(Engine *engine, const Prepared *first, const void *input, const Prepared *second,
                         const void *const *second_inputs, void *output);
bool ep_engine_checks(const Engine *engine);
EP_EXPORT void ep_engine_release(Engine *engine, Prepared *prepared);
/* The back end's own memory for a tensor between two of its layers, or NULL. */
void *ep_engine_allocate(Engine *engine, size_t bytes);
void ep_engine_deallocate(Engine *engine, void *memory);
EP_EXPORT void *ep_engine_self(const Engine *engine);
EP_EXPORT int32_t ep_engine_rounding(const Engine *engine);
EP_EXPORT const EpBackend *ep_engine_backend(const Engine *engine);
EP_EXPORT const char *ep_engine_kernels(const Engine *engine);
/* With check=note, the first difference that lockstep found, or "". */
EP_EXPORT const char *ep_engine_mismatch(const Engine *engine);

#endif
