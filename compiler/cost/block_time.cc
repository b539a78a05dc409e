#include "compiler/cost/block_time.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "schema/ops/traits.h"

namespace mplan {
namespace {

Activity ActivityOn(pb::Axis axis) {
  switch (axis) {
    case pb::TENSOR:
    case pb::KV_HEAD: return Activity::kTensor;
    case pb::CONTEXT:
    case pb::CONTEXT_INNER:
    case pb::CONTEXT_OUTER: return Activity::kContext;
    case pb::EXPERT:
    case pb::EXPERT_TENSOR:
    case pb::EXPERT_GROUP: return Activity::kExpert;
    case pb::PIPELINE:
    case pb::EMBEDDING: return Activity::kPipeline;
    default: return Activity::kData;  // All other axes join copies of the same weights.
  }
}

Activity ActivityOf(const pb::Op& op) {
  switch (TraitsOf(op).cost) {
    case CostClass::kGemm:
    case CostClass::kGroupedGemm:
    case CostClass::kGroupedWeightGradient: return Activity::kGemm;
    case CostClass::kScan:
    case CostClass::kAttention:
    case CostClass::kAttentionBackward: return Activity::kAttention;
    case CostClass::kMemoryBound: return Activity::kMemoryBound;
    case CostClass::kOptimizerGemm:
    case CostClass::kOptimizer: return Activity::kOptimizer;
    case CostClass::kCommunication: break;
  }
  return ActivityOn(AxisOf(op));
}

// The share of the steps in which an op takes the device's time. A delivery runs beside its work.
double ShareOfSteps(const pb::Capture& capture, const pb::Op& op) {
  if (op.hook() == pb::HOOK_NONE) return 1;
  return capture.enabled() && TraitsOf(op).execution != Execution::kDeliver
             ? 1 / static_cast<double>(capture.interval())
             : 0;
}

// When a stream has finished all that it was given, and what the last of that was.
struct Horizon {
  double time = 0;
  Activity activity{};

  void Reach(const TimedOp& op) {
    if (op.end > time) *this = {op.end, op.activity};
  }
};

}  // namespace

std::string_view ActivityName(Activity activity) {
  constexpr std::array<std::string_view, kActivities.size()> kNames = {
      "gemm",   "attention", "memory_bound", "optimizer", "tensor", "context",
      "expert", "data",      "offload",      "pipeline",  "bubble"};
  return kNames.at(static_cast<size_t>(activity));
}

void Breakdown::Add(const Breakdown& other, double weight) {
  for (const Activity activity : kActivities) (*this)[activity] += weight * other[activity];
}

double Breakdown::Sum(Activity first, Activity last) const {
  return std::accumulate(seconds_.begin() + static_cast<int>(first),
                         seconds_.begin() + static_cast<int>(last) + 1, 0.0);
}

double BlockTimer::Seconds(const pb::Program& program, const pb::Op& op, bool accumulates) {
  if (CrossesToOrFromHost(program, op))
    return HostCopySeconds(static_cast<double>(SpanBytes(program.tensors(static_cast<int>(op.copy().x())))),
                           hardware_);
  if (!hardware_.rehearses && TraitsOf(op).communicates()) return network_.Seconds(program, op);
  return kernels_.Seconds(program, op, accumulates);
}

BlockTime BlockTimer::Time(const pb::Program& program, const std::vector<VariantOp>& ops) {
  BlockTime time;
  std::map<uint32_t, Horizon> streams;
  Horizon side;     // Of all streams but the main one.
  Horizon kernels;  // Of their ops that hold processors.
  for (const VariantOp& next : ops) {
    const pb::Op& op = *next.op;
    const double seconds = Seconds(program, op, next.accumulates) * ShareOfSteps(plan_.capture(), op);
    const bool offloads = CrossesToOrFromHost(program, op);
    Horizon& stream = streams[op.stream()];
    Horizon ready = stream;
    for (const int awaited : next.after) ready.Reach(time.ops[awaited]);
    if (op.stream() != 0 && TraitsOf(op).communicates()) {
      ready.time += hardware_.efficiencies.fork_seconds;
      streams[0].time += hardware_.efficiencies.fork_seconds;
      time.breakdown[ActivityOf(op)] += hardware_.efficiencies.fork_seconds;
    }
    TimedOp& timed = time.ops.emplace_back(TimedOp{&op, offloads ? Activity::kOffload : ActivityOf(op),
                                                   ready.time, ready.time + seconds, next.is_second});
    if (op.stream() == 0) {
      // A collective takes processors and memory bandwidth from the work that hides it.
      const double interference = TraitsOf(op).cost == CostClass::kGemm
                                      ? hardware_.efficiencies.interference
                                      : hardware_.efficiencies.dynamic_interference;
      const double lost =
          interference * std::clamp(kernels.time - timed.start, 0.0, seconds / (1 - interference));
      timed.end += lost;
      time.breakdown[kernels.activity] += lost;
      time.breakdown[ready.activity] += ready.time - stream.time;
      time.breakdown[timed.activity] += seconds;
    } else {
      side.Reach(timed);
      if (!offloads && !op.collective().by_copy_engines()) kernels.Reach(timed);
    }
    stream.Reach(timed);
  }
  time.seconds = std::max(streams[0].time, side.time);
  time.breakdown[side.activity] += time.seconds - streams[0].time;
  return time;
}

}  // namespace mplan
