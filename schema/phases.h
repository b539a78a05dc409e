// A run's phases. Each has a whole plan of its own, and the first one's holds the others.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "schema/plan.pb.h"

namespace mplan {

// A plan without phases is its own only one.
std::vector<const pb::Plan*> PhasesOf(const pb::Plan& run);
std::vector<pb::Plan*> PhasesOf(pb::Plan* run);

// The path of every dataset that a phase trains or evaluates on, once.
std::vector<std::string> DatasetPaths(const pb::Plan& run);

// The place of the phase with that name, or that number from 1. Throws, with the choices, if there is none.
size_t FindPhase(const pb::Plan& run, std::string_view name);

// That phase's plan, as one without phases. An empty name serves only a run that has none; `needed_by` is
// named in the error.
pb::Plan OnePhase(const pb::Plan& run, std::string_view name, std::string_view needed_by);

inline bool HasLaterPhase(const pb::Plan& plan) {
  return int64_t{plan.phase().index()} + 1 < plan.phase().names_size();
}

// The state reaches the next phase as a checkpoint, also in a run that keeps none.
inline bool WritesCheckpoints(const pb::Plan& plan) {
  return !plan.checkpointing().dir().empty() || HasLaterPhase(plan);
}

// "phase 2 of 3 (long-context)"
std::string DescribePhase(const pb::Phase& phase);

// Throws unless the phases are numbered in order, and can run in one job.
void CheckPhases(const pb::Plan& run);

pb::Stretch StretchOf(double steps, double samples, double tokens);

// A point on a schedule that several phases share, in the samples of this phase.
double PlaceOnSchedule(const pb::Plan& plan, const pb::Stretch& trained);

// The plan's rate, with the marks of that schedule. `steps` are the run's, up to this phase's end.
pb::LearningRate SharedRate(const pb::Plan& plan, std::vector<pb::Stretch> steps);

}  // namespace mplan
