#include "runtime/kernels/fp8/reference.h"

#include "schema/fused_gemm.h"

namespace mplan::reference {
namespace {

at::Tensor Product(const pb::Gemm& op, const Arena& arena) {
  const at::Tensor a = arena.Float(op.a());
  const at::Tensor b = arena.Float(op.b());
  if (op.scaling() == pb::ROW_BLOCKS)
    return WidenRows(a, arena[op.a_scale()]).mm(WidenSquares(b, arena[op.b_scale()]).t());
  if (op.scaling() == pb::COLUMN_BLOCKS)
    return WidenTranspose(a, arena[op.a_scale()]).mm(WidenTranspose(b, arena[op.b_scale()]).t());
  const at::Tensor out = (op.transpose_a() ? a.t() : a).mm(op.transpose_b() ? b.t() : b);
  return op.a_scale() != kNoTensor ? out.mul_(arena[op.a_scale()] * arena[op.b_scale()]) : out;
}

}  // namespace

void Run(const pb::Gemm& op, const Arena& arena) {
  const at::Tensor out = Product(op, arena);
  if (op.bias() != kNoTensor) out.add_(arena[op.bias()]);
  if (op.addend() != kNoTensor) out.add_(arena[op.addend()]);
  arena.Sum(op.out(), out);
}

void Run(const pb::SwigluGemm& op, const Arena& arena) {
  Run(GemmOf(op), arena);
  Run(ActivationOf(op), arena);
}

void Run(const pb::SwigluGemmBackward& op, const Arena& arena) {
  Run(GemmOf(op), arena);
  Run(ActivationOf(op), arena);
}

}  // namespace mplan::reference
