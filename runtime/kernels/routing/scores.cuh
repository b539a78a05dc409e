// A router's scores, their probabilities and their order.
#pragma once

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/warp.cuh"

namespace mplan::gpu {

__device__ inline float Score(const Matrix& logits, const Matrix& bias, int64_t token, int expert) {
  const float logit = *logits.At<float>(token, expert);
  if (!bias) return logit;
  if (bias.type == Type::kBf16) return logit + static_cast<float>(*bias.At<__nv_bfloat16>(0, expert));
  if (bias.type == Type::kF16) return logit + static_cast<float>(*bias.At<__half>(0, expert));
  return logit + *bias.At<float>(0, expert);
}

// To the last bit or so, since near ties between experts depend on it.
__device__ inline float ExactSigmoid(float x) { return 1 / (1 + expf(-x)); }

// One token's scores, shared by a warp. A probability is an expert's share of all affinities.
class TokenScores {
 public:
  __device__ TokenScores(const Matrix& logits, const Matrix& bias, int64_t token, bool sigmoid)
      : logits_(logits), bias_(bias), token_(token), sigmoid_(sigmoid) {
    for (int expert = Lane(); expert < logits.cols; expert += kWarp) peak_ = max(peak_, Of(expert));
    peak_ = WarpMax(peak_);
    exponentials_ = Sum([this](int expert) { return Exponential(expert); });
    total_ = sigmoid ? Sum([this](int expert) { return Affinity(expert); }) + Guard() : exponentials_;
  }

  __device__ float Of(int expert) const { return Score(logits_, bias_, token_, expert); }
  __device__ float Affinity(int expert) const {
    return sigmoid_ ? ExactSigmoid(Of(expert)) : Exponential(expert);
  }
  __device__ float Probability(int expert) const { return Affinity(expert) / total_; }
  __device__ float Softmax(int expert) const { return Exponential(expert) / exponentials_; }
  __device__ float LogSumExp() const { return peak_ + logf(exponentials_); }
  // Joins each sum of affinities. It is DeepSeek-V3's.
  __device__ float Guard() const { return sigmoid_ ? 1e-20F : 0.0F; }

  // Of term(expert) over all experts.
  __device__ float Sum(const auto& term) const {
    float sum = 0;
    for (int expert = Lane(); expert < logits_.cols; expert += kWarp) sum += term(expert);
    return WarpSum(sum);
  }

 private:
  __device__ float Exponential(int expert) const { return expf(Of(expert) - peak_); }

  const Matrix& logits_;
  const Matrix& bias_;
  int64_t token_;
  bool sigmoid_;
  float peak_ = -INFINITY;
  float exponentials_;
  float total_;
};

// Larger for a better score, and never zero. The low half is the complement of the index.
__device__ inline uint64_t Merit(float score, int index) {
  const uint32_t bits = __float_as_uint(isnan(score) ? -INFINITY : score == 0 ? 0.0F : score);
  const uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | 1U << 31;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(index);
}

}  // namespace mplan::gpu
