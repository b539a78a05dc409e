// The rules between keys. Each check relies on the doubts that those above it have raised.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "compiler/config/review.h"

namespace mplan {

// Below this many elements, sizes in bytes stay far from overflowing.
inline constexpr double kMaxElements = 1e15;

// Values that other keys take their meaning from, so these run before idle keys are settled.
void CheckPrerequisites(Review& review);
void RequireExpertCount(Review& review);
void RequireLatentRank(Review& review);
void SettleArchitecture(Review& review);

void CheckModel(Review& review);
void CheckAttention(Review& review);
void CheckLayout(Review& review);
void CheckExperts(Review& review);
void CheckOptimizerInstances(Review& review);
void CheckBatches(Review& review);
void CheckFp8(Review& review);
void CheckRun(Review& review, bool shares_schedule);
void CheckCapture(Review& review);

// The keys that decide the run's length. After CheckBatches, run_length.h is safe if they are trusted.
KeyList LengthKeys();

// The keys that place the experts, beside those of LayoutKeys.
KeyList ExpertLayoutKeys(Review& review);

// How to get a cluster with a multiple of so many GPUs.
std::vector<std::string> OfferClusters(Review& review, int64_t gpus);

// "set `key` to 1, 2 or 4": the divisors of `whole` that work, or no hint if none does.
std::vector<std::string> OfferDivisors(const std::string& key, int64_t whole,
                                       const std::function<bool(int64_t)>& works = nullptr);

// "set `key` to 48 or 64": the multiples of `unit` on each side of `value` that work.
std::vector<std::string> OfferMultiples(const std::string& key, int64_t value, int64_t unit,
                                        const std::function<bool(int64_t)>& works = nullptr);

}  // namespace mplan
