#include "runtime/exec/executor.h"

#include <fmt/format.h>

#include <utility>

#include "runtime/exec/op_marks.h"
#include "schema/operands.h"
#include "schema/ops/traits.h"

namespace mplan {
namespace {

HookSet HooksOf(const pb::Block& block) {
  HookSet hooks;
  for (const pb::Op& op : block.ops()) {
    if (op.hook() != pb::HOOK_NONE) hooks.insert(op.hook());
  }
  return hooks;
}

std::byte* AllocateArena(const pb::Program& program, Device& device, const Collectives* collectives) {
  std::byte* const shared = collectives != nullptr ? collectives->SharedArena() : nullptr;
  return shared != nullptr ? shared : device.Allocate(static_cast<int64_t>(program.arena_bytes()));
}

std::byte* AllocateHostArena(const pb::Program& program, Device& device) {
  const auto bytes = static_cast<int64_t>(program.host_arena_bytes());
  return bytes > 0 ? device.AllocateHost(bytes) : nullptr;
}

// A tap that is off keeps its place among the streams' waits. It adds no node to a graph, and ends no run.
Kernel IdleLike(const Kernel& neighbour) {
  return {.launch = [](Stream) {}, .capturable = neighbour.capturable};
}

// A GEMM keeps every SM that it gets until it ends. Side by side, it beat the collective to them half the
// time.
bool RacesForProcessors(const pb::Op& before, const pb::Op& op) {
  const CostClass cost = TraitsOf(op).cost;
  return before.stream() != 0 && before.has_collective() && !before.collective().by_copy_engines() &&
         op.stream() == 0 && (IsGemm(cost) || IsAttention(cost));
}

void GiveWay(Device& device, Kernel& kernel) {
  kernel.launch = [&device, launch = kernel.launch](Stream stream) {
    device.GiveWay(stream);
    launch(stream);
  };
}

}  // namespace

Executor::Executor(const Rank& rank, Device& device, Collectives* collectives, Progress* progress,
                   Profiler* profiler, CaptureSink* taps, ComputeTimer* timer)
    : rank_(rank),
      device_(device),
      collectives_(collectives),
      progress_(progress),
      profiler_(profiler),
      taps_(taps),
      arena_(AllocateArena(rank.program(), device, collectives)),
      host_arena_(AllocateHostArena(rank.program(), device)) {
  const pb::Plan& plan = rank.plan();
  const pb::Program& program = rank.program();
  if (progress_ != nullptr) progress_->Attach(device_);
  for (const pb::Block& block : program.blocks()) filters_.emplace_back(block);
  for (const pb::Block& block : program.blocks()) block_hooks_.push_back(HooksOf(block));
  const Call setup = {.block = static_cast<int>(program.setup_block())};
  setup_ = BindBlocks({&setup, 1}, OpsOf(program.blocks(setup.block), {.first = true, .last = true}),
                      /*as_graphs=*/false);
  const auto selections = [this](bool training) {
    return taps_ != nullptr ? taps_->Selections(training) : std::set<HookSet>{HookSet{}};
  };
  timer_ = timer;
  for (const HookSet& hooks : selections(/*training=*/true)) {
    for (const int count : TrainingMicroBatchCounts(plan))
      training_[{count, hooks}] = BindSchedule(program.training(), count, hooks);
  }
  timer_ = nullptr;
  if (plan.training().eval_steps() == 0) return;
  const int evaluated = MicroBatches(plan, plan.training().eval_samples());
  for (const HookSet& hooks : selections(/*training=*/false))
    evaluation_[hooks] = BindSchedule(program.evaluation(), evaluated, hooks);
}

std::vector<Executor::BoundCall> Executor::BindSchedule(const Schedules& schedules, int micro_batches,
                                                        const HookSet& hooks) {
  struct Started {
    const SideCall* call = nullptr;
    int count = 0;  // Of its stream's groups, up to its own.
  };
  const std::vector<Call> calls = CallsFor(schedules, micro_batches);
  std::vector<Started> started(calls.size());
  std::map<int, int> counts;  // By side stream.
  std::vector<BoundCall> bound;
  for (size_t first = 0, index = 0; index < calls.size(); ++index) {
    const Call& call = calls[index];
    if (call.stream != 0 && call.with_next) continue;
    const size_t begin = std::exchange(first, index + 1);
    if (call.stream != 0) {
      const SideCall& side = BindSideCall(std::span(calls).subspan(begin, first - begin), micro_batches);
      std::ranges::fill(std::span(started).subspan(begin, first - begin),
                        Started{&side, ++counts[call.stream]});
      bound.push_back({.work = &side.start, .micro_batch = call.micro_batch});
      continue;
    }
    for (const int back : call.after) {
      if (back == 0) continue;
      const Call& awaited = calls[index - back];
      const auto [side, count] = started[index - back];
      bound.push_back({.work = &side->mark, .micro_batch = awaited.micro_batch});
      bound.push_back({.work = &BindWait(awaited.stream, counts[awaited.stream] - count)});
    }
    const std::span<const Call> together = std::span(calls).subspan(index, call.woven ? 2 : 1);
    bound.push_back({.work = &BindCalls(together, micro_batches, hooks), .micro_batch = call.micro_batch});
    if (call.woven) first = ++index + 1;
  }
  return bound;
}

// One call on the main stream, or two that are woven.
const std::vector<Executor::Work>& Executor::BindCalls(std::span<const Call> calls, int micro_batches,
                                                       const HookSet& hooks) {
  const pb::Program& program = rank_.program();
  const auto variant = [&](const Call& call) {
    return filters_[call.block](call.VariantAmong(micro_batches));
  };
  std::vector<std::tuple<int, int, Variant>> key;
  for (const Call& call : calls) key.emplace_back(call.block, call.slot, variant(call));
  const Call& first = calls.front();
  hooks_ = Common(hooks, block_hooks_[first.block]);
  const auto [entry, is_new] = blocks_.try_emplace({key, hooks_});
  if (!is_new) return entry->second;
  const std::vector<VariantOp> ops = first.woven
                                         ? OpsOf(program, WeaveOf(program, first.block, calls.back().block),
                                                 variant(first), variant(calls.back()))
                                         : OpsOf(program.blocks(first.block), variant(first));
  return entry->second = BindBlocks(calls, ops, /*as_graphs=*/true);
}

// A block is cut into runs of kernels that a graph can hold and runs that it cannot. Streams join
// after each run, which covers any wait on an earlier one.
std::vector<Executor::Work> Executor::BindBlocks(std::span<const Call> calls,
                                                 const std::vector<VariantOp>& ops, bool as_graphs) {
  const auto block_of = [this](const Call& call) -> const pb::Block& {
    return rank_.program().blocks(call.block);
  };
  const bool of_micro_batch = !block_of(calls.front()).phases().empty();
  std::string names = fmt::format("`{}`", block_of(calls.front()).name());
  if (calls.size() > 1) names = fmt::format("`{}` beside {}", block_of(calls.back()).name(), names);
  std::vector<Work> work = BindMark({.activity = names}, of_micro_batch);
  if (!hooks_.empty()) work.emplace_back([this](const HostBatch&, int) { device_.AwaitAsyncCopies(); });
  std::vector<StreamedKernel> run;
  std::vector<const pb::Op*> run_ops;
  read_offsets_ = kNoTensor;
  const bool is_gpu = device_.MainStream() != nullptr;
  const auto finish_run = [&] {
    if (run.empty()) return;
    // Ranks share the update unevenly.
    if (timer_ != nullptr && of_micro_batch) timer_->Watch(run, run_ops);
    if (progress_ != nullptr && is_gpu) run = MarkWaits(*progress_, std::move(run), run_ops);
    run_ops.clear();
    const bool as_graph = as_graphs && run.front().kernel.capturable;
    work.emplace_back(
        [launch = device_.Sequence(std::exchange(run, {}), as_graph)](const HostBatch&, int) { launch(); });
  };
  for (int index = 0; index < std::ssize(ops); ++index) {
    const pb::Op& op = *ops[index].op;
    const Call& call = ops[index].is_second ? calls.back() : calls.front();
    const pb::Block& block = block_of(call);
    const Binding binding = BindingFor(call.slot, ops[index].accumulates);
    const bool is_off = IsOff(op);
    if (is_off && run.empty()) continue;
    if (Work on_host = is_off ? nullptr : BindHostWork(op, binding)) {
      finish_run();
      work.push_back(std::move(on_host));
      continue;
    }
    StreamedKernel next{.kernel = is_off ? IdleLike(run.back().kernel) : BindKernel(op, binding),
                        .stream = static_cast<int>(op.stream()),
                        .name = op.name(),
                        .block = block.name()};
    if (profiler_ != nullptr && !is_off)
      profiler_->Watch(Describe(block, op, next.stream, binding.accumulate), next.kernel);
    if (progress_ != nullptr && !is_off && (!is_gpu || IsMarkedOnGpu(op)))
      MarkOp(*progress_, op, next.kernel);
    if (index > 0 && RacesForProcessors(*ops[index - 1].op, op)) GiveWay(device_, next.kernel);
    if (!run.empty() && run.front().kernel.capturable != next.kernel.capturable) finish_run();
    const int run_start = index - static_cast<int>(run.size());
    for (const int awaited : ops[index].after) {
      if (awaited >= run_start) next.after.push_back(awaited - run_start);
    }
    run.push_back(std::move(next));
    run_ops.push_back(&op);
  }
  finish_run();
  return work;
}

// Null unless the op needs the host's batch or micro-batch, which no graph can hold.
Executor::Work Executor::BindHostWork(const pb::Op& op, const Binding& binding) {
  const Execution execution = TraitsOf(op).execution;
  if (execution == Execution::kFetch) return BindFetch(op.fetch_batch(), binding);
  return execution == Execution::kDeliver ? BindDelivery(op, binding) : nullptr;
}

Kernel Executor::BindKernel(const pb::Op& op, const Binding& binding) {
  const Execution execution = TraitsOf(op).execution;
  if (execution == Execution::kCollective) {
    if (op.collective().out() == read_offsets_) read_offsets_ = kNoTensor;
    return collectives_->Bind(op.collective(), binding[op.collective().x()], binding[op.collective().out()]);
  }
  if (execution == Execution::kExpertAllToAll) {
    if (!dispatcher_) dispatcher_.emplace(rank_, device_, *collectives_);
    const TensorId offsets = op.expert_all_to_all().all_offsets();
    return dispatcher_->Bind(op.expert_all_to_all(), binding,
                             std::exchange(read_offsets_, offsets) == offsets);
  }
  Kernel kernel = device_.Bind(op, binding);
  if (!kernel.fallback.empty()) fallbacks_.insert(kernel.fallback);
  return kernel;
}

Profiler::Op Executor::Describe(const pb::Block& block, const pb::Op& op, int stream,
                                bool accumulates) const {
  const bool communicates = TraitsOf(op).communicates();
  return {.name = op.name(),
          .kind = std::string(KindName(op)),
          .block = block.name(),
          .stream = stream,
          .work = communicates ? OpWork{} : WorkOf(rank_.plan(), rank_.program(), op, accumulates),
          .planned = &op,
          .accumulates = accumulates,
          .communicates = communicates};
}

std::vector<Executor::Work> Executor::BindMark(Progress::Place place, bool of_micro_batch) {
  if (progress_ == nullptr) return {};
  return {[this, of_micro_batch, mark = progress_->Add(std::move(place))](const HostBatch&, int micro_batch) {
    progress_->MarkBlock(mark, of_micro_batch ? micro_batch : Progress::kNoMicroBatch);
  }};
}

Executor::Work Executor::BindFetch(const pb::FetchBatch& op, const Binding& binding) {
  return [&device = device_, samples = binding[op.samples()], ids = binding[op.sample_ids()]](
             const HostBatch& batch, int micro_batch) {
    device.Copy(samples.data, batch.tokens + micro_batch * samples.elements(), samples.bytes());
    device.Copy(ids.data, batch.sample_ids + micro_batch * ids.elements(), ids.bytes());
  };
}

Executor::Work Executor::BindDelivery(const pb::Op& op, const Binding& binding) {
  return [deliver = taps_->Bind(op, binding[op.deliver().x()])](const HostBatch&, int micro_batch) {
    deliver(micro_batch);
  };
}

void Executor::Enqueue(const std::vector<BoundCall>& calls, const HostBatch& batch) const {
  for (const BoundCall& call : calls) {
    for (const Work& work : *call.work) work(batch, call.micro_batch);
  }
  if (progress_ != nullptr) progress_->MarkBlock(Progress::kIdle);
}

void Executor::EnqueueSetUp() const { Enqueue({{.work = &setup_}}, {}); }

void Executor::EnqueueTraining(const HostBatch& batch) const {
  if (profiler_ != nullptr) profiler_->BeginStep();
  Enqueue(training_.at({batch.micro_batches, SelectedHooks()}), batch);
  if (profiler_ != nullptr) profiler_->EndStep();
}

void Executor::EnqueueEvaluation(const HostBatch& batch) const {
  Enqueue(evaluation_.at(SelectedHooks()), batch);
}

}  // namespace mplan
