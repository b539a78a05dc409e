// Chunks of what an update keeps in fp32 or in bf16.
#pragma once

#include "runtime/kernels/split_master.h"
#include "runtime/kernels/sums/checksum.cuh"
#include "runtime/kernels/update/kernels.h"
#include "runtime/kernels/update/rounding.h"
#include "schema/checksum_columns.h"

namespace mplan::gpu {

template <bool kWide>
__device__ Floats LoadKept(const Matrix& flat, int64_t first) {
  return flat.type == Type::kF32 ? Unpack(Load<float, kWide>(flat, 0, first))
                                 : Unpack(Load<__nv_bfloat16, kWide>(flat, 0, first));
}

// Returns what it has stored.
template <bool kWide>
__device__ Floats StoreKept(const Matrix& flat, int64_t first, Floats values, uint64_t seed, int64_t update,
                            Rounded what) {
  static_assert(kChunk == kRoundingGroup);
  if (flat.type == Type::kF32) {
    Store<float, kWide>(flat, 0, first, values);
    return values;
  }
  const RandomBits noise = RoundingNoise(seed, update, what, first / kChunk);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = RoundStochastically(values[i], noise, i);
  Store<__nv_bfloat16, kWide>(flat, 0, first, values);
  return values;
}

struct alignas(sizeof(uint4)) Remainders {
  int16_t values[kChunk];
};

inline bool IsWide(const Master& master) {
  return AllWide({master.values}) && Aligned(master.remainders, sizeof(Remainders));
}

template <bool kWide>
__device__ Floats WithRemainders(Floats weights, const Master& master, int64_t first) {
  Remainders remainders{};
  if constexpr (kWide) remainders = *reinterpret_cast<const Remainders*>(master.remainders + first);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (!kWide && first + i < master.values.cols) remainders.values[i] = master.remainders[first + i];
    weights[i] = Join(weights[i], remainders.values[i]);
  }
  return weights;
}

// Returns what it has stored.
template <bool kWide>
__device__ Floats StoreMaster(const Master& master, int64_t first, const Floats& values, uint64_t seed,
                              int64_t update) {
  if (master.remainders == nullptr)
    return StoreKept<kWide>(master.values, first, values, seed, update, Rounded::kWeights);
  Floats weights;
  Remainders remainders;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const SplitMaster split = Split(values[i]);
    weights[i] = split.weight;
    remainders.values[i] = split.remainder;
    if (!kWide && first + i < master.values.cols) master.remainders[first + i] = split.remainder;
  }
  if constexpr (kWide) *reinterpret_cast<Remainders*>(master.remainders + first) = remainders;
  Store<__nv_bfloat16, kWide>(master.values, 0, first, weights);
  return values;
}

// An update's checksums. `saved` counts the master weights, then the optimizer's states.
class UpdateChecksums : public Checksums<ChecksumColumns::kOfUpdate> {
 public:
  template <bool kWide>
  __device__ Floats Read(int saved, const Matrix& flat, int64_t first) {
    const Floats values = LoadKept<kWide>(flat, first);
    Add<kWide>(ChecksumColumns::kRead + saved, values, first, flat.cols);
    return values;
  }

  // Also adds them as weights of type T, if the op has any.
  template <typename T, bool kWide>
  __device__ Floats ReadMaster(const Master& master, int64_t first, bool has_weights) {
    const Matrix& flat = master.values;
    Floats values = LoadKept<kWide>(flat, first);
    Add<kWide>(ChecksumColumns::kRounded, has_weights ? Unpack(Pack<T>(values)) : values, first, flat.cols);
    if (master.remainders != nullptr) values = WithRemainders<kWide>(values, master, first);
    Add<kWide>(ChecksumColumns::kRead, values, first, flat.cols);
    return values;
  }

  template <bool kWide>
  __device__ void Wrote(int saved, const Matrix& flat, int64_t first, const Floats& values) {
    Add<kWide>(ChecksumColumns::kWritten + saved, values, first, flat.cols);
  }
};

}  // namespace mplan::gpu
