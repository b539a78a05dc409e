#include "runtime/exec/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>

#include "schema/bounds.h"

namespace mplan {
namespace {

// A block's word holds its mark, its micro-batch and a count, since the device may come back to the
// same two between readings.
constexpr int kFieldBits = 26;
constexpr uint64_t kFieldMask = (uint64_t{1} << kFieldBits) - 1;

uint64_t Load(uint64_t& word) { return std::atomic_ref(word).load(); }

}  // namespace

void Progress::Enter(Place place) {
  const std::scoped_lock lock(mutex_);
  places_[kIdle] = std::move(place);
  ++moves_;
}

void Progress::Attach(Device& device) {
  constexpr size_t kWords = 1 + kMaxStreams;
  auto* const words = reinterpret_cast<uint64_t*>(device.AllocateHost(kWords * sizeof(uint64_t)));
  std::fill_n(words, kWords, kIdle);
  const std::scoped_lock lock(mutex_);
  device_ = &device;
  block_ = words;
  ops_ = words + 1;
}

void Progress::Detach() {
  const std::scoped_lock lock(mutex_);
  device_ = nullptr;
  block_ = ops_ = nullptr;
  places_.resize(1);
}

int Progress::Add(Place place) {
  const std::scoped_lock lock(mutex_);
  places_.push_back(std::move(place));
  return static_cast<int>(places_.size()) - 1;
}

void Progress::MarkBlock(int mark, int micro_batch) {
  std::unique_lock lock(mutex_);
  const uint64_t count = ++moves_;
  lock.unlock();
  const uint64_t from_one = static_cast<uint64_t>(micro_batch + 1) & kFieldMask;
  device_->Post(block_, (((count << kFieldBits) | from_one) << kFieldBits) | mark, device_->MainStream());
}

void Progress::MarkOp(int mark, int index, Stream stream) const { device_->Post(ops_ + index, mark, stream); }

// The host may be a whole step ahead of the device, so the stamp holds the moves of both.
Progress::Reading Progress::Read() const {
  const std::scoped_lock lock(mutex_);
  const uint64_t word = block_ != nullptr ? Load(*block_) : kIdle;
  const Place& block = places_.at(word & kFieldMask);
  Reading reading{.place = block, .stamp = word + moves_ * places_.size()};
  if ((word & kFieldMask) == kIdle) return reading;

  std::vector<std::string_view> ops;
  for (int index = 0; index < kMaxStreams; ++index) {
    const uint64_t mark = Load(ops_[index]);
    reading.stamp = reading.stamp * 31 + mark;
    if (mark == kIdle) continue;
    ops.push_back(places_.at(mark).activity);
    reading.place.awaits_others |= places_.at(mark).awaits_others;
  }
  if (ops.empty()) {
    reading.place.activity = (block.awaits_others ? "waiting in " : "computing ") + block.activity;
  } else {
    reading.place.activity = fmt::format("{}, in {}", fmt::join(ops, " and "), block.activity);
  }
  if (const uint64_t from_one = (word >> kFieldBits) & kFieldMask; from_one > 0)
    reading.place.activity += fmt::format(", micro-batch {}", from_one - 1);
  return reading;
}

}  // namespace mplan
