#pragma once

#include <chrono>
#include <cstdint>

#include "runtime/train/resources.h"

namespace mplan {

// Tells all ranks at the same step that it is time for a timed save. Only rank 0's
// clock counts. The ranks meet to hear it every minute or so, and more often as the time runs out.
class SaveTimer {
 public:
  // `first_seconds`, if above 0, is a shorter wait that holds until a save has been timed. Rank 0's counts.
  SaveTimer(const Resources& run, int64_t step, double first_seconds);

  // All ranks ask after they have enqueued each step. No save is due while the last is being written.
  bool IsDue(int64_t step, bool is_writing);
  void NoteSave() { saved_at_ = Clock::now(); }
  // `stall_seconds` is 0 if it was an earlier job's.
  void NoteTimedSave(double stall_seconds);

 private:
  using Clock = std::chrono::steady_clock;

  int64_t StepsToNextLook(bool is_writing);

  const Resources& run_;
  bool has_announced_ = false;
  double wait_seconds_;
  const bool ever_meets_;
  Clock::time_point saved_at_ = Clock::now();
  Clock::time_point looked_at_ = saved_at_;
  int64_t stride_ = 1;
  int64_t next_look_;
};

}  // namespace mplan
