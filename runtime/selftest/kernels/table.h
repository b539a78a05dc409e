// The cases that the self-test runs on every card.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/kernels/families.h"
#include "runtime/selftest/kernels/compare.h"

namespace mplan {

struct KernelCheck {
  enum class Needs : uint8_t { kNothing, kFp8, kHopper, kHopperOrLater };

  std::string_view name;
  std::vector<pb::DType> types;  // It is built and judged once in each.
  std::function<void(Case&)> build;
  std::function<std::string(Device&, const Case&)> judge = [](Device& gpu, const Case& c) {
    return Faults(gpu, c);
  };
  Needs needs = Needs::kNothing;
};

// Whether the current GPU and this build have what it needs.
bool CanRun(const KernelCheck& check);

using Checks = std::vector<KernelCheck>;

// All families' rows.
Checks KernelChecks();

// The cases.cc of the family `name` defines NameChecks.
#define MPLAN_DECLARE_CHECKS(Name) Checks Name##Checks();
MPLAN_FOR_EACH_FAMILY(MPLAN_DECLARE_CHECKS)
#undef MPLAN_DECLARE_CHECKS

// ---- What the rows share ----

inline const std::vector<pb::DType> kAllTypes = {pb::F32, pb::BF16, pb::F16};
inline const std::vector<pb::DType> kHalves = {pb::BF16, pb::F16};

// Several blocks, and a ragged end in each direction.
inline constexpr Shape kRows{72, 904};
inline constexpr Options kEverything{.addend = true, .bias = true, .dropout = 0.1F, .layer_norm = true};

inline auto Expecting(const Expectation& expected) {
  return [expected](Device& gpu, const Case& c) { return Faults(gpu, c, expected); };
}

}  // namespace mplan
