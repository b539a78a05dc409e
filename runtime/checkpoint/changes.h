// What differs between a plan and the weights that it is to start from.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "runtime/checkpoint/weight_source.h"
#include "schema/plan.pb.h"

namespace mplan {

Shapes ShapesOf(const pb::Plan& plan);
nlohmann::json ConfigOf(const pb::Plan& plan);

// A line for each key that differs, such as "train.steps: 1000 -> 2000", but not for one that is only
// newer than a side's release.
std::vector<std::string> DescribeChanges(const nlohmann::json& before, const nlohmann::json& after);

enum class Start : uint8_t { kResume, kFineTune };

// Throws, with the differences, unless the weights at `path` are the plan's model's. Fine-tuning may
// also change how positions are rotated and the norms' epsilon, which are returned as lines.
std::vector<std::string> RequireSameModel(const pb::Plan& plan, const WeightSource& source,
                                          const std::filesystem::path& path, Start start);

}  // namespace mplan
