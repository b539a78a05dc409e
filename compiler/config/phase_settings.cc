#include "compiler/config/phase_settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>

#include "compiler/config/plan_settings.h"
#include "compiler/config/run_length.h"
#include "schema/phases.h"
#include "schema/schedule.h"
#include "support/units.h"

namespace mplan {
namespace {

double Real(auto count) { return static_cast<double>(count); }

void AddSteps(const Config& phase, std::vector<pb::Stretch>& steps) {
  const pb::Training& training = phase.settings.training();
  for (const pb::BatchPhase& batches : training.phases()) {
    const double samples = Real(batches.steps()) * batches.samples();
    steps.push_back(StretchOf(Real(batches.steps()), samples, samples * training.seq_length()));
  }
}

// What a length in samples or tokens has beyond its last whole step. A schedule ends with that, as it does
// in a run without phases.
void AddSpare(const Config& phase, std::vector<pb::Stretch>& steps) {
  const Spec& spec = phase.spec;
  const double spare = Real(NominalSamples(spec) - TotalSamples(phase.settings.training()));
  if (spare > 0)
    steps.push_back(
        StretchOf(spare / Real(spec.train.global_batch), spare, spare * Real(spec.model.seq_length)));
}

// That of its length, if there is just one. A ramp-up's steps differ too much to be counted alike.
pb::Duration::Unit ScheduleUnit(const std::vector<Config>& phases) {
  const pb::LearningRate& rate = phases.front().settings.optimizer().rate();
  const OptimizerSpec& given = phases.front().spec.optimizer;
  // Its value is then the peak over the root of the samples.
  if (rate.decay() == pb::LearningRate::INVERSE_SQUARE_ROOT && rate.warmup_end() == 0)
    return pb::Duration::SAMPLES;
  const bool has_own_length = given.decay_steps + given.decay_samples > 0;
  const pb::Duration::Unit unit = rate.length().unit();
  for (const Config& phase : phases) {
    if ((!has_own_length && phase.settings.training().length().unit() != unit) ||
        (unit == pb::Duration::STEPS && phase.spec.train.ramp_up.samples > 0))
      return pb::Duration::TOKENS;
  }
  return unit;
}

void CheckMarks(const Config& first, size_t phases, Diagnostics& diagnostics) {
  const auto refuse = [&](std::string_view part, const char* in_steps, const char* in_samples) {
    diagnostics.push_back(
        {.location = Locate(first.origins, first.origins.contains(in_steps) ? in_steps : in_samples),
         .code = "schedule-length",
         .message = fmt::format("the {} is too long for the schedule, which spans {} phases", part, phases),
         .hints = {"shorten it, or lengthen the schedule with `optimizer.decay_steps`"}});
  };
  const pb::LearningRate& rate = first.settings.optimizer().rate();
  if (rate.warmup_end() >= rate.decay_end())
    refuse("warm-up", "optimizer.warmup_steps", "optimizer.warmup_samples");
  if (rate.decay_start() < 0)
    refuse("final decay", "optimizer.wsd_decay_steps", "optimizer.wsd_decay_samples");
}

double ShareLeft(pb::LearningRate::Decay decay, double done) {
  if (decay == pb::LearningRate::COSINE) return (1 + std::cos(std::numbers::pi * done)) / 2;
  if (decay == pb::LearningRate::EXPONENTIAL) return 2 * std::pow(0.5, done) - 1;
  return 1 - (decay == pb::LearningRate::MINUS_SQRT ? std::sqrt(done) : done);
}

// What the device's LearningRateAt gives.
double RateAt(const pb::LearningRate& rate, double samples) {
  if (rate.warmup_end() > 0 && samples <= rate.warmup_end())
    return rate.initial() + (rate.peak() - rate.initial()) * samples / rate.warmup_end();
  if (rate.decay() == pb::LearningRate::CONSTANT) return rate.peak();
  if (samples > rate.decay_end()) return rate.minimum();
  if (rate.decay() == pb::LearningRate::INVERSE_SQUARE_ROOT)
    return std::max(rate.minimum(), rate.peak() * std::sqrt(std::max(rate.warmup_end(), 1.0) / samples));
  const double done = std::max(0.0, (samples - rate.decay_start()) / (rate.decay_end() - rate.decay_start()));
  return rate.minimum() + ShareLeft(rate.decay(), done) * (rate.peak() - rate.minimum());
}

bool HaveSameOrder(const Spec& a, const Spec& b) {
  return a.model.seq_length == b.model.seq_length && a.data.paths == b.data.paths &&
         a.data.weights == b.data.weights && a.data.order == b.data.order;
}

// Evaluates just so many samples of each dataset if any batch of its layout divides them, and otherwise
// whole batches that cover them.
void EvaluateSamples(int64_t samples, Config& phase) {
  const ParallelSpec& parallel = phase.spec.parallel;
  const bool interleaves = parallel.virtual_stages > 1 && parallel.schedule == PipelineSchedule::kInterleaved;
  const int64_t unit = BatchUnit(phase.spec) * (interleaves ? parallel.micro_batch_group : 1);
  pb::Training& training = *phase.settings.mutable_training();
  int64_t batch = training.eval_samples();
  for (int64_t smaller = batch / unit * unit; samples % batch != 0 && smaller > 0; smaller -= unit) {
    if (samples % smaller == 0) batch = smaller;
  }
  training.set_eval_samples(batch);
  training.set_eval_steps(std::min<int64_t>(CeilDiv(samples, batch), INT32_MAX));
  for (const int split : {1, 2}) {
    if (phase.settings.data().requested_samples(split) > 0)
      phase.settings.mutable_data()->set_requested_samples(split, training.eval_steps() * batch);
  }
}

}  // namespace

void RequireRampUpWithin(const Config& phase, Diagnostics& diagnostics) {
  const int64_t samples = TotalSamples(phase.settings.training());
  if (phase.spec.train.ramp_up.samples <= samples) return;
  diagnostics.push_back(
      {.location = Locate(phase.origins, "train.ramp_up.samples"),
       .code = "out-of-order",
       .message = fmt::format("a ramp-up of {} samples does not end within its phase, which has {}",
                              phase.spec.train.ramp_up.samples, samples),
       .hints = {"shorten it; the next phase may have a `train.ramp_up` of its own"}});
}

void ShareSchedule(std::vector<Config>& phases, Diagnostics& diagnostics) {
  const pb::Duration::Unit unit = ScheduleUnit(phases);
  std::vector<pb::Stretch> behind;
  for (auto phase = phases.begin(); phase != phases.end(); ++phase) {
    std::vector<pb::Stretch> rest;
    std::for_each(phase + 1, phases.end(), [&rest](const Config& later) { AddSteps(later, rest); });
    AddSpare(phases.back(), rest);
    pb::Phase& shared = *phase->settings.mutable_phase();
    shared.set_shares_schedule(true);
    shared.set_schedule_unit(unit);
    shared.mutable_schedule_rest()->Assign(rest.begin(), rest.end());

    pb::LearningRate& rate = *phase->settings.mutable_optimizer()->mutable_rate();
    if (phase->spec.optimizer.decay_steps + phase->spec.optimizer.decay_samples == 0) rate.clear_length();
    AddSteps(*phase, behind);
    rate = SharedRate(phase->settings, behind);
  }
  CheckMarks(phases.front(), phases.size(), diagnostics);
}

double RateReached(const std::vector<Config>& phases) {
  const pb::Plan& last = phases.back().settings;
  if (!last.phase().shares_schedule())
    return RateAt(last.optimizer().rate(), Real(TotalSamples(last.training())));
  pb::Stretch all;
  for (const Config& phase : phases) {
    const pb::Training& training = phase.settings.training();
    const double samples = Real(TotalSamples(training));
    all = StretchOf(all.steps() + Real(TotalSteps(training)), all.samples() + samples,
                    all.tokens() + samples * training.seq_length());
  }
  return RateAt(last.optimizer().rate(), PlaceOnSchedule(last, all));
}

void ShareSampleOrder(std::vector<Config>& phases) {
  const auto end = std::ranges::find_if_not(
      phases, [&phases](const Config& phase) { return HaveSameOrder(phase.spec, phases.front().spec); });
  uint64_t samples = 0;
  for (auto phase = phases.begin(); phase != end; ++phase) {
    samples += phase + 1 == end ? phase->settings.data().requested_samples(0)
                                : TotalSamples(phase->settings.training());
  }
  for (auto phase = phases.begin(); phase != end; ++phase)
    phase->settings.mutable_data()->set_requested_samples(0, samples);
}

void ShareEvaluation(std::vector<Config>& phases, const std::vector<bool>& sets_eval_steps) {
  int64_t steps = 0;
  pb::Data all;
  std::set<std::pair<std::string, bool>> listed;
  for (const Config& phase : phases) {
    steps += TotalSteps(phase.settings.training());
    for (const pb::Data::Evaluated& dataset : phase.settings.data().evaluated()) {
      if (listed.emplace(PlainDatasetPath(dataset.path()), dataset.whole()).second)
        *all.add_evaluated() = dataset;
    }
  }
  int64_t tokens = 0;
  for (size_t index = 0; index < phases.size(); ++index) {
    const Spec& spec = phases[index].spec;
    pb::Data& data = *phases[index].settings.mutable_data();
    if (data.evaluated().empty()) {
      // Each validation reads on in the blend, through the whole run.
      if (spec.data.HasValidation()) data.set_requested_samples(1, BlendValidationSamples(spec, steps));
      continue;
    }
    *data.mutable_evaluated() = all.evaluated();
    const pb::Training& training = phases[index].settings.training();
    if (tokens == 0 || sets_eval_steps[index])
      tokens = int64_t{training.eval_steps()} * training.eval_samples() * spec.model.seq_length;
    EvaluateSamples(CeilDiv(tokens, spec.model.seq_length), phases[index]);
  }
}

}  // namespace mplan
