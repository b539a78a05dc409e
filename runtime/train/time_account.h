#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <string>

namespace mplan {

// What a job's time has gone to, since its ranks first started. Rank 0's account lasts through restarts, in
// the progress file of runtime/launch/faults.h.
class TimeAccount {
 public:
  enum class Use : uint8_t { kTraining, kEvaluation, kStartUp, kSaving, kRepeatedSteps, kRestarts };

  // On rank 0. Takes over what the ranks before a restart have left.
  void Open();

  // Each says what the time goes to from now on.
  void Enter(Use use);
  void EnterStep(int64_t step) { Enter(step <= furthest_ ? Use::kRepeatedSteps : Use::kTraining); }

  // The newest checkpoint's step, and the last step that has ended.
  void NoteProgress(int64_t saved, int64_t reached);

  std::string Describe();

 private:
  using Clock = std::chrono::steady_clock;

  double& SecondsOf(Use use) { return seconds_.at(static_cast<size_t>(use)); }

  std::array<double, 6> seconds_{};  // By use.
  Use use_ = Use::kStartUp;
  Clock::time_point entered_at_ = Clock::now();
  int64_t furthest_ = 0;  // The last step that earlier ranks of this job ended.
  std::fstream file_;
};

}  // namespace mplan
