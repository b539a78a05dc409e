#include "schema/fp8_bounds.h"

#include "schema/fp8_scale.h"
#include "schema/tensor.h"

namespace mplan {
namespace {

class Checker {
 public:
  explicit Checker(const pb::Program& program) : program_(program) {}

  bool Fits(const pb::Gemm& op) const {
    const bool narrow = IsFp8(At(op.a()).dtype());
    if (IsFp8(At(op.b()).dtype()) != narrow || IsFp8(At(op.out()).dtype())) return false;
    if (!narrow) return op.a_unit() == kNoTensor && op.b_unit() == kNoTensor;
    return IsUnit(op.a_unit()) && IsUnit(op.b_unit()) && op.transpose_b() && !op.transpose_a();
  }

  // `cols` is how many the result has.
  template <typename Op>
  bool CastFits(const Op& op, TensorId out, TensorId transposed, uint64_t cols) const {
    if (op.unit() == kNoTensor) return out != kNoTensor && transposed == kNoTensor && !IsFp8(At(out).dtype());
    const uint64_t rows = At(op.x()).rows();
    return IsUnit(op.unit()) && (out != kNoTensor || transposed != kNoTensor) && Holds(out, rows, cols) &&
           Holds(transposed, cols, rows);
  }

  bool Fits(const pb::Transpose& op) const {
    const pb::Tensor& x = At(op.x());
    return x.dtype() == At(op.out()).dtype() && Holds(op.out(), x.cols(), x.rows());
  }

  bool Fits(const pb::Fill& op) const {
    const pb::Tensor& out = At(op.out());
    return !op.values().empty() && Elements(out) % op.values_size() == 0 && out.stride() == out.cols();
  }

  const pb::Tensor& At(TensorId id) const { return program_.tensors(static_cast<int>(id)); }

 private:
  bool IsUnit(TensorId id) const {
    return id != kNoTensor && At(id).dtype() == pb::F32 && At(id).offset() % sizeof(Fp8Scale) == 0;
  }

  bool Holds(TensorId id, uint64_t rows, uint64_t cols) const {
    return id == kNoTensor || (IsFp8(At(id).dtype()) && At(id).rows() == rows && At(id).cols() == cols);
  }

  const pb::Program& program_;
};

}  // namespace

bool IsFp8ScaleTable(const pb::Tensor& tensor) {
  return tensor.dtype() == pb::F32 && tensor.cols() == kFp8ScaleFloats && tensor.stride() == kFp8ScaleFloats;
}

bool Fp8OperandsFit(const pb::Program& program, const pb::Op& op) {
  const Checker check(program);
  const auto cols = [&check](const auto& details) { return check.At(details.x()).cols(); };
  if (op.has_gemm()) return check.Fits(op.gemm());
  if (op.has_transpose()) return check.Fits(op.transpose());
  if (op.has_fill()) return check.Fits(op.fill());
  if (op.has_update_scales()) return IsFp8ScaleTable(check.At(op.update_scales().scales()));
  if (op.has_norm()) return check.CastFits(op.norm(), op.norm().out(), kNoTensor, cols(op.norm()));
  if (const pb::Quantize& cast = op.quantize(); op.has_quantize())
    return check.CastFits(cast, cast.out(), cast.transposed(), cols(cast));
  if (const pb::Rope& rope = op.rope(); op.has_rope())
    return check.CastFits(rope, rope.out(), rope.transposed(), cols(rope));
  if (const pb::Activation& forward = op.activation(); op.has_activation()) {
    return check.CastFits(forward, forward.out(), forward.transposed(),
                          cols(forward) / (forward.function() == pb::SWIGLU ? 2 : 1));
  }
  if (const pb::ActivationBackward& backward = op.activation_backward(); op.has_activation_backward())
    return check.CastFits(backward, backward.d_x(), backward.transposed(), cols(backward));
  const pb::Collective& collective = op.collective();
  if (!op.has_collective()) return true;
  const pb::DType type = check.At(collective.x()).dtype();
  if (collective.takes_maximum()) return collective.kind() == pb::Collective::ALL_REDUCE && type == pb::F32;
  return !IsFp8(type) || collective.kind() == pb::Collective::ALL_GATHER;
}

}  // namespace mplan
