#include "compiler/verify/dataflow.h"

#include <algorithm>

#include "schema/state.h"
#include "schema/update_block.h"
#include "support/error.h"

namespace mplan {
Dataflow::Dataflow(const Rank& rank) : slots_(rank.program().slots()) {
  // The host writes the state before anything runs.
  const TensorId state = FindState(rank.program(), kStepState);
  lasting_.Write(ViewOf(rank, state).reach, rank.program().tensors(static_cast<int>(state)).buffer());
}

void Dataflow::Run(const ResolvedBlock& block, const Call& call) {
  if (IsUpdate(*block.block)) EndSchedule();
  Slot none;
  Slot& slot = RunsOnce(*block.block) ? none : slots_[call.slot];
  const std::pair owner(call.micro_batch, block.block->chunk());
  if (slot.owner != owner) slot = {.owner = owner};
  const auto [next, is_new] = next_history_.try_emplace({slot.history, &block}, histories_.size());
  if (is_new) {
    Contents contents = histories_[slot.history];
    Check(block, contents);
    histories_.push_back(std::move(contents));
  }
  slot.history = next->second;
}

void Dataflow::EndSchedule() { std::ranges::fill(slots_, Slot{}); }

// Each rank writes another part of a shifted view's reach, so only that very view can be relied on after it.
uint32_t Dataflow::ShareOf(const Access& access) {
  return shares_.try_emplace(access.tensor, UINT32_MAX - shares_.size()).first->second;
}

bool Dataflow::Finds(const Access& access, const Contents& contents) {
  return contents.Holds(access.view.reach, access.tensor->buffer(), access.columns) ||
         (access.view.shift != 0 && contents.Holds(access.view.reach, ShareOf(access)));
}

void Dataflow::Write(const Access& access, Contents& contents) {
  const uint32_t buffer = access.tensor->buffer();
  if (access.field->use == pb::SCRATCH) {
    contents.Discard(access.view.reach);
  } else if (access.view.shift == 0) {
    contents.Write(access.view.reach, buffer, access.columns);
  } else if (!contents.Holds(access.view.reach, buffer)) {
    contents.Write(access.view.reach, ShareOf(access));
  }
}

void Dataflow::Check(const ResolvedBlock& block, Contents& slot) {
  Contents shared;
  const auto contents_of = [&](const Access& access) -> Contents& {
    if (access.Lasts()) return lasting_;
    return access.buffer->lifetime() == pb::Buffer::SLOT ? slot : shared;
  };
  for (const ResolvedOp& op : block.ops) {
    for (const Access& access : op.accesses) {
      if (access.reads && !Finds(access, contents_of(access))) {
        throw Error(
            "{} reads `{}`, which was never written for this micro-batch or has been overwritten since",
            block.Describe(op), access.buffer->name());
      }
    }
    for (const Access& access : op.accesses) {
      if (RunsOnce(*block.block) && access.buffer->lifetime() == pb::Buffer::SLOT)
        throw Error("{} uses `{}`, but has no slot", block.Describe(op), access.buffer->name());
      // What lasts the run is never given up, so a read that was good once stays good.
      if (access.field->use == pb::SCRATCH && access.Lasts())
        throw Error("{} uses `{}` as its workspace", block.Describe(op), access.buffer->name());
      if (access.writes) Write(access, contents_of(access));
    }
  }
}

}  // namespace mplan
