// The scratch memory that the compiler budgets for each kernel. The runtime picks only
// algorithms that fit what a plan gave it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "support/units.h"

namespace mplan {

// The size of the buffer that holds a StepState, with room for later fields.
inline constexpr int64_t kStepStateBytes = 256;

// What cuBLASLt recommends for Hopper.
inline constexpr int64_t kGemmWorkspaceBytes = 32 * kMiB;

// Reductions leave at most this many partial results and add them in a fixed order, so that
// they repeat bit for bit.
inline constexpr int64_t kMaxPartialSums = 1024;

constexpr int64_t ColumnSumWorkspaceBytes(int64_t rows, int64_t cols) {
  return std::min(rows, kMaxPartialSums) * cols * 4;
}

constexpr int64_t NormBackwardWorkspaceBytes(int64_t rows, int64_t cols) {
  return 2 * ColumnSumWorkspaceBytes(rows, cols);
}

inline constexpr int64_t kSumSquaresWorkspaceBytes = kMaxPartialSums * 8;

// Of one run of MeasureUpdate.
inline constexpr int64_t kRunPartialSums = 256;
constexpr int64_t MeasureUpdateWorkspaceBytes(int64_t runs) { return runs * kRunPartialSums * 3 * 8; }

constexpr int64_t EmbedBackwardWorkspaceBytes(int64_t rows) { return 32 * rows + kMiB; }

// SortByExpert counts the kept and the dropped pairs of each expert in at most this many runs.
inline constexpr int64_t kMaxSortRuns = 128;

// `all_tokens` is micro_batch * seq_length, of which this rank has `tokens`.
constexpr int64_t SortByExpertWorkspaceBytes(int64_t all_tokens, int64_t tokens, int64_t top_k,
                                             int64_t experts) {
  return 4 * (all_tokens + tokens) * top_k + 8 * experts * kMaxSortRuns;
}

// Of the sum of one group's rows.
inline constexpr int64_t kMaxGroupPartialSums = 16;

constexpr int64_t GroupedBiasWorkspaceBytes(int64_t groups, int64_t outputs) {
  return 4 * kMaxGroupPartialSums * groups * outputs;
}

// Lays out the parts of a workspace, each aligned as a buffer is.
class WorkspaceParts {
 public:
  // Returns where the part starts.
  constexpr int64_t Add(int64_t bytes) { return std::exchange(bytes_, bytes_ + RoundUp(bytes, kAlignment)); }
  constexpr int64_t bytes() const { return bytes_; }

 private:
  static constexpr int64_t kAlignment = 256;

  int64_t bytes_ = 0;
};

}  // namespace mplan
