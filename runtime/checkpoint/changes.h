// What differs between a plan and the weights that it is to start from.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/weight_source.h"
#include "schema/plan.pb.h"

namespace mplan {

Shapes ShapesOf(const pb::Plan& plan);
nlohmann::json ConfigOf(const pb::Plan& plan);

// A line for each key that has at least that effect and differs from a stored config's, such as
// "train.steps: 1000 -> 2000". A key that a side lacks counts as its default.
std::vector<std::string> DescribeChanges(const nlohmann::json& stored, const pb::Plan& plan,
                                         pb::ConfigKey::Effect least = pb::ConfigKey::NONE);

// Whether a parameter belongs to a module of multi-token prediction, on which the logits do not depend.
inline bool IsOfPrediction(const std::string& parameter) { return parameter.starts_with("mtp."); }

enum class Start : uint8_t { kResume, kBranch, kFineTune, kNextPhase };

// Throws, with the differences, unless the weights at `path` are the plan's model's. Any start but a resume
// may also change the keys that are ADAPTABLE, which are returned as lines. A fine-tune may add or drop
// modules of multi-token prediction.
std::vector<std::string> RequireSameModel(const pb::Plan& plan, const WeightSource& source,
                                          const std::filesystem::path& path, Start start);

// Throws unless the checkpoint, which is of the plan's model, has for each parameter the state that the
// plan's optimizer names, and no other.
void RequireSameState(const pb::Plan& plan, const Manifest& manifest, const std::filesystem::path& path);

}  // namespace mplan
