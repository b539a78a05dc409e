#include "compiler/verify/call_races.h"

#include <ranges>

#include "schema/update_block.h"
#include "support/error.h"

namespace mplan {
namespace {

// Null if they have none.
const pb::Buffer* SharedBytes(const ResolvedOp& earlier, const ResolvedOp& later, bool in_one_slot) {
  for (const Access& a : earlier.accesses) {
    if (a.buffer->lifetime() == pb::Buffer::SLOT && !in_one_slot) continue;
    for (const Access& b : later.accesses) {
      if ((a.writes || b.writes) && a.Overlaps(b)) return b.buffer;
    }
  }
  return nullptr;
}

}  // namespace

void CallRaces::CheckApart(const Started& earlier, const Started& later) {
  const bool in_one_slot = earlier.call.slot == later.call.slot;
  const bool in_one_group = earlier.group == later.group;
  if (!apart_.emplace(earlier.block, later.block, in_one_slot, in_one_group).second) return;
  const auto refuse = [&](const std::string& prize) {
    throw Error("block `{}` of micro-batch {} races with block `{}` of micro-batch {} for {}: {}",
                later.block->block->name(), later.call.micro_batch, earlier.block->block->name(),
                earlier.call.micro_batch, prize,
                in_one_group ? "they start as one group" : "neither awaits the other");
  };
  for (const ResolvedOp& a : earlier.block->ops) {
    for (const ResolvedOp& b : later.block->ops) {
      if (const pb::Buffer* buffer = SharedBytes(a, b, in_one_slot))
        refuse(fmt::format("the bytes of `{}`", buffer->name()));
      if (!in_one_group && a.comm && b.comm && a.comm->axis == b.comm->axis)
        refuse(fmt::format("the {} group", AxisName(a.comm->axis)));
    }
  }
}

void CallRaces::Run(const ResolvedBlock& block, const Call& call) {
  const auto number = static_cast<int>(calls_.size());
  if ((in_group_ || call.with_next) && !IsTransfer(*block.block))
    throw Error("block `{}` is grouped with transfers", block.block->name());
  const Started started = {.block = &block, .call = call, .group = in_group_ ? calls_.back().second : number};
  in_group_ = call.with_next;
  for (const int back : call.after) {
    if (back == 0) continue;
    const auto [stream, group] = calls_[number - back];
    std::deque<Started>& unawaited = unawaited_.at(stream);
    while (!unawaited.empty() && unawaited.front().group <= group) unawaited.pop_front();
  }
  calls_.emplace_back(call.stream, started.group);
  if (IsUpdate(*block.block)) {
    if (call.stream != 0) throw Error("the update runs beside the main stream");
    RequireAllAwaited("the update does not await");
  }
  for (const std::deque<Started>& unawaited : unawaited_) {
    for (const Started& earlier : std::views::reverse(unawaited)) {
      if (earlier.call.stream == call.stream && earlier.group != started.group) break;
      CheckApart(earlier, started);
    }
  }
  if (call.stream != 0) unawaited_.at(call.stream).push_back(started);
}

void CallRaces::RequireAllAwaited(std::string_view fault) const {
  for (const std::deque<Started>& unawaited : unawaited_) {
    if (!unawaited.empty())
      throw Error("{} block `{}` of micro-batch {}", fault, unawaited.back().block->block->name(),
                  unawaited.back().call.micro_batch);
  }
}

void CallRaces::EndSchedule() {
  RequireAllAwaited("nothing awaits");
  calls_.clear();
}

}  // namespace mplan
