/* The engine as a back end of the delegate. The same code drives a board and the simulation. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "board.h"
#include "chain.h"
#include "heap.h"

enum { CYCLES, COMPUTING, LOAD_WAIT, STORE_WAIT, BEATS_READ, BEATS_WRITTEN, COUNTERS }; /* as the registers */
enum { ABORT_CYCLES = 10000, MOST_QUEUED = 256, MOST_STAGED = 2 * MOST_QUEUED + 1 };

/* What is known about a layer, summed over its runs. */
typedef struct Account {
  EpLayer layer;
  const char *declined;
  uint64_t tiles, runs, counters[COUNTERS];
  struct Account *next;
} Account;

/* A chain in the shared memory, and the layers and tensors that it was made for. */
typedef struct {
  Chain chain;
  Block *links, *log;
  Placed *layers;
  int count;
  uint64_t releases; /* as many as the driver had seen by then */
} Job;

typedef struct {
  Cut cut;
  Block *block; /* its weights, and before them its tiles if the engine has no chains */
  Account *account;
  Job job; /* the last one that ended with this layer */
} Uploaded;

typedef struct {
  Board *board;
  Shared memory;
  Capacity capacity;
  Block *blocks;
  /* The layers of the next job, and the blocks that the host's tensors are copied through. */
  Placed placed[MOST_QUEUED];
  Uploaded *queued[MOST_QUEUED];
  Block *staged[MOST_STAGED];
  int queue_length, staged_count;
  uint64_t releases;
  Account *accounts, **end;
  uint64_t jobs, bytes_flushed, bytes_invalidated; /* in inferences, since the last report */
  bool stuck;
  char *report;
} Driver;

static Account *open_account(Driver *d, const EpLayer *layer, const char *declined) {
  Account *account = calloc(1, sizeof *account);
  if (account) account->layer = *layer, account->declined = declined, *d->end = account, d->end = &account->next;
  return account;
}

/* Whether the engine is idle now, so that its memory is safe to use. */
static bool abort_job(Driver *d) {
  char ignored[EP_ERROR_SIZE];
  uint32_t job = board_read(d->board, R_SUBMITTED);
  if (board_read(d->board, R_DONE) != job) {
    board_write(d->board, R_ABORTED, job);
    board_wait(d->board, ABORT_CYCLES, ignored);
  }
  board_write(d->board, R_ACKNOWLEDGED, job);
  return board_read(d->board, R_DONE) == job;
}

static int meet_engine(Driver *d, char *error) {
  uint32_t id = board_read(d->board, R_ID), version = board_read(d->board, R_VERSION);
  if (id != ENGINE_ID)
    return ep_fail(error, "The device's id is 0x%08x, not the engine's 0x%08x. Load the engine's bitstream.", id,
                   ENGINE_ID);
  if (version != ENGINE_VERSION)
    return ep_fail(error, "The engine's registers are of version %u, and this driver's of %d. Build the engine again.",
                   version, ENGINE_VERSION);
  uint32_t features = board_read(d->board, R_FEATURES);
  Capacity c = {board_read(d->board, R_MACS), board_read(d->board, R_INPUT_BUFFER),
                board_read(d->board, R_WEIGHT_BUFFER), features >> 16 == FEATURES_MARK && features & FEATURE_CHAINS};
  if ((c.macs != 64 && c.macs != 128 && c.macs != 256) || c.input_buffer < 256 || c.input_buffer > 1 << 20 ||
      c.weight_buffer > 1 << 23)
    return ep_fail(error, "The engine states %u MACs and buffers of %u and %u bytes, which this driver cannot use.",
                   c.macs, c.input_buffer, c.weight_buffer);
  d->capacity = c;
  uint64_t address = d->memory.address;
  if (address % BLOCK_STEP || address >> 40)
    return ep_fail(error, "The engine cannot reach memory at 0x%" PRIx64 ".", address);
  d->memory.size = smaller(d->memory.size, ((uint64_t)1 << 32) - (uint32_t)address);
  /* A program that was killed may have left a job running. */
  board_write(d->board, R_ACKNOWLEDGED, board_read(d->board, R_SUBMITTED) - 1);
  board_write(d->board, R_IRQ_ENABLE, 1);
  return abort_job(d) ? 0 : ep_fail(error, "The engine is stuck in an earlier job. Load its bitstream again.");
}

static void close_driver(void *self) {
  Driver *d = self;
  while (d->blocks) heap_return(&d->blocks, d->blocks->offset);
  for (Account *next; d->accounts; d->accounts = next) next = d->accounts->next, free(d->accounts);
  if (d->board) board_close(d->board);
  free(d->report);
  free(d);
}

static int open_driver(void **self, const char *const *keys, const char *const *values, size_t count, char *error) {
  Driver *d = calloc(1, sizeof *d);
  if (!d) return ep_fail(error, "Out of memory.");
  d->end = &d->accounts;
  if (!(d->board = board_open(keys, values, count, &d->memory, error)) || meet_engine(d, error))
    return close_driver(d), 1;
  *self = d;
  return 0;
}

static const char *plan(const Driver *d, const EpLayer *layer, Cut *cut, bool any_will_do) {
  if (layer->kind == EP_RESHAPE) return NULL;
  const char *problem = shape_program(&cut->program, layer, d->capacity);
  return problem              ? problem
         : d->capacity.chains ? cut_layer(cut, any_will_do)
                              : choose_tiling(&cut->program, any_will_do);
}

static int declines(void *self, const EpLayer *layer) {
  Driver *d = self;
  if (!ep_is_weighted(layer->kind) && !d->capacity.chains) return true;
  const char *problem = plan(d, layer, &(Cut){0}, true);
  if (problem) open_account(d, layer, problem);
  return problem != NULL;
}

static Block *take(Driver *d, uint64_t size, char *error) {
  Block *block = heap_take(&d->blocks, d->memory.size, size);
  if (!block)
    ep_fail(error, "the engine's memory of %.1f MiB has no room for %" PRIu64 " more bytes. Give it more.",
            d->memory.size / 1048576.0, size);
  return block;
}

static void give_back(Driver *d, Block **block) {
  if (*block) heap_return(&d->blocks, (*block)->offset);
  *block = NULL;
}

static void forget_job(Driver *d, Job *job) {
  give_back(d, &job->links), give_back(d, &job->log);
  free_chain(&job->chain), free(job->layers);
  *job = (Job){0};
}

static void release(void *self, void *prepared) {
  Driver *d = self;
  Uploaded *uploaded = prepared;
  d->queue_length = d->staged_count = 0, d->releases++;
  forget_job(d, &uploaded->job), give_back(d, &uploaded->block);
  free(uploaded->cut.pieces);
  free(uploaded);
}

static int upload(Driver *d, Uploaded *uploaded, char *error) {
  const Program *program = &uploaded->cut.program;
  const uint64_t tile_bytes = program->chained ? 0 : program->tiles * sizeof(Tile);
  Block *block = uploaded->block = take(d, tile_bytes + program->stored_groups * program->group_bytes, error);
  if (!block) return 1;
  if (tile_bytes) write_tiles(program, (Tile *)(d->memory.bytes + block->offset));
  write_weights(program, d->memory.bytes + block->offset + tile_bytes);
  uploaded->account->tiles = program->tiles;
  return board_flush(d->board, block->offset, block->size, error);
}

static int prepare(void *self, const EpLayer *layer, void **prepared, char *error) {
  Driver *d = self;
  Uploaded *uploaded = calloc(1, sizeof *uploaded);
  if (!uploaded || !(uploaded->account = open_account(d, layer, NULL)))
    return free(uploaded), ep_fail(error, "out of memory.");
  const char *problem = plan(d, layer, &uploaded->cut, false);
  if (problem ? ep_fail(error, "%s.", problem) : layer->kind != EP_RESHAPE && upload(d, uploaded, error))
    return release(d, uploaded), 1;
  *prepared = uploaded;
  return 0;
}

static void *allocate(void *self, size_t size) {
  Driver *d = self;
  Block *block = heap_take(&d->blocks, d->memory.size, size);
  return block ? d->memory.bytes + block->offset : NULL;
}

static void deallocate(void *self, void *memory) {
  Driver *d = self;
  heap_return(&d->blocks, (uint8_t *)memory - d->memory.bytes);
}

static bool is_on_device(const Driver *d, const void *tensor) {
  return (uintptr_t)tensor - (uintptr_t)d->memory.bytes < d->memory.size;
}

static int flush(Driver *d, uint64_t offset, uint64_t size, char *error) {
  d->bytes_flushed += whole_steps(size);
  return board_flush(d->board, offset, whole_steps(size), error);
}

static int invalidate(Driver *d, uint64_t offset, uint64_t size, char *error) {
  d->bytes_invalidated += whole_steps(size);
  return board_invalidate(d->board, offset, whole_steps(size), error);
}

/* Where the engine finds a tensor: in place, or in a block that it is copied through. -1 if there is no room. */
static int64_t offset_of(Driver *d, const void *tensor, uint64_t size, char *error) {
  if (is_on_device(d, tensor)) return (const uint8_t *)tensor - d->memory.bytes;
  Block **staged = &d->staged[d->staged_count++];
  if (*staged && (*staged)->size < size) give_back(d, staged);
  if (!*staged) *staged = take(d, size, error);
  return *staged ? (int64_t)(*staged)->offset : -1;
}

typedef struct {
  uint64_t program, tiles, input, output, log, expected_cycles;
} Order;

static int run_job(Driver *d, Order order, uint32_t *counters, char *error) {
  Board *board = d->board;
  uint64_t base = d->memory.address;
  uint32_t last = board_read(board, R_DONE), job = last == UINT32_MAX ? 1 : last + 1; /* 0 is a sign of a reset */
  const uint32_t values[] = {
      base + order.program, order.tiles, base + order.input, base + order.output, base >> 32, 1, last, last, job};
  if (d->capacity.chains) board_write(board, R_LOG, base + order.log);
  for (int word = R_PROGRAM; word <= R_SUBMITTED; word++) board_write(board, word, values[word - R_PROGRAM]);
  if (board_wait(board, order.expected_cycles, error)) return d->stuck = true;
  if (board_read(board, R_SUBMITTED) != job) return ep_fail(error, "the engine was reset in the middle of its job.");
  if (board_read(board, R_DONE) != job) {
    d->stuck = !abort_job(d);
    return ep_fail(error, "the engine did not finish in time, and %s.",
                   d->stuck ? "cannot be stopped. Reset it" : "was stopped");
  }
  board_write(board, R_ACKNOWLEDGED, job);
  uint32_t status = board_read(board, R_ERROR);
  if (status)
    return ep_fail(error, "the engine reports %s (status 0x%x).",
                   status & ERROR_READ    ? "a bus error on a read"
                   : status & ERROR_WRITE ? "a bus error on a write"
                                          : "an error",
                   status);
  d->jobs++;
  for (int k = 0; k < COUNTERS; k++) counters[k] = board_read(board, R_CYCLES + k);
  return 0;
}

/* The same layers on the same tensors use the chain that was made for them. */
static int link_job(Driver *d, Job *job, char *error) {
  const size_t bytes = d->queue_length * sizeof(Placed);
  if (job->count == d->queue_length && job->releases == d->releases && !memcmp(job->layers, d->placed, bytes)) return 0;
  forget_job(d, job);
  if (!(job->layers = malloc(bytes)) || !link_layers(d->placed, d->queue_length, d->capacity, &job->chain))
    return ep_fail(error, "out of memory.");
  if (!(job->links = take(d, job->chain.count * sizeof(Link), error)) ||
      !(job->log = take(d, job->chain.count * sizeof(LogEntry), error)))
    return 1;
  Link *links = (Link *)(d->memory.bytes + job->links->offset);
  for (int64_t k = 0; k < job->chain.count; k++)
    links[k] = job->chain.links[k], links[k].tile.weights -= job->links->offset;
  if (board_flush(d->board, job->links->offset, job->links->size, error)) return 1;
  memcpy(job->layers, d->placed, bytes);
  job->count = d->queue_length, job->releases = d->releases;
  return 0;
}

static uint32_t beats_read_by(const Tile *t) {
  uint32_t beats = (sizeof(Link) + t->weight_bytes) / BEAT;
  if ((t->run_step | t->line_step) % BEAT == 0)
    return beats + t->lines * t->runs * divide_up(t->input % BEAT + t->run_bytes, BEAT);
  for (uint32_t line = 0; line < t->lines; line++)
    for (uint32_t run = 0; run < t->runs; run++)
      beats += divide_up((t->input + line * t->line_step + run * t->run_step) % BEAT + t->run_bytes, BEAT);
  return beats;
}

/* A tile is charged the time since the one before it. `rest` keeps what the log does not explain: the last writes. */
static void charge_layers(Driver *d, const Job *job, uint32_t *rest) {
  const LogEntry *entry = (const LogEntry *)(d->memory.bytes + job->log->offset);
  LogEntry before = {0};
  for (int64_t k = 0; k < job->chain.count; k++) {
    const Tile *t = &job->chain.links[k].tile;
    uint32_t own[COUNTERS] = {[BEATS_READ] = beats_read_by(t)};
    if (!(t->mode >> M_LOAD_ONLY & 1)) {
      own[CYCLES] = entry->cycles - before.cycles,
      own[COMPUTING] = t->rows * t->columns * divide_up(t->channels, LANES) * t->steps;
      own[LOAD_WAIT] = entry->load_wait - before.load_wait, own[STORE_WAIT] = entry->store_wait - before.store_wait;
      own[BEATS_WRITTEN] = entry->beats_written - before.beats_written;
      before = *entry++;
    }
    for (int c = 0; c < COUNTERS; c++)
      d->queued[job->chain.layers[k]]->account->counters[c] += own[c], rest[c] -= own[c];
  }
}

static int run_chain(Driver *d, Job *job, uint32_t *counters, char *error) {
  if (link_job(d, job, error)) return 1;
  Order order = {job->links->offset, job->chain.count | 1u << CHAIN_BIT, 0, 0, job->log->offset, job->chain.cycles};
  if (run_job(d, order, counters, error) || invalidate(d, job->log->offset, job->log->size, error)) return 1;
  charge_layers(d, job, counters);
  return 0;
}

static int run_queue(void *self, char *error) {
  Driver *d = self;
  if (!d->queue_length) return 0;
  Uploaded *last = d->queued[d->queue_length - 1];
  const Program *program = &last->cut.program;
  const Order alone = {last->block->offset, program->tiles, d->placed->inputs[0], d->placed->output, 0,
                       program->cycles};
  uint32_t counters[COUNTERS];
  char cause[EP_ERROR_SIZE];
  int failed = d->capacity.chains ? run_chain(d, &last->job, counters, cause) : run_job(d, alone, counters, cause);
  if (failed)
    ep_fail(error, d->queue_length > 1 ? "%.400s That job had %d layers; check=1 runs each on its own." : "%s", cause,
            d->queue_length);
  for (int k = 0; !failed && k < d->queue_length; k++) d->queued[k]->account->runs++;
  for (int k = 0; !failed && k < COUNTERS; k++) last->account->counters[k] += counters[k];
  d->queue_length = d->staged_count = 0;
  return failed;
}

/* Between two of the engine's layers there is nothing to do. At the edge, it is the copy that the host needs anyway. */
static int reshape(Driver *d, Uploaded *uploaded, const uint8_t *input, uint8_t *output, uint64_t size, char *error) {
  uploaded->account->runs++;
  if (input == output) return 0;
  if (run_queue(d, error) || (is_on_device(d, input) && invalidate(d, input - d->memory.bytes, size, error))) return 1;
  memcpy(output, input, size);
  return is_on_device(d, output) && flush(d, output - d->memory.bytes, size, error);
}

static int enqueue(Driver *d, const EpLayer *l, Uploaded *uploaded, const void *const *inputs, void *output,
                   char *error) {
  Placed placed = {.cut = &uploaded->cut, .weights = uploaded->block->offset};
  for (int k = 0; k < ep_input_count(l); k++) {
    const uint64_t size = ep_input_bytes(l, k);
    const int64_t from = offset_of(d, inputs[k], size, error);
    if (from < 0) return 1;
    placed.inputs[k] = from;
    if (!is_on_device(d, inputs[k]) && (memcpy(d->memory.bytes + from, inputs[k], size), flush(d, from, size, error)))
      return 1;
  }
  const int64_t to = offset_of(d, output, ep_output_size(l), error);
  if (to < 0) return 1;
  placed.output = to;
  d->placed[d->queue_length] = placed, d->queued[d->queue_length++] = uploaded;
  return 0;
}

/* Layers gather into one job until the host needs an output. */
static int run_several(void *self, const EpLayer *l, void *prepared, const void *const *inputs, void *output,
                       char *error) {
  Driver *d = self;
  const uint64_t size = ep_output_size(l);
  if (d->stuck) return ep_fail(error, "the engine is stuck in an earlier job.");
  if (l->kind == EP_RESHAPE) return reshape(d, prepared, inputs[0], output, size, error);
  if (enqueue(d, l, prepared, inputs, output, error)) return d->queue_length = d->staged_count = 0, 1;
  const uint64_t to = d->placed[d->queue_length - 1].output;
  if (is_on_device(d, output)) return (!d->capacity.chains || d->queue_length == MOST_QUEUED) && run_queue(d, error);
  if (run_queue(d, error) || invalidate(d, to, size, error)) return 1;
  memcpy(output, d->memory.bytes + to, size);
  return 0;
}

static int run(void *self, const EpLayer *l, void *prepared, const void *input, void *output, char *error) {
  return run_several(self, l, prepared, &input, output, error);
}

/* JSON, valid until the next call. `counters` are the registers from CYCLES on, summed since the last call. */
__attribute__((visibility("default"))) const char *edgeproof_engine_report(void *self) {
  Driver *d = self;
  size_t size;
  free(d->report), d->report = NULL;
  FILE *text = open_memstream(&d->report, &size);
  if (!text) return NULL;
  fprintf(text,
          "{\"macs\":%u,\"jobs\":%" PRIu64 ",\"bytes_flushed\":%" PRIu64 ",\"bytes_invalidated\":%" PRIu64
          ",\"layers\":[",
          d->capacity.macs, d->jobs, d->bytes_flushed, d->bytes_invalidated);
  d->jobs = d->bytes_flushed = d->bytes_invalidated = 0;
  for (Account *a = d->accounts; a; a = a->next) {
    const EpLayer *l = &a->layer;
    fprintf(text,
            "{\"number\":%d,\"operator\":%d,\"kind\":%d,\"declined\":\"%s\",\"tiles\":%" PRIu64 ",\"runs\":%" PRIu64,
            l->number, l->op_index, l->kind, a->declined ? a->declined : "", a->tiles, a->runs);
    fprintf(text, ",\"kernel\":[%d,%d],\"channels\":%d,\"output\":[%d,%d,%d,%d],\"counters\":", l->kernel_h,
            l->kernel_w, l->in_c, l->batch, l->out_h, l->out_w, l->out_c);
    for (int k = 0; k < COUNTERS; k++) fprintf(text, "%c%" PRIu64, k ? ',' : '[', a->counters[k]);
    a->runs = 0, memset(a->counters, 0, sizeof a->counters);
    fputs(a->next ? "]}," : "]}", text);
  }
  fputs("]}", text);
  fclose(text);
  return d->report;
}

const EpBackend *edgeproof_backend(void) {
  static const EpBackend backend = {
      .version = EP_BACKEND_VERSION,
      .is_hardware = BOARD_IS_HARDWARE,
      .name = "engine",
      .open = open_driver,
      .declines = declines,
      .prepare = prepare,
      .run = run,
      .release = release,
      .close = close_driver,
      .allocate = allocate,
      .deallocate = deallocate,
      .kinds = EP_KIND(EP_ADD) | EP_KIND(EP_MEAN) | EP_KIND(EP_AVERAGE_POOL) | EP_KIND(EP_MAX_POOL) | EP_KIND(EP_PAD) |
               EP_KIND(EP_RESHAPE),
      .run_several = run_several,
      .wait = run_queue,
      .folds_padding = 1,
  };
  return &backend;
}
