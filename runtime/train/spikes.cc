#include "runtime/train/spikes.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace mplan {
namespace {

constexpr size_t kRecentSteps = 100;
constexpr size_t kFewestSteps = 10;
// Of the median absolute deviation, which earlier spikes do not widen. It is six standard deviations.
constexpr double kDeviations = 9;
constexpr double kLeastRise = 0.05;

double Median(std::vector<double>& values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

std::optional<double> SpikeFinder::UsualBelow(double loss) const {
  if (losses_.size() < kFewestSteps) return std::nullopt;
  std::vector<double> values(losses_.begin(), losses_.end());
  const double usual = Median(values);
  for (double& value : values) value = std::abs(value - usual);
  if (loss <= usual + std::max(kDeviations * Median(values), kLeastRise * usual)) return std::nullopt;
  return usual;
}

std::optional<Spike> SpikeFinder::Add(const StepRecord& record, const Samples& samples) {
  const std::optional<double> usual = UsualBelow(record.loss);
  if (std::isfinite(record.loss)) losses_.push_back(record.loss);
  if (losses_.size() > kRecentSteps) losses_.pop_front();
  const bool was_high = std::exchange(is_high_, usual.has_value());
  if ((!usual || was_high) && (!record.skipped || record.overflowed())) return std::nullopt;

  Spike spike{.usual_loss = usual, .first_sample = record.consumed_samples - record.batch};
  for (int64_t sample = spike.first_sample; sample < record.consumed_samples; ++sample) {
    const SampleOrigin origin = samples.OriginOf(sample % samples.size());
    if (origin.dataset.empty()) break;
    Spike::Share& share = spike.datasets[origin.dataset];
    ++share.samples;
    share.documents.insert(origin.documents.begin(), origin.documents.end());
  }
  return spike;
}

}  // namespace mplan
