// Casts with block scales, and casts of rows in groups. A thread block takes a square of 128, and each thread
// a patch of it, so that half a warp has a run of eight rows.
#include "runtime/kernels/elementwise/nonlinearity.cuh"
#include "runtime/kernels/experts/blocks.cuh"
#include "runtime/kernels/experts/kernels.h"
#include "runtime/kernels/fp8/cast.cuh"

namespace mplan::gpu {
namespace {

constexpr int kSide = kFp8Block;
constexpr int kPatches = kSide / kChunk;  // Along a side.
constexpr int kThreads = kPatches * kPatches;

enum class Format : uint8_t { kE4m3, kE5m2, kBlockwise };

__device__ int Across() { return threadIdx.x % kPatches; }
__device__ int Down() { return threadIdx.x / kPatches; }

struct Square {
  int block;   // Its number down the rows.
  int matrix;  // Of a weight.
  int top;
  int end;  // Of its group's rows.
  int left;
  int col_end;
  int64_t transposed_offset;  // Of the element (top, 0).
  int64_t transposed_pitch;
  int transposed_length;

  __device__ int row(int i) const { return top + Down() * kChunk + i; }
  __device__ int col() const { return left + Across() * kChunk; }
  __device__ bool Has(int i) const { return row(i) < end && col() < col_end; }
  // What lies outside is read from inside and then dropped: without a branch, all loads start together.
  __device__ int RowToRead(int i) const { return max(min(row(i), end - 1), 0); }
  __device__ int ColToRead() const { return min(col(), col_end - kChunk); }
};

// Calls body(square) for this thread block's squares of the first `cols` columns. An empty group has one,
// whose transpose is zero.
__device__ void ForEachSquare(const BlockOutput& to, int cols, const auto& body) {
  const auto rows = static_cast<int>(to.cast.rows);
  const auto across = static_cast<int>(Fp8Blocks(cols));
  const int each = rows / max(to.matrices, 1);
  const auto down_each = static_cast<int>(Fp8Blocks(each));
  const int down = to.matrices > 0 ? to.matrices * down_each : CountBlocks<kSide>(to.groups, rows);
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < static_cast<unsigned>(down * across); index += gridDim.x) {
    Square square = {.block = static_cast<int>(index / across),
                     .left = static_cast<int>(index % across * kSide),
                     .col_end = cols};
    if (to.groups.offsets != nullptr) {
      const BlockOfRows found = FindBlock<kSide>(to.groups, rows, square.block);
      if (found.row >= found.end && found.row > found.first) continue;
      square.top = found.row, square.end = found.end;
      square.transposed_offset = int64_t{square.block} * kSide;
      square.transposed_pitch = PaddedRows(rows, to.groups.count);
      square.transposed_length = kSide;
    } else {
      square.matrix = square.block / down_each;
      const int within = square.block % down_each * kSide;
      square.top = square.matrix * each + within, square.end = (square.matrix + 1) * each;
      square.transposed_offset = square.matrix * to.cast.cols * each + within;
      square.transposed_pitch = each;
      square.transposed_length = each - within;
    }
    body(square);
  }
}

template <typename Combine>
__device__ float AlongRow(float value, Combine combine) {
#pragma unroll
  for (int lanes = kPatches / 2; lanes > 0; lanes /= 2) value = combine(value, Exchange(value, lanes));
  return value;
}

__device__ float Larger(float a, float b) { return fmaxf(a, b); }

__device__ float Largest(const Floats& values) {
  float largest = 0;
#pragma unroll
  for (const float value : values.values) largest = fmaxf(largest, fabsf(value));
  return largest;
}

// Blockwise, with the scale of each row's block.
struct ScaledPatch : Patch {
  float scales[kChunk];
};

// Casts a patch again, in the blocks of its columns.
__device__ void Recast(const BlockOutput& to, const Square& square, ScaledPatch& patch) {
  __shared__ float of_warps[kThreads / kWarp][kSide];
  __shared__ float inverses[kSide];
  Floats largest;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const Floats values = Widen<false>(patch.rows[i]) * patch.scales[i];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) largest[j] = fmaxf(largest[j], fabsf(values[j]));
  }
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    largest[j] = fmaxf(largest[j], Exchange(largest[j], kPatches));
    if (Lane() < kPatches) of_warps[threadIdx.x / kWarp][j * kPatches + Across()] = largest[j];
  }
  __syncthreads();
  if (threadIdx.x < kSide) {
    float amax = 0;
#pragma unroll
    for (const auto& of_warp : of_warps) amax = fmaxf(amax, of_warp[threadIdx.x]);
    const float scale = BlockScaleFor(amax);
    inverses[threadIdx.x] = ReciprocalOfScale(scale);
    if (const int col = square.col() + Down(); col < square.col_end)
      to.transposed_scales[square.block * to.cast.cols + col] = scale;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    Floats values = Widen<false>(patch.rows[i]) * patch.scales[i];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] *= inverses[j * kPatches + Across()];
    patch.rows[i] = Narrow<false>(values);
  }
}

// It passes through shared memory, so that each column is written as one cache line.
template <bool kBlockwise>
__device__ void StoreTransposed(const BlockOutput& to, const Square& square, ScaledPatch& patch) {
  // Each run of columns has its own order of patches, which spreads the writes over the banks.
  __shared__ uint2 turned[kSide][kPatches];
  if (kBlockwise && to.matrices == 0) Recast(to, square, patch);
  if (kBlockwise && to.matrices > 0 && threadIdx.x == 0) {
    const int64_t down_each = Fp8Blocks(to.cast.rows / to.matrices);
    to.transposed_scales[(square.matrix * Fp8Blocks(to.cast.cols) + square.left / kSide) * down_each +
                         square.block % down_each] = patch.scales[0];
  }
  const Patch columns = Transposed(patch);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) turned[Across() * kChunk + i][Down() ^ Across()] = columns.rows[i];
  __syncthreads();
  uint8_t* const start = to.cast.transposed + square.transposed_offset + Across() * kChunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const int col = i * kPatches + Down();
    if (square.left + col < square.col_end && Across() * kChunk < square.transposed_length)
      StoreBytes(start + (square.left + col) * square.transposed_pitch, turned[col][Across() ^ col / kChunk]);
  }
  __syncthreads();
}

template <Format kFormat>
class SquareCaster {
 public:
  static constexpr bool kBlockwise = kFormat == Format::kBlockwise;

  __device__ explicit SquareCaster(const BlockOutput& to) : to_(to), delayed_(to.cast) {}

  // Casts row i of the patch. `amax` is that of a weight's whole square.
  __device__ void Cast(const Square& square, int i, const Floats& exact, ScaledPatch& patch, float amax = 0) {
    const Chunk<Bf16> chunk = square.Has(i) ? Pack<Bf16>(exact) : Chunk<Bf16>{};
    if constexpr (kBlockwise) {
      const Floats values = Unpack(chunk);
      patch.scales[i] = BlockScaleFor(fmaxf(amax, AlongRow(Largest(values), Larger)));
      patch.rows[i] = Narrow<false>(values * ReciprocalOfScale(patch.scales[i]));
    } else {
      patch.rows[i] = delayed_(chunk);
    }
  }

  __device__ void Store(const Square& square, ScaledPatch& patch) const {
    const Fp8Output& cast = to_.cast;
    const int64_t across = Fp8Blocks(cast.cols);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (cast.out == nullptr || !square.Has(i)) continue;
      StoreBytes(cast.out + square.row(i) * cast.cols + square.col(), patch.rows[i]);
      const bool is_weight = to_.matrices > 0;
      if (kBlockwise && Across() == 0 && (!is_weight || square.row(i) == square.top))
        to_.out_scales[(is_weight ? square.block : square.row(i)) * across + square.left / kSide] =
            patch.scales[i];
    }
    if (cast.transposed != nullptr) StoreTransposed<kBlockwise>(to_, square, patch);
  }

  __device__ void Report() const {
    if constexpr (!kBlockwise) delayed_.Report(to_.cast.amax);
  }

 private:
  struct Nothing {
    __device__ explicit Nothing(const Fp8Output& /*cast*/) {}
  };

  const BlockOutput& to_;
  std::conditional_t<kBlockwise, Nothing, Caster<kFormat == Format::kE5m2>> delayed_;
};

template <Format kFormat>
__global__ void __launch_bounds__(kThreads, 3)
    QuantizeKernel(const __grid_constant__ BlockQuantizeArgs args) {
  AwaitEarlierKernels();
  SquareCaster<kFormat> caster(args.result);
  ForEachSquare(args.result, args.x.cols, [&](const Square& square) {
    Chunk<Bf16> chunks[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      chunks[i] = Load<true>(args.x.At<Bf16>(square.RowToRead(i), square.ColToRead()), kChunk);
    float amax = 0;
    if (caster.kBlockwise && args.result.matrices > 0) {
#pragma unroll
      for (const Chunk<Bf16>& chunk : chunks) amax = fmaxf(amax, Largest(Unpack(chunk)));
      amax = BlockReduce(amax, 0.0F, Larger);
    }
    ScaledPatch patch;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) caster.Cast(square, i, Unpack(chunks[i]), patch, amax);
    caster.Store(square, patch);
  });
  caster.Report();
}

template <bool kBlockwise>
__global__ void __launch_bounds__(kThreads, kBlockwise ? 3 : 4)
    TransposeKernel(const __grid_constant__ BlockTransposeArgs args) {
  AwaitEarlierKernels();
  const auto& [x, to] = args;
  ForEachSquare(to, x.cols, [&](const Square& square) {
    int rows[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      rows[i] =
          to.groups.tokens != nullptr && square.Has(i) ? to.groups.tokens[square.row(i)] : square.row(i);
    ScaledPatch patch;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      patch.rows[i] =
          square.Has(i) ? *reinterpret_cast<const uint2*>(x.data + rows[i] * x.cols + square.col()) : uint2{};
      const int64_t row_of_scales = to.matrices > 0 ? square.block : rows[i];
      patch.scales[i] =
          kBlockwise && square.Has(i) ? x.scales[row_of_scales * Fp8Blocks(x.cols) + square.left / kSide] : 0;
    }
    StoreTransposed<kBlockwise>(to, square, patch);
  });
}

template <Format kFormat>
__global__ void __launch_bounds__(kThreads, 2)
    SwigluKernel(const __grid_constant__ SwigluBlockCastArgs args) {
  AwaitEarlierKernels();
  const int64_t width = args.x.cols / 2;
  SquareCaster<kFormat> caster(args.result);
  ForEachSquare(args.result, width, [&](const Square& square) {
    ScaledPatch patch;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const int row = square.RowToRead(i), col = square.ColToRead();
      const Floats active =
          Gated<Nonlinearity::kSwiglu>(LoadBf16(args.x, row, col), LoadBf16(args.x, row, width + col));
      caster.Cast(square, i, active * (args.row_weights != nullptr ? args.row_weights[row] : 1), patch);
    }
    caster.Store(square, patch);
  });
  caster.Report();
}

template <Format kFormat>
__global__ void __launch_bounds__(kThreads, 2)
    SwigluBackwardKernel(const __grid_constant__ SwigluBlockCastArgs args) {
  AwaitEarlierKernels();
  const auto width = static_cast<int>(args.d_out.cols);
  SquareCaster<kFormat> caster(args.result);
  ForEachSquare(args.result, width, [&](Square square) {
    ScaledPatch gates, ups;
    Floats d_weights;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const int row = square.RowToRead(i), col = square.ColToRead();
      const Floats gate = LoadBf16(args.x, row, col), up = LoadBf16(args.x, row, width + col);
      const Floats d_out = LoadBf16(args.d_out, row, col);
      const Floats active = Gated<Nonlinearity::kSwiglu>(gate, up);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) d_weights[i] = fmaf(active[j], d_out[j], d_weights[i]);
      Floats d_gate, d_up;
      GatedBackward<Nonlinearity::kSwiglu>(
          gate, up, d_out * (args.row_weights != nullptr ? args.row_weights[row] : 1), d_gate, d_up);
      caster.Cast(square, i, d_gate, gates);
      caster.Cast(square, i, d_up, ups);
    }
    if (args.row_weights != nullptr) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const float sum = AlongRow(square.Has(i) ? d_weights[i] : 0, [](float a, float b) { return a + b; });
        if (Across() == 0 && square.Has(i))
          args.workspace[square.left / kSide * args.x.rows + square.row(i)] = sum;
      }
    }
    caster.Store(square, gates);
    square.left += width, square.col_end += width;
    caster.Store(square, ups);
  });
  caster.Report();
}

Grid GridFor(const BlockOutput& to, int64_t cols) {
  const int64_t down = Fp8Blocks(to.cast.rows) + std::max(to.matrices, to.groups.count) - 1;
  return Capped({dim3(down * Fp8Blocks(cols)), dim3(kThreads)});
}

}  // namespace

void Launch(const BlockQuantizeArgs& args, cudaStream_t stream) {
  const Fp8Output& cast = args.result.cast;
  const auto delayed = cast.is_e5m2 ? QuantizeKernel<Format::kE5m2> : QuantizeKernel<Format::kE4m3>;
  Run(cast.scale != nullptr ? delayed : QuantizeKernel<Format::kBlockwise>, GridFor(args.result, args.x.cols),
      stream, args);
}

void Launch(const BlockTransposeArgs& args, cudaStream_t stream) {
  Run(args.x.scales != nullptr ? TransposeKernel<true> : TransposeKernel<false>,
      GridFor(args.result, args.x.cols), stream, args);
}

void Launch(const SwigluBlockCastArgs& args, cudaStream_t stream) {
  const bool is_delayed = args.result.cast.scale != nullptr;
  const Grid grid = GridFor(args.result, args.x.cols / 2);
  if (!args.d_out)
    return Run(is_delayed ? SwigluKernel<Format::kE4m3> : SwigluKernel<Format::kBlockwise>, grid, stream,
               args);
  Run(is_delayed ? SwigluBackwardKernel<Format::kE5m2> : SwigluBackwardKernel<Format::kBlockwise>, grid,
      stream, args);
  if (args.row_weights == nullptr) return;
  Launch(AddRowPartsArgs{args.workspace, static_cast<int>(Fp8Blocks(args.d_out.cols)), args.x.rows,
                         args.result.groups, args.d_row_weights},
         stream);
}

}  // namespace mplan::gpu
