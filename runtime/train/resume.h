// Where a run starts: at its folder's newest whole checkpoint, or else at that of `checkpoint.branch_from`,
// or else with the weights of `checkpoint.init_from`, or else with random ones.
#pragma once

#include <exception>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "runtime/train/continuation.h"
#include "runtime/train/resources.h"

namespace mplan {

// For rank 0, before anything slow. It takes the folder, if the plan has one, and finds what is
// wrong with the start without reading the weights.
std::unique_ptr<FolderLock> PrepareStart(const pb::Plan& plan, const std::string& host,
                                         const std::string& job);

// A damaged checkpoint has been set aside, and the one before it belongs to an earlier phase than the plan's.
struct EarlierPhase : std::exception {};

// All ranks call it, after the set-up block. `handed_over` is the phase before's checkpoint, in a run that
// has no folder. All throw EarlierPhase together.
Beginning LoadBeginning(const Resources& run, const std::filesystem::path& handed_over);

// What a user means by a path to weights: a Hugging Face folder, a checkpoint, or the newest of a run.
std::filesystem::path FindWeights(const std::filesystem::path& path);
std::unique_ptr<WeightSource> OpenWeights(const std::filesystem::path& path);

// All ranks call it, after the set-up block. Returns the tokenizer that the weights and the data go with.
std::optional<TokenizerRecord> LoadWeights(const Resources& run, WeightSource& source,
                                           const std::filesystem::path& path);

}  // namespace mplan
