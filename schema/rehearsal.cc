#include "schema/rehearsal.h"

#include <map>

#include "schema/tensor.h"

namespace mplan {
namespace {

void WidenCopies(pb::Program& program, pb::Block& block) {
  std::map<TensorId, pb::Copy*> copies;  // By their results.
  for (pb::Op& op : *block.mutable_ops()) {
    if (op.has_copy()) copies[op.copy().out()] = op.mutable_copy();
    if (!op.collective().by_copy_engines() || !copies.contains(op.collective().x())) continue;
    pb::Copy& copy = *copies.at(op.collective().x());
    const pb::Tensor& own = program.tensors(static_cast<int>(copy.x()));
    pb::Tensor shares = program.tensors(static_cast<int>(op.collective().out()));
    shares.set_rows(Elements(shares) / own.cols());
    shares.set_cols(own.cols());
    shares.set_stride(own.cols());
    copy.set_tile_rows(1);
    copy.set_tile_cols(own.cols());
    copy.mutable_sources()->Resize(static_cast<int>(shares.rows()), 0);
    copy.set_out(program.tensors_size());
    *program.add_tensors() = shares;
  }
}

}  // namespace

void StandInForPeers(pb::Program& program) {
  for (pb::Block& block : *program.mutable_blocks()) WidenCopies(program, block);
}

}  // namespace mplan
