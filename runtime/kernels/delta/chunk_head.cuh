// Where one value head's share of one chunk lies, and its gates.
#pragma once

#include "runtime/kernels/cuda/tile.cuh"
#include "runtime/kernels/delta/kernels.h"

namespace mplan::gpu {

inline constexpr int kTokens = kDeltaNetChunk;
inline constexpr int kKeySize = kMaxDeltaNetHead;
inline constexpr int kSliceCols = kDeltaNetSlice;
static_assert(kTokens == kGroupRows && kSliceCols == kGroupRows);

template <typename T>
using SquareTile = Tile<T, kGroupRows, kGroupRows>;
// Queries, keys, or a slice of a transposed state.
template <typename T>
using KeyTile = Tile<T, kGroupRows, kKeySize>;

// From the value of a gate, in the terms of schema/ops.proto.
struct Gate {
  float b;
  float step;  // a + dt_bias
  float rate;  // -exp(a_log)

  __device__ float LogDecay() const { return rate * (fmaxf(step, 0) + log1pf(expf(-fabsf(step)))); }
};

template <typename T>
class ChunkHead {
 public:
  __device__ ChunkHead(const DeltaNetArgs& args, int chunk, int head)
      : args_(args),
        index_(int64_t{chunk} * args.value_heads + head),
        sequence_(chunk / args.ChunksInSequence()),
        first_(chunk % args.ChunksInSequence() * kTokens),
        head_(head) {}

  // In a grid with a block for each.
  __device__ explicit ChunkHead(const DeltaNetArgs& args)
      : ChunkHead(args, static_cast<int>(blockIdx.x / args.value_heads),
                  static_cast<int>(blockIdx.x % args.value_heads)) {}

  __device__ int64_t index() const { return index_; }
  __device__ bool Holds(int token) const { return first_ + token < args_.length; }
  __device__ int Earlier(int token) const { return args_.Earlier(sequence_, first_ + token); }

  __device__ Region<T> Queries() const {
    return Rows(args_.mixed, KeyHead() * args_.key_size, args_.key_size);
  }
  __device__ Region<T> Keys() const {
    return Rows(args_.mixed, (args_.key_heads + KeyHead()) * args_.key_size, args_.key_size);
  }
  __device__ Region<T> Values(int slice) const {
    return Slice(args_.mixed, slice, 2 * args_.key_heads * args_.key_size);
  }

  // Of a matrix that has all the value heads, from `first_col` on.
  __device__ Region<T> Slice(const Matrix& matrix, int slice, int first_col = 0) const {
    return Rows(matrix, first_col + head_ * args_.value_size + slice * kSliceCols, SliceSize(slice));
  }
  __device__ Region<T> KeyGradient(const Matrix& matrix) const {
    return Rows(matrix, head_ * args_.key_size, args_.key_size);
  }

  __device__ Region<T> Square(void* squares) const {
    return {static_cast<T*>(squares) + index_ * kTokens * kTokens, kTokens, kTokens, kTokens};
  }
  __device__ Region<T> State(void* states, int slice) const {
    return {static_cast<T*>(states) + (index_ * args_.value_size + slice * kSliceCols) * args_.key_size,
            args_.key_size, SliceSize(slice), args_.key_size};
  }

  // Of the gates or their gradient: the token's b, and `value_heads` further on its a.
  __device__ T* GateIn(const Matrix& gates, int token) const { return gates.At<T>(Row() + token, head_); }
  __device__ Gate GateOf(int token) const {
    const T* gate = GateIn(args_.gates, token);
    const int weight = args_.member * args_.value_heads + head_;
    return {.b = gate[0],
            .step = static_cast<float>(gate[args_.value_heads]) +
                    static_cast<float>(*args_.dt_bias.At<T>(0, weight)),
            .rate = -expf(*args_.a_log.At<T>(0, weight))};
  }

  // By a group of warps.
  __device__ void StartLoad(ChunkDecays& to) const {
    const int part = static_cast<int>(threadIdx.x % kGroupThreads);
    if (part < sizeof(ChunkDecays) / sizeof(uint4))
      ptx::StartCopy<16>(reinterpret_cast<uint4*>(&to) + part,
                         reinterpret_cast<uint4*>(args_.decays + index_) + part, true);
  }

 private:
  __device__ int KeyHead() const { return head_ / (args_.value_heads / args_.key_heads); }
  __device__ int SliceSize(int slice) const { return args_.value_size - slice * kSliceCols; }
  __device__ int64_t Row() const { return sequence_ * args_.length + first_; }
  __device__ Region<T> Rows(const Matrix& matrix, int col, int cols) const {
    return {matrix.At<T>(Row(), col), matrix.cols, args_.length - first_, cols};
  }

  const DeltaNetArgs& args_;
  int64_t index_;
  int64_t sequence_;
  int first_;
  int head_;
};

// D at a thread's value number i.
__device__ inline float DecayAt(const ChunkDecays& decays, int i) {
  const int row = RowOf(i);
  const int col = ColOf(i);
  return col <= row && col >= decays.start[row] ? ptx::Exp2(decays.log2_left[row] - decays.log2_left[col])
                                                : 0;
}

// Of a warp in which each lane has two neighbouring tokens: the sum over all earlier lanes.
__device__ inline float SumBeforeLane(float pair) {
#pragma unroll
  for (int lanes = 1; lanes < kWarp; lanes *= 2) {
    const float earlier = FromLane(pair, max(Lane() - lanes, 0));
    if (Lane() >= lanes) pair += earlier;
  }
  const float before = FromLane(pair, max(Lane() - 1, 0));
  return Lane() > 0 ? before : 0;
}

}  // namespace mplan::gpu
