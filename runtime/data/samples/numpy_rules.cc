#include "runtime/data/samples/numpy_rules.h"

#include <numeric>

namespace mplan {
namespace {

// Long arrays are halved, and short ones added in eight lanes. Another order rounds differently.
double PairwiseSum(std::span<const double> values) {
  constexpr size_t kLanes = 8;
  constexpr size_t kBlock = 128;
  if (values.size() > kBlock) {
    const size_t half = values.size() / 2 / kLanes * kLanes;
    return PairwiseSum(values.first(half)) + PairwiseSum(values.subspan(half));
  }
  const size_t whole = values.size() / kLanes * kLanes;
  std::array<double, kLanes> lane{};
  for (size_t i = 0; i < whole; ++i) lane[i % kLanes] += values[i];
  const double sum =
      ((lane[0] + lane[1]) + (lane[2] + lane[3])) + ((lane[4] + lane[5]) + (lane[6] + lane[7]));
  const std::span<const double> rest = values.subspan(whole);
  return std::accumulate(rest.begin(), rest.end(), sum);
}

}  // namespace

std::vector<double> Normalize(std::span<const double> values) {
  const double sum = PairwiseSum(values);
  std::vector<double> shares(values.begin(), values.end());
  for (double& share : shares) share /= sum;
  return shares;
}

}  // namespace mplan
