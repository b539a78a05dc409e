#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "runtime/comm/collectives.h"
#include "runtime/device/device.h"
#include "runtime/exec/capture_sink.h"
#include "runtime/exec/compute_timer.h"
#include "runtime/exec/expert_dispatcher.h"
#include "runtime/exec/profiler.h"
#include "runtime/exec/progress.h"
#include "schema/schedule.h"

namespace mplan {

// One replica's samples for one step, in host memory that outlives the step.
struct HostBatch {
  int micro_batches = 0;
  int32_t* tokens = nullptr;      // [micro-batch][sample][seq_length + 1]
  int64_t* sample_ids = nullptr;  // [micro-batch][sample]
};

// Runs a rank's program. The constructor allocates the arenas and binds every block that a
// schedule calls. After that, nothing here allocates on the device, and only the experts' all-to-alls
// wait for it.
class Executor {
 public:
  // `collectives` may be null if the plan has one rank. With `progress`, the work leaves marks there.
  // Without `taps`, every hook is off.
  Executor(const Rank& rank, Device& device, Collectives* collectives, Progress* progress = nullptr,
           Profiler* profiler = nullptr, CaptureSink* taps = nullptr, ComputeTimer* timer = nullptr);

  void EnqueueSetUp() const;
  void EnqueueTraining(const HostBatch& batch) const;
  void EnqueueEvaluation(const HostBatch& batch) const;

  // A tensor that lasts the whole run.
  View operator[](TensorId id) const { return BindingFor(/*slot=*/0)[id]; }

  // Why some ops run their reference kernel on the GPU.
  const std::set<std::string>& fallbacks() const { return fallbacks_; }

 private:
  using Work = std::function<void(const HostBatch&, int micro_batch)>;
  // A call on a side stream, or a group of them.
  struct SideCall {
    Kernel kernel;
    std::vector<Work> mark;  // For the main stream, while it awaits the call.
    std::vector<Work> start;
  };
  struct BoundCall {
    const std::vector<Work>* work = nullptr;
    int micro_batch = 0;
  };

  Binding BindingFor(int slot, bool accumulate = false) const {
    return {
        .rank = rank_, .arena = arena_, .host_arena = host_arena_, .slot = slot, .accumulate = accumulate};
  }
  std::vector<BoundCall> BindSchedule(const Schedules& schedules, int micro_batches, const HookSet& hooks);
  const std::vector<Work>& BindCalls(std::span<const Call> calls, int micro_batches, const HookSet& hooks);
  std::vector<Work> BindBlocks(std::span<const Call> calls, const std::vector<VariantOp>& ops,
                               bool as_graphs);
  const SideCall& BindSideCall(std::span<const Call> group, int micro_batches);
  Kernel BindTransfers(std::span<const Call> group);
  Kernel BindCollectives(const Call& call, Variant variant);
  const std::vector<Work>& BindWait(int stream, int latest);
  std::vector<Work> BindMark(Progress::Place place, bool of_micro_batch);
  Profiler::Op Describe(const pb::Block& block, const pb::Op& op, int stream, bool accumulates) const;
  Work BindHostWork(const pb::Op& op, const Binding& binding);
  Work BindFetch(const pb::FetchBatch& op, const Binding& binding);
  Work BindDelivery(const pb::Op& op, const Binding& binding);
  bool IsOff(const pb::Op& op) const { return op.hook() != pb::HOOK_NONE && !hooks_.contains(op.hook()); }
  HookSet SelectedHooks() const { return taps_ != nullptr ? taps_->Selected() : HookSet{}; }
  Kernel BindKernel(const pb::Op& op, const Binding& binding);
  void Enqueue(const std::vector<BoundCall>& calls, const HostBatch& batch) const;

  const Rank& rank_;
  Device& device_;
  Collectives* collectives_;
  Progress* progress_;
  Profiler* profiler_;
  CaptureSink* taps_;
  ComputeTimer* timer_ = nullptr;  // While the training is bound.
  std::byte* arena_;
  std::byte* host_arena_;  // Null if the program has none.
  std::optional<ExpertDispatcher> dispatcher_;
  TensorId read_offsets_ = kNoTensor;   // While a block is bound: those of its latest dispatch or combine.
  std::vector<VariantFilter> filters_;  // By block.
  std::vector<HookSet> block_hooks_;    // Likewise.
  HookSet hooks_;                       // While a block is bound: those of its hooks that are on.
  std::set<std::string> fallbacks_;

  // By the block, slot and variant of a call or of two woven ones, and by hooks.
  std::map<std::pair<std::vector<std::tuple<int, int, Variant>>, HookSet>, std::vector<Work>> blocks_;
  std::map<int, std::unique_ptr<SideStream>> side_streams_;
  // By each call's stream, block, slot and variant.
  std::map<std::vector<std::tuple<int, int, int, Variant>>, SideCall> side_calls_;
  std::map<std::pair<int, int>, std::vector<Work>> waits_;  // By stream, and the latest calls that may go on.
  std::vector<Work> setup_;
  std::map<std::pair<int, HookSet>, std::vector<BoundCall>> training_;  // By micro-batch count and hooks.
  std::map<HookSet, std::vector<BoundCall>> evaluation_;
};

}  // namespace mplan
