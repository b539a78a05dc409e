// The norms of whole rows, and the Add before them.
#include "runtime/kernels/elementwise/add.cuh"
#include "runtime/kernels/fp8/cast.cuh"
#include "runtime/kernels/norm/held_row.cuh"
#include "runtime/kernels/norm/kernels.h"

namespace mplan::gpu {
namespace {

// Chunks a thread. It sets the order of the sums, so all kernels share it: fusion must change no bit.
constexpr int kHeld = 2;
static_assert(kMaxThreads * kHeld * kChunk >= kMaxNormCols);

template <typename T, bool kWide>
__device__ void LoadRow(const Matrix& matrix, int64_t row, Chunk<T> (&chunks)[kHeld]) {
#pragma unroll
  for (int item = 0; item < kHeld; ++item) {
    const int col = HeldColumn(item), cols = matrix.cols;
    if (col < cols) chunks[item] = Load<kWide>(matrix.At<T>(row, col), cols - col);
  }
}

// Gives the row's sum as it is stored.
template <typename T, bool kWide>
__device__ void AddRow(const AddArgs& add, int64_t row, Chunk<T> (&x)[kHeld]) {
  const int64_t global_position = GlobalPosition(add, row);
  Chunk<T> residual[kHeld];
  LoadRow<T, kWide>(add.x, row, x);
  LoadRow<T, kWide>(add.residual, row, residual);
  uint32_t keeps[kHeld];
#pragma unroll
  for (int item = 0; item < kHeld; ++item)
    keeps[item] = Keeps<T, kWide>(add, global_position, HeldColumn(item));
#pragma unroll
  for (int item = 0; item < kHeld; ++item) {
    if (HeldColumn(item) >= add.x.cols) continue;
    const Floats sum = AddChunk<T, kWide>(add, HeldColumn(item), keeps[item], x[item], residual[item]);
    Store<T, kWide>(add.out, row, HeldColumn(item), sum);
    x[item] = Pack<T>(sum);
  }
}

// The mean of what add(sum, x) gathers over the block's row.
template <bool kWide, typename T>
__device__ float RowMean(const Chunk<T> (&x)[kHeld], int cols, const auto& add) {
  float sum = 0;
#pragma unroll
  for (int item = 0; item < kHeld; ++item) {
    if (HeldColumn(item) >= cols) continue;
    const Floats values = Unpack(x[item]);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum = kWide || HeldColumn(item) + i < cols ? add(sum, values[i]) : sum;
  }
  return __fdiv_rn(BlockSum(sum), static_cast<float>(cols));
}

// Llama's norm needs so few registers that twice as many rows fit on a multiprocessor.
bool IsPlain(const NormArgs& args) {
  return !args.add.out && !args.layer_norm && !args.bias && args.mean_squares == nullptr;
}

// One block a row. It calls store(row, col, values) for each chunk of the result.
template <typename T, bool kWide, bool kPlain>
__device__ void NormRow(const NormArgs& args, const auto& store) {
  const int64_t row = blockIdx.x;
  const int cols = args.add.x.cols;
  Chunk<T> x[kHeld], weights[kHeld];
  if (!kPlain && args.add.out) {
    AddRow<T, kWide>(args.add, row, x);
  } else {
    LoadRow<T, kWide>(args.add.x, row, x);
  }
  LoadRow<T, kWide>(args.weight, 0, weights);
  const float mean = !kPlain && args.layer_norm
                         ? RowMean<kWide>(x, cols, [](float sum, float value) { return sum + value; })
                         : 0.0F;
  const auto add_square = [mean](float sum, float value) { return fmaf(value - mean, value - mean, sum); };
  const float variance =
      !kPlain && args.mean_squares != nullptr ? args.mean_squares[row] : RowMean<kWide>(x, cols, add_square);
  const float scale = rsqrtf(variance + args.epsilon);
#pragma unroll
  for (int item = 0; item < kHeld; ++item) {
    const int col = HeldColumn(item);
    if (col >= cols) continue;
    const Floats weight = Unpack(weights[item]) + args.gain_offset;
    const Floats bias = kPlain ? Floats{} : Unpack(Load<T, kWide>(args.bias, 0, col));
    Floats values = Unpack(x[item]);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = fmaf((values[i] - mean) * scale, weight[i], bias[i]);
    store(row, col, values);
  }
  if (threadIdx.x == 0) {
    args.stats[2 * row] = mean;
    args.stats[2 * row + 1] = scale;
  }
}

template <typename T, bool kWide, bool kPlain>
__global__ void __launch_bounds__(kMaxThreads, kPlain ? 2 : 1) NormKernel(NormArgs args) {
  AwaitEarlierKernels();
  NormRow<T, kWide, kPlain>(
      args, [&](int64_t row, int col, const Floats& values) { Store<T, kWide>(args.out, row, col, values); });
}

template <bool kPlain>
__global__ void __launch_bounds__(kMaxThreads, kPlain ? 2 : 1) NormCastKernel(NormCastArgs args) {
  AwaitEarlierKernels();
  const Fp8Output& result = args.result;
  Caster<false> cast(result);
  NormRow<Bf16, true, kPlain>(args.norm, [&](int64_t row, int col, const Floats& values) {
    StoreBytes(result.out + row * result.cols + col, cast(values));
  });
  cast.Report(result.amax);
}

// One block a row.
template <typename T, bool kWide>
__global__ void RowDotKernel(RowDotArgs args) {
  AwaitEarlierKernels();
  float sum = 0;
  for (int64_t col = threadIdx.x * kChunk; col < args.x.cols; col += blockDim.x * kChunk) {
    const Floats x = Unpack(Load<T, kWide>(args.x, blockIdx.x, col));
    const Floats y = Unpack(Load<T, kWide>(args.y, blockIdx.x, col));
    const Floats gain = Unpack(Load<T, kWide>(args.weight, 0, col)) + args.gain_offset;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum += x[i] * y[i] * gain[i];
  }
  sum = BlockSum(sum);
  if (threadIdx.x == 0) args.out[blockIdx.x] = args.factor * sum;
}

}  // namespace

void Launch(const RowDotArgs& args, cudaStream_t stream) {
  const int threads = std::min(ThreadsForRow(args.x.cols, kHeld), kFlatThreads);
  WithLayout(args.x.type, AllWide({args.x, args.y, args.weight}), [&]<typename T, bool kWide>() {
    Run(RowDotKernel<T, kWide>, {dim3(args.x.rows), dim3(threads)}, stream, args);
  });
}

void Launch(const NormArgs& args, cudaStream_t stream) {
  const AddArgs& add = args.add;
  const bool wide = AllWide({add.x, add.bias, add.residual, add.out, args.weight, args.bias, args.out});
  WithLayout(args.out.type, wide, [&]<typename T, bool kWide>() {
    constexpr bool kHasPlain = kWide && sizeof(T) == 2;
    Run(IsPlain(args) ? NormKernel<T, kWide, kHasPlain> : NormKernel<T, kWide, false>,
        {dim3(args.out.rows), dim3(ThreadsForRow(args.out.cols, kHeld))}, stream, args);
  });
}

void Launch(const NormCastArgs& args, cudaStream_t stream) {
  Run(IsPlain(args.norm) ? NormCastKernel<true> : NormCastKernel<false>,
      {dim3(args.result.rows), dim3(ThreadsForRow(args.result.cols, kHeld))}, stream, args);
}

}  // namespace mplan::gpu
