// The names of a program's state: what lasts the run beside its buckets.
#pragma once

#include <string_view>
#include <vector>

#include "schema/tensor.h"

namespace mplan {

// Holds a StepState.
inline constexpr std::string_view kStepState = "step";
// f32 [1, 1]: after a schedule, the sum of the global batch's token losses.
inline constexpr std::string_view kLossTotal = "loss";
// With a masked loss, f32 [1, 1]: after a schedule, the global batch's tokens that have no loss.
inline constexpr std::string_view kIgnoredTotal = "ignored_tokens";
// With experts, f32 [expert layers, RouterColumns::count()]: after a step, the global batch's sums.
inline constexpr std::string_view kRouterTotals = "router_totals";
// f32 [1, n]: after a step, the global batch's sums of the losses in `Training.other_losses`.
inline constexpr std::string_view kOtherLosses = "other_losses";
// With `Logging.norms_interval`, f32 [layers + 2, 3]: after a step, MeasureUpdate's sums over all ranks. The
// embedding has the first row, and all that follows the layers has the last.
inline constexpr std::string_view kLayerSquares = "layer_squares";
// With FP8, f32 [casts, 4]: an Fp8Scale for the input, weight and output gradient of each FP8 layer of the
// model. Between steps it is the same on every rank.
inline constexpr std::string_view kFp8Scales = "fp8_scales";
// With `train.corruption_checks`, i64: after a step, the tables of schema/checksums.h.
inline constexpr std::string_view kChecksums = "checksums";

// A row of kRouterTotals: SortByExpert's load, then Gate's losses.
struct RouterColumns {
  int64_t experts = 0;

  int64_t dropped() const { return experts; }
  int64_t balance_loss() const { return experts + 1; }
  int64_t z_loss() const { return experts + 2; }
  int64_t count() const { return experts + 3; }
};

// kNoTensor if the program has none of that name.
inline TensorId FindState(const pb::Program& program, std::string_view name) {
  for (const pb::State& state : program.state()) {
    if (state.name() == name) return state.tensor();
  }
  return kNoTensor;
}

// What a checkpoint holds of a bucket: the master weights, then the optimizer's state.
inline std::vector<TensorId> SavedTensors(const pb::Bucket& bucket) {
  std::vector<TensorId> tensors = {bucket.master()};
  for (const pb::State& state : bucket.state()) tensors.push_back(state.tensor());
  return tensors;
}

// In a checkpoint, a master in i16 is joined with its weights.
inline pb::DType SavedType(pb::DType held) { return held == pb::I16 ? pb::F32 : held; }

// With FSDP (ZeRO-3), a bucket's weights and gradients are only this rank's shard, as its master weights are.
inline bool IsFullySharded(const pb::Program& program, const pb::Bucket& bucket) {
  return bucket.shard_axis() != pb::AXIS_NONE &&
         Elements(program.tensors(static_cast<int>(bucket.weights()))) ==
             Elements(program.tensors(static_cast<int>(bucket.master())));
}

// The members that each have another part of a bucket's `weights` and `gradients` to update.
inline pb::Axis ShareAxis(const pb::Program& program, const pb::Bucket& bucket) {
  return IsFullySharded(program, bucket) ? pb::AXIS_NONE : bucket.shard_axis();
}

}  // namespace mplan
