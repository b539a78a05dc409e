#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "schema/plan.pb.h"

namespace mplan {

// Raised whenever an older reader would misread a plan.
inline constexpr uint32_t kPlanFormatVersion = 1;

struct StoredPlan {
  pb::Plan plan;
  uint64_t hash = 0;
};

uint64_t Hash(std::string_view bytes, uint64_t seed = 0);

// The same plan always gives the same bytes.
std::string EncodePlan(const pb::Plan& plan);

// Checks the version, the hash and every index. Errors name `source`.
StoredPlan DecodePlan(std::string_view bytes, std::string_view source);

// Whether the file starts as a plan does, whatever state the rest is in.
bool LooksLikePlan(const std::filesystem::path& path);

StoredPlan LoadPlan(const std::filesystem::path& path);

// Replaces the file in one step, so a queued job never reads half a plan.
void SavePlan(const pb::Plan& plan, const std::filesystem::path& path);
void SaveFile(std::string_view bytes, const std::filesystem::path& path);

// For a file that is saved only after long work. The error calls it "the `what`".
void RequireWritableFolder(std::string_view what, const std::filesystem::path& path);

}  // namespace mplan
