// The executor's calls on side streams: transfers, gathers and reductions, which no CUDA graph holds.

#include <fmt/format.h>

#include "runtime/exec/executor.h"
#include "schema/ops/traits.h"

namespace mplan {

const Executor::SideCall& Executor::BindSideCall(std::span<const Call> group, int micro_batches) {
  std::vector<std::tuple<int, int, int, Variant>> key;
  std::vector<std::string_view> names;
  for (const Call& call : group) {
    key.emplace_back(call.stream, call.block, call.slot,
                     filters_[call.block](call.VariantAmong(micro_batches)));
    names.push_back(rank_.program().blocks(call.block).name());
  }
  const auto [entry, is_new] = side_calls_.try_emplace(key);
  SideCall& side = entry->second;
  if (!is_new) return side;

  const Call& first = group.front();
  const pb::Block& block = rank_.program().blocks(first.block);
  side.kernel =
      IsTransfer(block) ? BindTransfers(group) : BindCollectives(first, first.VariantAmong(micro_batches));
  side.mark = BindMark(
      {.activity = fmt::format("`{}` over {}", fmt::join(names, "` and `"), AxisName(AxisOf(block.ops(0)))),
       .awaits_others = true},
      IsTransfer(block));
  // A CPU may run it at once, and then waits in it.
  if (device_.MainStream() == nullptr) side.start = side.mark;
  std::unique_ptr<SideStream>& stream = side_streams_[first.stream];
  if (stream == nullptr) stream = device_.MakeSideStream();
  side.start.emplace_back([&stream, &side](const HostBatch&, int) { stream->Enqueue(side.kernel); });
  return side;
}

Kernel Executor::BindTransfers(std::span<const Call> group) {
  std::vector<P2pOp> messages;
  for (const Call& call : group) {
    const pb::Transfer& op = rank_.program().blocks(call.block).ops(0).transfer();
    const bool sends = op.sent() != kNoTensor;
    messages.push_back({.tensor = BindingFor(call.slot)[sends ? op.sent() : op.received()],
                        .peer = static_cast<int>(op.peer()),
                        .sends = sends,
                        .seconds = op.seconds()});
  }
  Kernel exchange{
      .launch = [this, messages](Stream stream) { collectives_->Exchange(pb::PIPELINE, messages, stream); }};
  const pb::Block& first = rank_.program().blocks(group.front().block);
  if (profiler_ != nullptr)
    profiler_->Watch(Describe(first, first.ops(0), group.front().stream, /*accumulates=*/false), exchange);
  return exchange;
}

Kernel Executor::BindCollectives(const Call& call, Variant variant) {
  const pb::Block& block = rank_.program().blocks(call.block);
  std::vector<Kernel> kernels;
  for (const VariantOp& next : OpsOf(block, variant)) {
    Kernel& kernel = kernels.emplace_back(BindKernel(*next.op, BindingFor(call.slot)));
    if (profiler_ != nullptr)
      profiler_->Watch(Describe(block, *next.op, call.stream, /*accumulates=*/false), kernel);
  }
  return {.launch = [kernels](Stream stream) {
    for (const Kernel& kernel : kernels) kernel.launch(stream);
  }};
}

const std::vector<Executor::Work>& Executor::BindWait(int stream, int latest) {
  const auto wait = [&side = *side_streams_.at(stream), latest](const HostBatch&, int) {
    side.AwaitAllBut(latest);
  };
  return waits_.try_emplace({stream, latest}, std::vector<Work>{wait}).first->second;
}

}  // namespace mplan
