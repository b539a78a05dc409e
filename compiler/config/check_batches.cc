#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "compiler/config/checks.h"
#include "compiler/config/run_length.h"
#include "support/units.h"

namespace mplan {
namespace {

// Each size of a ramp-up is a phase in the plan.
constexpr int64_t kMaxIncrements = 100'000;
// Each is also scheduled and verified by itself. This is kMaxStepPasses for all of them together.
constexpr int64_t kMaxRampUpPasses = 1 << 25;

bool Interleaves(const ParallelSpec& parallel, int64_t micro_batches) {
  if (parallel.virtual_stages == 1 || parallel.schedule != PipelineSchedule::kInterleaved) return true;
  const int64_t rest = micro_batches % parallel.micro_batch_group;
  return micro_batches >= parallel.micro_batch_group && (rest == 0 || rest >= parallel.pipeline);
}

// Returns whether the ramp-up's sizes are well defined.
bool CheckRampUp(Review& review) {
  const TrainSpec& train = review.spec().train;
  const RampUpSpec& ramp = train.ramp_up;
  if (ramp.samples == 0) return true;
  if (ramp.start == 0 || ramp.increment == 0) return false;
  const int64_t growth = train.global_batch - ramp.start;
  const KeyList keys = {"train.ramp_up.increment", "train.ramp_up.start", "train.global_batch"};
  if (growth <= 0) {
    review.Refuse({.code = "out-of-order",
                   .keys = {"train.ramp_up.start", "train.global_batch"},
                   .message = fmt::format("a ramp-up must start below the global batch of {}, not at {}",
                                          train.global_batch, ramp.start),
                   .hints = {"to do without one, set `train.ramp_up.samples` to 0"}});
  } else if (growth % ramp.increment != 0) {
    const int64_t unit = train.round_batch_down ? 1 : BatchUnit(review.spec());
    review.Refuse({.code = "uneven-split",
                   .keys = keys,
                   .message = fmt::format("increments of {} do not lead from a batch of {} to {}",
                                          ramp.increment, ramp.start, train.global_batch),
                   .hints = OfferDivisors("train.ramp_up.increment", growth,
                                          [unit](int64_t increment) { return increment % unit == 0; })});
  } else if (growth / ramp.increment > kMaxIncrements) {
    review.Refuse({.code = "too-large",
                   .keys = keys,
                   .message = fmt::format("a ramp-up has at most {} increments, not {}", kMaxIncrements,
                                          growth / ramp.increment)});
  } else {
    return true;
  }
  return false;
}

// `key` is the one to change, and `nominal` a batch that it leads to.
class BatchCheck {
 public:
  BatchCheck(Review& review, std::string key, int64_t nominal)
      : review_(review), spec_(review.spec()), key_(std::move(key)), nominal_(nominal) {}

  bool Passes() {
    const int64_t batch = RunningBatch(spec_, nominal_);
    if (batch == 0 || batch % unit_ != 0) {
      RefuseSize();
    } else if (!Interleaves(spec_.parallel, batch / unit_)) {
      RefuseCount(batch);
    } else {
      return true;
    }
    return false;
  }

 private:
  void RefuseSize() {
    Fault fault{
        .code = "batch-size",
        .keys = {key_, "train.micro_batch"},
        .message = fmt::format("{} is not a multiple of {}: micro-batch {} x data-parallel size {}",
                               Subject(nominal_), unit_, spec_.train.micro_batch, spec_.parallel.data),
        .notes = {ReplicaNote()},
        .hints = Offer(),
        .background = Background()};
    if (nominal_ > unit_) fault.hints.emplace_back("or set `train.round_batch_down` to true");
    review_.Refuse(fault);
  }

  void RefuseCount(int64_t batch) {
    const ParallelSpec& parallel = spec_.parallel;
    const int64_t group = parallel.micro_batch_group;
    const std::string rule = group == parallel.pipeline
                                 ? fmt::format("a multiple of the {} pipeline ranks", group)
                                 : fmt::format("whole groups of {}, and then either none or at least {} more",
                                               group, parallel.pipeline);
    review_.Refuse(
        {.code = "micro-batch-count",
         .keys = {key_, "train.micro_batch", "parallel.virtual_stages", "parallel.micro_batch_group"},
         .message = fmt::format("{} gives a micro-batch count of {}, but the interleaved schedule needs {}",
                                Subject(batch), batch / unit_, rule),
         .notes = {ReplicaNote()},
         .hints = Offer() + KeyList{"or set `parallel.virtual_stages` to 1: 1F1B takes any count"},
         .background = Background()});
  }

  static KeyList Background() { return LayoutKeys() + KeyList{"train.round_batch_down"}; }

  std::string ReplicaNote() const {
    const ParallelSpec& parallel = spec_.parallel;
    return fmt::format("the data-parallel size is {}: GPUs {} over tensor {} x context {} x pipeline {}",
                       parallel.data, spec_.cluster.Gpus(), parallel.tensor, parallel.context,
                       parallel.pipeline);
  }

  std::string Subject(int64_t batch) const {
    return fmt::format("{} batch of {}", key_ == "train.global_batch" ? "a global" : "the ramp-up's", batch);
  }

  std::vector<std::string> Offer() const {
    const ParallelSpec& parallel = spec_.parallel;
    const bool interleaved = parallel.schedule == PipelineSchedule::kInterleaved &&
                             review_.Trusts({"parallel.virtual_stages", "parallel.micro_batch_group"});
    if (key_ == "train.ramp_up.increment") {
      return {fmt::format("make `train.ramp_up.start` and `train.ramp_up.increment` multiples of {}",
                          unit_ * (interleaved ? parallel.micro_batch_group : 1))};
    }
    return OfferMultiples(key_, nominal_, unit_, [&](int64_t batch) {
      return !interleaved || Interleaves(parallel, batch / unit_);
    });
  }

  Review& review_;
  const Spec& spec_;
  std::string key_;
  int64_t nominal_;
  int64_t unit_ = BatchUnit(spec_);
};

bool CheckLength(Review& review) {
  const Spec& spec = review.spec();
  if (RunSteps(spec) > 0) return true;
  const bool in_tokens = spec.train.tokens > 0;
  const std::string key = in_tokens ? "train.tokens" : "train.samples";
  const int64_t step = spec.train.global_batch * (in_tokens ? spec.model.seq_length : 1);
  review.Refuse({.code = "run-too-short",
                 .keys = {key, "train.global_batch"},
                 .message = fmt::format("{} {} are less than one step",
                                        spec.train.tokens + spec.train.samples, LeafOf(key)),
                 .hints = {fmt::format("set `{}` to at least {}", key, step)}});
  return false;
}

void CheckScheduleSize(Review& review) {
  const Spec& spec = review.spec();
  const int64_t stages = spec.parallel.pipeline * spec.parallel.virtual_stages;
  if (stages > spec.model.layers) return;  // CheckLayout has refused it.
  const auto refuse = [&](const KeyList& keys, std::string_view subject, int64_t micro_batches, int64_t limit,
                          const std::string& hint) {
    review.Refuse(
        {.code = "too-large",
         .keys = keys + KeyList{"train.micro_batch", "parallel.pipeline", "parallel.virtual_stages"},
         .message = fmt::format("{} at most {} micro-batches x pipeline stages, not {} x {}", subject,
                                FormatCount(limit), FormatCount(micro_batches), FormatCount(stages)),
         .hints = {hint},
         .background = LayoutKeys()});
  };
  const int64_t in_step = spec.train.global_batch / BatchUnit(spec);
  int64_t in_ramp_up = 0;
  for (const BatchPhase& phase : BatchPhases(spec, RunSteps(spec)))
    in_ramp_up += phase.samples / BatchUnit(spec);
  if (in_step * stages > kMaxStepPasses) {
    refuse({"train.global_batch"}, "a step has", in_step, kMaxStepPasses,
           "`train.global_batch` counts samples, not tokens; lower it, or raise `train.micro_batch`");
  } else if (in_ramp_up * stages > kMaxRampUpPasses) {
    refuse({"train.ramp_up.increment", "train.ramp_up.start", "train.global_batch"},
           "a ramp-up's batch sizes together have", in_ramp_up, kMaxRampUpPasses,
           "raise `train.ramp_up.increment`");
  }
}

bool BatchesAreSound(Review& review) {
  const Spec& spec = review.spec();
  const bool ramps = spec.train.ramp_up.samples > 0;
  const bool ramp_is_sound = CheckRampUp(review);
  if (!BatchCheck(review, "train.global_batch", spec.train.global_batch).Passes() || !ramp_is_sound)
    return false;
  if (ramps && !BatchCheck(review, "train.ramp_up.start", spec.train.ramp_up.start).Passes()) return false;
  if (!review.Trusts(LengthKeys()) || !CheckLength(review)) return false;
  return std::ranges::all_of(BatchPhases(spec, RunSteps(spec)), [&review](const BatchPhase& phase) {
    return BatchCheck(review, "train.ramp_up.increment", phase.samples).Passes();
  });
}

}  // namespace

KeyList LengthKeys() {
  return {"train.steps",           "train.samples",       "train.tokens",           "train.global_batch",
          "train.ramp_up.samples", "train.ramp_up.start", "train.ramp_up.increment"};
}

void CheckBatches(Review& review) {
  const TrainSpec& train = review.spec().train;
  if (train.tokens > 0 && !review.Trusts({"model.seq_length"})) review.Doubt("train.tokens");
  if (BatchesAreSound(review)) {
    CheckScheduleSize(review);
    return;
  }
  // With a constant batch, the learning-rate schedule can still be checked.
  if (train.ramp_up.samples > 0 || train.steps == 0) review.Doubt("train.global_batch");
}

}  // namespace mplan
