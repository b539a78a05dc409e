#include "compiler/verify/dataflow.h"

#include <algorithm>

#include "schema/state.h"
#include "support/error.h"

namespace mplan {
namespace {

void Write(const Access& access, Contents& contents) {
  const uint32_t buffer = access.tensor->buffer();
  if (access.field->use != pb::SCRATCH && access.view.shift == 0) {
    contents.Write(access.view.reach, buffer, access.columns);
  } else if (access.field->use == pb::SCRATCH || !contents.Holds(access.view.reach, buffer)) {
    // Each rank writes another part of a shifted view's reach, so none of it can be relied on.
    contents.Discard(access.view.reach);
  }
}

}  // namespace

Dataflow::Dataflow(const Rank& rank) : slots_(rank.program().slots()) {
  // The host writes the state before anything runs.
  const TensorId state = FindState(rank.program(), kStepState);
  lasting_.Write(ViewOf(rank, state).reach, rank.program().tensors(static_cast<int>(state)).buffer());
}

void Dataflow::Run(const ResolvedBlock& block, const Call& call) {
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

void Dataflow::Check(const ResolvedBlock& block, Contents& slot) {
  Contents shared;
  const auto contents_of = [&](const Access& access) -> Contents& {
    if (access.Lasts()) return lasting_;
    return access.buffer->lifetime() == pb::Buffer::SLOT ? slot : shared;
  };
  for (const ResolvedOp& op : block.ops) {
    for (const Access& access : op.accesses) {
      if (access.reads &&
          !contents_of(access).Holds(access.view.reach, access.tensor->buffer(), access.columns)) {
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
