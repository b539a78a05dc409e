#include "schema/work.h"

#include <algorithm>

#include "schema/operands.h"
#include "schema/products.h"
#include "schema/rank.h"

namespace mplan {

double EvenExpertRows(const pb::Plan& plan) {
  const pb::Training& training = plan.training();
  const double pairs =
      static_cast<double>(training.micro_batch()) * training.seq_length() * training.routing().top_k();
  return pairs / GroupSize(plan, pb::CONTEXT) / GroupSize(plan, pb::TENSOR) *
         GroupSize(plan, pb::EXPERT_TENSOR);
}

OpWork WorkOf(const pb::Plan& plan, const pb::Program& program, const pb::Op& op, bool accumulates) {
  const auto tensor = [&program](TensorId id) -> const pb::Tensor& {
    return program.tensors(static_cast<int>(id));
  };
  const auto used_elements = [&](TensorId id) {
    const bool is_bound =
        IsOnExpertRows(op) &&
        program.buffers(static_cast<int>(tensor(id).buffer())).kind() == pb::Buffer::ACTIVATION;
    const auto rows = static_cast<double>(tensor(id).rows());
    return (is_bound ? std::min(rows, EvenExpertRows(plan)) : rows) * static_cast<double>(tensor(id).cols());
  };
  const auto product = [&](TensorId a, TensorId other) {
    return 2 * used_elements(a) * static_cast<double>(tensor(other).cols());
  };
  // Of queries and keys, or of weights and values, under the causal mask.
  const auto attention_product = [&](TensorId out) {
    return used_elements(out) * plan.training().seq_length();
  };

  OpWork work;
  for (const Operand& operand : Operands(op)) {
    // A lookup touches few of its table's rows.
    if (operand.field->use == pb::SCRATCH || operand.name().ends_with("table")) continue;
    const bool twice = operand.field->use == pb::UPDATE || (operand.field->use == pb::SUM && accumulates);
    const bool only_written = op.has_adam_w() && operand.name() == "weights";
    work.bytes += used_elements(operand.tensor) *
                  static_cast<double>(ElementBytes(tensor(operand.tensor).dtype())) *
                  (twice && !only_written ? 2 : 1);
  }
  // In place, the columns that only pass through are not touched.
  if (op.has_rope() && op.rope().unit() == kNoTensor)
    work.bytes *= static_cast<double>(op.rope().heads() * tensor(op.rope().table()).cols()) /
                  static_cast<double>(tensor(op.rope().x()).cols());
  if (op.has_head_norm_backward()) {
    const pb::HeadNormShape& shape = op.head_norm_backward().shape();
    work.bytes *= static_cast<double>(shape.query_heads() + shape.key_heads()) * shape.head_size() /
                  static_cast<double>(tensor(op.head_norm_backward().x()).cols());
  }
  // The 16-bit mask is written, and each head reads its causal half.
  const auto mask_bytes = [&](const auto& attention) {
    if (attention.document_positions() == kNoTensor) return 0.0;
    return used_elements(attention.document_positions()) * plan.training().seq_length() *
           (2 + attention.shape().heads());
  };
  work.bytes += mask_bytes(op.attention()) + mask_bytes(op.attention_backward());
  if (HasProduct(op)) {
    const pb::Gemm gemm = ProductOf(op);
    work.flops = product(gemm.a(), gemm.out());
  }
  work.in_fp8 = op.gemm().a_unit() != kNoTensor;
  if (op.has_grouped_gemm()) work.flops = product(op.grouped_gemm().x(), op.grouped_gemm().out());
  if (op.has_grouped_weight_gradient())
    work.flops = product(op.grouped_weight_gradient().x(), op.grouped_weight_gradient().d_out());
  if (op.has_attention()) work.flops = 2 * attention_product(op.attention().out());
  if (op.has_attention_backward()) work.flops = 5 * attention_product(op.attention_backward().out());
  return work;
}

}  // namespace mplan
