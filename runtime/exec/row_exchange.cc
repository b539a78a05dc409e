#include "runtime/exec/row_exchange.h"

#include "runtime/exec/await.h"
#include "schema/error.h"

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

RowExchange::RowExchange(const Rank& rank, Device& device, Collectives& collectives)
    : rank_(rank),
      device_(device),
      collectives_(collectives),
      experts_(rank.plan().training().routing().experts()),
      host_offsets_(reinterpret_cast<int32_t*>(
          device.AllocateHost(rank.GroupSize(pb::EXPERT_GROUP) * (experts_ + 1) * ElementBytes(pb::I32)))),
      offsets_read_(device.MakeFence()) {}

Kernel RowExchange::Bind(const pb::ExchangeRows& op, const Binding& binding, bool counts_are_read) {
  const View all_offsets = binding[op.all_offsets()];
  const View sorted = binding[op.back() ? op.out() : op.x()];
  const View arrived = binding[op.back() ? op.x() : op.out()];
  const auto launch = [=, this, back = op.back()](Stream) {
    if (!counts_are_read) {
      device_.Copy(host_offsets_, all_offsets.data, all_offsets.bytes());
      offsets_read_->Record();
      // No pause, since the device is idle from now until the exchange is enqueued.
      Await(*offsets_read_, &collectives_, std::chrono::microseconds(0));
    }
    Run(sorted, arrived, back);
  };
  return {.launch = launch, .capturable = false};
}

void RowExchange::Run(View sorted, View arrived, bool back) {
  const int self = rank_.Coordinate(pb::EXPERT_GROUP);
  const int parts = rank_.GroupSize(pb::EXPERT_TENSOR);
  const int64_t own_experts = experts_ / rank_.GroupSize(pb::EXPERT);
  // The first and the count of a sender's sorted rows that are for a holder's experts.
  const auto rows_between = [&](int sender, int holder) {
    const int32_t* offsets = host_offsets_ + sender * (experts_ + 1) + holder / parts * own_experts;
    return std::pair<int64_t, int64_t>(offsets[0], offsets[own_experts] - offsets[0]);
  };

  std::vector<Message> messages;
  int64_t arrivals = 0;
  for (int peer = 0; peer < rank_.GroupSize(pb::EXPERT_GROUP); ++peer) {
    const auto [first, count] = rows_between(self, peer);
    const View as_sender = RowsOf(sorted, first + (back ? peer % parts * sorted.rows / parts : 0), count);
    const View as_holder = RowsOf(arrived, arrivals, rows_between(peer, self).second);
    arrivals += as_holder.rows;
    const View& outgoing = back ? as_holder : as_sender;
    const View& incoming = back ? as_sender : as_holder;
    if (peer == self) {
      device_.Copy(incoming.data, outgoing.data, outgoing.bytes());
      continue;
    }
    if (outgoing.rows > 0) messages.push_back({.tensor = outgoing, .peer = peer, .sends = true});
    if (incoming.rows > 0) messages.push_back({.tensor = incoming, .peer = peer, .sends = false});
  }
  collectives_.Exchange(pb::EXPERT_GROUP, messages, device_.MainStream());
}

}  // namespace mplan
