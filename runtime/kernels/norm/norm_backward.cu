// The norms' gradients. A block works through many rows, and sums the weight's gradient on its way.
#include <algorithm>

#include "runtime/kernels/norm/held_row.cuh"
#include "runtime/kernels/norm/kernels.h"
#include "runtime/kernels/sums/kernels.h"
#include "schema/workspace.h"

namespace mplan::gpu {
namespace {

// The most chunks that a thread holds, and the threads that the longest row then takes.
constexpr int kHeld = 4;
constexpr int kRowThreads = kMaxNormCols / (kHeld * kChunk);

// What a thread keeps, through all its block's rows, for one chunk of columns.
template <typename T>
struct Columns {
  Chunk<T> weight;
  Floats d_weight;
  Floats d_bias;
};

// A thread's share of one row's inputs.
template <typename T, int kItems>
struct BackwardRow {
  float mean = 0;
  float scale = 0;
  Chunk<T> x[kItems], d_out[kItems], addend[kItems];
};

template <typename T, bool kWide, int kItems>
__device__ BackwardRow<T, kItems> LoadBackwardRow(const NormBackwardArgs& args, int64_t row) {
  BackwardRow<T, kItems> loaded;
  if (row >= args.x.rows) return loaded;
  loaded.mean = args.stats[2 * row];
  loaded.scale = args.stats[2 * row + 1];
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    const int col = HeldColumn(item);
    if (col >= args.x.cols) continue;
    loaded.x[item] = Load<T, kWide>(args.x, row, col);
    loaded.d_out[item] = Load<T, kWide>(args.d_out, row, col);
    loaded.addend[item] = Load<T, kWide>(args.addend, row, col);
  }
  return loaded;
}

// `kPlain` leaves out the mean, the bias and split columns, which Llama's norm lacks.
template <typename T, bool kWide, bool kPlain, int kItems>
__device__ void NormBackwardRow(const NormBackwardArgs& args, int64_t row,
                                const BackwardRow<T, kItems>& loaded, Columns<T> (&columns)[kItems]) {
  const int cols = args.x.cols;
  const auto& [stored_mean, scale, x, d_out, addend] = loaded;
  const float mean = kPlain ? 0.0F : stored_mean;
  float2 sums{};  // Of the normalised row's gradient, and of its product with that row.
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    const Floats in = Unpack(x[item]), d = Unpack(d_out[item]);
    const Floats weight = Unpack(columns[item].weight) + args.gain_offset;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float normal = (in[i] - mean) * scale;
      columns[item].d_weight[i] += d[i] * normal;
      sums.y += d[i] * weight[i] * normal;
      if (kPlain) continue;
      columns[item].d_bias[i] += d[i];
      sums.x += d[i] * weight[i];
    }
  }
  sums = kPlain ? float2{0, BlockSum(sums.y)} : BlockSum(sums);
  const float share = 1.0F / cols;
  const float offset = !kPlain && args.layer_norm ? sums.x * share : 0.0F;
  const bool split = !kPlain && args.mean_products != nullptr;
  const float slope = (split ? args.mean_products[row] * scale : sums.y * share) * scale;
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    if (HeldColumn(item) >= cols) continue;
    const Floats in = Unpack(x[item]), d = Unpack(d_out[item]);
    const Floats weight = Unpack(columns[item].weight) + args.gain_offset;
    Floats d_x = Unpack(addend[item]);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) d_x[i] += scale * (d[i] * weight[i] - offset - (in[i] - mean) * slope);
    Store<T, kWide>(args.d_x, row, HeldColumn(item), d_x);
  }
}

// Block b takes every gridDim.x-th row from b on, and leaves row b of the partial sums.
template <typename T, bool kWide, bool kPlain, int kItems>
__global__ void __launch_bounds__(kRowThreads)
    NormBackwardKernel(NormBackwardArgs args, Matrix weight_partials, Matrix bias_partials) {
  AwaitEarlierKernels();
  Columns<T> columns[kItems];
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    if (HeldColumn(item) < args.x.cols)
      columns[item].weight = Load<T, kWide>(args.weight, 0, HeldColumn(item));
  }
  // Where the registers hold two rows, the next one loads while the block works on this one.
  constexpr bool kLoadAhead = sizeof(T) * kItems <= 4;
  const auto load = [&args](int64_t row) { return LoadBackwardRow<T, kWide, kItems>(args, row); };
  BackwardRow<T, kItems> next;
  if (kLoadAhead) next = load(blockIdx.x);
#pragma unroll 1
  for (int64_t row = blockIdx.x; row < args.x.rows; row += gridDim.x) {
    const BackwardRow<T, kItems> current = kLoadAhead ? next : load(row);
    if (kLoadAhead) next = load(row + gridDim.x);
    NormBackwardRow<T, kWide, kPlain>(args, row, current, columns);
  }
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    const int col = HeldColumn(item);
    if (col >= args.x.cols) continue;
    Store<float, kWide>(weight_partials, blockIdx.x, col, columns[item].d_weight);
    if (!kPlain && args.d_bias != nullptr)
      Store<float, kWide>(bias_partials, blockIdx.x, col, columns[item].d_bias);
  }
}

template <typename T, bool kWide, bool kPlain>
auto KernelFor(bool long_rows) {
  return long_rows ? NormBackwardKernel<T, kWide, kPlain, kHeld>
                   : NormBackwardKernel<T, kWide, kPlain, kHeld / 2>;
}

}  // namespace

void Launch(const NormBackwardArgs& args, cudaStream_t stream) {
  const int64_t cols = args.x.cols;
  const bool long_rows = cols > kMaxNormCols / 2;
  const int threads = ThreadsForRow(cols, long_rows ? kHeld : kHeld / 2);
  // As many blocks as run at once: more would only add partial sums.
  const int64_t resident = GpuAttribute(cudaDevAttrMultiProcessorCount) * (kRowThreads / threads);
  const int64_t blocks = std::min({args.x.rows, resident, kMaxPartialSums});
  const Matrix weights{args.workspace, Type::kF32, blocks, cols};
  const Matrix biases{args.workspace + blocks * cols, Type::kF32, blocks, cols};
  WithLayout(args.x.type, AllWide({args.d_out, args.x, args.weight, args.addend, args.d_x}),
             [&]<typename T, bool kWide>() {
               const bool plain = !args.layer_norm && args.d_bias == nullptr && args.mean_products == nullptr;
               constexpr bool kHasPlain = kWide && sizeof(T) == 2;
               Run(plain ? KernelFor<T, kWide, kHasPlain>(long_rows) : KernelFor<T, kWide, false>(long_rows),
                   {dim3(blocks), dim3(threads)}, stream, args, weights, biases);
             });
  Launch(SumPartialsArgs{weights.At<float>(0, 0), blocks, cols, args.d_weight, 1, args.accumulate}, stream);
  if (args.d_bias == nullptr) return;
  Launch(SumPartialsArgs{biases.At<float>(0, 0), blocks, cols, args.d_bias, 1, args.accumulate}, stream);
}

}  // namespace mplan::gpu
