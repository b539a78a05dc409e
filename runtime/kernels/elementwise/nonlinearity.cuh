// The activations' arithmetic, which their own kernels share with the GEMMs that they are fused into.
#pragma once

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/ptx.cuh"
#include "runtime/kernels/elementwise/kernels.h"

namespace mplan::gpu {

// A nonlinearity at one point. A kernel that reads one member pays for that one only.
struct Point {
  float value;
  float slope;
};

// In four instructions. CUDA's own fast functions take five more to care for subnormal numbers.
__device__ inline float Sigmoid(float x) {
  constexpr float kLog2E = 1.44269504F;
  float sigmoid = 1 + ptx::Exp2(x * -kLog2E);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  return sigmoid;
}

__device__ inline Point Silu(float x) {
  const float gate = Sigmoid(x);
  const float value = x * gate;
  return {value, fmaf(value, 1 - gate, gate)};
}

__device__ inline Point Gelu(float x) {
  constexpr float kSqrtHalf = 0.70710678F;
  constexpr float kPeakDensity = 0.39894228F;
  const float below = 0.5F * (1 + erff(x * kSqrtHalf));
  return {x * below, below + x * kPeakDensity * __expf(-0.5F * x * x)};
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
__device__ inline Point GeluTanh(float x) {
  constexpr float kLinear = 2 * 0.79788456F;
  constexpr float kCubic = kLinear * 0.044715F;
  const float gate = Sigmoid(x * (kLinear + kCubic * x * x));
  return {x * gate, gate + x * gate * (1 - gate) * (kLinear + 3 * kCubic * x * x)};
}

inline constexpr float kClampLimit = 7;

// A gated activation is the product of a function of each half.
template <Nonlinearity kFunction>
__device__ Point OfGate(float x) {
  if (kFunction == Nonlinearity::kSwiglu) return Silu(x);
  if (kFunction == Nonlinearity::kGeglu) return GeluTanh(x);
  constexpr float kSteepness = 1.702F;
  const bool clamped = x > kClampLimit;
  const Point silu = Silu(kSteepness * (clamped ? kClampLimit : x));
  return {silu.value * (1 / kSteepness), clamped ? 0.0F : silu.slope};
}

template <Nonlinearity kFunction>
__device__ Point OfUp(float x) {
  if (kFunction != Nonlinearity::kClampedSwiglu) return {x, 1};
  return fabsf(x) > kClampLimit ? Point{copysignf(kClampLimit, x) + 1, 0} : Point{x + 1, 1};
}

template <Nonlinearity kFunction>
__device__ Floats Gated(const Floats& gate, Floats up) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) up[i] = OfUp<kFunction>(up[i]).value * OfGate<kFunction>(gate[i]).value;
  return up;
}

template <Nonlinearity kFunction>
__device__ void GatedBackward(const Floats& gate, const Floats& up, const Floats& d_out, Floats& d_gate,
                              Floats& d_up) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const Point of_gate = OfGate<kFunction>(gate[i]), of_up = OfUp<kFunction>(up[i]);
    d_gate[i] = d_out[i] * of_up.value * of_gate.slope;
    d_up[i] = d_out[i] * of_gate.value * of_up.slope;
  }
}

}  // namespace mplan::gpu
