#include <fmt/core.h>

#include <algorithm>

#include "compiler/config/checks.h"
#include "compiler/config/run_length.h"
#include "compiler/config/text.h"

namespace mplan {
namespace {

// Token positions are 64-bit.
constexpr double kMaxTokens = 4e18;

void CheckSplit(Review& review) {
  DataSpec& data = review.spec().data;
  if (data.split.size() <= 3 && data.Share(0) > 0) {
    data.split.resize(3);
    return;
  }
  review.Refuse({.code = "bad-split",
                 .keys = {"data.split"},
                 .message = data.split.size() > 3
                                ? fmt::format("`data.split` has {} parts, not 3", data.split.size())
                                : "`data.split` leaves nothing to train on",
                 .hints = {"give the shares for training, validation and the test, such as [949, 50, 1]"}});
  review.Doubt("data.split");
}

void CheckBlend(Review& review) {
  const DataSpec& data = review.spec().data;
  const auto is_weight = [](const std::string& path) { return ParseNumber(path).has_value(); };
  const std::vector<std::string> words = data.paths.size() == 1 ? Words(data.paths[0]) : data.paths;
  if (words.size() > 1 && is_weight(words[0]) && !is_weight(words[1])) {
    review.Refuse({.code = "bad-blend",
                   .keys = {"data.paths"},
                   .message = fmt::format("`data.paths` holds the weight {} among its paths", words[0]),
                   .hints = {"list only the paths here, and their weights in `data.weights`"}});
  } else if (!data.weights.empty() && data.weights.size() != data.paths.size()) {
    review.Refuse({.code = "bad-blend",
                   .keys = {"data.weights", "data.paths"},
                   .message = fmt::format("`data.weights` lists {}, but `data.paths` lists {}",
                                          data.weights.size(), data.paths.size()),
                   .hints = {"give one weight for each path, or [] to blend by size"}});
  }
}

// The two are no group, because `synthetic = false` in a later layer would then drop the paths.
void CheckSynthetic(Review& review) {
  const DataSpec& data = review.spec().data;
  if (!data.synthetic || data.paths.empty()) return;
  review.Refuse({.code = "conflicting-keys",
                 .keys = {"data.synthetic", "data.paths"},
                 .message = "`data.synthetic` asks for random tokens, but `data.paths` names datasets",
                 .hints = {"set `data.synthetic` to false, or `data.paths` to []"}});
}

void CheckEvaluation(Review& review) {
  // What one dataset's validation takes by default.
  constexpr int64_t kUsualBatches = 100;
  const DataSpec& data = review.spec().data;
  const TrainSpec& train = review.spec().train;
  if (train.eval_steps == 0) return;
  if (data.eval_mode == EvalMode::kBlend) {
    if (data.validation_paths.empty()) return;
    review.Refuse(
        {.code = "conflicting-keys",
         .keys = {"data.validation_paths", "data.eval_mode"},
         .message = "`data.validation_paths` are no part of the blend, which is all that is evaluated",
         .hints = {R"(set `data.eval_mode` to "per-source")"}});
    return;
  }
  const int64_t sources = data.ValidationSources();
  // A batch without a backward pass takes about a third of a step.
  if (sources < 2 || sources * train.eval_steps <= std::max(2 * kUsualBatches, train.eval_interval / 2))
    return;
  review.Warn(
      {.code = "long-validation",
       .keys = {"train.eval_steps", "train.eval_interval"},
       .message = fmt::format("every {} steps, a validation reads {} batches: {} of each of {} datasets",
                              train.eval_interval, sources * train.eval_steps, train.eval_steps, sources),
       .hints = {"lower `train.eval_steps`, or raise `train.eval_interval`",
                 R"(or set `data.eval_mode` to "blend", for one loss from that many batches in all)"},
       .background = {"data.paths"}});
}

void RequireEndToken(Review& review) {
  const DocumentSpec& documents = review.spec().data.documents;
  if (!documents.Matter()) return;
  const std::string other = documents.reset_positions ? "reset_positions" : "mask_end_loss";
  review.Require("data.documents.end_token",
                 "data.documents." + (documents.reset_attention ? "reset_attention" : other));
}

void CheckDocuments(Review& review) {
  const Spec& spec = review.spec();
  const DocumentSpec& documents = spec.data.documents;
  if (documents.Matter() && documents.end_token >= spec.model.vocab) {
    review.Refuse({.code = "out-of-order",
                   .keys = {"data.documents.end_token", "model.vocab"},
                   .message = fmt::format("the end token {} is not among the vocabulary's ids, 0 to {}",
                                          documents.end_token, spec.model.vocab - 1)});
  }
}

void CheckAtMost(Review& review, const std::string& key, double value, const std::string& limit_key,
                 double limit) {
  if (value <= limit) return;
  review.Refuse({.code = "out-of-order",
                 .keys = {key, limit_key},
                 .message = fmt::format("`{}` ({}) is above `{}` ({})", key, value, limit_key, limit),
                 .hints = {fmt::format("set `{}` to {} or less", key, limit)}});
}

void CheckRateSchedule(Review& review) {
  const Spec& spec = review.spec();
  const OptimizerSpec& rate = spec.optimizer;
  const bool own_length = rate.decay_steps > 0 || rate.decay_samples > 0;
  const KeyList length = KeyList{"optimizer.decay_steps", "optimizer.decay_samples"} +
                         (own_length ? KeyList{} : KeyList{"train.steps", "train.samples", "train.tokens"});
  const RateLandmarks marks = FindRateLandmarks(spec);
  const bool in_steps = rate.decay_steps > 0 || (!own_length && spec.train.steps > 0);
  const auto refuse = [&](const KeyList& keys, std::string_view part, int64_t steps, double samples) {
    const std::string lengths =
        steps > 0 && in_steps ? fmt::format("{} steps of the schedule's {}", steps,
                                            own_length ? rate.decay_steps : spec.train.steps)
                              : fmt::format("{} samples of the schedule's {}", samples, marks.decay_end);
    review.Refuse({.code = "schedule-length",
                   .keys = keys + length,
                   .message = fmt::format("the {} is too long: {}", part, lengths),
                   .hints = {"shorten it, or lengthen the schedule with `optimizer.decay_steps`"}});
  };
  if (marks.warmup_end >= marks.decay_end) {
    refuse({"optimizer.warmup_steps", "optimizer.warmup_samples"}, "warm-up", rate.warmup_steps,
           marks.warmup_end);
  }
  if (marks.decay_start < 0) {
    refuse({"optimizer.wsd_decay_steps", "optimizer.wsd_decay_samples"}, "final decay", rate.wsd_decay_steps,
           marks.decay_end - marks.decay_start);
  }
}

void CheckTokenCount(Review& review) {
  const Spec& spec = review.spec();
  const TrainSpec& train = spec.train;
  const int64_t evaluations = RunSteps(spec) / train.eval_interval + 1;
  const double evaluated =
      static_cast<double>(evaluations) * static_cast<double>(train.eval_steps * train.global_batch);
  const auto trained = static_cast<double>(NominalSamples(spec));
  const double tokens = std::max(trained, evaluated) * static_cast<double>(spec.model.seq_length);
  if (tokens <= kMaxTokens) return;
  review.Refuse(
      {.code = "too-large",
       .keys = (evaluated > trained ? KeyList{"train.eval_steps", "train.eval_interval"} : KeyList{}) +
               LengthKeys() + KeyList{"model.seq_length"},
       .message =
           fmt::format("the run would read {:.1e} tokens, and the limit is {:.0e}", tokens, kMaxTokens)});
}

}  // namespace

void CheckPrerequisites(Review& review) {
  const Spec& spec = review.spec();
  CheckSplit(review);
  RequireEndToken(review);
  if (spec.train.ramp_up.samples > 0) {
    review.Require("train.ramp_up.start", "train.ramp_up.samples");
    review.Require("train.ramp_up.increment", "train.ramp_up.samples");
  }
  for (const char* key : {"train.ramp_up.start", "train.ramp_up.increment"}) {
    if (review.IsWritten(key) && review.Trusts({key, "train.ramp_up.samples"}))
      review.Require("train.ramp_up.samples", key);
  }
  if (spec.optimizer.schedule == RateSchedule::kWarmupStableDecay) {
    review.Require("optimizer.wsd_decay_steps", "optimizer.schedule");
  }
  if (spec.job.container_runtime != "none") review.Require("job.container_image", "job.container_runtime");
  if (!spec.job.container_image.empty()) review.Require("job.container_runtime", "job.container_image");
}

void CheckRun(Review& review, bool shares_schedule) {
  const OptimizerSpec& rate = review.spec().optimizer;
  CheckBlend(review);
  CheckSynthetic(review);
  CheckEvaluation(review);
  CheckDocuments(review);
  CheckAtMost(review, "optimizer.min_lr", rate.min_lr, "optimizer.lr", rate.lr);
  CheckAtMost(review, "optimizer.warmup_start_lr", rate.warmup_start_lr, "optimizer.lr", rate.lr);
  CheckAtMost(review, "optimizer.loss_scale.minimum", rate.loss_scale.minimum, "optimizer.loss_scale.initial",
              rate.loss_scale.initial);
  if (!review.Trusts(LengthKeys())) return;
  if (!shares_schedule) CheckRateSchedule(review);
  CheckTokenCount(review);
}

}  // namespace mplan
