#include "runtime/kernels/fp8/bind.h"

#include "runtime/kernels/rope/kernels.h"

namespace mplan::gpu {

Kernel Bind(const pb::RopeTable& op, const BindContext& at) {
  return Launcher(RopeTableArgs{.out = ToMatrix(at.Typed(op.out(), pb::F32)),
                                .frequencies = at.Upload(op.frequencies()),
                                .amplitude = op.has_amplitude() ? op.amplitude() : 1});
}

Kernel Bind(const pb::Rope& op, const BindContext& at) {
  RopeArgs args{.x = at.Rows(op.x()),
                .table = ToMatrix(at.Typed(op.table(), pb::F32)),
                .positions = at.Ints(op.positions()),
                .heads = static_cast<int>(op.heads()),
                .inverse = op.inverse(),
                .head_size = static_cast<int>(op.head_size())};
  if (op.scale() != kNoTensor) {
    args.x = CastInput(at, op.x());
    return Launcher(RopeCastArgs{.rope = args, .result = CastOutput(at.binding(), CastOf(op))});
  }
  args.out = at.Like(op.x(), op.out());
  return Launcher(args);
}

}  // namespace mplan::gpu
