/* Puts the tiles of many layers in one order, on a timeline of what the loader and the multipliers would do.
 *
 * A depthwise layer waits for memory, and a convolution for the multipliers, so their tiles take turns as soon as the
 * data allows. Where the loader would wait, it fetches the weights of later layers. The times only choose the order:
 * each link says what it must wait for, so the results are right at any speed. */
#include "chain.h"

#include <stdlib.h>

/* In cycles: from a request to its data; through the pipeline; and from there until a tile's writes are answered. */
enum { READ_LATENCY = 38, PIPELINE = 19, WRITE_LATENCY = 52, LINK_COST = sizeof(Link) / BEAT };
enum { OPEN_LAYERS = 3, MOST_COMPARED = 1 << 26 };

/* The buffers are rings. Places count on without wrapping, so what starts a whole ring before an end is overwritten. */
typedef struct {
  int64_t layer, first_group, groups, step_place, group_place;
  int64_t loaded, uses_left, after; /* `after` counts the tiles up to the last that has used it */
} Slice;

typedef struct {
  int64_t place, after;
} Input;

typedef struct {
  int64_t done, first_slice;
  int producers[2];         /* or -1 for a tensor from outside the job */
  int64_t *tile_numbers;    /* of its pieces that are done */
  int64_t needed[2];        /* how many of each producer's pieces its next one needs */
  int64_t last_input, area; /* what its last piece has loaded */
} Progress;

typedef struct {
  const Placed *layers;
  Progress *progress;
  Slice *slices;
  Input *inputs;
  int64_t *finished; /* when each tile leaves the pipeline */
  int64_t slice_count, input_count, tiles;
  int64_t step_ring, input_ring;
  int64_t loading, oldest_input, input_end; /* the first slice that is not whole, and the inputs still in the ring */
  int64_t port_free, lanes_free;
  Chain *chain;
} Timeline;

static const Program *program_of(const Timeline *t, int64_t layer) { return &t->layers[layer].cut->program; }
static int64_t finish_of(const Timeline *t, int64_t tiles) { return tiles ? t->finished[tiles - 1] : 0; }

static bool overlap(uint64_t a, uint64_t a_size, uint64_t b, uint64_t b_size) {
  return a < b + b_size && b < a + a_size;
}

static bool writes_over(const Placed *later, const Placed *earlier) {
  const EpLayer *l = &earlier->cut->program.layer;
  const uint64_t size = ep_output_size(&later->cut->program.layer);
  bool found = overlap(later->output, size, earlier->output, ep_output_size(l));
  for (int k = 0; k < ep_input_count(l); k++)
    found |= overlap(later->output, size, earlier->inputs[k], ep_input_size(l));
  return found;
}

/* How many of the producer's pieces must be written before this one's input is loaded. */
static int64_t pieces_needed(const Placed *reader, const Tile *t, int input, const Placed *producer) {
  const Program *made = &producer->cut->program, *own = &reader->cut->program;
  if (!t->lines) return 0;
  if ((double)made->tiles * own->tiles > MOST_COMPARED) return made->tiles;
  const uint64_t bytes = (uint64_t)(t->lines - 1) * t->line_step + (uint64_t)(t->runs - 1) * t->run_step + t->run_bytes;
  const int64_t channels = own->layer.in_c;
  const bool by_channel = own->depthwise && made->layer.out_c == channels && producer->output == reader->inputs[input];
  int64_t count = made->tiles;
  for (; count; count--) {
    const Tile *w = &producer->cut->pieces[count - 1].link.tile;
    const uint64_t columns = made->sliding ? (w->columns - 3) / made->layer.stride_w + 1 : w->columns;
    const uint64_t size = (uint64_t)(w->rows - 1) * w->output_row + (columns - 1) * w->output_column + w->channels;
    if (overlap(reader->inputs[input] + t->input, bytes, producer->output + w->output, size) &&
        (!by_channel || overlap(t->input % channels, t->channels, w->output % channels, w->channels)))
      break;
  }
  return count;
}

static void find_needs(Timeline *t, int layer) {
  Progress *p = &t->progress[layer];
  const Placed *placed = &t->layers[layer];
  for (int k = 0; k < 2 && p->done < placed->cut->program.tiles; k++)
    p->needed[k] = p->producers[k] < 0
                       ? 0
                       : pieces_needed(placed, &placed->cut->pieces[p->done].link.tile, k, &t->layers[p->producers[k]]);
}

/* The tiles that must be computed before the slice is loaded, or -1 while it would overwrite one that is still needed.
 */
static int64_t room_for(const Timeline *t, int64_t number) {
  const Slice *s = &t->slices[number];
  const int64_t step_end = s->step_place + s->groups * program_of(t, s->layer)->steps,
                group_end = s->group_place + s->groups;
  int64_t after = 0;
  for (const Slice *old = s; old-- > t->slices;) {
    if (old->step_place + t->step_ring >= step_end && old->group_place + PARAMETER_GROUPS >= group_end) continue;
    if (old->uses_left) return -1;
    after = larger(after, old->after);
    /* What lies further back was overwritten by slices that have been loaded. */
    if (old->step_place + t->step_ring <= s->step_place && old->group_place + PARAMETER_GROUPS <= s->group_place) break;
  }
  return after;
}

static Link *append(Timeline *t, int64_t layer) {
  t->chain->layers[t->chain->count] = (int32_t)layer;
  return &t->chain->links[t->chain->count++];
}

static int64_t group_cost(const Timeline *t, const Slice *s) { return program_of(t, s->layer)->group_bytes / BEAT; }

/* The next groups of the first slice that is not whole. */
static void load_weights(Timeline *t, int64_t groups, int64_t after) {
  Slice *s = &t->slices[t->loading];
  const Program *p = program_of(t, s->layer);
  *append(t, s->layer) =
      (Link){.tile = {.mode = 1 << M_LOAD_ONLY,
                      .weights = t->layers[s->layer].weights + (s->first_group + s->loaded) * p->group_bytes,
                      .weight_bytes = groups * p->group_bytes,
                      .steps = p->steps},
             .after_computed = after,
             .weight_place = (s->step_place + s->loaded * p->steps) % t->step_ring,
             .parameter_place = (s->group_place + s->loaded) % PARAMETER_GROUPS};
  t->port_free = larger(t->port_free, finish_of(t, after) + READ_LATENCY) + LINK_COST + groups * group_cost(t, s);
  if ((s->loaded += groups) == s->groups) t->loading++;
}

static void prefetch_until(Timeline *t, int64_t time) {
  while (t->loading < t->slice_count) {
    const Slice *s = &t->slices[t->loading];
    const int64_t after = room_for(t, t->loading);
    if (after < 0) return;
    const int64_t spare = time - larger(t->port_free, finish_of(t, after) + READ_LATENCY) - LINK_COST;
    if (spare < group_cost(t, s)) return;
    load_weights(t, smaller(spare / group_cost(t, s), s->groups - s->loaded), after);
  }
}

/* What it would mean to take a layer's next piece now. */
typedef struct {
  int layer;
  const Piece *piece;
  bool reuses_input;
  int64_t input_bytes, oldest_input, after_computed, after_written;
  int64_t may_load, load, work, stall;
} Step;

static bool weigh(const Timeline *t, int layer, Step *step) {
  const Progress *p = &t->progress[layer];
  const Program *program = program_of(t, layer);
  const Piece *piece = &t->layers[layer].cut->pieces[p->done];
  const Tile *tile = &piece->link.tile;
  const int inputs = ep_input_count(&program->layer);
  *step = (Step){.layer = layer, .piece = piece, .oldest_input = t->oldest_input, .work = work_cost(program, tile) + 1};
  for (int k = 0; k < 2; k++) {
    if (!p->needed[k]) continue;
    const Progress *producer = &t->progress[p->producers[k]];
    if (producer->done < p->needed[k]) return false;
    step->after_written = larger(step->after_written, producer->tile_numbers[p->needed[k] - 1] + 1);
  }
  int64_t port = t->port_free;
  for (int64_t k = t->loading; k <= p->first_slice + piece->slice; k++) {
    const int64_t after = room_for(t, k);
    if (after < 0) return false;
    const Slice *s = &t->slices[k];
    port = larger(port, finish_of(t, after) + READ_LATENCY) + LINK_COST + (s->groups - s->loaded) * group_cost(t, s);
  }
  step->reuses_input = !program->depthwise && p->done && p->area == piece->area && p->last_input >= t->oldest_input;
  if (!step->reuses_input) step->input_bytes = (tile->y_limit / BEAT + 2) * BEAT;
  const int64_t end = t->input_end + inputs * step->input_bytes;
  for (; step->oldest_input < t->input_count && t->inputs[step->oldest_input].place + t->input_ring < end;
       step->oldest_input++)
    step->after_computed = larger(step->after_computed, t->inputs[step->oldest_input].after);
  step->may_load = READ_LATENCY + larger(finish_of(t, step->after_computed),
                                         step->after_written ? finish_of(t, step->after_written) + WRITE_LATENCY : 0);
  step->load = step->reuses_input ? 0 : inputs * input_cost(tile);
  step->stall = larger(larger(port + inputs * LINK_COST, step->may_load) + step->load - t->lanes_free, 0);
  return true;
}

static void take(Timeline *t, const Step *step) {
  const Placed *placed = &t->layers[step->layer];
  const Program *program = &placed->cut->program;
  Progress *p = &t->progress[step->layer];
  Slice *slice = &t->slices[p->first_slice + step->piece->slice];
  const int inputs = ep_input_count(&program->layer);
  while (&t->slices[t->loading] <= slice)
    load_weights(t, t->slices[t->loading].groups - t->slices[t->loading].loaded, room_for(t, t->loading));
  /* Half of the loader's lead is kept for tiles that load more than they compute. */
  prefetch_until(t, larger(step->may_load, (step->may_load + t->lanes_free - step->load) / 2) - inputs * LINK_COST);

  Link link = step->piece->link;
  Tile *tile = &link.tile;
  if (!step->reuses_input) {
    t->inputs[p->last_input = t->input_count++].place = t->input_end;
    t->input_end += inputs * step->input_bytes, t->oldest_input = step->oldest_input, p->area = step->piece->area;
  }
  tile->place = (tile->place + t->inputs[p->last_input].place) % t->input_ring;
  tile->lines *= !step->reuses_input, tile->weights = tile->weight_bytes = 0, tile->output += placed->output;
  link.after_computed = step->after_computed, link.after_written = step->after_written;
  const int64_t within = step->piece->group - slice->first_group;
  link.weight_place = (slice->step_place + within * program->steps) % t->step_ring;
  link.parameter_place = (slice->group_place + within) % PARAMETER_GROUPS;
  if (inputs == 2) { /* ADD's second input lies behind the first, where the next row would be. */
    Link *second = append(t, step->layer);
    *second = link, second->tile.mode = 1 << M_LOAD_ONLY, second->tile.input += placed->inputs[program->scaled_input];
    second->tile.place = (tile->place + step->input_bytes) % t->input_ring;
    tile->y_tap = step->input_bytes, tile->y_limit += step->input_bytes;
  }
  tile->input += placed->inputs[inputs == 2 && !program->scaled_input];
  *append(t, step->layer) = link;

  t->port_free = larger(t->port_free + inputs * LINK_COST, step->may_load) + step->load;
  t->lanes_free = larger(t->lanes_free, t->port_free) + step->work;
  t->finished[t->tiles] = t->lanes_free + PIPELINE;
  p->tile_numbers[p->done++] = t->tiles++;
  slice->uses_left--, slice->after = t->inputs[p->last_input].after = t->tiles;
  find_needs(t, step->layer);
}

static bool is_done(const Timeline *t, int layer) { return t->progress[layer].done == program_of(t, layer)->tiles; }

/* The tile that keeps the multipliers waiting least; and of equal ones that which loads most for its work. */
static bool is_better(const Step *a, const Step *b) {
  return a->stall != b->stall ? a->stall < b->stall : a->load * b->work > b->load * a->work;
}

static void order(Timeline *t, int count) {
  for (int oldest = 0; oldest < count;) {
    Step best, other;
    weigh(t, oldest, &best); /* All before it is done, so it can always go on. */
    for (int layer = oldest + 1; layer < count && layer < oldest + OPEN_LAYERS; layer++) {
      bool may_start = !is_done(t, layer);
      for (int earlier = oldest; may_start && earlier < layer; earlier++)
        may_start = is_done(t, earlier) || !writes_over(&t->layers[layer], &t->layers[earlier]);
      if (may_start && weigh(t, layer, &other) && is_better(&other, &best)) best = other;
    }
    take(t, &best);
    while (oldest < count && is_done(t, oldest)) oldest++;
  }
}

static void add_layer(Timeline *t, int layer, int64_t *tile_numbers) {
  const Placed *placed = &t->layers[layer];
  const Program *program = &placed->cut->program;
  Progress *p = &t->progress[layer];
  *p = (Progress){.first_slice = t->slice_count, .producers = {-1, -1}, .tile_numbers = tile_numbers};
  for (int k = 0; k < ep_input_count(&program->layer); k++)
    for (int earlier = 0; earlier < layer; earlier++)
      if (overlap(placed->inputs[k], ep_input_size(&program->layer), t->layers[earlier].output,
                  ep_output_size(&program_of(t, earlier)->layer)))
        p->producers[k] = earlier;
  for (int64_t first = 0; first < program->stored_groups; first += placed->cut->slice_groups) {
    Slice *s = &t->slices[t->slice_count++];
    *s = (Slice){.layer = layer,
                 .first_group = first,
                 .groups = smaller(placed->cut->slice_groups, program->stored_groups - first)};
    if (s == t->slices) continue;
    s->step_place = s[-1].step_place + s[-1].groups * program_of(t, s[-1].layer)->steps;
    s->group_place = s[-1].group_place + s[-1].groups;
  }
  for (int64_t k = 0; k < program->tiles; k++) t->slices[p->first_slice + placed->cut->pieces[k].slice].uses_left++;
  find_needs(t, layer);
}

bool link_layers(const Placed *layers, int count, Capacity capacity, Chain *chain) {
  int64_t tiles = 0, groups = 0;
  for (int k = 0; k < count; k++) tiles += layers[k].cut->program.tiles, groups += layers[k].cut->program.stored_groups;
  *chain =
      (Chain){.links = calloc(2 * tiles + groups, sizeof(Link)), .layers = calloc(2 * tiles + groups, sizeof(int32_t))};
  Timeline t = {.layers = layers,
                .progress = calloc(count, sizeof(Progress)),
                .slices = calloc(groups, sizeof(Slice)),
                .inputs = calloc(tiles, sizeof(Input)),
                .finished = calloc(2 * tiles, sizeof(int64_t)),
                .step_ring = capacity.weight_buffer / capacity.macs,
                .input_ring = capacity.input_buffer,
                .chain = chain};
  const bool whole = chain->links && chain->layers && t.progress && t.slices && t.inputs && t.finished;
  if (whole) {
    for (int64_t k = 0, first = tiles; k < count; first += layers[k++].cut->program.tiles)
      add_layer(&t, (int)k, t.finished + first);
    order(&t, count);
    chain->cycles = t.lanes_free + PIPELINE + WRITE_LATENCY;
  }
  free(t.progress), free(t.slices), free(t.inputs), free(t.finished);
  return whole;
}

void free_chain(Chain *chain) {
  free(chain->links), free(chain->layers);
  *chain = (Chain){0};
}
