#pragma once

#include <optional>

#include "schema/plan.pb.h"

namespace mplan {

// Tells when a run must stop, to have saved before its job ends.
class Deadline {
 public:
  // The end is the Unix time in MRUN_END_TIME or SLURM_JOB_END_TIME, if either is set.
  explicit Deadline(const pb::Plan& plan);

  void NoteStep(double seconds) { step_seconds_ = seconds; }
  // Ignores 0, which stands for no save yet.
  void NoteSave(double seconds);

  bool IsNear() const;

 private:
  std::optional<double> end_;
  double margin_seconds_;
  double step_seconds_ = 0;
  double save_seconds_;
};

}  // namespace mplan
