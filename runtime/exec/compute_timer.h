#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <utility>

#include "runtime/device/device.h"

namespace mplan {

// How many ranks run this one's program, itself included.
int LikeRanks(const Rank& rank);

// Times, by the device's stamps, stretches of ops that wait for nobody and whose work does not depend on
// the data. So ranks of one program take equally long for them, unless one's device is slow.
class ComputeTimer {
 public:
  ComputeTimer(const Rank& rank, Device& device);

  // Adds stamps to a run of kernels, of which `ops` gives each one's op.
  void Watch(std::span<StreamedKernel> kernels, std::span<const pb::Op* const> ops);

  // Around a step's work.
  void BeginStep() const;
  void EndStep(int64_t step) const;
  // Once that step has ended. After every few, it gives the geometric mean of each stretch's shortest recent
  // time: whatever disturbs a stretch only lengthens it.
  std::optional<int64_t> Nanoseconds(int64_t step);

 private:
  // What a long step stamps later is dropped, on all ranks alike.
  static constexpr uint32_t kCapacity = 4096;
  struct Log {
    uint32_t count = 0;
    std::array<Stamp, kCapacity> stamps;
  };

  bool IsSteady(const pb::Op& op) const;
  void Enclose(Kernel& first, Kernel& last, std::pair<const pb::Op*, const pb::Op*> ops);

  const Rank& rank_;
  Device& device_;
  uint32_t* zero_;
  Log* log_;                    // On the device.
  std::array<Log*, 3> copies_;  // On the host, for the steps in flight.
  std::map<std::pair<const pb::Op*, const pb::Op*>, uint64_t> labels_;  // By a stretch's first and last op.
  std::deque<std::map<uint64_t, int64_t>> shortest_;                    // By recent step, and by label.
  int steps_ = 0;
};

}  // namespace mplan
