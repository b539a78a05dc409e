// A team of neighbouring lanes takes one head of one token, a chunk each. The backward pass works
// the mean and the deviation out again, as it reads the whole head anyway.
#include <algorithm>
#include <bit>

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/norm/kernels.h"
#include "runtime/kernels/sums/kernels.h"
#include "schema/workspace.h"

namespace mplan::gpu {
namespace {

static_assert(kMaxNormedHeadSize == kWarp * kChunk && kMaxNormedHeadSize <= kFlatThreads);

constexpr int kBackwardBlocksEach = 3;

int TeamSize(const NormedHeads& in) { return std::bit_ceil<unsigned>(ChunksIn(in.weight.cols)); }

// Whole warps must call it.
__device__ float TeamSum(float value, int team) {
  for (int lanes = team / 2; lanes > 0; lanes /= 2) value += Exchange(value, lanes);
  return value;
}

// A thread's chunk. It is empty beyond the head's end and beyond the last head.
struct Share {
  int64_t row = 0;
  int64_t col = 0;
  int left = 0;

  template <typename T, bool kWide>
  __device__ Floats From(const Matrix& matrix) const {
    return left > 0 && matrix ? Unpack(Load<kWide>(matrix.At<T>(row, col), left)) : Floats{};
  }

  template <typename T, bool kWide>
  __device__ void To(const Matrix& matrix, const Floats& values) const {
    if (left > 0) Store<kWide>(matrix.At<T>(row, col), left, values);
  }
};

__device__ Share ShareOfVector(const NormedHeads& in, int team) {
  const int col = threadIdx.x % team * kChunk;
  return {0, col, static_cast<int>(in.weight.cols) - col};
}

// Heads are numbered token after token.
__device__ Share ShareOfHead(const NormedHeads& in, int team, int64_t head) {
  const Share within = ShareOfVector(in, team);
  const int64_t row = head / in.heads;
  return {row, in.first_col + (head - row * in.heads) * in.weight.cols + within.col,
          row < in.x.rows ? within.left : 0};
}

// Returns 1 / deviation. Values beyond the share are zero before and after.
__device__ float Normalise(Floats& values, const Share& share, const NormedHeads& in, int team) {
  const float each = 1.0F / in.weight.cols;
  if (in.layer_norm) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum += values[i];
    const float mean = TeamSum(sum, team) * each;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = i < share.left ? values[i] - mean : 0.0F;
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) squares = fmaf(values[i], values[i], squares);
  const float scale = rsqrtf(TeamSum(squares, team) * each + in.epsilon);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] *= scale;
  return scale;
}

template <typename T, bool kWide>
__global__ void HeadNormKernel(HeadNormArgs args, int team) {
  AwaitEarlierKernels();
  const NormedHeads& in = args.in;
  const Share share = ShareOfHead(in, team, int64_t{blockIdx.x} * (kFlatThreads / team) + threadIdx.x / team);
  Floats values = share.From<T, kWide>(in.x);
  const Floats weight = ShareOfVector(in, team).From<T, kWide>(in.weight) + in.gain_offset;
  const Floats bias = ShareOfVector(in, team).From<T, kWide>(args.bias);
  Normalise(values, share, in, team);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = fmaf(values[i], weight[i], bias[i]);
  share.To<T, kWide>(args.out, values);
}

// Adds up the block's teams in a fixed order, into the block's row of `partials`.
__device__ void StorePartials(const Floats& sums, int team, const Matrix& partials) {
  __shared__ float cells[kFlatThreads * kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) cells[threadIdx.x * kChunk + i] = sums[i];
  __syncthreads();
  if (threadIdx.x < partials.cols) {
    float sum = 0;
    for (int cell = threadIdx.x; cell < kFlatThreads * kChunk; cell += team * kChunk) sum += cells[cell];
    *partials.At<float>(blockIdx.x, threadIdx.x) = sum;
  }
  __syncthreads();
}

template <typename T, bool kWide>
__global__ void __launch_bounds__(kFlatThreads, kBackwardBlocksEach)
    HeadNormBackwardKernel(HeadNormBackwardArgs args, int team, Matrix weight_partials,
                           Matrix bias_partials) {
  AwaitEarlierKernels();
  const NormedHeads& in = args.in;
  const Floats weight = ShareOfVector(in, team).From<T, kWide>(in.weight) + in.gain_offset;
  const float each = 1.0F / in.weight.cols;
  const int64_t teams = kFlatThreads / team;
  Floats d_weight, d_bias;
#pragma unroll 1
  for (int64_t first = blockIdx.x * teams; first < in.x.rows * in.heads; first += gridDim.x * teams) {
    const Share share = ShareOfHead(in, team, first + threadIdx.x / team);
    Floats normal = share.From<T, kWide>(in.x);
    Floats d = share.From<T, kWide>(args.d_out);
    const float scale = Normalise(normal, share, in, team);
    float sum = 0;
    float product = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      d_weight[i] += d[i] * normal[i];
      d_bias[i] += d[i];
      d[i] *= weight[i];
      sum += d[i];
      product += d[i] * normal[i];
    }
    const float offset = in.layer_norm ? TeamSum(sum, team) * each : 0.0F;
    const float slope = TeamSum(product, team) * each;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) d[i] = scale * (d[i] - offset - normal[i] * slope);
    share.To<T, kWide>(args.d_x, d);
  }
  StorePartials(d_weight, team, weight_partials);
  if (args.d_bias != nullptr) StorePartials(d_bias, team, bias_partials);
}

}  // namespace

void Launch(const HeadNormArgs& args, cudaStream_t stream) {
  const NormedHeads& in = args.in;
  const int team = TeamSize(in);
  WithLayout(in.x.type, AllWide({in.x, in.weight, args.bias, args.out}), [&]<typename T, bool kWide>() {
    Run(HeadNormKernel<T, kWide>, FlatGrid(in.x.rows * in.heads * team), stream, args, team);
  });
}

void Launch(const HeadNormBackwardArgs& args, cudaStream_t stream) {
  const NormedHeads& in = args.in;
  const int team = TeamSize(in);
  const int64_t cols = in.weight.cols;
  // As many blocks as run at once: more would only add partial sums.
  const int64_t resident = kBackwardBlocksEach * GpuAttribute(cudaDevAttrMultiProcessorCount);
  const int64_t blocks =
      std::min({CeilDiv(in.x.rows * in.heads * team, kFlatThreads), resident, kMaxPartialSums});
  const Matrix weights{args.workspace, Type::kF32, blocks, cols};
  const Matrix biases{args.workspace + blocks * cols, Type::kF32, blocks, cols};
  WithLayout(in.x.type, AllWide({in.x, in.weight, args.d_out, args.d_x}), [&]<typename T, bool kWide>() {
    Run(HeadNormBackwardKernel<T, kWide>, {dim3(blocks), dim3(kFlatThreads)}, stream, args, team, weights,
        biases);
  });
  Launch(SumPartialsArgs{weights.At<float>(0, 0), blocks, cols, args.d_weight, 1, args.accumulate}, stream);
  if (args.d_bias == nullptr) return;
  Launch(SumPartialsArgs{biases.At<float>(0, 0), blocks, cols, args.d_bias, 1, args.accumulate}, stream);
}

}  // namespace mplan::gpu
