// The scalars of a run. They live on the device, so that a step never waits for the host.
#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/kernels/portable.h"

namespace mplan {

// Where the rate's schedule bends, in the plan's samples.
struct RateMarks {
  double warmup_end = 0;
  double decay_start = 0;
  double decay_end = 0;
  double reached = -1;  // The rate at which the phase before ended. Negative: the plan's holds.
};

// Moving averages over about the last kNormMemory steps, of the gradient's norm.
struct NormRange {
  double mean = 0;
  double variance = 0;
  int32_t steps = 0;  // That they have seen, up to kNormMemory.
  int32_t above = 0;  // The latest steps that all lay above it.
};
inline constexpr int32_t kNormMemory = 128;

struct StepState {
  // Written by the host before a step whose batch differs from the last.
  int64_t step_samples = 0;

  // Written by the host at the start, since they depend on the batches of earlier jobs.
  RateMarks marks;

  // Carried from step to step. A skipped step advances neither count.
  double trained_samples = 0;  // Tokens from before a change of the sequence length may leave a fraction.
  int64_t updates = 0;
  double loss_scale = 1;
  int32_t clean_streak = 0;
  int32_t overflow_credit = 0;
  NormRange norm_range;

  // The outcome of the last PrepareUpdate.
  double learning_rate = 0;
  double gradient_norm = 0;       // Unscaled, before clipping.
  float gradient_multiplier = 0;  // Unscales and clips.
  int32_t skipped = 0;            // The gradient was not finite, or far too large.
};

// Numbered as pb::LearningRate::Decay.
enum class Decay : uint8_t { kConstant, kLinear, kCosine, kInverseSquareRoot, kExponential, kMinusSqrt };

// The plan's optimizer settings, in a form that a kernel can take by value.
struct UpdateRule {
  double initial_rate = 0;
  double peak_rate = 0;
  double minimum_rate = 0;
  bool initial_is_reached = false;
  bool peak_is_reached = false;
  Decay decay = Decay::kConstant;
  double clip = 0;
  double skip_sigmas = 0;
  double minimum_scale = 1;
  int32_t scale_window = 0;  // 0: the loss scale never changes.
  int32_t scale_hysteresis = 0;
};

// What CrossEntropy multiplies each token's gradient by: the loss is the global batch's mean.
MPLAN_PORTABLE float LossMultiplier(const StepState& state, int64_t seq_length) {
  return static_cast<float>(state.loss_scale / static_cast<double>(state.step_samples * seq_length));
}

// Those that the loss is a mean over. The count of the others is a sum of fractions.
MPLAN_PORTABLE double CountedTokens(double tokens, double ignored) {
  return fmax(tokens - round(ignored), 1.0);
}

MPLAN_PORTABLE double LearningRateAt(const UpdateRule& rule, const RateMarks& marks, double samples) {
  const bool is_known = marks.reached >= 0;
  const double peak = is_known && rule.peak_is_reached ? marks.reached : rule.peak_rate;
  if (marks.warmup_end > 0 && samples <= marks.warmup_end) {
    const double initial =
        is_known && rule.initial_is_reached ? fmin(marks.reached, peak) : rule.initial_rate;
    return initial + (peak - initial) * samples / marks.warmup_end;
  }
  if (rule.decay == Decay::kConstant) return peak;
  if (samples > marks.decay_end) return rule.minimum_rate;
  if (rule.decay == Decay::kInverseSquareRoot)
    return fmax(rule.minimum_rate, peak * sqrt(fmax(marks.warmup_end, 1.0)) / sqrt(fmax(samples, 1.0)));
  const double done = fmax(0.0, (samples - marks.decay_start) / (marks.decay_end - marks.decay_start));
  double left = 1 - done;
  if (rule.decay == Decay::kCosine) left = (1 + cos(M_PI * done)) / 2;
  if (rule.decay == Decay::kExponential) left = 2 * pow(0.5, done) - 1;
  if (rule.decay == Decay::kMinusSqrt) left = 1 - sqrt(done);
  return rule.minimum_rate + left * (peak - rule.minimum_rate);
}

MPLAN_PORTABLE void AdjustLossScale(const UpdateRule& rule, bool overflow, StepState& state) {
  if (rule.scale_window == 0) return;
  if (overflow) {
    state.clean_streak = 0;
    if (--state.overflow_credit <= 0) state.loss_scale = fmax(state.loss_scale / 2, rule.minimum_scale);
  } else if (++state.clean_streak == rule.scale_window) {
    state.clean_streak = 0;
    state.overflow_credit = rule.scale_hysteresis;
    state.loss_scale *= 2;
  }
}

// Whether a finite norm lies above the range, which takes in only the others. A rise that lasts is no spike,
// so then the range starts afresh.
MPLAN_PORTABLE bool IsAboveRange(double sigmas, double norm, NormRange& range) {
  constexpr int32_t kFewestSteps = 16;
  constexpr int32_t kMostInARow = 8;
  constexpr double kLeastDeviation = 0.02;  // Of the mean, or a very steady run would skip ordinary steps.
  if (sigmas == 0) return false;
  const double limit = sigmas * fmax(sqrt(range.variance), kLeastDeviation * range.mean);
  if (range.steps >= kFewestSteps && norm - range.mean > limit) {
    if (++range.above <= kMostInARow) return true;
    range = {};
  }
  range.above = 0;
  const double distance = norm - range.mean;
  if (range.steps < kNormMemory) ++range.steps;
  const double weight = 1.0 / range.steps;
  range.mean += weight * distance;
  range.variance = (1 - weight) * (range.variance + weight * distance * distance);
  return false;
}

// Whether MeasureUpdate works on the step that has just been prepared.
MPLAN_PORTABLE bool MeasuresNorms(const StepState& state, int64_t interval) {
  return interval > 0 && state.skipped == 0 && state.updates % interval == 0;
}

// What a masked loss leaves its gradient too small by, since LossMultiplier counts every token.
MPLAN_PORTABLE double CountedShare(const StepState& state, int64_t seq_length, double ignored) {
  const auto tokens = static_cast<double>(state.step_samples * seq_length);
  return CountedTokens(tokens, ignored) / tokens;
}

// The PrepareUpdate op. `squares` is the squared norm of the scaled gradient.
MPLAN_PORTABLE void PrepareUpdate(const UpdateRule& rule, float squares, StepState& state,
                                  double counted_share = 1) {
  const double scale = state.loss_scale * counted_share;
  const bool overflow = !std::isfinite(squares);
  state.gradient_norm = sqrt(static_cast<double>(squares)) / scale;
  state.skipped = overflow || IsAboveRange(rule.skip_sigmas, state.gradient_norm, state.norm_range) ? 1 : 0;
  state.learning_rate = LearningRateAt(rule, state.marks, state.trained_samples);
  if (state.skipped == 0) {
    const double clip = rule.clip > 0 ? fmin(1.0, rule.clip / (state.gradient_norm + 1e-6)) : 1.0;
    state.gradient_multiplier = static_cast<float>(clip / scale);
    state.trained_samples += static_cast<double>(state.step_samples);
    ++state.updates;
  }
  AdjustLossScale(rule, overflow, state);
}

}  // namespace mplan
