#include "runtime/comm/fake_links.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "support/units.h"

namespace mplan {
namespace {

constexpr int64_t kPaceBytes = 32 * kMiB;
// A damaged plan must not hold the GPU for good.
constexpr double kLongestSeconds = 60;

double Bounded(double seconds) { return seconds > 0 ? std::min(seconds, kLongestSeconds) : 0; }

void Copy(std::byte* to, const std::byte* from, int64_t bytes, Stream stream) {
  if (to == from) return;
  if (stream != nullptr) return CopyOnGpu(to, from, bytes, stream);
  std::memmove(to, from, bytes);
}

}  // namespace

// Each copy doubles what is filled.
Kernel FillKernel(const Fills& fills) {
  return {.launch = [fills](Stream stream) {
    for (const auto& [to, bytes, from, period] : fills) {
      int64_t filled = std::min(period, bytes);
      Copy(to, from, filled, stream);
      for (; filled < bytes; filled *= 2) Copy(to + filled, to, std::min(filled, bytes - filled), stream);
    }
  }};
}

Kernel FakeLinks::OnSms(const Fills& fills, double seconds, int sms) const {
  seconds = Bounded(seconds);
  if (device_.MainStream() == nullptr) {
    return {.launch = [fill = FillKernel(fills), seconds](Stream stream) {
      fill.launch(stream);
      std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    }};
  }
  return {.launch = [fills = fills.empty() ? Fills(1) : fills, seconds, sms](Stream stream) {
    for (const Fill& fill : fills)
      FillAndHoldSms(fill, seconds / static_cast<double>(fills.size()), sms, stream);
  }};
}

// In a graph, as a run has it.
double FakeLinks::SecondsOf(const Kernel& kernel) const {
  constexpr int kRepeats = 8;
  const auto repeat =
      device_.Sequence(std::vector(kRepeats, StreamedKernel{.kernel = kernel}), /*as_graph=*/true);
  const std::unique_ptr<Fence> start = device_.MakeFence();
  const std::unique_ptr<Fence> end = device_.MakeFence();
  repeat();
  start->Record();
  repeat();
  end->Record();
  device_.Synchronize();
  return end->SecondsSince(*start) / kRepeats;
}

Kernel FakeLinks::OnCopyEngine(double seconds) {
  if (device_.MainStream() == nullptr) return OnSms({}, seconds, 0);
  if (pace_.to == nullptr) {
    pace_ = {device_.AllocateHost(kPaceBytes), kMiB, device_.Allocate(kPaceBytes), kPaceBytes};
    const double of_short = SecondsOf(FillKernel({pace_}));
    pace_.bytes = kPaceBytes;
    seconds_per_byte_ = (SecondsOf(FillKernel({pace_})) - of_short) / (kPaceBytes - kMiB);
    start_seconds_ = of_short - seconds_per_byte_ * kMiB;
  }
  Fills copies;
  const auto bytes = static_cast<int64_t>(Bounded(seconds - start_seconds_) / seconds_per_byte_);
  for (int64_t left = RoundUp(bytes, kBufferAlignment); left > 0; left -= kPaceBytes)
    copies.emplace_back(pace_).bytes = std::min(left, kPaceBytes);
  return FillKernel(copies);
}

}  // namespace mplan
