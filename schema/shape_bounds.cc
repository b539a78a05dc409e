#include "schema/shape_bounds.h"

#include "schema/rank.h"
#include "schema/tensor.h"

namespace mplan {
namespace {

// Products of a damaged plan's numbers could wrap as integers.
double Real(uint64_t value) { return static_cast<double>(value); }

class ShapeCheck {
 public:
  ShapeCheck(const pb::Plan& plan, const pb::Program& program) : plan_(plan), program_(program) {}

  bool Passes(const pb::Op& op) const {
    if (op.has_find_documents()) return Fits(op.find_documents());
    if (op.has_embed()) return HoldsPadToken(op.embed(), op.embed().table());
    if (op.has_embed_backward()) return HoldsPadToken(op.embed_backward(), op.embed_backward().d_table());
    if (op.has_head_norm()) return Fits(op.head_norm());
    if (op.has_head_norm_backward()) return Fits(op.head_norm_backward());
    if (op.has_rope()) return Fits(op.rope());
    if (op.has_swiglu_gemm()) return Fits(op.swiglu_gemm());
    if (op.has_swiglu_gemm_backward()) return Fits(op.swiglu_gemm_backward());
    return IsColumnFor(op.attention().document_positions(), op.attention().qkv()) &&
           IsColumnFor(op.attention_backward().document_positions(), op.attention_backward().qkv()) &&
           IsColumnFor(op.cross_entropy().ignored(), op.cross_entropy().logits());
  }

 private:
  const pb::Tensor& At(TensorId id) const { return program_.tensors(static_cast<int>(id)); }

  // An absent tensor has any shape.
  bool Is(TensorId id, uint64_t rows, uint64_t cols) const {
    return id == kNoTensor || (At(id).rows() == rows && At(id).cols() == cols);
  }
  bool IsLike(TensorId id, TensorId other) const { return Is(id, At(other).rows(), At(other).cols()); }
  bool IsColumnFor(TensorId id, TensorId other) const {
    return id == kNoTensor || Is(id, At(other).rows(), 1);
  }

  bool Fits(const pb::FindDocuments& op) const {
    const uint64_t members = GroupSize(plan_, op.context_axis());
    const uint64_t length = At(op.samples()).cols() - 1;
    return (members == 1 || length % (2 * members) == 0) && IsLike(op.ends(), op.positions()) &&
           Is(op.positions(), At(op.samples()).rows() * length / members, 1);
  }

  bool HoldsPadToken(const auto& op, TensorId table) const {
    return !op.has_pad_token() || op.pad_token() < Real(At(table).rows()) * GroupSize(plan_, op.vocab_axis());
  }

  bool Fits(const pb::Rope& op) const {
    const uint64_t rotated = At(op.table()).cols();
    const uint64_t head_size = op.head_size() > 0 ? op.head_size() : rotated;
    return rotated <= head_size && Real(op.heads()) * Real(head_size) <= Real(At(op.x()).cols());
  }

  bool Fits(const pb::SwigluGemm& op) const {
    const uint64_t rows = At(op.x()).rows();
    const uint64_t width = At(op.out()).cols();
    return Is(op.matrix(), 2 * width, At(op.x()).cols()) && Is(op.projected(), rows, 2 * width) &&
           Is(op.out(), rows, width);
  }

  bool Fits(const pb::SwigluGemmBackward& op) const {
    const uint64_t rows = At(op.d_y()).rows();
    const uint64_t width = At(op.d_out()).cols();
    return Is(op.matrix(), At(op.d_y()).cols(), width) && Is(op.projected(), rows, 2 * width) &&
           Is(op.d_out(), rows, width) && IsLike(op.d_projected(), op.projected());
  }

  bool Fits(const pb::HeadNormShape& shape, TensorId x) const {
    return (Real(shape.query_heads()) + shape.key_heads()) * shape.head_size() <= Real(At(x).cols());
  }

  bool FitsHeads(TensorId gain, TensorId shift, uint32_t heads, uint32_t size) const {
    return (gain != kNoTensor) == (heads > 0) && Is(gain, 1, size) && Is(shift, 1, size);
  }

  bool Fits(const pb::HeadNorm& op) const {
    const pb::HeadNormShape& shape = op.shape();
    return Fits(shape, op.x()) && IsLike(op.out(), op.x()) &&
           FitsHeads(op.query_gain(), op.query_shift(), shape.query_heads(), shape.head_size()) &&
           FitsHeads(op.key_gain(), op.key_shift(), shape.key_heads(), shape.head_size());
  }

  bool Fits(const pb::HeadNormBackward& op) const {
    const pb::HeadNormShape& shape = op.shape();
    return Fits(shape, op.x()) && IsLike(op.d_out(), op.x()) && IsLike(op.d_x(), op.x()) &&
           FitsHeads(op.query_gain(), kNoTensor, shape.query_heads(), shape.head_size()) &&
           FitsHeads(op.key_gain(), kNoTensor, shape.key_heads(), shape.head_size()) &&
           FitsHeads(op.d_query_gain(), op.d_query_shift(), shape.query_heads(), shape.head_size()) &&
           FitsHeads(op.d_key_gain(), op.d_key_shift(), shape.key_heads(), shape.head_size());
  }

  const pb::Plan& plan_;
  const pb::Program& program_;
};

}  // namespace

bool ShapesFit(const pb::Plan& plan, const pb::Program& program, const pb::Op& op) {
  return ShapeCheck(plan, program).Passes(op);
}

}  // namespace mplan
