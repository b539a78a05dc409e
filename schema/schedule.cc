#include "schema/schedule.h"

#include <algorithm>
#include <map>

#include "schema/rank.h"
#include "support/error.h"

namespace mplan {

std::vector<VariantOp> OpsOf(const pb::Block& block, Variant variant) {
  std::vector<VariantOp> ops;
  std::map<uint32_t, int> last_on_stream;
  std::vector<int> stand_ins;  // By op of the block; -1 if its stream has run nothing yet.
  for (const pb::Op& op : block.ops()) {
    int& last = last_on_stream.try_emplace(op.stream(), -1).first->second;
    if (variant.Runs(op)) {
      last = static_cast<int>(ops.size());
      VariantOp& added = ops.emplace_back(VariantOp{.op = &op});
      for (const uint32_t awaited : op.after()) {
        if (stand_ins[awaited] >= 0) added.after.push_back(stand_ins[awaited]);
      }
    }
    stand_ins.push_back(last);
  }
  return ops;
}

VariantFilter::VariantFilter(const pb::Block& block) {
  for (const pb::Op& op : block.ops()) {
    matters_.first |= op.when() == pb::Op::FIRST_MICRO_BATCH || op.accumulation() == pb::Op::ADD_AFTER_FIRST;
    matters_.last |= op.when() == pb::Op::LAST_MICRO_BATCH;
  }
}

bool Serves(const pb::Schedule& schedule, int micro_batches) {
  const int64_t extra = micro_batches - int64_t{schedule.base_micro_batches()};
  const int64_t stride = schedule.body_micro_batches();
  return extra >= 0 && (stride == 0 ? extra : extra % stride) == 0;
}

std::optional<std::vector<Call>> Expand(const pb::Schedule& schedule, int micro_batches) {
  if (!Serves(schedule, micro_batches)) return std::nullopt;
  const int64_t extra = micro_batches - int64_t{schedule.base_micro_batches()};
  const int64_t stride = schedule.body_micro_batches();

  std::vector<Call> calls;
  calls.reserve(schedule.warm_up_size() + (extra > 0 ? extra / stride : 0) * schedule.body_size() +
                schedule.cool_down_size());
  const auto append = [&calls](const auto& stored, int64_t shift) {
    for (const pb::Call& call : stored) {
      calls.push_back({.block = static_cast<int>(call.block()),
                       .micro_batch = static_cast<int>(call.micro_batch() + shift),
                       .slot = static_cast<int>(call.slot()),
                       .with_next = call.with_next(),
                       .stream = static_cast<int>(call.stream())});
      std::ranges::copy(call.after(), calls.back().after.begin());
    }
  };
  append(schedule.warm_up(), 0);
  for (int64_t shift = 0; shift < extra; shift += stride) append(schedule.body(), shift);
  append(schedule.cool_down(), extra);
  return calls;
}

const pb::Schedule& ScheduleFor(const Schedules& schedules, int micro_batches) {
  for (const pb::Schedule& schedule : schedules) {
    if (Serves(schedule, micro_batches)) return schedule;
  }
  throw Error("the plan has no schedule for {} micro-batches", micro_batches);
}

std::vector<Call> CallsFor(const Schedules& schedules, int micro_batches) {
  std::vector<Call> calls = Expand(ScheduleFor(schedules, micro_batches), micro_batches).value();
  for (int index = 0; index < std::ssize(calls); ++index) {
    for (const int back : calls[index].after) {
      if (back != 0 && (back < 0 || back > index || calls[index - back].stream == 0))
        throw Error("call {} of a schedule awaits what is not an earlier call on a side stream", index);
    }
    if (index > 0 && calls[index - 1].with_next && calls[index - 1].stream != calls[index].stream)
      throw Error("call {} of a schedule is on another stream than its group", index);
  }
  return calls;
}

int MicroBatches(const pb::Plan& plan, int64_t samples) {
  return static_cast<int>(samples / plan.training().micro_batch() / GroupSize(plan, pb::DATA));
}

std::set<int> TrainingMicroBatchCounts(const pb::Plan& plan) {
  std::set<int> counts;
  for (const pb::BatchPhase& phase : plan.training().phases())
    counts.insert(MicroBatches(plan, phase.samples()));
  return counts;
}

int64_t TotalSteps(const pb::Training& training) {
  uint64_t steps = 0;
  for (const pb::BatchPhase& phase : training.phases()) steps += phase.steps();
  return static_cast<int64_t>(steps);
}

int64_t TotalSamples(const pb::Training& training) {
  uint64_t samples = 0;
  for (const pb::BatchPhase& phase : training.phases()) samples += phase.steps() * phase.samples();
  return static_cast<int64_t>(samples);
}

}  // namespace mplan
