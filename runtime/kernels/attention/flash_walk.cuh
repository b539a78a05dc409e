// What flash attention's passes share: a block keeps its rows, and walks over the columns that they see.
#pragma once

#include "runtime/kernels/attention/flash.h"
#include "runtime/kernels/cuda/tile.cuh"
#include "runtime/kernels/random.h"

namespace mplan::gpu {

// A kernel's sizes. Smaller heads are padded to kQk and kV.
template <typename TheEngine, typename TheElement, int kQkSize, int kVSize, int kGroups, int kStepCols>
struct FlashTiling {
  using Engine = TheEngine;
  using T = TheElement;
  static constexpr int kQk = kQkSize;
  static constexpr int kV = kVSize;
  static constexpr int kThreads = kGroups * kGroupThreads;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kCols = kStepCols;
};

// Blocks run through all spans for so many heads before the next, whose keys and values then stay in L2.
inline constexpr int kHeadsTogether = 16;

template <typename Tiling>
Grid FlashGrid(const FlashArgs& args, const FlashSide& side, int heads, size_t shared_bytes) {
  return {dim3(args.batch * CeilDiv(side.rows, Tiling::kRows) * heads), dim3(Tiling::kThreads), shared_bytes};
}

template <typename Tiling>
class FlashWalk {
  using T = typename Tiling::T;
  static constexpr int kCols = Tiling::kCols;

 public:
  // `heads` is FlashGrid's.
  __device__ FlashWalk(const FlashArgs& args, const FlashSide& own, const FlashSide& other, int heads)
      : own_rows_(own.rows), other_rows_(other.rows) {
    const int spans = args.batch * static_cast<int>(CeilDiv(own.rows, Tiling::kRows));
    const int first_head = static_cast<int>(blockIdx.x) / (spans * kHeadsTogether) * kHeadsTogether;
    const int together = min(kHeadsTogether, heads - first_head);
    const int turn = static_cast<int>(blockIdx.x) - first_head * spans;
    head_ = first_head + turn % together;
    span_ = own.spans[turn / together];
#pragma unroll
    for (int half = 0; half < 2; ++half) seen_[half] = Holds(half) ? own.seen[Token(half)] : Seen{};
  }

  __device__ int head() const { return head_; }
  __device__ int64_t sequence() const { return span_.sequence; }

  // Of a thread's two rows, within the sequence and among all.
  __device__ int Row(int half) const { return span_.first_row + RowOfHalf(half); }
  __device__ int64_t Token(int half) const { return sequence() * own_rows_ + Row(half); }
  __device__ bool Holds(int half) const { return Row(half) < own_rows_; }

  // Steps start at a multiple of dropout's groups.
  __device__ int first_col() const { return span_.by_any.first / kDropoutGroup * kDropoutGroup; }
  __device__ int end_col() const { return span_.by_any.end; }

  __device__ Region<T> Own(const HeadRows& rows, int head, int size) const {
    return Of(rows, sequence() * own_rows_ + span_.first_row, own_rows_ - span_.first_row, head, size);
  }
  __device__ Region<T> Other(const HeadRows& rows, int head, int size, int col) const {
    return Of(rows, sequence() * other_rows_ + col, end_col() - col, head, size);
  }

  // Gives what a row does not see, in the step from `col` on, the score -infinity.
  __device__ void Mask(Sums<kCols>& scores, int col) const {
    if (col >= span_.by_all.first && col + kCols <= span_.by_all.end) return;
    const int own = col + ColOf(0);
    scores.Each([&](float& score, int i) {
      const int offset = ColOf(i) - ColOf(0);
      const Seen& seen = seen_[HalfOf(i)];
      if (offset < seen.first - own || offset >= seen.end - own) score = -INFINITY;
    });
  }

  // Bit i says whether dropout keeps a thread's weight number i. The rows are queries.
  __device__ uint64_t KeptKeys(const FlashDropout& dropout, int head, int col) const {
    const int half = Lane() % 2;
    const int64_t position = Holds(half) ? dropout.global_positions[Token(half)] : 0;
    const int64_t first_group = FirstGroup(dropout, head, other_rows_) + col / kDropoutGroup + Lane() % 4 / 2;
    uint64_t kept = 0;
    // Each of a row's four threads draws for a quarter of the pairs.
#pragma unroll 1
    for (int pair = 0; pair < kCols / 4; pair += 4) {
      const uint32_t drawn = DropoutKeeps(dropout.key, dropout.probability, position, first_group + pair / 2);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        kept |= uint64_t{FromLane(drawn, Lane() / 4 * 4 + j) >> ColOf(0) & 3} << 2 * (pair + j);
    }
    return kept;
  }

  // The same where the rows are keys.
  __device__ uint64_t KeptQueries(const FlashDropout& dropout, int head, int col) const {
    uint64_t kept = 0;
    // Each of a column's eight threads draws for an eighth of the weights.
#pragma unroll 1
    for (int first = 0; first < kCols / 2; first += 8) {
      const int own = first + Lane() / 4;
      const int query = col + ColOf(own);
      const int64_t position =
          query < other_rows_ ? dropout.global_positions[sequence() * other_rows_ + query] : 0;
      const uint32_t drawn =
          DropoutKeeps(dropout.key, dropout.probability, position,
                       FirstGroup(dropout, head, own_rows_) + Row(HalfOf(own)) / kDropoutGroup);
#pragma unroll
      for (int j = 0; j < 8; ++j)
        kept |= uint64_t{FromLane(drawn, 4 * j + Lane() % 4) >> Lane() / 4 & 1} << (first + j);
    }
    return kept;
  }

 private:
  __device__ static Region<T> Of(const HeadRows& rows, int64_t first, int count, int head, int size) {
    return {static_cast<T*>(rows.data) + first * rows.stride + head * size, rows.stride, count, size};
  }
  __device__ static int64_t FirstGroup(const FlashDropout& dropout, int head, int keys) {
    return (dropout.first_head + head) * CeilDiv(keys, kDropoutGroup);
  }

  int own_rows_;
  int other_rows_;
  int head_;
  Span span_;
  Seen seen_[2];
};

}  // namespace mplan::gpu
