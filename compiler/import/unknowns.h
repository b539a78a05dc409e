// Values that only a real run could know. Each stands in a text as a marker of bytes that UTF-8 lacks,
// so it survives joining, word splitting and `eval` like any other characters.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compiler/import/report.h"

namespace mplan::importer {

struct Unknown {
  enum class Kind : uint8_t {
    kUnset,      // A variable that nothing sets. The user's shell might.
    kArgument,   // An argument that the user did not give.
    kProvided,   // A variable that is set when the job runs.
    kOutput,     // Of a command or a file pattern.
    kDerived,    // Computed from `cause`.
    kCondition,  // Differs between the branches of a condition on `cause`.
  };

  Kind kind{};
  std::string name;  // The variable, or a description of the output.
  Place place;
  std::string cause;
  std::string holder;        // The first variable that was given this value.
  bool starts_list = false;  // The X in X="$X more", which is more likely empty than a path.
  bool may_be_list = false;  // An unread file may have set it, and it is expanded into any number of words.

  bool IsVariable() const { return kind == Kind::kUnset || kind == Kind::kProvided; }
};

bool HasUnknown(std::string_view text);
bool IsOneUnknown(std::string_view text);

// Of the marker that the text starts with, or 0.
size_t MarkerSize(std::string_view text);

std::string WithoutUnknowns(std::string_view text);

class Unknowns {
 public:
  explicit Unknowns(Report& report) : report_(report) {}

  // The same description gives the same marker.
  std::string Make(Unknown unknown);
  std::string Derive(std::string_view cause, Place place);

  // Each one once.
  std::vector<const Unknown*> In(std::string_view text) const;
  void NoteHolder(std::string_view text, const std::string& variable);

  // With ${NAME} for a variable, and $(...) for any other unknown.
  std::string Show(std::string_view text) const;

  // As a path in a config, where variables are expanded when the run starts.
  std::optional<std::string> AsPath(std::string_view text) const;

  void WarnOfEmpty(const Unknown& variable);

  // Says that `subject` depends on the text's unknowns, where they come from and how to supply them.
  Diagnostic Explain(Place place, const std::string& subject, std::string_view text) const;

 private:
  void Trace(std::string_view text, int depth, Diagnostic& diagnostic) const;

  Report& report_;
  std::deque<Unknown> unknowns_;
  std::map<std::string, std::string> markers_;
};

}  // namespace mplan::importer
