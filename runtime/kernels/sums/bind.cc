#include "runtime/kernels/sums/bind.h"

#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/sums/kernels.h"
#include "schema/workspace.h"

namespace mplan::gpu {

Kernel Bind(const pb::ColumnSum& op, const BindContext& at) {
  const Matrix x = at.Rows(op.x());
  return Launcher(
      ColumnSumArgs{.x = x,
                    .out = at.Floats(op.out()),
                    .workspace = at.Workspace<float>(op.workspace(), ColumnSumWorkspaceBytes(x.rows, x.cols)),
                    .weight = op.weight(),
                    .accumulate = at.accumulate()});
}

Kernel Bind(const pb::SumSquares& op, const BindContext& at) {
  return Launcher(SumSquaresArgs{.x = at[op.x()].data,
                                 .type = at.Rows(op.x()).type,
                                 .count = at[op.x()].elements(),
                                 .out = at.Floats(op.out()),
                                 .workspace = at.Workspace<double>(op.workspace(), kSumSquaresWorkspaceBytes),
                                 .weight = op.weight(),
                                 .accumulate = at.accumulate()});
}

Kernel BindChecksum(View x, uint64_t* out) {
  if (x.dtype == pb::I16) return Launcher(RemainderChecksumArgs{x.As<int16_t>(), x.elements(), out});
  return Launcher(ChecksumArgs{.x = ToMatrix(x), .out = out});
}

Kernel Bind(const pb::Checksum& op, const BindContext& at) {
  return BindChecksum(at[op.x()], at.Checksums(op.out()));
}

}  // namespace mplan::gpu
