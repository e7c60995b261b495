/* The engine's registers and descriptors, version 1. rtl/engine_map.svh is the other side. */
#ifndef EDGEPROOF_ENGINE_MAP_H
#define EDGEPROOF_ENGINE_MAP_H

#include <stdint.h>

enum { ENGINE_ID = 0x45504531, ENGINE_VERSION = 1 };
/* FEATURES counts only if its upper half is the mark, since an earlier design may answer anything there. */
enum { FEATURES_MARK = 0x4550, FEATURE_CHAINS = 1 };

/* In 32-bit words. No bit clears itself: jobs are told apart by their numbers. */
enum {
  R_ID,
  R_VERSION,
  R_MACS,
  R_INPUT_BUFFER, /* bytes, of both halves */
  R_WEIGHT_BUFFER,
  R_FEATURES,
  /* Written by the host. Addresses are multiples of 16. */
  R_LOG = 7, /* where a chain's log goes */
  R_PROGRAM, /* the address of the first descriptor */
  R_TILES,   /* their number; with CHAIN_BIT set, they are links */
  R_INPUT,
  R_OUTPUT,
  R_HIGH,       /* bits 39-32 of all addresses */
  R_IRQ_ENABLE, /* irq is high while this is 1 and ACKNOWLEDGED is not DONE */
  R_ACKNOWLEDGED,
  R_ABORTED,   /* ends the job of this number */
  R_SUBMITTED, /* a number other than DONE starts a job */
  /* About the last job. */
  R_CYCLES = 24,
  R_COMPUTING,  /* cycles in which the multipliers got operands */
  R_LOAD_WAIT,  /* ... in which they waited for a tile */
  R_STORE_WAIT, /* ... or for results to be written */
  R_BEATS_READ,
  R_BEATS_WRITTEN,
  R_ERROR,
  R_DONE, /* becomes SUBMITTED once the last write has been answered */
};
enum { ERROR_READ = 1, ERROR_WRITE = 2, ERROR_ABORTED = 4 };

enum { LANES = 16, BEAT = 16, PARAMETER_BEATS = 9, MOST_GROUPS = 64, DEPTHWISE_ROWS = 3 };
enum { M_DEPTHWISE, M_SLIDING, M_UNSIGNED, M_WEIGHT_HALF, M_ROUNDING, M_STRIDE = 6 }; /* bit numbers */
/* Only in a chain. */
enum {
  M_LOAD_ONLY = 8, /* Nothing is computed, and it does not count as a tile in a link's `after_`. */
  M_THREE_ROWS,    /* A convolution's step takes a third of its bytes from each of three rows. */
  M_PAIRED,        /* A column is two pixels, so that no group is half empty. */
  M_SHARED,        /* All groups use the first one's weights and parameters. */
  M_LARGEST,       /* The largest of the first three products takes the place of the sum. */
  M_ADD,           /* The first product is raised by 19 bits, and the second row, scaled, is added. */
};
enum { CHAIN_BIT = 31, PARAMETER_GROUPS = 2 * MOST_GROUPS };
enum { ROUND_TWICE, ROUND_CUT, ROUND_ONCE_UP, ROUND_ONCE_AWAY };

/* One tile. Sizes are bytes. It may load only into the halves of the buffers that the tile before it does not read. */
typedef struct {
  uint32_t mode;
  uint8_t input_zero, filter_zero;
  int16_t output_zero, lowest, highest;
  /* From PROGRAM: for each group of 16 channels its parameters, then `steps` times MACS weights. 0 bytes keeps them. */
  uint32_t weights, weight_bytes;
  /* From INPUT to `place` in the buffer: `lines` of `runs`; steps are in memory, and pitches in the buffer. Both sides
   * must be the same modulo 16. 0 lines keeps what is there. */
  uint32_t input, place, run_bytes, runs, run_step, run_pitch, lines, line_step, line_pitch;
  /* The loops. A sum takes `steps`: rows of the kernel, times `tap_columns`, times `chunks` of MACS / 16 bytes. */
  uint32_t rows, columns, channels, tap_columns, chunks, steps;
  /* A step reads at place + y + x. Bytes where y or x is below 0, or at its limit or above, are padding. */
  int32_t y_start, y_step, y_tap, y_limit, x_start, x_step, x_tap, x_limit;
  /* From OUTPUT. */
  uint32_t output, output_row, output_column, reserved;
} Tile;

/* A tile in a chain, which is one job for many layers. The buffers are rings then, and the loader runs ahead. */
typedef struct {
  Tile tile;
  /* It loads once so many tiles have been computed, and loads its input once so many have been written. */
  uint32_t after_computed, after_written;
  uint32_t weight_place, parameter_place; /* in steps, and in groups */
  /* Paired: from this half of a group on, the lanes read `pair_step` bytes further. */
  uint32_t pair_step, pair_split;
  /* ADD's second input: its multiplier, its zero point, and its shift to the right, up to 15. */
  uint32_t add_multiplier;
  uint8_t add_zero, add_shift, reserved[2];
} Link;

/* Written after each computed tile of a chain: the job's counters so far. */
typedef struct {
  uint32_t cycles, load_wait, store_wait, beats_written;
} LogEntry;

#endif
