#pragma once

#include <cstdint>
#include <vector>

#include "runtime/checkpoint/position.h"
#include "runtime/kernels/step_state.h"
#include "schema/plan.pb.h"

namespace mplan {

// A run's steps: those that led to a position, and those that a plan has left from there. Where earlier jobs
// had other batches or sequence lengths, each of the config's lengths still holds in its own unit. A phase's
// plan counts its lengths from that phase's start.
class BatchSchedule {
 public:
  BatchSchedule(const pb::Plan& plan, const Position& start, const PhaseRecord& phase = {});

  // Of a step after the start. Steps count from 1.
  int64_t BatchAt(int64_t step) const;
  int64_t last_step() const { return origin_.steps + last_step_; }
  int64_t final_samples() const { return origin_.samples + final_samples_; }
  std::vector<Stretch> StretchesThrough(int64_t step) const;

  // The device follows the rate's schedule by adding each batch to a count. This is that count at the start,
  // with the marks that make it the config's schedule.
  struct Rate {
    double trained_samples = 0;
    RateMarks marks;
  };
  const Rate& rate() const { return rate_; }

 private:
  void LayOut(const pb::Plan& plan, const Position& start);
  void AddSteps(int64_t steps, int64_t batch);
  void AddRemainder(const Position& start);
  Rate FindRate(const pb::LearningRate& rate, const Position& start) const;
  double FinalDecayStart(const pb::Duration& decay, double end, pb::Duration::Unit axis) const;
  double Convert(double count, pb::Duration::Unit from, pb::Duration::Unit to) const;
  double AsSamples(double count, pb::Duration::Unit unit) const;

  const pb::Training* training_;
  Stretch origin_;  // All that the earlier phases consumed. The counts below start after it.
  std::vector<Stretch> earlier_;
  std::vector<Stretch> stretches_;
  int64_t lead_ = 0;  // Of the plan's steps over the run's, in a ramp-up.
  int64_t last_step_ = 0;
  int64_t final_samples_ = 0;
  Rate rate_;
};

}  // namespace mplan
