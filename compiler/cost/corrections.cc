#include "compiler/cost/corrections.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "compiler/config/text.h"

namespace mplan {
namespace {

// A distance of 1 is a factor of e in time, or of e squared in one size.
constexpr double kSizeWeight = 0.5;
// Added to the squared distance. Within it, samples count about alike, which evens out their noise.
constexpr double kBlur = 0.02;
// The distance for each word that only one of two flavours has.
constexpr double kOtherWord = 2;

double Square(double value) { return value * value; }

std::vector<std::string> WordsOf(const std::string& flavour) {
  return flavour == "plain" ? std::vector<std::string>() : Words(flavour, "+");
}

double Distance(const std::vector<std::string>& one, const std::vector<std::string>& other) {
  const auto shared = std::ranges::count_if(
      one, [&other](const std::string& word) { return std::ranges::find(other, word) != other.end(); });
  return kOtherWord * static_cast<double>(std::ssize(one) + std::ssize(other) - 2 * shared);
}

}  // namespace

KernelCorrections::Place KernelCorrections::PlaceOf(const KernelShape& shape, double formula_seconds) {
  const auto along = [](double size) { return kSizeWeight * std::log(std::max(size, 1.0)); };
  return {std::log(formula_seconds), along(shape.groups), along(shape.rows), along(shape.cols),
          along(shape.depth)};
}

void KernelCorrections::Add(const KernelTime& time, double formula_seconds) {
  const Sample sample{.place = PlaceOf(time.shape, formula_seconds),
                      .flavour = WordsOf(time.flavour),
                      .log_ratio = std::log(time.seconds / formula_seconds)};
  by_op_[{time.shape.op, time.shape.type}].push_back(sample);
  if (time.shape.depth == 0) by_op_[{"", time.shape.type}].push_back(sample);
}

double KernelCorrections::Ratio(const KernelShape& shape, const std::string& flavour,
                                double formula_seconds) const {
  auto found = by_op_.find({shape.op, shape.type});
  if (found == by_op_.end() && shape.depth == 0) found = by_op_.find({"", shape.type});
  if (found == by_op_.end()) return 1;
  const Place place = PlaceOf(shape, formula_seconds);
  const std::vector<std::string> words = WordsOf(flavour);
  double weights = 0;
  double sum = 0;
  for (const Sample& sample : found->second) {
    double squared = kBlur + Square(Distance(words, sample.flavour));
    for (size_t i = 0; i < place.size(); ++i) squared += Square(place[i] - sample.place[i]);
    // Steep enough that the many far samples do not outweigh the few near ones.
    const double weight = 1 / (squared * squared * squared);
    weights += weight;
    sum += weight * sample.log_ratio;
  }
  return std::exp(sum / weights);
}

void LinkCorrections::Add(const CollectiveTime& time, double formula_seconds) {
  auto curve = std::ranges::find_if(curves_, [&time](const Curve& each) {
    return each.kind == time.kind && each.members == time.members && each.nodes == time.nodes;
  });
  if (curve == curves_.end())
    curve = curves_.insert(curve, Curve{.kind = time.kind, .members = time.members, .nodes = time.nodes});
  const double log_ratio = std::log(time.seconds / formula_seconds);
  curve->log_ratios[std::log(time.bytes)] = log_ratio;
  double& least = least_log_ratios_[time.kind];
  least = std::min(least, log_ratio);
}

bool LinkCorrections::Covers(bool crosses_nodes) const {
  return std::ranges::any_of(
      curves_, [crosses_nodes](const Curve& curve) { return (curve.nodes > 1) == crosses_nodes; });
}

double LinkCorrections::Ratio(std::string_view kind, int members, int nodes, double bytes) const {
  const Curve* nearest = nullptr;
  double least = std::numeric_limits<double>::infinity();
  for (const Curve& curve : curves_) {
    if (curve.kind != kind || (curve.nodes > 1) != (nodes > 1)) continue;
    // The members on one node decide how many network cards it uses, which matters more than the nodes.
    const double more_nodes = std::log(static_cast<double>(nodes) / curve.nodes);
    const double more_neighbours = std::log(static_cast<double>(members) / curve.members) - more_nodes;
    const double squared = Square(more_neighbours) + Square(kSizeWeight * more_nodes);
    if (squared >= least) continue;
    least = squared;
    nearest = &curve;
  }
  if (nearest == nullptr) return 1;
  const double size = std::log(std::max(bytes, 1.0));
  const auto above = nearest->log_ratios.lower_bound(size);
  if (above == nearest->log_ratios.begin()) return std::exp(above->second);
  const auto below = std::prev(above);
  if (above == nearest->log_ratios.end()) return std::exp(below->second);
  return std::exp(
      std::lerp(below->second, above->second, (size - below->first) / (above->first - below->first)));
}

double LinkCorrections::LeastRatio(std::string_view kind) const {
  const auto found = least_log_ratios_.find(kind);
  return found != least_log_ratios_.end() ? std::exp(found->second) : 1;
}

}  // namespace mplan
