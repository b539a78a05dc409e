// The order of one dataset's samples.
//
// Its sequences are shuffled and joined into a stream, epoch after epoch. A leg cuts the parts of the stream
// that are still unread into windows, and shuffles those. In a run's first leg all is unread, and both
// shuffles are Megatron's.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/data/indexed_dataset.h"
#include "runtime/data/samples/table.h"

namespace mplan {

// What one leg does with the dataset.
struct Visit {
  bool is_megatrons = false;
  int64_t seq_length = 0;
  uint32_t seed = 0;
  int64_t requested = 0;
  int64_t taken = 0;
  // In a cyclic order, which of its samples were read. Otherwise they are the first.
  std::function<std::vector<bool>()> scattered;
};

// The arrays of a dataset's table.
struct SourceArrays {
  enum : uint8_t {
    kSequences,    // u32: the stream, counted from the split's first sequence.
    kLandmarks,    // i64: its tokens before every kLandmarkInterval-th sequence.
    kPartStarts,   // i64: where each unread part starts in it.
    kPartOffsets,  // i64: the unread tokens before each part, and then all of them.
    kWindows,      // u32: the window of each sample.
    kWideWindows,  // u64: instead, where there are too many.
    kFirstEnd,     // i64: the tokens in the epochs that Megatron's order shuffled.
  };
  // A sample finds its sequence from the nearest landmark, which spares a table of all windows.
  static constexpr int64_t kLandmarkInterval = 16;
};

// Megatron takes the fewest epochs, and at least one, that hold the requested samples.
struct Epochs {
  int64_t count = 0;
  int64_t windows = 0;
  // A last epoch that the run uses only in part is shuffled apart, so that the earlier ones are
  // seen whole. These count what comes before it, and are zero if it is mixed in.
  int64_t leading_count = 0;
  int64_t leading_windows = 0;
};
Epochs CountEpochs(int64_t tokens, int64_t seq_length, int64_t requested);

// The table for the last visit, after the others. The sequences must hold two tokens or more.
void OrderSource(const IndexedDataset& dataset, Range sequences, const std::vector<Visit>& visits,
                 TableWriter& table);

}  // namespace mplan
