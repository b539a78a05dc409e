#include "compiler/tune/sketch.h"

#include <algorithm>

namespace mplan {
namespace {

// A stage's blocks are numbered in this order, and the update comes after all stages.
enum Role {
  kForward,
  kBackward,
  kWeights,
  kReceiveInput,
  kSendOutput,
  kReceiveGradient,
  kSendGradient,
  kRoles
};

// Only the first stage's gathers and reductions are certain to hold a pass up.
double PassSeconds(const StageSketch& stage, bool is_first, int role, Variant variant, bool defers) {
  if (role == kForward) return std::max(stage.forward, is_first && variant.first ? stage.gather : 0);
  const double deferred = defers ? stage.weight_gradients : 0;
  const double seconds = role == kWeights ? deferred : stage.backward - deferred;
  if (defers != (role == kWeights)) return seconds;
  const bool reduces = is_first && variant.last && !defers;
  return std::max(seconds - (variant.first ? stage.first_saving : 0), reduces ? stage.reduce : 0);
}

}  // namespace

ScheduleSketch::ScheduleSketch(const Layout& layout, int micro_batches, double transfer_seconds,
                               Transfers transfers)
    : defers_(PipelineOf(layout).DefersWeightGradients()),
      micro_batches_(micro_batches),
      update_block_(static_cast<int>(layout.pipeline * layout.virtual_stages) * kRoles),
      work_(layout.pipeline) {
  const ParallelSpec parallel = PipelineOf(layout);
  const int count = update_block_ / kRoles;
  std::vector<StageBlocks> blocks;
  for (int stage = 0; stage < count; ++stage) {
    const int first = stage * kRoles;
    const auto message = [&](Role role, int peer, bool sends) -> std::vector<int> {
      if (peer < 0 || peer == count) return {};
      work_[parallel.RankOf(stage)].messages[first + role] = {parallel.RankOf(peer), sends, transfer_seconds};
      return {first + role};
    };
    blocks.push_back({.forward = {message(kReceiveInput, stage - 1, false), first + kForward,
                                  message(kSendOutput, stage + 1, true)},
                      .backward = {message(kReceiveGradient, stage + 1, false), first + kBackward,
                                   message(kSendGradient, stage - 1, true)},
                      .weights = {.compute = first + kWeights}});
  }
  std::vector<std::vector<Call>> calls =
      CallsOf(parallel, TrainingOrder(parallel, micro_batches), blocks, micro_batches, transfers);
  for (int rank = 0; rank < parallel.pipeline; ++rank) {
    work_[rank].calls = std::move(calls[rank]);
    EndWith(update_block_, micro_batches, work_[rank].calls);
  }
}

std::vector<int64_t> ScheduleSketch::Slots() const {
  std::vector<int64_t> slots;
  slots.reserve(work_.size());
  for (const RankWork& rank : work_) slots.push_back(std::ranges::max(rank.calls, {}, &Call::slot).slot + 1);
  return slots;
}

double ScheduleSketch::Seconds(const std::vector<StageSketch>& stages) && {
  for (RankWork& rank : work_) {
    rank.time_block = [&](int block, Variant variant) {
      if (block == update_block_) return BlockTime{};
      return BlockTime{
          .seconds = PassSeconds(stages[block / kRoles], block < kRoles, block % kRoles, variant, defers_)};
    };
  }
  // A slower pass can shorten another's wait, and so what that loses beside a transfer. The bound has no such
  // losses.
  return PlayStep(work_, micro_batches_, Efficiencies{}).seconds;
}

}  // namespace mplan
