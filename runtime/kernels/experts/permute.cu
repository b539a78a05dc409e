// Moving rows between the order of the tokens and that of the experts.
#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/warp.cuh"
#include "runtime/kernels/experts/kernels.h"

namespace mplan::gpu {
namespace {

constexpr int kChoicesInFlight = 2;
constexpr int kChunksInFlight = 4;
constexpr int kWarpCols = kWarp * kChunk;

template <typename T, bool kWide>
__global__ void PermuteKernel(PermuteArgs args) {
  const auto [token, col] = PlaceInChunkGrid(args.x.cols);
  AwaitEarlierKernels();
  if (token >= args.x.rows) return;
  const Chunk<T> x = Load<T, kWide>(args.x, token, col);
  for (int first = 0; first < args.top_k; first += kChoicesInFlight) {
    int rows[kChoicesInFlight];
#pragma unroll
    for (int i = 0; i < kChoicesInFlight; ++i)
      rows[i] = first + i < args.top_k ? args.rows[token * args.top_k + first + i] : -1;
#pragma unroll
    for (const int row : rows) {
      if (row >= 0) Store<T, kWide>(args.out, row, col, Unpack(x));
    }
  }
}

template <typename T, bool kWide>
__global__ void UnpermuteKernel(UnpermuteArgs args) {
  const auto [token, col] = PlaceInChunkGrid(args.out.cols);
  AwaitEarlierKernels();
  if (token >= args.out.rows) return;
  const ExpertOutputs& outputs = args.outputs;
  const Chunk<T> addend = Load<T, kWide>(args.addend, token, col);
  Floats sum;
  for (int first = 0; first < outputs.top_k; first += kChoicesInFlight) {
    int rows[kChoicesInFlight];
    float weights[kChoicesInFlight];
#pragma unroll
    for (int i = 0; i < kChoicesInFlight; ++i) {
      const int64_t pair = token * outputs.top_k + first + i;
      const bool chosen = first + i < outputs.top_k;
      rows[i] = chosen ? outputs.rows[pair] : -1;
      weights[i] = chosen && outputs.weights != nullptr ? outputs.weights[pair] : 1.0F;
    }
#pragma unroll 1
    for (int64_t part = 0; part < outputs.y.rows; part += outputs.pairs) {
      Chunk<T> loaded[kChoicesInFlight];
#pragma unroll
      for (int i = 0; i < kChoicesInFlight; ++i) {
        if (rows[i] >= 0) loaded[i] = Load<T, kWide>(outputs.y, part + rows[i], col);
      }
#pragma unroll
      for (int i = 0; i < kChoicesInFlight; ++i) {
        const Floats y = Unpack(loaded[i]);
#pragma unroll
        for (int j = 0; j < kChunk; ++j) sum[j] = fmaf(weights[i], y[j], sum[j]);
      }
    }
  }
  Store<T, kWide>(args.out, token, col, sum + Unpack(addend));
}

// A lane's chunks of a stretch of a row that its warp reads at once.
template <typename T, bool kWide>
struct Stretch {
  static constexpr int kCols = kChunksInFlight * kWarpCols;

  __device__ Stretch(const Matrix& matrix, int64_t row, int col) {
#pragma unroll
    for (int i = 0; i < kChunksInFlight; ++i) {
      if (col + i * kWarpCols < matrix.cols) chunks[i] = Load<T, kWide>(matrix, row, col + i * kWarpCols);
    }
  }

  __device__ void StoreTimes(float factor, const Matrix& matrix, int64_t row, int col) const {
#pragma unroll
    for (int i = 0; i < kChunksInFlight; ++i) {
      Floats values = Unpack(chunks[i]);
#pragma unroll
      for (float& value : values.values) value *= factor;
      if (col + i * kWarpCols < matrix.cols) Store<T, kWide>(matrix, row, col + i * kWarpCols, values);
    }
  }

  __device__ float Dot(const Stretch& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kChunksInFlight; ++i) {
      const Floats a = Unpack(chunks[i]);
      const Floats b = Unpack(other.chunks[i]);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) sum = fmaf(a[j], b[j], sum);
    }
    return sum;
  }

  Chunk<T> chunks[kChunksInFlight];
};

// Where a rank has all the group's tokens, most have no row. Then a warp takes a token, and mostly returns.
bool IsSparse(const Matrix& sorted, int64_t pairs) { return sorted.rows < pairs && sorted.cols > kWarp; }

__device__ bool HasAnyRow(const int32_t* rows, int top_k) {
  bool has = false;
  for (int choice = Lane(); choice < top_k; choice += kWarp) has |= rows[choice] >= 0;
  return __any_sync(~0U, has);
}

template <typename T, bool kWide>
__global__ void SparsePermuteKernel(PermuteArgs args) {
  using Piece = Stretch<T, kWide>;
  AwaitEarlierKernels();
  const int64_t token = WarpIndex();
  const int32_t* const rows = args.rows + token * args.top_k;
  if (token >= args.x.rows || !HasAnyRow(rows, args.top_k)) return;
  for (int col = Lane() * kChunk; col < args.x.cols; col += Piece::kCols) {
    const Piece x(args.x, token, col);
    for (int choice = 0; choice < args.top_k; ++choice) {
      if (rows[choice] >= 0) x.StoreTimes(1, args.out, rows[choice], col);
    }
  }
}

template <typename T, bool kWide>
__global__ void SparseUnpermuteKernel(UnpermuteArgs args) {
  using Piece = Stretch<T, kWide>;
  AwaitEarlierKernels();
  const ExpertOutputs& outputs = args.outputs;
  const int64_t token = WarpIndex();
  if (token >= args.out.rows) return;
  const int64_t first = token * outputs.top_k;
  const int choices = HasAnyRow(outputs.rows + first, outputs.top_k) ? outputs.top_k : 0;
  if (choices == 0 && args.addend.data == args.out.data) return;
  for (int col = Lane() * kChunk; col < args.out.cols; col += Piece::kCols) {
    const Piece addend(args.addend, token, col);
    Floats sums[kChunksInFlight];
    for (int64_t pair = first; pair < first + choices; ++pair) {
      if (outputs.rows[pair] < 0) continue;
      const Piece y(outputs.y, outputs.rows[pair], col);
      const float weight = outputs.weights != nullptr ? outputs.weights[pair] : 1.0F;
#pragma unroll
      for (int i = 0; i < kChunksInFlight; ++i) sums[i] = sums[i] + Unpack(y.chunks[i]) * weight;
    }
#pragma unroll
    for (int i = 0; i < kChunksInFlight; ++i) {
      if (col + i * kWarpCols < args.out.cols)
        Store<T, kWide>(args.out, token, col + i * kWarpCols, sums[i] + Unpack(addend.chunks[i]));
    }
  }
}

// A warp takes one pair.
template <typename T, bool kWide>
__global__ void UnpermuteBackwardKernel(UnpermuteBackwardArgs args) {
  using Piece = Stretch<T, kWide>;
  AwaitEarlierKernels();
  const ExpertOutputs& outputs = args.outputs;
  if (WarpIndex() >= outputs.pairs) return;
  const int pair = WarpIndex();
  const int row = outputs.rows[pair];
  const float weight = outputs.weights[pair];
  float sum = 0;
  for (int col = Lane() * kChunk; row >= 0 && col < args.d_out.cols; col += Piece::kCols) {
    const Piece d_out(args.d_out, args.is_sorted ? row : pair / outputs.top_k, col);
#pragma unroll 1
    for (int64_t part = 0; part < outputs.y.rows; part += outputs.pairs)
      sum += d_out.Dot(Piece(outputs.y, part + row, col));
    d_out.StoreTimes(weight, args.d_y, row, col);
  }
  sum = WarpSum(sum);
  if (Lane() == 0 && (row >= 0 || !args.keeps_others)) args.d_weights[pair] = sum;
}

// How many of a sender's rows come before those of an expert.
__device__ int RowsBefore(const Arrivals& arrivals, int sender, int expert) {
  const int32_t* offsets = arrivals.offsets + sender * arrivals.stride;
  return offsets[expert] - offsets[0];
}

// The regrouped row of the sender's row with this number. The whole warp calls it.
__device__ int RegroupedRow(const Arrivals& arrivals, int sender, int row) {
  int expert = 0;
  for (int beyond = arrivals.experts; beyond - expert > 1;) {
    const int middle = (expert + beyond) / 2;
    (RowsBefore(arrivals, sender, middle) <= row ? expert : beyond) = middle;
  }
  int earlier = 0;
  for (int other = Lane(); other < arrivals.senders; other += kWarp) {
    if (other != sender) earlier += RowsBefore(arrivals, other, other < sender ? expert + 1 : expert);
  }
  return row + WarpSum(earlier);
}

// The same for a row counted over all senders, or -1 if fewer arrived.
__device__ int RegroupedRow(const Arrivals& arrivals, int row) {
  for (int first = 0; first < arrivals.senders; first += kWarp) {
    const int sender = first + Lane();
    const int sent = sender < arrivals.senders ? RowsBefore(arrivals, sender, arrivals.experts) : 0;
    const int end = WarpRunningSum(sent);
    const int lane = __ffs(__ballot_sync(~0U, row < end)) - 1;
    if (lane >= 0) return RegroupedRow(arrivals, first + lane, row - FromLane(end - sent, lane));
    row -= FromLane(end, kWarp - 1);
  }
  return -1;
}

// A warp takes one row at a time.
template <typename T, bool kWide>
__global__ void RegroupKernel(RegroupArgs args) {
  using Piece = Stretch<T, kWide>;
  AwaitEarlierKernels();
  for (int arrived = WarpIndex();; arrived += gridDim.x * (blockDim.x / kWarp)) {
    const int regrouped = RegroupedRow(args.arrivals, arrived);
    if (regrouped < 0) return;
    for (int col = Lane() * kChunk; col < args.x.cols; col += Piece::kCols) {
      Piece(args.x, args.inverse ? regrouped : arrived, col)
          .StoreTimes(1, args.out, args.inverse ? arrived : regrouped, col);
    }
  }
}

// Of all senders. The whole warp calls it.
__device__ int RowsBefore(const Arrivals& arrivals, int expert) {
  int rows = 0;
  for (int sender = Lane(); sender < arrivals.senders; sender += kWarp)
    rows += RowsBefore(arrivals, sender, expert);
  return WarpSum(rows);
}

__global__ void ExpertOffsetsKernel(ExpertOffsetsArgs args) {
  AwaitEarlierKernels();
  const int expert = WarpIndex();
  if (expert > args.arrivals.experts) return;
  const int rows = RowsBefore(args.arrivals, expert);
  if (Lane() == 0) args.out[expert] = rows;
}

// A thread takes a pair, and its warp helps to place it. The first warps also take an offset each.
__global__ void PlaceArrivalsKernel(PlaceArrivalsArgs args) {
  AwaitEarlierKernels();
  const Arrivals& arrivals = args.arrivals;
  if (const int64_t expert = WarpIndex(); expert <= arrivals.experts) {
    const int rows = RowsBefore(arrivals, expert);
    if (Lane() == 0) args.first.offsets[expert] = min(rows, args.chunk_rows);
    if (Lane() == 0 && args.later.offsets != nullptr)
      args.later.offsets[expert] = max(rows - args.chunk_rows, 0);
  }
  const int64_t pair = FlatIndex();
  const bool exists = pair < args.pairs;
  const int sender = exists ? pair / (args.pairs / arrivals.senders) : 0;
  const int sent = exists ? args.all_rows[pair] - arrivals.offsets[sender * arrivals.stride] : -1;
  int row = -1;
  for (unsigned own = __ballot_sync(~0U, sent >= 0 && sent < RowsBefore(arrivals, sender, arrivals.experts));
       own != 0; own &= own - 1) {
    const int lane = __ffs(own) - 1;
    const int placed = RegroupedRow(arrivals, FromLane(sender, lane), FromLane(sent, lane));
    if (Lane() == lane) row = placed;
  }
  if (!exists) return;
  args.first.rows[pair] = row < args.chunk_rows ? row : -1;
  if (args.later.rows != nullptr) args.later.rows[pair] = max(row - args.chunk_rows, -1);
}

}  // namespace

void Launch(const PermuteArgs& args, cudaStream_t stream) {
  WithLayout(args.x.type, AllWide({args.x, args.out}), [&]<typename T, bool kWide>() {
    if (IsSparse(args.out, args.x.rows * args.top_k))
      return Run(SparsePermuteKernel<T, kWide>, WarpGrid(args.x.rows), stream, args);
    Run(PermuteKernel<T, kWide>, ChunkGrid(args.x.rows, args.x.cols), stream, args);
  });
}

void Launch(const UnpermuteArgs& args, cudaStream_t stream) {
  WithLayout(args.out.type, AllWide({args.outputs.y, args.addend, args.out}), [&]<typename T, bool kWide>() {
    if (IsSparse(args.outputs.y, args.outputs.pairs))
      return Run(SparseUnpermuteKernel<T, kWide>, WarpGrid(args.out.rows), stream, args);
    Run(UnpermuteKernel<T, kWide>, ChunkGrid(args.out.rows, args.out.cols), stream, args);
  });
}

void Launch(const UnpermuteBackwardArgs& args, cudaStream_t stream) {
  WithLayout(args.d_y.type, AllWide({args.outputs.y, args.d_out, args.d_y}), [&]<typename T, bool kWide>() {
    Run(UnpermuteBackwardKernel<T, kWide>, WarpGrid(args.outputs.pairs), stream, args);
  });
}

void Launch(const RegroupArgs& args, cudaStream_t stream) {
  WithLayout(args.x.type, AllWide({args.x, args.out}), [&]<typename T, bool kWide>() {
    Run(RegroupKernel<T, kWide>, Capped(WarpGrid(args.x.rows)), stream, args);
  });
}

void Launch(const PlaceArrivalsArgs& args, cudaStream_t stream) {
  Run(PlaceArrivalsKernel, FlatGrid(std::max<int64_t>(args.pairs, (args.arrivals.experts + 1) * kWarp)),
      stream, args);
}

void Launch(const ExpertOffsetsArgs& args, cudaStream_t stream) {
  Run(ExpertOffsetsKernel, WarpGrid(args.arrivals.experts + 1), stream, args);
}

}  // namespace mplan::gpu
