// The first values of parameters, and their updates.
#include "runtime/kernels/update/adam.cuh"
#include "runtime/kernels/update/kept.cuh"
#include "runtime/kernels/update/kernels.h"

namespace mplan::gpu {
namespace {

template <typename T>
__global__ void InitializeKernel(InitializeArgs args) {
  AwaitEarlierKernels();
  const int64_t i = FlatIndex();
  if (i >= args.count) return;
  const int64_t in_box = args.first + i;
  const int64_t index = args.corner + in_box / args.box_cols * args.parameter_cols + in_box % args.box_cols;
  const float draw = args.uniform ? RandomUniform(args.key, index) : RandomNormal(args.key, index);
  const float value = args.mean + __fmul_rn(args.deviation, draw);
  if (args.remainders) {
    static_cast<int16_t*>(args.out)[i] = Split(value).remainder;
  } else {
    static_cast<T*>(args.out)[i] =
        static_cast<T>(std::is_same_v<T, __nv_bfloat16> ? Split(value).weight : value);
  }
}

__global__ void PrepareUpdateKernel(PrepareUpdateArgs args) {
  AwaitEarlierKernels();
  const double share =
      args.ignored != nullptr ? CountedShare(*args.state, args.seq_length, *args.ignored) : 1;
  PrepareUpdate(args.rule, *args.squares, *args.state, share);
}

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T values[kCount];
};

template <int kCount, typename T>
__device__ Vector<T, kCount>& VectorAt(T* address) {
  return *reinterpret_cast<Vector<T, kCount>*>(address);
}

// All in fp32, or with the master split. In each turn, a thread updates kCount neighbours among the elements
// [begin, end).
template <typename T, bool kSplit, int kCount>
__global__ void AdamWKernel(AdamWArgs args, Betas betas, int64_t begin, int64_t end) {
  AwaitEarlierKernels();
  const bool updates = args.state->skipped == 0;
  const Adam adam(args, betas, *args.state);
  UpdateChecksums sums;
  for (int64_t first = begin + FlatIndex() * kCount; first < end; first += ThreadsInGridRow() * kCount) {
    const auto at = [first](const Matrix& flat) -> auto& {
      return VectorAt<kCount>(flat.At<float>(0, first));
    };
    const auto gradients = at(args.gradients);
    Vector<float, kCount> master;
    Vector<T, kCount> rounded;
    Vector<int16_t, kCount> remainders;
    if constexpr (kSplit) {
      rounded = VectorAt<kCount>(args.master.values.At<T>(0, first));
      remainders = VectorAt<kCount>(args.master.remainders + first);
    } else {
      master = at(args.master.values);
    }
    auto exp_avg = at(args.exp_avg);
    auto exp_avg_sq = at(args.exp_avg_sq);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto add = [&](int column) {
        sums.Add(column, master.values[i], first + i);
        sums.Add(column + 1, exp_avg.values[i], first + i);
        sums.Add(column + 2, exp_avg_sq.values[i], first + i);
      };
      if constexpr (kSplit) master.values[i] = Join(rounded.values[i], remainders.values[i]);
      add(ChecksumColumns::kRead);
      sums.Add(ChecksumColumns::kRounded, kSplit ? rounded.values[i] : static_cast<T>(master.values[i]),
               first + i);
      if (updates)
        adam.Update(gradients.values[i], master.values[i], exp_avg.values[i], exp_avg_sq.values[i]);
      add(ChecksumColumns::kWritten);
      const SplitMaster split = Split(master.values[i]);
      rounded.values[i] = static_cast<T>(kSplit ? split.weight : master.values[i]);
      remainders.values[i] = split.remainder;
    }
    if (!updates) continue;
    if constexpr (kSplit) {
      VectorAt<kCount>(args.master.values.At<T>(0, first)) = rounded;
      VectorAt<kCount>(args.master.remainders + first) = remainders;
    } else {
      at(args.master.values) = master;
    }
    at(args.exp_avg) = exp_avg;
    at(args.exp_avg_sq) = exp_avg_sq;
    if (args.weights) VectorAt<kCount>(args.weights.At<T>(0, first)) = rounded;
  }
  sums.AddTo(args.checksums);
}

// With some operands in bf16. In each turn, a thread updates one chunk.
template <typename T, bool kWide>
__global__ void NarrowAdamWKernel(AdamWArgs args, Betas betas) {
  AwaitEarlierKernels();
  const bool updates = args.state->skipped == 0;
  const int64_t update = args.state->updates;
  const Adam adam(args, betas, *args.state);
  UpdateChecksums sums;
  for (int64_t first = FlatIndex() * kChunk; first < args.count; first += ThreadsInGridRow() * kChunk) {
    const Floats gradients = LoadKept<kWide>(args.gradients, first);
    Floats master = sums.ReadMaster<T, kWide>(args.master, first, static_cast<bool>(args.weights));
    Floats exp_avg = sums.Read<kWide>(1, args.exp_avg, first);
    Floats exp_avg_sq = sums.Read<kWide>(2, args.exp_avg_sq, first);
    if (updates) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) adam.Update(gradients[i], master[i], exp_avg[i], exp_avg_sq[i]);
      if (args.weights) Store<T, kWide>(args.weights, 0, first, master);
      master = StoreMaster<kWide>(args.master, first, master, args.seed, update);
      exp_avg = StoreKept<kWide>(args.exp_avg, first, exp_avg, args.seed, update, Rounded::kExpAvg);
      exp_avg_sq =
          StoreKept<kWide>(args.exp_avg_sq, first, exp_avg_sq, args.seed, update, Rounded::kExpAvgSq);
    }
    sums.Wrote<kWide>(0, args.master.values, first, master);
    sums.Wrote<kWide>(1, args.exp_avg, first, exp_avg);
    sums.Wrote<kWide>(2, args.exp_avg_sq, first, exp_avg_sq);
  }
  sums.AddTo(args.checksums);
}

__global__ void SignUpdateKernel(SignUpdateArgs args) {
  AwaitEarlierKernels();
  UpdateChecksums sums;
  if (const int64_t index = FlatIndex(); index < args.count) {
    const float gradient = args.gradients[index];
    float weight = args.weights[index];
    sums.Add(ChecksumColumns::kRead, weight, index);
    sums.Add(ChecksumColumns::kRounded, weight, index);
    if (args.state->skipped == 0)
      args.weights[index] = weight -= args.rate * static_cast<float>((gradient > 0) - (gradient < 0));
    sums.Add(ChecksumColumns::kWritten, weight, index);
  }
  sums.AddTo(args.checksums);
}

}  // namespace

void Launch(const SignUpdateArgs& args, cudaStream_t stream) {
  Run(SignUpdateKernel, FlatGrid(args.count), stream, args);
}

void Launch(const InitializeArgs& args, cudaStream_t stream) {
  WithType(args.type, [&]<typename T>() { Run(InitializeKernel<T>, FlatGrid(args.count), stream, args); });
}

void Launch(const PrepareUpdateArgs& args, cudaStream_t stream) {
  Run(PrepareUpdateKernel, {}, stream, args);
}

void Launch(const AdamWArgs& args, cudaStream_t stream) {
  const Betas betas = BetasOf(args);
  const auto kept = {args.gradients, args.exp_avg, args.exp_avg_sq};
  const bool is_split = args.master.remainders != nullptr;
  if (std::ranges::any_of(kept, [](const Matrix& flat) { return flat.type != Type::kF32; }) ||
      (args.master.values.type != Type::kF32 && !is_split)) {
    return WithLayout(args.weights.type, AllWide(kept) && IsWide(args.master) && AllWide({args.weights}),
                      [&]<typename T, bool kWide>() {
                        Run(NarrowAdamWKernel<T, kWide>, ChecksumGrid(ChunksIn(args.count)), stream, args,
                            betas);
                      });
  }
  const auto run = [&]<typename T, bool kSplit>() {
    const bool aligned =
        std::ranges::all_of(kept, [](const Matrix& flat) { return Aligned(flat.data, 16); }) &&
        Aligned(args.master.values.data, kSplit ? 8 : 16) && Aligned(args.master.remainders, 8) &&
        Aligned(args.weights.data, 4 * sizeof(T));
    const int64_t body = aligned ? args.count / 4 * 4 : 0;
    if (body > 0) Run(AdamWKernel<T, kSplit, 4>, ChecksumGrid(body / 4), stream, args, betas, 0, body);
    if (body < args.count)
      Run(AdamWKernel<T, kSplit, 1>, ChecksumGrid(args.count - body), stream, args, betas, body, args.count);
  };
  if (is_split) return run.operator()<__nv_bfloat16, true>();
  WithType(args.weights.type, [&]<typename T>() { run.template operator()<T, false>(); });
}

}  // namespace mplan::gpu
