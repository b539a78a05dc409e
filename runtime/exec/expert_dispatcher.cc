#include "runtime/exec/expert_dispatcher.h"

#include "runtime/exec/await.h"
#include "support/error.h"

namespace mplan {
namespace {

View RowsOf(View view, int64_t first, int64_t count) {
  if (first < 0 || count < 0 || first + count > view.rows) {
    throw Error("the routing needs rows {} to {} of a tensor that the plan gave {}", first, first + count,
                view.rows);
  }
  view.data += first * view.stride * ElementBytes(view.dtype);
  view.rows = count;
  return view;
}

}  // namespace

ExpertDispatcher::ExpertDispatcher(const Rank& rank, Device& device, Collectives& collectives)
    : rank_(rank),
      device_(device),
      collectives_(collectives),
      experts_(rank.plan().training().routing().experts()),
      host_offsets_(reinterpret_cast<int32_t*>(
          device.AllocateHost(rank.GroupSize(pb::EXPERT_GROUP) * (experts_ + 1) * ElementBytes(pb::I32)))),
      offsets_read_(device.MakeFence()) {}

Kernel ExpertDispatcher::Bind(const pb::ExpertAllToAll& op, const Binding& binding, bool counts_are_read) {
  const View all_offsets = binding[op.all_offsets()];
  const View sorted = binding[op.combine() ? op.out() : op.x()];
  const View arrived = binding[op.combine() ? op.x() : op.out()];
  const auto launch = [=, this, combine = op.combine(), seconds = op.seconds()](Stream) {
    if (!counts_are_read) {
      device_.Copy(host_offsets_, all_offsets.data, all_offsets.bytes());
      offsets_read_->Record();
      // No pause, since the device is idle from now until the all-to-all is enqueued.
      Await(*offsets_read_, &collectives_, std::chrono::microseconds(0));
    }
    Run(sorted, arrived, combine, seconds);
  };
  return {.launch = launch, .capturable = false};
}

void ExpertDispatcher::Run(View sorted, View arrived, bool combine, float seconds) {
  const int self = rank_.Coordinate(pb::EXPERT_GROUP);
  const int parts = rank_.GroupSize(pb::EXPERT_TENSOR);
  const int64_t own_experts = experts_ / rank_.GroupSize(pb::EXPERT);
  // The first and the count of a sender's sorted rows that are for a receiver's experts.
  const auto rows_between = [&](int sender, int receiver) {
    const int32_t* offsets = host_offsets_ + sender * (experts_ + 1) + receiver / parts * own_experts;
    return std::pair<int64_t, int64_t>(offsets[0], offsets[own_experts] - offsets[0]);
  };

  std::vector<P2pOp> messages;
  int64_t arrivals = 0;
  for (int peer = 0; peer < rank_.GroupSize(pb::EXPERT_GROUP); ++peer) {
    const auto [first, count] = rows_between(self, peer);
    const View as_sender = RowsOf(sorted, first + (combine ? peer % parts * sorted.rows / parts : 0), count);
    const View as_receiver = RowsOf(arrived, arrivals, rows_between(peer, self).second);
    arrivals += as_receiver.rows;
    const View& outgoing = combine ? as_receiver : as_sender;
    const View& incoming = combine ? as_sender : as_receiver;
    if (peer == self) {
      device_.Copy(incoming.data, outgoing.data, outgoing.bytes());
      continue;
    }
    if (outgoing.rows > 0) messages.push_back({.tensor = outgoing, .peer = peer, .sends = true});
    if (incoming.rows > 0) messages.push_back({.tensor = incoming, .peer = peer, .sends = false});
  }
  if (!messages.empty()) messages.front().seconds = seconds;
  collectives_.Exchange(pb::EXPERT_GROUP, messages, device_.MainStream());
}

}  // namespace mplan
