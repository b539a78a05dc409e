#include "compiler/passes/fusion/copy_engines.h"

#include "compiler/cost/kernels.h"
#include "compiler/ops/ops.h"

namespace mplan {

bool CopyEngines::Win(const pb::Op& transfer, int64_t chunks, int64_t hidden) const {
  const pb::Collective& op = transfer.collective();
  if (op.kind() != pb::Collective::ALL_GATHER) return false;
  const auto parts = static_cast<double>(chunks);
  const double spared = hardware_.efficiencies.interference *
                        network_.Seconds(module_.tensors.table(), transfer) * static_cast<double>(hidden) /
                        parts;
  KernelShape copy;
  copy.cost = CostClass::kMemoryBound;
  copy.bytes = 2 * static_cast<double>(SpanBytes(module_.tensors.tensor(op.x()))) / parts;
  // Where nothing awaits it by chunk, NCCL's kernels would take it as one collective.
  const double forks = hidden == chunks ? (parts - 1) * hardware_.efficiencies.fork_seconds : 0;
  return spared > parts * FormulaSeconds(copy, hardware_) + forks;
}

// A copy within one GPU takes SMs, so the main stream puts the rank's own share in its place first.
void CopyEngines::TakeOver(Instruction& gather, Code& code) const {
  Tensors& tensors = module_.tensors;
  pb::Collective& op = *gather.op.mutable_collective();
  Builder b(module_, code);
  b.Named(gather.op.name()).Enter(gather.layer, gather.phase);
  const TensorId share = tensors.ColumnShare(tensors.Reshaped(op.out(), 1), op.axis(), b.Members(op.axis()));
  CopyInto(b, tensors.Reshaped(op.x(), 1), share);
  op.set_x(share);
  op.set_by_copy_engines(true);
}

}  // namespace mplan
