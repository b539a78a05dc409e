#include "schema/traffic.h"

#include <algorithm>

#include "schema/ops/traits.h"
#include "schema/rank.h"
#include "schema/schedule.h"
#include "schema/tensor.h"

namespace mplan {
namespace {

std::set<int> CalledBlocks(const pb::Plan& plan, const pb::Program& program) {
  std::set<int> blocks = {static_cast<int>(program.setup_block())};
  const auto add_calls = [&blocks](const auto& calls) {
    for (const pb::Call& call : calls) blocks.insert(static_cast<int>(call.block()));
  };
  const auto add = [&add_calls](const Schedules& schedules, int micro_batches) {
    const pb::Schedule& schedule = ScheduleFor(schedules, micro_batches);
    add_calls(schedule.warm_up());
    if (std::cmp_greater(micro_batches, schedule.base_micro_batches())) add_calls(schedule.body());
    add_calls(schedule.cool_down());
  };
  for (const int count : TrainingMicroBatchCounts(plan)) add(program.training(), count);
  if (plan.training().eval_steps() > 0)
    add(program.evaluation(), MicroBatches(plan, plan.training().eval_samples()));
  return blocks;
}

CollectiveShape CollectiveShapeOf(const pb::Program& program, const pb::Collective& op) {
  const pb::Tensor& x = program.tensors(static_cast<int>(op.x()));
  return ShapeOf(op, x.dtype(), Elements(x), Elements(program.tensors(static_cast<int>(op.out()))));
}

std::optional<pb::Collective::Kind> KindToTime(const Traffic& traffic) {
  if (!traffic.routes.empty()) return std::nullopt;
  if (traffic.IsAllToAll()) return pb::Collective::ALL_TO_ALL;
  if (traffic.Has(pb::Collective::ALL_GATHER)) return pb::Collective::ALL_GATHER;
  if (traffic.Has(pb::Collective::REDUCE_SCATTER)) return pb::Collective::REDUCE_SCATTER;
  return pb::Collective::ALL_REDUCE;
}

}  // namespace

CollectiveShape ShapeOf(const pb::Collective& op, pb::DType dtype, int64_t inputs, int64_t outputs) {
  return {.kind = op.kind(),
          .dtype = dtype,
          .inputs = inputs / ChunksOf(op),
          .outputs = outputs / ChunksOf(op),
          .takes_maximum = op.takes_maximum()};
}

bool Traffic::Has(pb::Collective::Kind kind) const {
  return std::ranges::any_of(collectives,
                             [kind](const CollectiveShape& shape) { return shape.kind == kind; });
}

std::map<pb::Axis, Traffic> TrafficOf(const pb::Plan& plan, const pb::Program& program) {
  std::map<pb::Axis, Traffic> traffic;
  for (const int block : CalledBlocks(plan, program)) {
    for (const pb::Op& op : program.blocks(block).ops()) {
      const Execution execution = TraitsOf(op).execution;
      if (execution == Execution::kTransfer) {
        traffic[pb::PIPELINE].routes.emplace(op.transfer().peer(), op.transfer().sent() != kNoTensor);
      } else if (execution == Execution::kExpertAllToAll) {
        traffic[pb::EXPERT_GROUP].dispatches = true;
      } else if (execution == Execution::kCollective) {
        traffic[op.collective().axis()].collectives.insert(CollectiveShapeOf(program, op.collective()));
        traffic[op.collective().axis()].uses_peer_memory |= op.collective().by_copy_engines();
      }
    }
  }
  return traffic;
}

double LinkTest::BusBytes(int64_t bytes) const {
  const auto whole = static_cast<double>(bytes);
  if (!kind) return whole;
  return (kind == pb::Collective::ALL_REDUCE ? 2 : 1) * whole * (members - 1) / members;
}

std::map<pb::Axis, LinkTest> LinkTestsOf(const pb::Plan& plan) {
  std::map<pb::Axis, LinkTest> tests;
  for (const pb::Program& program : plan.programs()) {
    for (const auto& [axis, traffic] : TrafficOf(plan, program)) {
      const int members = GroupSize(plan, axis);
      if (axis != pb::WORLD && members > 1)
        tests.try_emplace(axis, LinkTest{.kind = KindToTime(traffic), .members = members});
    }
  }
  return tests;
}

}  // namespace mplan
