/* Cuts a layer for a chain. Loads overlap other tiles' work there, so small tiles cost little, and keep layers close.
 */
#include <stdlib.h>

#include "chain.h"

/* What a tile costs beside its work; what a cycle of the memory port is worth while it has time to spare; and how much
 * of one tile's time is lost in filling and emptying the pipeline of loads, work and writes. */
static const double TILE_COST = 1, PORT_SHARE = 0.25, FILL_SHARE = 0.5;

/* By one tile from the middle, or -1 if that does not fit. */
static double cost_of(const Program *p) {
  const EpLayer *l = &p->layer;
  Corner at = {0, l->out_h >= 2 * p->tile_rows ? p->tile_rows : 0,
               l->out_w >= 2 * p->tile_columns ? p->tile_columns : 0, 0};
  Tile t;
  if (!describe(p, at, &t)) return -1;
  const double whole_tiles =
      (double)l->batch * l->out_h / p->tile_rows * l->out_w / p->tile_columns * p->groups / p->tile_groups;
  const bool reuses_input =
      !p->depthwise && (!p->weights_outermost || p->tiles == divide_up(p->groups, p->tile_groups));
  const double work = work_cost(p, &t), input = input_cost(&t) * ep_input_count(l);
  const double load = (reuses_input ? input * p->tile_groups / p->groups : input) * whole_tiles +
                      (double)p->tiles * ep_input_count(l) * sizeof(Link) / BEAT;
  const double all_work = work * whole_tiles + p->tiles * TILE_COST, weights = p->shared ? 0 : t.weight_bytes / BEAT;
  return all_work + PORT_SHARE * (load + (load > all_work ? load - all_work : 0)) +
         FILL_SHARE * (work + input + PORT_SHARE * weights);
}

/* How many values a padded average's window has along one side. */
static int64_t values_at(const EpLayer *l, bool down, int64_t at) {
  Reach r = down ? ep_reach(at, l->stride_h, l->pad_top, l->kernel_h, l->in_h)
                 : ep_reach(at, l->stride_w, l->pad_left, l->kernel_w, l->in_w);
  return r.end - r.first;
}

/* A padded average's tile ends where its divisor changes. */
static int64_t extent(const Program *p, bool down, int64_t at) {
  const EpLayer *l = &p->layer;
  int64_t most = down ? smaller(p->tile_rows, l->out_h - at) : smaller(p->tile_columns, l->out_w - at), count = 1;
  while (p->divisors && count < most && values_at(l, down, at + count) == values_at(l, down, at)) count++;
  return p->divisors ? count : most;
}

static bool make_piece(const Program *p, Corner at, int64_t area, Piece *piece) {
  const EpLayer *l = &p->layer;
  *piece = (Piece){.group = at.group, .slice = at.group / p->tile_groups, .area = area};
  Link *link = &piece->link;
  if (!describe(p, at, &link->tile)) return false;
  if (p->shared)
    piece->slice = 0, piece->group = p->divisors ? values_at(l, true, at.row) * values_at(l, false, at.column) - 1 : 0;
  if (p->pair_step)
    link->pair_step = link->tile.x_step / 2, link->pair_split = larger(l->out_c / LANES - 2 * at.group, 0);
  if (l->kind == EP_ADD) {
    link->add_multiplier = l->input_multipliers[p->scaled_input], link->add_zero = l->input_zeros[p->scaled_input];
    link->add_shift = -l->input_shifts[p->scaled_input];
  }
  return true;
}

/* The number of pieces, or -1 if one does not fit. `pieces` may be NULL. */
static int64_t make_pieces(const Program *p, Piece *pieces) {
  const EpLayer *l = &p->layer;
  const int64_t outer_groups = p->weights_outermost ? p->tile_groups : p->groups;
  Program sized = *p;
  int64_t count = 0;
  for (int64_t first = 0; first < p->groups; first += outer_groups) {
    int64_t area = 0;
    for (Corner at = {0}; at.image < l->batch; at.image++)
      for (at.row = 0; at.row < l->out_h; at.row += sized.tile_rows)
        for (at.column = 0; at.column < l->out_w; at.column += sized.tile_columns, area++) {
          sized.tile_rows = extent(p, true, at.row), sized.tile_columns = extent(p, false, at.column);
          for (at.group = first; at.group < smaller(first + outer_groups, p->groups);
               at.group += p->tile_groups, count++)
            if (!make_piece(&sized, at, area, pieces ? &pieces[count] : &(Piece){0})) return -1;
        }
  }
  return count;
}

const char *cut_layer(Cut *cut, bool any_will_do) {
  Program p = cut->program, *best = &cut->program;
  const EpLayer *l = &p.layer;
  const int64_t resident = smaller(MOST_GROUPS, p.half_weights / (p.steps * p.depth * LANES));
  p.weights_outermost = p.stored_groups > resident;
  double least = -1;
  for (p.tile_groups = smaller(p.groups, p.shared ? MOST_GROUPS : resident); p.tile_groups;
       p.tile_groups = shrunk(p.tile_groups, p.groups))
    for (p.tile_columns = l->out_w; p.tile_columns; p.tile_columns = shrunk(p.tile_columns, l->out_w))
      for (p.tile_rows = l->out_h; p.tile_rows; p.tile_rows = shrunk(p.tile_rows, l->out_h)) {
        p.tiles = l->batch * divide_up(l->out_h, p.tile_rows) * divide_up(l->out_w, p.tile_columns) *
                  divide_up(p.groups, p.tile_groups);
        double cost = p.tiles > MOST_TILES ? -1 : cost_of(&p);
        if (cost < 0 || (least >= 0 && cost >= least) || (p.tiles = make_pieces(&p, NULL)) < 0) continue;
        least = cost, *best = p;
        if (any_will_do) return NULL;
      }
  if (least < 0) return best->shared ? "its window is too large" : NO_TILING;
  if (!(cut->pieces = calloc(best->tiles, sizeof *cut->pieces))) return "out of memory";
  make_pieces(best, cut->pieces);
  cut->slice_groups = best->shared ? best->stored_groups : best->tile_groups;
  return NULL;
}
