#include "runtime/launch/stragglers.h"

#include <algorithm>
#include <cmath>
#include <string>

namespace mplan {
namespace {

constexpr double kLeastSlowdown = 1.1;
// A busy machine slows any rank for a moment.
constexpr Seconds kLeastSpell(1.5);
constexpr int64_t kStepsToNameAgain = 1000;

constexpr double kMillionths = 1e6;  // Messages hold counts.

}  // namespace

ControlMessage ComputeTime::AsMessage() const {
  return {.kind = ControlMessage::Kind::kComputeTime,
          .fields = {std::to_string(step), std::to_string(program), std::to_string(ranks),
                     std::to_string(nanoseconds)}};
}

ComputeTime ComputeTime::From(const ControlMessage& message) {
  return {message.Number(0), message.Number(1), message.Number(2), message.Number(3)};
}

ControlMessage AsMessage(const Straggler& straggler) {
  return {.kind = ControlMessage::Kind::kStraggler,
          .fields = {std::to_string(straggler.rank), straggler.node, straggler.gpu,
                     std::to_string(std::llround(straggler.slowdown * kMillionths))}};
}

Straggler StragglerIn(const ControlMessage& message) {
  return {.rank = static_cast<int>(message.Number(0, INT32_MAX)),
          .node = message[1],
          .gpu = message[2],
          .slowdown = static_cast<double>(message.Number(3)) / kMillionths};
}

std::vector<Straggler> StragglerFinder::Add(const Straggler& rank, const ComputeTime& time, Seconds now) {
  const std::pair key(time.step, time.program);
  times_[key].emplace_back(rank, time.nanoseconds);
  if (std::ssize(times_[key]) < time.ranks) return {};
  auto times = std::move(times_.extract(key).mapped());
  std::ranges::sort(times, {}, &std::pair<Straggler, int64_t>::second);
  // The median of all but the slowest, so that of two ranks one is compared with the other.
  const size_t others = std::max<size_t>(times.size() - 1, 1);
  const int64_t lower = times[(others - 1) / 2].second;
  const int64_t upper = times[others / 2].second;
  const double usual = std::max(static_cast<double>(lower + upper) / 2, 1.0);
  std::vector<Straggler> named;
  for (auto& [each, nanoseconds] : times) {
    each.slowdown = static_cast<double>(nanoseconds) / usual;
    Past& past = pasts_[each.rank];
    if (each.slowdown < kLeastSlowdown) {
      past.slow_since.reset();
      continue;
    }
    past.slow_since = past.slow_since.value_or(now);
    if (now - *past.slow_since < kLeastSpell ||
        (past.named_at && time.step < *past.named_at + kStepsToNameAgain))
      continue;
    past.named_at = time.step;
    named.push_back(each);
  }
  return named;
}

}  // namespace mplan
