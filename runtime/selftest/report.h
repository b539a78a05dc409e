// What the self-test prints at its end.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace mplan {

struct PartResult {
  enum class Verdict : uint8_t { kPass, kFail, kSkip };

  Verdict verdict = Verdict::kPass;
  std::string name;
  std::string detail;  // It may have several lines.
};

struct SelftestReport {
  // Keeps the lines on the network, and the warnings, of what a start printed.
  void Quote(const std::string& part, const std::string& log, bool with_network);
  bool Passes() const;
  std::string Text() const;

  std::string versions;
  std::string job;
  std::string machines;
  std::string network;
  std::vector<std::string> warnings;
  std::vector<PartResult> parts;
  std::vector<std::string> secrets;  // Texts that are never shown.
};

// "pass  tensor ..."
std::string Line(const PartResult& part);

// The errors in what a start printed.
std::string ErrorsIn(const std::string& log);

}  // namespace mplan
