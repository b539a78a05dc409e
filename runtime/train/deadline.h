#pragma once

#include <optional>

#include "schema/plan.pb.h"

namespace mplan {

double UnixTime();

// Tells when a run must stop, to have saved before its job ends. It assumes no speed of the disks: a run that
// has never timed a save makes one early.
class Deadline {
 public:
  // The end is the Unix time in MRUN_END_TIME or SLURM_JOB_END_TIME, if either is set.
  explicit Deadline(const pb::Plan& plan);

  // How long a run that starts to train `now` may go without a save, until it has timed one. 0: no limit.
  double SecondsToFirstSave(double now) const;

  void NoteStep(double seconds) { step_seconds_ = seconds; }
  void NoteSaveBegun(double now) { save_begun_ = now; }
  // How long the latest save took. Ignores 0, which stands for no save yet.
  void NoteSave(double seconds);
  // A save that is still being written shows the least that one takes.
  void NoteWriting(double now);

  bool has_timed_save() const { return has_timed_save_; }
  bool IsNear(double now) const;

 private:
  std::optional<double> end_;
  double margin_seconds_;
  double step_seconds_ = 0;
  double save_seconds_ = 0;
  double save_begun_ = 0;
  bool has_timed_save_ = false;
};

}  // namespace mplan
