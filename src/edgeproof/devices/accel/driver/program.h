/* A layer's program is made once: how it is cut into tiles, and its packed weights. */
#ifndef EDGEPROOF_PROGRAM_H
#define EDGEPROOF_PROGRAM_H

#include "engine_map.h"
#include "layer.h"

enum { MOST_TILES = 1 << 20 };
#define NO_TILING "the input of a single output pixel exceeds half the input buffer, or it needs over a million tiles"

typedef struct {
  uint32_t macs, input_buffer, weight_buffer;
  bool chains;
} Capacity;

typedef struct {
  EpLayer layer; /* as the engine sees it: a pointwise one is a single column, and a pair is one pixel */
  bool chained;
  int64_t depth, half_input, half_weights;
  /* With a depth multiplier, a depthwise layer runs as a convolution whose other weights are zero. */
  bool depthwise, sliding, shared;
  int64_t pair_step; /* in columns of the input, or 0 */
  int scaled_input;  /* of ADD */
  int64_t divisors;  /* A padded average has a stored group for each number of values up to this. */
  /* A convolution without dilation reads a row of its kernel as one run of bytes, so few channels waste little. */
  int64_t run, chunk, rows_a_step, tap_columns, chunks, steps, groups, stored_groups, group_bytes;
  /* The tiling. */
  int64_t tile_rows, tile_columns, tile_groups, tiles, cycles;
  bool weights_outermost;
} Program;

typedef struct {
  int64_t image, row, column, group;
} Corner;

static inline int64_t divide_up(int64_t value, int64_t step) { return (value + step - 1) / step; }
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

static inline double steps_of(const Program *p) {
  return (double)p->layer.batch * p->layer.out_h * p->layer.out_w * p->groups * p->steps;
}

/* The given layer's channel for one of the program's. */
static inline int64_t own_channel(const Program *p, int64_t channel) {
  return p->pair_step ? channel % (p->layer.out_c / 2) : channel;
}

/* These give the reason why the engine cannot take the layer, or NULL. */
const char *shape_program(Program *program, const EpLayer *layer, Capacity capacity);
const char *choose_tiling(Program *program, bool any_will_do);
const char *rounding_problem(const EpLayer *layer);

int rounding_of(const EpLayer *layer);
int32_t multiplier_of(const EpLayer *layer, int32_t channel);
int32_t shared_multiplier(const Program *program, int64_t group, int32_t *shift);
/* All of a tile but its places in the buffers. False if it does not fit. */
bool describe(const Program *program, Corner at, Tile *tile);
/* Rough costs in cycles. They only rank tilings and orders, and are never reported. */
int64_t input_cost(const Tile *tile);
int64_t work_cost(const Program *program, const Tile *tile);
/* The next smaller size that cuts `whole` evenly, or 0. */
int64_t shrunk(int64_t size, int64_t whole);
/* For an engine without chains. */
void write_tiles(const Program *program, Tile *tiles);
void write_weights(const Program *program, uint8_t *bytes);

#endif
