// What the updates share of their master weights.
#pragma once

#include "schema/ops/definition.h"

namespace mplan::definitions {

// Returns their number.
double CheckMaster(const auto& op, const Checker& c) {
  const Dims master = c[op.master()];
  const bool is_split = master.dtype == pb::I16;
  c.Is(op.master(), {is_split || master.dtype == pb::BF16 ? master.dtype : pb::F32, 1, master.cols});
  c.Require(!is_split || op.weights() != kNoTensor, "a master in i16 needs its weights");
  c.Is(op.weights(), {is_split ? pb::BF16 : c.Float(op.weights()).dtype, 1, master.cols});
  return master.cols;
}

// Beside a whole master, the weights are only written.
OpWork WorkOfUpdate(const auto& op, const Context& c) {
  return {.bytes = c.OperandBytes() - (c[op.master()].dtype == pb::I16 ? 0 : c.Bytes(op.weights()))};
}

}  // namespace mplan::definitions
