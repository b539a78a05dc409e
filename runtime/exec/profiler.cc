#include "runtime/exec/profiler.h"

#include <algorithm>
#include <span>

#include "schema/schedule.h"

namespace mplan {
namespace {

// Op i's stamps are labelled 2i and 2i + 1.
constexpr uint64_t kEdgeOfStep = ~uint64_t{0};
constexpr uint32_t kTrialStamps = 200;

uint32_t MostStamps(const Rank& rank) {
  uint32_t most = kTrialStamps;
  for (const int count : TrainingMicroBatchCounts(rank.plan())) {
    uint32_t stamps = 2;
    for (const Call& call : CallsFor(rank.program().training(), count))
      stamps += 2 * rank.program().blocks(call.block).ops_size();
    most = std::max(most, stamps);
  }
  return most;
}

double SecondsBetween(const Stamp& earlier, const Stamp& later) {
  return static_cast<double>(static_cast<int64_t>(later.nanoseconds - earlier.nanoseconds)) / 1e9;
}

}  // namespace

Profiler::Profiler(const Rank& rank, Device& device)
    : device_(device), zero_(new (device.AllocateHost(sizeof(uint32_t))) uint32_t{0}) {
  log_.capacity = MostStamps(rank);
  log_.count = reinterpret_cast<uint32_t*>(device.Allocate(sizeof(uint32_t)));
  log_.stamps = reinterpret_cast<Stamp*>(device.AllocateHost(log_.capacity * sizeof(Stamp)));
  stamp_seconds_ = MeasureStampSeconds();
}

// What two stamps measure around nothing.
double Profiler::MeasureStampSeconds() const {
  const StreamedKernel stamp{
      .kernel = {.launch = [this](Stream stream) { device_.Append(log_, 0, stream); }}};
  const auto trial = device_.Sequence(std::vector(kTrialStamps, stamp), /*as_graph=*/true);
  Restart();
  trial();
  const std::vector<Stamp> stamps = Download();
  std::vector<double> gaps;
  for (size_t i = 1; i < stamps.size(); ++i) gaps.push_back(SecondsBetween(stamps[i - 1], stamps[i]));
  std::ranges::sort(gaps);
  return gaps.at(gaps.size() / 2);
}

void Profiler::Watch(Op op, Kernel& kernel) {
  kernel.launch = [this, label = 2 * ops_.size(), launch = kernel.launch](Stream stream) {
    device_.Append(log_, label, stream);
    launch(stream);
    device_.Append(log_, label + 1, stream);
  };
  ops_.push_back(std::move(op));
}

void Profiler::Restart() const { device_.Copy(log_.count, zero_, sizeof(uint32_t)); }

void Profiler::BeginStep() const {
  Restart();
  device_.Append(log_, kEdgeOfStep, device_.MainStream());
}

void Profiler::EndStep() const { device_.Append(log_, kEdgeOfStep, device_.MainStream()); }

std::vector<Stamp> Profiler::Download() const {
  uint32_t count = 0;
  device_.Copy(&count, log_.count, sizeof count);
  device_.Synchronize();
  return {log_.stamps, log_.stamps + std::min(count, log_.capacity)};
}

Profiler::Step Profiler::LatestStep() const {
  const std::vector<Stamp> stamps = Download();
  Step step{.seconds = SecondsBetween(stamps.front(), stamps.back())};
  std::vector<Stamp> begun(ops_.size());
  for (const Stamp& stamp : stamps) {
    if (stamp.label == kEdgeOfStep) continue;
    Stamp& begin = begun.at(stamp.label / 2);
    if (stamp.label % 2 == 0) {
      begin = stamp;
      continue;
    }
    if (ops_[stamp.label / 2].stream == 0)
      step.stamp_seconds += stamp_seconds_ + std::min(stamp_seconds_, SecondsBetween(begin, stamp));
    step.spans.push_back({.op = &ops_[stamp.label / 2],
                          .start = SecondsBetween(stamps.front(), begin),
                          .seconds = std::max(SecondsBetween(begin, stamp) - stamp_seconds_, 0.0)});
  }
  return step;
}

}  // namespace mplan
