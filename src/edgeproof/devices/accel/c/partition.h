/* A run of operators that the delegate has taken over: one node of the runtime's graph. */
#ifndef EDGEPROOF_PARTITION_H
#define EDGEPROOF_PARTITION_H

#include "engine.h"
#include "tflite_abi.h"

typedef struct Partition Partition;

/* `numbers` has each operator's number among the layers. NULL if memory runs out. */
Partition *ep_partition_open(TflContext *context, const TflPartition *given, Engine *engine, const int *numbers);
void ep_partition_close(Partition *partition);
/* Both give 0 for success, and otherwise write the cause to `error`. */
int ep_partition_prepare(Partition *partition, TflContext *context, char *error);
int ep_partition_run(Partition *partition, TflContext *context, char *error);

#endif
