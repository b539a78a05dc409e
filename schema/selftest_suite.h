// What `mplan selftest` stores for `mrun --selftest`: the parts of a self-test, in their order.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace mplan {

// The `checkpoint.dir` of a suite's plans is this variable, which mrun sets to a new folder.
inline constexpr const char* kSelftestSaves = "MRUN_SELFTEST_SAVES";

struct SelftestPart {
  enum class Kind : uint8_t { kKernels, kCollectives, kLayout, kResume, kSpeed, kCalibration };

  Kind kind = Kind::kLayout;
  std::string name;
  std::string skipped;  // Why the allocation cannot run it, or empty.
  // Plans are files beside the suite. A resume has one that saves its first step, and one that goes on.
  std::vector<std::string> plans;
  std::string reference;  // The same model on one rank.
  double tolerance = 0;
  double predicted_seconds = 0;  // Of a step.
};

struct SelftestSuite {
  std::string parent;  // Of the folder for checkpoints, as a config writes it. Empty: the working folder.
  std::vector<SelftestPart> parts;
};

std::string EncodeSuite(const SelftestSuite& suite);
SelftestSuite LoadSuite(const std::filesystem::path& path);

}  // namespace mplan
