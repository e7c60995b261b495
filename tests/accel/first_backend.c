/* A back end as it was built against version 1 of edgeproof_backend.h, whose layout it spells out. Never change it. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef struct {
  int32_t numbers[26];
  const void *filter;
  const int32_t *bias, *multiplier, *shift;
  const double *scale;
} Layer;

static int open_it(void **self, const char *const *keys, const char *const *values, size_t count, char *error) {
  FILE *log = *self = fopen("seen.txt", "w");
  for (size_t k = 0; k < count; k++) fprintf(log, "%s=%s ", keys[k], values[k]);
  memset(error, 0, 512);
  return 0;
}

static int run(void *log, const Layer *l, void *prepared, const int8_t *input, int8_t *output, char *error) {
  for (int k = 0; k < 26; k++) fprintf(log, "%c%d", k ? ' ' : '\n', l->numbers[k]);
  fprintf(log, " %d %d %d %d %.17g", *(const int8_t *)l->filter, *l->bias, *l->multiplier, *l->shift, *l->scale);
  fprintf(log, " %d %s", *input, (const char *)prepared);
  *output = 77;
  return 0;
}

static int declines(void *log, const Layer *l) { return l->numbers[2] == 2; }
static int prepare(void *log, const Layer *l, const char **prepared, char *error) { return *prepared = "prepared", 0; }
static void release(void *log, void *prepared) { fputs(" released", log); }

static const struct {
  int32_t version, is_hardware;
  const char *name;
  void *open, *declines, *prepare, *run, *release, *close, *allocate, *deallocate;
} backend = {VERSION, 0, "first", open_it, declines, prepare, run, release, fclose};

const void *edgeproof_backend(void) { return &backend; }
