#include "runtime/selftest/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <sstream>

namespace mplan {
namespace {

using Verdict = PartResult::Verdict;

constexpr std::string_view kError = "mrun: error: ";
constexpr std::string_view kWarning = "mrun: warning: ";
// Hiding every "1" or "0" would leave no report.
constexpr size_t kShortestSecret = 3;

// Each is a line with that start, and the indented lines after it.
std::vector<std::string> Paragraphs(const std::string& log, std::string_view start) {
  std::vector<std::string> paragraphs;
  std::istringstream lines(log);
  bool is_open = false;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(start)) {
      paragraphs.push_back(line.substr(start.size()));
      is_open = true;
    } else if (is_open && line.starts_with(' ')) {
      paragraphs.back() += "\n" + line;
    } else {
      is_open = false;
    }
  }
  return paragraphs;
}

std::string Indented(const std::string& text, std::string_view indent) {
  std::string result;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) result += fmt::format("{}{}\n", indent, line);
  return result;
}

// The longest go first, since one may hold another.
std::string Without(std::vector<std::string> secrets, std::string text) {
  std::ranges::sort(secrets, std::greater(), &std::string::size);
  for (const std::string& secret : secrets) {
    if (secret.size() < kShortestSecret) break;
    for (size_t at = 0; (at = text.find(secret, at)) != std::string::npos; at += 3)
      text.replace(at, secret.size(), "***");
  }
  return text;
}

}  // namespace

std::string ErrorsIn(const std::string& log) {
  std::vector<std::string> errors = Paragraphs(log, kError);
  // LibTorch's stack traces stay in the log.
  std::erase_if(errors, [](const std::string& line) { return line.empty() || line.starts_with("frame #"); });
  return fmt::format("{}", fmt::join(errors, "\n"));
}

std::string Line(const PartResult& part) {
  constexpr std::array<std::string_view, 3> kWords = {"pass", "FAIL", "skip"};
  const std::string_view word = kWords.at(static_cast<size_t>(part.verdict));
  if (part.verdict == Verdict::kFail || part.detail.empty())
    return fmt::format("{}  {}\n{}", word, part.name, Indented(part.detail, "        "));
  return fmt::format("{}  {:<24} {}\n", word, part.name, part.detail);
}

void SelftestReport::Quote(const std::string& part, const std::string& log, bool with_network) {
  for (const std::string& lines : Paragraphs(with_network ? log : "", "network: "))
    network += fmt::format("in the {}: {}\n", part, lines);
  for (const std::string& warning : Paragraphs(log, kWarning)) {
    if (std::ranges::find(warnings, warning) == warnings.end()) warnings.push_back(warning);
  }
}

bool SelftestReport::Passes() const {
  return std::ranges::count(parts, Verdict::kFail, &PartResult::verdict) == 0;
}

std::string SelftestReport::Text() const {
  std::string text = "==== mplan selftest: paste from here ====\n" + versions + "\n";
  const auto add = [&](std::string_view title, const std::string& body) {
    if (!body.empty()) text += fmt::format("{}:\n{}", title, Indented(Without(secrets, body), "  "));
  };
  add("job", job);
  add("machines", machines);
  add("network", network);
  add("warnings", fmt::format("{}", fmt::join(warnings, "\n")));
  text += '\n';
  std::vector<std::string> failed;
  for (const PartResult& part : parts) {
    text += Line({.verdict = part.verdict, .name = part.name, .detail = Without(secrets, part.detail)});
    if (part.verdict == Verdict::kFail) failed.push_back(part.name);
  }
  if (!failed.empty()) return text + fmt::format("\nthe self-test FAILED in: {}\n", fmt::join(failed, ", "));
  return text + fmt::format("\nthe self-test passed: {} parts, and {} skipped{}\n",
                            std::ranges::count(parts, Verdict::kPass, &PartResult::verdict),
                            std::ranges::count(parts, Verdict::kSkip, &PartResult::verdict),
                            warnings.empty() ? "" : "; read the warnings above, which may name a slow link");
}

}  // namespace mplan
