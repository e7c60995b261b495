/* One job for many layers. pieces.c cuts each layer, and chain.c puts the pieces in order. */
#ifndef EDGEPROOF_CHAIN_H
#define EDGEPROOF_CHAIN_H

#include "program.h"

/* A tile whose addresses count from its own tensors. A slice is the weights that are loaded together. */
typedef struct {
  Link link;
  int64_t group, slice, area;
} Piece;

typedef struct {
  Program program;
  Piece *pieces; /* as many as the program has tiles; free() ends them */
  int64_t slice_groups;
} Cut;

/* Gives the reason why the layer cannot be cut, or NULL. With `any_will_do`, it makes no pieces. */
const char *cut_layer(Cut *cut, bool any_will_do);

/* A layer of a job. Addresses count from the start of the shared memory. */
typedef struct {
  const Cut *cut;
  uint64_t weights, inputs[2], output;
} Placed;

typedef struct {
  Link *links;
  int32_t *layers; /* the one that each link is for */
  int64_t count, cycles;
} Chain;

/* Each link's `weights` counts from the start of the shared memory too. False if memory runs out. */
bool link_layers(const Placed *layers, int count, Capacity capacity, Chain *chain);
void free_chain(Chain *chain);

#endif
