// The squares of each layer's gradients, weights and update. Blocks leave partial sums, which a second kernel
// adds in a fixed order.
#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/split_master.h"
#include "runtime/kernels/update/adam.cuh"
#include "schema/workspace.h"

namespace mplan::gpu {
namespace {

constexpr int kColumns = 3;

// An absent operand reads as zero.
__device__ float ElementOf(const Matrix& flat, int64_t i) {
  if (!flat) return 0;
  return flat.type == Type::kF32 ? *flat.At<float>(0, i) : static_cast<float>(*flat.At<__nv_bfloat16>(0, i));
}

__device__ int64_t InShard(const MeasureUpdateArgs& args, uint64_t in_bucket) {
  const int64_t index = static_cast<int64_t>(in_bucket) - args.start;
  return index < 0 ? 0 : index > args.update.count ? args.update.count : index;
}

// A row of blocks works on one run.
__global__ void __launch_bounds__(kMaxThreads) PartialSquaresKernel(MeasureUpdateArgs args, Betas betas) {
  AwaitEarlierKernels();
  const AdamWArgs& update = args.update;
  const StepState state = *update.state;
  if (!MeasuresNorms(state, args.interval)) return;
  const Adam adam(update, betas, state);
  const auto rate = static_cast<float>(state.learning_rate * update.lr_factor);
  const int64_t begin = blockIdx.y > 0 ? InShard(args, args.ends[blockIdx.y - 1]) : 0;
  const int64_t end = InShard(args, args.ends[blockIdx.y]);
  float squares[kColumns] = {};
  for (int64_t i = begin + FlatIndex(); i < end; i += int64_t{gridDim.x} * blockDim.x) {
    const float gradient = ElementOf(update.gradients, i);
    const int16_t* const remainders = update.master.remainders;
    const float weight = Join(ElementOf(update.master.values, i), remainders != nullptr ? remainders[i] : 0);
    float exp_avg = ElementOf(update.exp_avg, i);
    float exp_avg_sq = ElementOf(update.exp_avg_sq, i);
    float updated = weight;
    if (args.direction) {
      updated = weight * adam.shrink - rate * ElementOf(args.direction, i);
    } else {
      adam.Update(gradient, updated, exp_avg, exp_avg_sq);
    }
    const float values[kColumns] = {gradient * adam.multiplier, weight, updated - weight};
#pragma unroll
    for (int column = 0; column < kColumns; ++column) squares[column] += values[column] * values[column];
  }
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    const double sum = BlockSum(static_cast<double>(squares[column]));
    if (threadIdx.x == 0)
      args.partials[(blockIdx.y * kColumns + column) * kRunPartialSums + blockIdx.x] = sum;
  }
}

// One block, since several runs may have the same row.
__global__ void AddSquaresKernel(MeasureUpdateArgs args) {
  AwaitEarlierKernels();
  if (!MeasuresNorms(*args.update.state, args.interval)) return;
  for (int cell = 0; cell < args.runs * kColumns; ++cell) {
    const double sum = BlockSum(args.partials[cell * kRunPartialSums + threadIdx.x]);
    if (threadIdx.x == 0)
      args.sums[args.rows[cell / kColumns] * kColumns + cell % kColumns] +=
          static_cast<float>(args.weight * sum);
  }
}

}  // namespace

void Launch(const MeasureUpdateArgs& args, cudaStream_t stream) {
  Run(PartialSquaresKernel, {dim3(kRunPartialSums, args.runs), dim3(kMaxThreads)}, stream, args,
      BetasOf(args.update));
  Run(AddSquaresKernel, {dim3(1), dim3(kRunPartialSums)}, stream, args);
}

}  // namespace mplan::gpu
