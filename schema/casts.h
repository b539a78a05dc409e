// What the ops that can write FP8 share: Quantize, and those that take over a Quantize that follows them.
#pragma once

#include "schema/tensor.h"

namespace mplan {

// Such an op's operands, as Quantize names them.
struct Cast {
  TensorId out = kNoTensor;
  TensorId transposed = kNoTensor;
  TensorId scale = kNoTensor;
  TensorId amax = kNoTensor;
  TensorId out_scales = kNoTensor;
  TensorId transposed_scales = kNoTensor;
  TensorId offsets = kNoTensor;
  int64_t matrices = 0;

  bool IsBlockwise() const { return out_scales != kNoTensor || transposed_scales != kNoTensor; }
  // Only Quantize, Transpose and SwiGLU have kernels for these.
  bool NeedsSquares() const { return IsBlockwise() || offsets != kNoTensor || matrices > 0; }
  // Whether the op casts at all.
  explicit operator bool() const { return scale != kNoTensor || IsBlockwise(); }
};

template <typename Op>
Cast CastOf(const Op& op) {
  Cast cast = {.scale = op.scale(), .amax = op.amax()};
  if constexpr (requires { op.d_x(); }) {
    cast.out = op.d_x();
  } else {
    cast.out = op.out();
  }
  if constexpr (requires { op.transposed(); }) cast.transposed = op.transposed();
  if constexpr (requires { op.offsets(); }) {
    cast.out_scales = op.out_scales();
    cast.transposed_scales = op.transposed_scales();
    cast.offsets = op.offsets();
  }
  if constexpr (requires { op.matrices(); }) cast.matrices = op.matrices();
  return cast;
}

inline Cast CastOf(const pb::Transpose& op) {
  return {.transposed = op.out(),
          .transposed_scales = op.out_scales(),
          .offsets = op.offsets(),
          .matrices = op.matrices()};
}

}  // namespace mplan
