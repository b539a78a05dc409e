// Blockwise FP8, as in DeepSeek-V3, and the layout of transposed expert rows. CUDA sources include this file.
//
// | Tensor                  | A block is               | Its scales, f32                                  |
// | Tokens [rows, cols]     | 128 columns of one row   | [rows, Blocks(cols)]                             |
// | Their transpose         | 128 tokens of one column | [Blocks(tokens), cols]                           |
// | A weight, either way up | A square of 128          | [matrices * Blocks(rows of each), Blocks(cols)]  |
//
// Elements are E4M3. A scale is the least power of two that keeps its block within that format's range.
#pragma once

#include <cstdint>

namespace mplan {

inline constexpr int64_t kFp8Block = 128;

constexpr int64_t Fp8Blocks(int64_t length) { return (length + kFp8Block - 1) / kFp8Block; }

// The amax has a bf16's precision. One that is not finite gives a scale that is not either, which the
// step's check of its gradients then finds.
constexpr float BlockScaleFor(float amax) {
  constexpr uint32_t kExponent = 0x7F800000;
  constexpr uint32_t kUnit = 0x00800000;
  // 448 is 1.75 * 2^8. A GEMM multiplies two scales, which must not underflow.
  constexpr uint32_t kAboveSevenQuarters = 0x001FFFFF;
  constexpr uint32_t kLeastExponent = (127 - 60 + 8) * kUnit;
  const auto bits = __builtin_bit_cast(uint32_t, amax);
  if ((bits & kExponent) == kExponent) return amax;
  const uint32_t exponent = (bits + kAboveSevenQuarters) & kExponent;
  return __builtin_bit_cast(float, (exponent > kLeastExponent ? exponent : kLeastExponent) - 8 * kUnit);
}

// Groups of rows are cut into blocks, and each group starts a new one. This numbers a group's first block
// without a sum over the groups before it, and so may leave one block unused after each.
constexpr int64_t FirstBlockOf(int64_t group, int64_t first_row, int64_t block_rows = kFp8Block) {
  return first_row / block_rows + group;
}

// The columns of the transpose of so many rows in groups.
constexpr int64_t PaddedRows(int64_t rows, int64_t groups) { return FirstBlockOf(groups, rows) * kFp8Block; }

struct Sides {
  int64_t rows = 0;
  int64_t cols = 0;
};

// The results of a cast of [rows, cols].
struct CastLayout {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t groups = 0;    // If the rows are sorted by expert.
  int64_t matrices = 0;  // If they are a weight's.

  constexpr Sides Transposed() const {
    if (matrices > 0) return {matrices * cols, rows / matrices};
    return {cols, groups > 0 ? PaddedRows(rows, groups) : rows};
  }
  constexpr Sides Scales() const {
    return {matrices > 0 ? matrices * Fp8Blocks(rows / matrices) : rows, Fp8Blocks(cols)};
  }
  constexpr Sides TransposedScales() const {
    if (matrices > 0) return {matrices * Fp8Blocks(cols), Fp8Blocks(rows / matrices)};
    return {Fp8Blocks(Transposed().cols), cols};
  }
};

// For the gradient of the rows' weights, where the activation's gradient is cast.
constexpr int64_t WeightedCastWorkspaceBytes(int64_t rows, int64_t cols) {
  return 4 * rows * Fp8Blocks(cols);
}

}  // namespace mplan
