// The ops that set a run up and arrange its batches, added to a case as those of ops.h are.
#pragma once

#include "runtime/selftest/kernels/case.h"

namespace mplan {

// A bucket's weights and its shard, as one of two members on the tensor and data axes.
void AddInitialize(Case& c, int member);
void AddRopeTable(Case& c, Shape shape);

// Both take three samples of that length, which the case's context axis divides.
void AddSplitBatch(Case& c, int64_t length);
void AddFindDocuments(Case& c, int64_t length, int64_t vocab);

void AddCopyOfTiles(Case& c, Shape tile);

}  // namespace mplan
