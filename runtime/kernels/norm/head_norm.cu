// A team of neighbouring lanes takes a few heads of one token, a chunk of each. They share their angles, and
// their loads start together. The backward pass works the mean and the deviation out again, as it reads the
// whole head anyway.
#include <algorithm>
#include <bit>

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/warp.cuh"
#include "runtime/kernels/norm/kernels.h"
#include "runtime/kernels/sums/kernels.h"
#include "schema/workspace.h"

namespace mplan::gpu {
namespace {

static_assert(kMaxNormedHeadSize == kWarp * kChunk && kMaxNormedHeadSize <= kFlatThreads);

constexpr int kHeadsEach = 4;
constexpr int kBackwardBlocksEach = 2;

MPLAN_PORTABLE int RunsIn(const NormedHeads& in) { return (in.heads + kHeadsEach - 1) / kHeadsEach; }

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
  __device__ Chunk<T> From(const Matrix& matrix) const {
    return left > 0 && matrix ? Load<kWide>(matrix.At<T>(row, col), left) : Chunk<T>{};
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

// Runs of heads are numbered token after token.
class HeadRun {
 public:
  __device__ HeadRun(const NormedHeads& in, int team, int64_t run)
      : in_(in),
        within_(ShareOfVector(in, team)),
        row_(run / RunsIn(in)),
        first_((run - row_ * RunsIn(in)) * kHeadsEach) {}

  __device__ Share operator[](int head) const {
    return {row_, in_.first_col + (first_ + head) * in_.weight.cols + within_.col,
            row_ < in_.x.rows && first_ + head < in_.heads ? within_.left : 0};
  }

 private:
  const NormedHeads& in_;
  Share within_;
  int64_t row_;
  int first_;
};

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

// RoPE of rounded values, with the bits that its own kernel gives. Each lane fetches the chunk that its own
// turns with from another.
class Turn {
 public:
  __device__ Turn(const NormedHeads& in, int team, const Share& share, bool inverse) {
    const auto half = static_cast<int>(in.table.cols / 2);
    const auto col = static_cast<int>(ShareOfVector(in, team).col);
    const bool is_first = col < half;
    other_lane_ = Lane() + (is_first ? half : -half) / kChunk;
    turns_ = share.left > 0 && col < 2 * half;
    if (!turns_) return;
    const float* angles = in.table.At<float>(in.positions[share.row], is_first ? col : col - half);
    cosines_ = Unpack(Load<true>(angles, kChunk));
    sines_ = Unpack(Load<true>(angles + half, kChunk)) * (is_first != inverse ? -1 : 1);
  }

  // The whole warp calls it.
  template <typename T>
  __device__ Floats operator()(Chunk<T> chunk) const {
    Floats own = Unpack(chunk);
#pragma unroll
    for (uint4& part : chunk.parts) {
      part = {FromLane(part.x, other_lane_), FromLane(part.y, other_lane_), FromLane(part.z, other_lane_),
              FromLane(part.w, other_lane_)};
    }
    if (!turns_) return own;
    const Floats other = Unpack(chunk);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) own[i] = fmaf(own[i], cosines_[i], other[i] * sines_[i]);
    return own;
  }

 private:
  Floats cosines_, sines_;
  int other_lane_;
  bool turns_;
};

template <typename T, bool kWide>
__global__ void HeadNormKernel(HeadNormArgs args, int team) {
  AwaitEarlierKernels();
  const NormedHeads& in = args.in;
  const HeadRun heads(in, team, int64_t{blockIdx.x} * (kFlatThreads / team) + threadIdx.x / team);
  Chunk<T> chunks[kHeadsEach];
#pragma unroll
  for (int head = 0; head < kHeadsEach; ++head) chunks[head] = heads[head].From<T, kWide>(in.x);
  const Turn turn(in, team, heads[0], /*inverse=*/false);
  const Floats weight = Unpack(ShareOfVector(in, team).From<T, kWide>(in.weight)) + in.gain_offset;
  const Floats bias = Unpack(ShareOfVector(in, team).From<T, kWide>(args.bias));
#pragma unroll
  for (int head = 0; head < kHeadsEach; ++head) {
    Floats values = Unpack(chunks[head]);
    Normalise(values, heads[head], in, team);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = fmaf(values[i], weight[i], bias[i]);
    heads[head].To<T, kWide>(args.out, in.table ? turn(Pack<T>(values)) : values);
  }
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
  const Floats weight = Unpack(ShareOfVector(in, team).From<T, kWide>(in.weight)) + in.gain_offset;
  const float each = 1.0F / in.weight.cols;
  const int64_t teams = kFlatThreads / team;
  Floats d_weight, d_bias;
#pragma unroll 1
  for (int64_t first = blockIdx.x * teams; first < in.x.rows * RunsIn(in); first += gridDim.x * teams) {
    const HeadRun heads(in, team, first + threadIdx.x / team);
    Chunk<T> inputs[kHeadsEach], gradients[kHeadsEach];
#pragma unroll
    for (int head = 0; head < kHeadsEach; ++head) {
      inputs[head] = heads[head].From<T, kWide>(in.x);
      gradients[head] = heads[head].From<T, kWide>(args.d_out);
    }
    const Turn turn(in, team, heads[0], /*inverse=*/true);
#pragma unroll
    for (int head = 0; head < kHeadsEach; ++head) {
      const Share share = heads[head];
      Floats normal = Unpack(inputs[head]);
      Floats d = Unpack(in.table ? Pack<T>(turn(gradients[head])) : gradients[head]);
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
  }
  StorePartials(d_weight, team, weight_partials);
  if (args.d_bias != nullptr) StorePartials(d_bias, team, bias_partials);
}

}  // namespace

void Launch(const HeadNormArgs& args, cudaStream_t stream) {
  const NormedHeads& in = args.in;
  const int team = TeamSize(in);
  WithLayout(in.x.type, AllWide({in.x, in.weight, args.bias, args.out}), [&]<typename T, bool kWide>() {
    Run(HeadNormKernel<T, kWide>, FlatGrid(in.x.rows * RunsIn(in) * team), stream, args, team);
  });
}

void Launch(const HeadNormBackwardArgs& args, cudaStream_t stream) {
  const NormedHeads& in = args.in;
  const int team = TeamSize(in);
  const int64_t cols = in.weight.cols;
  // As many blocks as run at once: more would only add partial sums.
  const int64_t resident = kBackwardBlocksEach * GpuAttribute(cudaDevAttrMultiProcessorCount);
  const int64_t blocks =
      std::min({CeilDiv(in.x.rows * RunsIn(in) * team, kFlatThreads), resident, kMaxPartialSums});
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
