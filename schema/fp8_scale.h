// FP8 with delayed scaling. FP8 has few exponents, so each tensor is divided by a scale that suits its size.
// A cast cannot wait for the amax (the largest magnitude) of the tensor that it is writing, and takes the
// scale that earlier steps chose. Scales are powers of two, so a scale decides only which values saturate or
// vanish, not how the others round.
#pragma once

#include <cstdint>
#include <limits>

namespace mplan {

// cuBLASLt's FP8 GEMMs take only sizes that are multiples of this.
inline constexpr int64_t kFp8Multiple = 16;

// The widest head that cuDNN's FP8 attention takes on every GPU.
inline constexpr int64_t kMaxFp8AttentionHead = 128;

inline constexpr float kLargestE4m3 = 448;

// A row of the state kFp8Scales.
struct Fp8Scale {
  float scale = 1;
  float amax = 0;          // Of this step.
  float amax_history = 0;  // The largest of earlier steps', which fade. 0 until one has been measured.
  float target = 0;  // The most that amax_history / scale may be. The format's range beyond it is headroom.
};

inline constexpr int64_t kFp8ScaleFloats = sizeof(Fp8Scale) / sizeof(float);

// The least power of two that divides `amax` down to at most `target`.
constexpr float Fp8ScaleFor(float amax, float target) {
  // A GEMM multiplies two scales, which must not underflow.
  constexpr float kLeast = 0x1p-60F;
  float scale = 1;
  while (amax > scale * target && scale < 1 / kLeast) scale *= 2;
  while (amax <= scale * target / 2 && scale > kLeast) scale /= 2;
  return scale;
}

// The UpdateScales op, for one row. A tensor that was all zero or overflowed says nothing of its size.
constexpr void UpdateScale(Fp8Scale& row) {
  constexpr float kFading = 0.9F;
  if (row.amax > 0 && row.amax <= std::numeric_limits<float>::max()) {
    const float faded = kFading * row.amax_history;
    row.amax_history = row.amax > faded ? row.amax : faded;
    row.scale = Fp8ScaleFor(row.amax_history, row.target);
  }
  row.amax = 0;
}

}  // namespace mplan
