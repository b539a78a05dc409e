// The casts around FP8 attention. Their scales come from the operands themselves, so nothing saturates, and
// the backward pass finds the same ones again.
#include "runtime/kernels/attention/kernels.h"
#include "runtime/kernels/fp8/cast.cuh"
#include "schema/kernel_limits.h"

namespace mplan::gpu {
namespace {

constexpr int kOperands = 3;
constexpr int kV = 2;
constexpr int kThreads = 1024;
// The softmax's weights are at most 1.
constexpr float kToWeights = 256;

// Calls body(the chunk, where it belongs among packed rows) for this thread's share of its block's operand.
__device__ void ForOwnChunks(const RoundOperandsArgs& args, const auto& body) {
  constexpr int kAtOnce = 4;
  const auto& [x, cols, out] = args.operands[blockIdx.y];
  const auto across = static_cast<unsigned>(cols / kChunk);
  const auto count = static_cast<unsigned>(args.rows * across);
  for (unsigned first = blockIdx.x * kAtOnce * kThreads + threadIdx.x; first < count;
       first += gridDim.x * kAtOnce * kThreads) {
    Chunk<Bf16> chunks[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const unsigned index = min(first + i * kThreads, count - 1);
      const Bf16* const row = static_cast<const Bf16*>(x.data) + index / across * x.stride;
      chunks[i] = Load<true>(row + index % across * kChunk, kChunk);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < count) body(Unpack(chunks[i]), int64_t{first + i * kThreads} * kChunk);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    OperandAmaxKernel(const __grid_constant__ RoundOperandsArgs args) {
  AwaitEarlierKernels();
  float largest = 0;
  ForOwnChunks(args, [&](const Floats& values, int64_t /*place*/) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) largest = fmaxf(largest, fabsf(values[i]));
  });
  largest = BlockAmax(largest);
  if (threadIdx.x == 0) args.partials[blockIdx.y * gridDim.x + blockIdx.x] = largest;
}

__global__ void __launch_bounds__(kThreads)
    RoundOperandsKernel(const __grid_constant__ RoundOperandsArgs args) {
  AwaitEarlierKernels();
  const float partial = threadIdx.x < gridDim.x ? args.partials[blockIdx.y * gridDim.x + threadIdx.x] : 0;
  const float scale = Fp8ScaleFor(BlockAmax(partial), kLargestE4m3);
  const float inverse = ReciprocalOfScale(scale);
  if (FlatIndex() == 0) {
    Fp8AttentionScales& scales = *args.scales;
    scales.of_operands[blockIdx.y] = {scale};
    if (blockIdx.y == kV)
      scales.of_weights = {1 / kToWeights}, scales.to_weights = {kToWeights}, scales.to_out = {inverse};
  }
  void* const out = args.operands[blockIdx.y].out;
  ForOwnChunks(args, [&](const Floats& values, int64_t place) {
    const uint2 bytes = Narrow<false>(values * inverse);
    if (args.widens) {
      Store<true>(static_cast<Bf16*>(out) + place, kChunk, Widen<false>(bytes) * scale);
    } else {
      StoreBytes(static_cast<uint8_t*>(out) + place, bytes);
    }
  });
}

__global__ void WidenResultKernel(WidenResultArgs args) {
  constexpr int kWidth = 2 * kChunk;
  AwaitEarlierKernels();
  const int64_t place = FlatIndex() * kWidth;
  if (place >= args.out.rows * args.out.cols) return;
  const uint4 bytes = *reinterpret_cast<const uint4*>(args.x + place);
  const float scale = args.scales->of_operands[kV].value;
  Store<true>(args.out.At<Bf16>(0, place), kChunk, Widen<false>({bytes.x, bytes.y}) * scale);
  Store<true>(args.out.At<Bf16>(0, place + kChunk), kChunk, Widen<false>({bytes.z, bytes.w}) * scale);
}

}  // namespace

void Launch(const RoundOperandsArgs& args, cudaStream_t stream) {
  const Grid grid = {dim3(kAttentionAmaxPartials, kOperands), dim3(kThreads)};
  Run(OperandAmaxKernel, grid, stream, args);
  Run(RoundOperandsKernel, grid, stream, args);
}

void Launch(const WidenResultArgs& args, cudaStream_t stream) {
  Run(WidenResultKernel, FlatGrid(args.out.rows * args.out.cols / (2 * kChunk)), stream, args);
}

}  // namespace mplan::gpu
