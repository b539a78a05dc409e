// The cases that the self-test runs on every card.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/selftest/kernels/compare.h"

namespace mplan {

struct KernelCheck {
  enum class Needs : uint8_t { kNothing, kFp8, kHopper };

  std::string_view name;
  std::vector<pb::DType> types;  // It is built and judged once in each.
  std::function<void(Case&)> build;
  std::function<std::string(Device&, const Case&)> judge = [](Device& gpu, const Case& c) {
    return Faults(gpu, c);
  };
  Needs needs = Needs::kNothing;
};

std::vector<KernelCheck> KernelChecks();

}  // namespace mplan
