// Scoring stored weights, without training.
#pragma once

#include <filesystem>

#include "runtime/data/datasets.h"
#include "runtime/train/resources.h"

namespace mplan {

// All ranks call it, and share the work. An empty history opens only what evaluations read.
Datasets OpenDatasetsTogether(const Resources& run, const History& history);

// The place of the phase whose plan suits those weights: the one that wrote them, or else the first with
// their model's keys, such as RoPE's.
size_t PhaseForWeights(const pb::Plan& run, const std::filesystem::path& weights);

// Reports their validation loss, or their test loss if the plan has no validation.
void EvaluateWeights(const Resources& run, const std::filesystem::path& weights);

}  // namespace mplan
