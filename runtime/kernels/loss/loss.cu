// One block a row of logits. The softmax's pass keeps the row in shared memory for the gradient's,
// so device memory sees one read and one write.
#include <algorithm>
#include <cfloat>

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/loss/kernels.h"

namespace mplan::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kLoadsInFlight = 4;
// Two blocks this large share one of Hopper's multiprocessors. What does not fit is read twice.
constexpr int64_t kMaxKeptBytes = 110 * 1024;

// __expf without its slow care for results below 2^-126.
__device__ float Exp(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504F));
  return result;
}

// The sum of exponentials so far, as sum * exp(peak).
struct RunningSum {
  float peak = -FLT_MAX;
  float sum = 0;

  __device__ void Raise(float higher) {
    sum *= Exp(peak - higher);
    peak = higher;
  }

  __device__ void Add(const Floats& values) {
    float higher = peak;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) higher = fmaxf(higher, values[i]);
    Raise(higher);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum += Exp(values[i] - peak);
  }

  __device__ float Log() const { return peak + logf(sum); }
};

// Padding becomes -inf, whatever it held.
template <typename T>
__device__ Floats RealLogits(const Chunk<T>& chunk, int col, int real_cols) {
  Floats values = Unpack(chunk);
  if (col + kChunk > real_cols) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = col + i < real_cols ? values[i] : -INFINITY;
  }
  return values;
}

// The start of the block's row. A thread reads back only the chunks that it put there.
template <typename T>
__device__ Chunk<T>* KeptChunks() {
  extern __shared__ uint4 kept[];
  return reinterpret_cast<Chunk<T>*>(kept);
}

// Calls use(chunk, logits) for this thread's share of the row. The first `kept` are in shared memory.
template <typename T, bool kWide>
__device__ void ForEachChunk(const Matrix& logits, int kept, const auto& use) {
  const int cols = logits.cols;
  const int chunks = ChunksIn(cols);
  const T* row = logits.At<T>(blockIdx.x, 0);
  for (int first = threadIdx.x; first < chunks; first += kLoadsInFlight * kThreads) {
    Chunk<T> loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int chunk = first + i * kThreads;
      if (chunk < kept) {
        loaded[i] = KeptChunks<T>()[chunk];
      } else if (chunk < chunks) {
        loaded[i] = Load<kWide>(row + chunk * kChunk, cols - chunk * kChunk);
      }
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kThreads < chunks) use(first + i * kThreads, loaded[i]);
    }
  }
}

struct RowStats {
  float log_sum;
  float label_logit;
};

template <typename T, bool kWide>
__device__ RowStats ScanRow(const Logits& logits, int chunks_to_keep) {
  const int64_t label = logits.labels[blockIdx.x] - logits.first_id;
  const bool here = label >= 0 && label < logits.real_cols;
  const T label_logit = here ? *logits.values.At<T>(blockIdx.x, label) : T{};
  RunningSum running;
  ForEachChunk<T, kWide>(logits.values, 0, [&](int chunk, const Chunk<T>& values) {
    if (chunk < chunks_to_keep) KeptChunks<T>()[chunk] = values;
    running.Add(RealLogits(values, chunk * kChunk, logits.real_cols));
  });
  running.Raise(BlockReduce(running.peak, -FLT_MAX, [](float a, float b) { return fmaxf(a, b); }));
  running.sum = BlockSum(running.sum);
  return {running.Log(), static_cast<float>(label_logit)};
}

__device__ RowStats CombineMembers(const CrossEntropyArgs& args) {
  RunningSum running;
  float label_logit = 0;
  for (int member = 0; member < args.members; ++member) {
    const float* stats = args.stats + 2 * (member * args.logits.values.rows + blockIdx.x);
    running.Raise(fmaxf(running.peak, stats[0]));
    running.sum += Exp(stats[0] - running.peak);
    label_logit += stats[1];
  }
  return {running.Log(), label_logit};
}

template <typename T, bool kWide>
__global__ void __launch_bounds__(kThreads) LogitStatsKernel(LogitStatsArgs args) {
  AwaitEarlierKernels();
  const RowStats stats = ScanRow<T, kWide>(args.logits, 0);
  if (threadIdx.x != 0) return;
  args.out[2 * blockIdx.x] = stats.log_sum;
  args.out[2 * blockIdx.x + 1] = stats.label_logit;
}

template <typename T, bool kWide>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 && kWide ? 3 : 1)
    CrossEntropyKernel(CrossEntropyArgs args, int kept) {
  AwaitEarlierKernels();
  const Logits& logits = args.logits;
  const bool counts = args.ignored == nullptr || args.ignored[blockIdx.x] == 0;
  const float multiplier = args.d_logits && counts ? LossMultiplier(*args.state, args.seq_length) : 0.0F;
  const RowStats stats = args.stats != nullptr ? CombineMembers(args) : ScanRow<T, kWide>(logits, kept);
  if (threadIdx.x == 0) args.losses[blockIdx.x] = counts ? stats.log_sum - stats.label_logit : 0.0F;
  if (threadIdx.x == 0 && args.z_losses != nullptr)
    args.z_losses[blockIdx.x] = counts ? stats.log_sum * stats.log_sum : 0.0F;
  if (!args.d_logits) return;

  const float of_label = multiplier * args.weight;
  const float of_softmax = of_label + multiplier * 2 * args.z_weight * stats.log_sum;
  const int label = logits.labels[blockIdx.x] - logits.first_id;
  ForEachChunk<T, kWide>(logits.values, kept, [&](int chunk, const Chunk<T>& loaded) {
    const int col = chunk * kChunk;
    Floats values = RealLogits(loaded, col, logits.real_cols);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = Exp(values[i] - stats.log_sum) * of_softmax;
    // One chunk of a row holds the label, so the others skip the search for it.
    if (label >= col && label < col + kChunk) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] -= label - col == i ? of_label : 0.0F;
    }
    Store<T, kWide>(args.d_logits, blockIdx.x, col, values);
  });
}

}  // namespace

void Launch(const LogitStatsArgs& args, cudaStream_t stream) {
  const Matrix& logits = args.logits.values;
  WithLayout(logits.type, AllWide({logits}), [&]<typename T, bool kWide>() {
    Run(LogitStatsKernel<T, kWide>, {dim3(logits.rows), dim3(kThreads)}, stream, args);
  });
}

void Launch(const CrossEntropyArgs& args, cudaStream_t stream) {
  const Matrix& logits = args.logits.values;
  const bool two_passes = args.stats == nullptr && args.d_logits;
  constexpr int64_t kReductionBytes = 1024;
  const int64_t room =
      std::min(kMaxKeptBytes, GpuAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kReductionBytes);
  WithLayout(logits.type, AllWide({logits, args.d_logits}), [&]<typename T, bool kWide>() {
    const int kept = two_passes ? std::min<int64_t>(ChunksIn(logits.cols), room / sizeof(Chunk<T>)) : 0;
    Run(CrossEntropyKernel<T, kWide>, {dim3(logits.rows), dim3(kThreads), kept * sizeof(Chunk<T>)}, stream,
        args, kept);
  });
}

}  // namespace mplan::gpu
