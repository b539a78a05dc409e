#include "compiler/tune/part_cost.h"

#include <algorithm>
#include <utility>

#include "compiler/cost/block_time.h"
#include "compiler/cost/memory.h"
#include "compiler/ir/uses.h"
#include "schema/operands.h"
#include "schema/ops/traits.h"
#include "schema/state.h"
#include "schema/tensor.h"
#include "schema/update_block.h"

namespace mplan {
namespace {

// With a pipeline, the update's scratch memory lies over the slots, and may add nothing.
int64_t BytesOnlyForUpdate(const pb::Program& program) {
  const std::vector<bool> scratch = UpdateScratch(program);
  uint64_t end = 0;
  for (int index = 0; index < program.buffers_size(); ++index) {
    const pb::Buffer& buffer = program.buffers(index);
    if (!scratch[index] && buffer.space() == pb::Buffer::DEVICE)
      end = std::max(end, buffer.offset() + buffer.bytes());
  }
  return static_cast<int64_t>(program.arena_bytes() - end);
}

PartCost MemoryOf(const pb::Program& program) {
  const ArenaUse use = MeasureArena(program);
  PartCost cost = {.cast_bytes = static_cast<double>(use.weights),
                   .weight_and_gradient_bytes = static_cast<double>(use.weights + use.gradients),
                   .optimizer_bytes = static_cast<double>(use.optimizer),
                   .activation_bytes = static_cast<double>(use.activations - BytesOnlyForUpdate(program))};
  const auto bytes_of = [&program](TensorId id) {
    return static_cast<double>(SpanBytes(program.tensors(static_cast<int>(id))));
  };
  for (const pb::Bucket& bucket : program.buckets()) {
    cost.cast_bytes -= bytes_of(bucket.weights());
    for (const int axis : bucket.summed_over()) {
      if (axis != pb::DATA_CONTEXT && axis != pb::EXPERT_DATA) continue;
      Replicated& replicated = cost.replicated.at(axis == pb::EXPERT_DATA ? kExpertWeights : kDenseWeights);
      replicated.weight_bytes += bytes_of(bucket.weights());
      replicated.gradient_bytes += bytes_of(bucket.gradients());
    }
  }
  return cost;
}

}  // namespace

PartCost PartCost::Plus(const PartCost& other, double times) const {
  PartCost sum = *this;
  for (const auto field :
       {&PartCost::seconds, &PartCost::forward_seconds, &PartCost::gemm_seconds,
        &PartCost::weight_gradient_seconds, &PartCost::first_saving, &PartCost::side_seconds,
        &PartCost::exchange_seconds, &PartCost::cast_seconds, &PartCost::cast_bytes,
        &PartCost::weight_and_gradient_bytes, &PartCost::optimizer_bytes, &PartCost::activation_bytes})
    sum.*field += times * other.*field;
  for (const WeightKind kind : {kDenseWeights, kExpertWeights}) {
    sum.replicated.at(kind).weight_bytes += times * other.replicated.at(kind).weight_bytes;
    sum.replicated.at(kind).gradient_bytes += times * other.replicated.at(kind).gradient_bytes;
  }
  return sum;
}

PartCost CostOf(const pb::Plan& plan, const Hardware& hardware, bool if_woven) {
  const pb::Program& program = plan.programs(0);
  BlockTimer timer(plan, hardware);
  const pb::Block& both_passes = program.blocks(0);
  const BlockTime usual = timer.Time(program, both_passes, {});
  const BlockTime first = timer.Time(program, both_passes, {.first = true});
  PartCost cost = MemoryOf(program);
  cost.seconds = usual.seconds;
  cost.gemm_seconds = usual.breakdown[Activity::kGemm];
  cost.first_saving = cost.gemm_seconds - first.breakdown[Activity::kGemm];
  double forks = 0;
  for (const TimedOp& op : usual.ops) {
    if (op.op->stream() != 0) cost.side_seconds += op.end - op.start;
    if (op.op->stream() != 0 && TraitsOf(*op.op).communicates()) forks += hardware.efficiencies.fork_seconds;
    if (op.op->stream() == kExpertStream) cost.exchange_seconds += op.end - op.start;
    if (Writes(*op.op, FindState(program, kLossTotal))) cost.forward_seconds = op.start;
    if (IsGemm(TraitsOf(*op.op).cost) && op.op->accumulation() != pb::Op::OVERWRITE)
      cost.weight_gradient_seconds += op.end - op.start;
  }
  if (if_woven) {
    const double least = usual.breakdown.Compute() + forks +
                         hardware.efficiencies.dynamic_interference * cost.exchange_seconds;
    cost.forward_seconds *= least / std::exchange(cost.seconds, least);
  }
  Kernels kernels(plan, hardware);
  for (const TimedOp& op : first.ops) {
    if (op.op->has_quantize() && op.op->when() == pb::Op::FIRST_MICRO_BATCH)
      cost.cast_seconds += kernels.Seconds(program, *op.op, /*accumulates=*/false);
  }
  return cost;
}

}  // namespace mplan
