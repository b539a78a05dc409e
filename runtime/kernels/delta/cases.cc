#include "runtime/kernels/delta/cases.h"

#include "runtime/selftest/kernels/table.h"
#include "schema/delta_workspace.h"

namespace mplan {
namespace {

void SetInputs(Case& c, const DeltaNetCase& size, auto& op, bool backward) {
  const int64_t rows = size.batch * size.length;
  const int64_t channels = 2 * size.key_heads * size.key_size + size.value_heads * size.value_size;
  const int64_t members = c.rank().GroupSize(pb::CONTEXT);
  op.set_x(c.Normal({rows, channels}));
  op.set_gates(c.Normal({rows, 2 * size.value_heads}));
  op.set_filters(c.Normal({members * channels, size.taps}));
  op.set_a_log(c.Normal(c.dtype, {1, members * size.value_heads}, size.a_log));
  op.set_dt_bias(c.Normal({1, members * size.value_heads}));
  if (size.document_length > 0) {
    op.set_document_positions(c.Poisoned(pb::I32, {rows, 1}));
    for (int64_t row = 0, position = 0; row < rows; ++row, ++position) {
      if (row % size.length == 0 || c.random()() % size.document_length == 0) position = 0;
      c.Set(op.document_positions(), row, 0, static_cast<double>(position));
    }
  }
  pb::DeltaNetShape& shape = *op.mutable_shape();
  shape.set_batch(size.batch);
  shape.set_key_heads(size.key_heads);
  shape.set_value_heads(size.value_heads);
  shape.set_key_size(size.key_size);
  shape.set_value_size(size.value_size);
  shape.set_head_axis(pb::CONTEXT);
  op.set_workspace(c.Workspace(LayOutDeltaNetWorkspace(shape, rows, backward).bytes));
}

// Two sequences that end within their third chunk, as the second of two members.
auto Building(bool for_ampere) {
  return [for_ampere](Case& c) {
    if (for_ampere) UseAmpereKernels(c);
    c.Join(pb::CONTEXT, 1, 2);
    AddBothDeltaNets(c, {2, 150, 2, 4, 128, 128, 100});
  };
}

}  // namespace

void AddBothDeltaNets(Case& c, const DeltaNetCase& size) {
  const Shape out{size.batch * size.length, size.value_heads * size.value_size};
  pb::DeltaNet& forward = *c.AddOp().mutable_delta_net();
  SetInputs(c, size, forward, /*backward=*/false);
  forward.set_out(c.Poisoned(out));
  pb::DeltaNetBackward& backward = *c.AddOp().mutable_delta_net_backward();
  SetInputs(c, size, backward, /*backward=*/true);
  backward.set_d_out(c.Normal(out));
  backward.set_d_x(c.Poisoned(c.ShapeOf(backward.x())));
  backward.set_d_gates(c.Poisoned(c.ShapeOf(backward.gates())));
  backward.set_d_filters(c.Total(pb::F32, c.ShapeOf(backward.filters())));
  backward.set_d_a_log(c.Total(pb::F32, c.ShapeOf(backward.a_log())));
  backward.set_d_dt_bias(c.Total(pb::F32, c.ShapeOf(backward.dt_bias())));
}

// The kernels round to 16 bits before each of a chain of GEMMs, which the reference never does.
std::string DeltaNetFaults(Device& gpu, const Case& c) {
  const pb::DeltaNetBackward& op = c.ops()[1].delta_net_backward();
  return Faults(gpu, c, {.slack = 4, .rounded_sums = {op.d_filters(), op.d_a_log(), op.d_dt_bias()}});
}

Checks DeltaChecks() {
  return {{"Ampere's Gated DeltaNet", kHalves, Building(/*for_ampere=*/true), DeltaNetFaults},
          {"Hopper's Gated DeltaNet", kHalves, Building(/*for_ampere=*/false), DeltaNetFaults,
           KernelCheck::Needs::kHopper}};
}

}  // namespace mplan
