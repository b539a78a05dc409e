#include "compiler/import/unknowns.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

namespace mplan::importer {
namespace {

// A marker is this byte, then the unknown's number in three bytes of six bits.
constexpr char kLead = '\xFF';
constexpr size_t kMarkerSize = 4;
constexpr size_t kMostUnknowns = size_t{1} << 18;

constexpr size_t kMostCauses = 8;

std::string Marker(size_t number) {
  std::string marker(1, kLead);
  for (const int shift : {12, 6, 0}) marker += static_cast<char>(0x80 | ((number >> shift) & 0x3F));
  return marker;
}

size_t NumberOf(std::string_view marker) {
  return (marker[1] & 0x3F) << 12 | (marker[2] & 0x3F) << 6 | (marker[3] & 0x3F);
}

std::vector<size_t> NumbersIn(std::string_view text) {
  std::vector<size_t> numbers;
  std::set<size_t> seen;
  for (size_t at = text.find(kLead); at != std::string_view::npos; at = text.find(kLead, at + 1)) {
    if (MarkerSize(text.substr(at)) == 0) continue;
    const size_t number = NumberOf(text.substr(at));
    if (seen.insert(number).second) numbers.push_back(number);
  }
  return numbers;
}

void AddOnce(std::vector<std::string>& lines, const std::string& line) {
  if (std::ranges::find(lines, line) == lines.end()) lines.push_back(line);
}

}  // namespace

bool HasUnknown(std::string_view text) { return text.find(kLead) != std::string_view::npos; }
bool IsOneUnknown(std::string_view text) { return text.size() == kMarkerSize && text[0] == kLead; }
size_t MarkerSize(std::string_view text) {
  return IsOneUnknown(text.substr(0, kMarkerSize)) ? kMarkerSize : 0;
}

std::string WithoutUnknowns(std::string_view text) {
  std::string known;
  for (; !text.empty(); text.remove_prefix(std::max<size_t>(MarkerSize(text), 1))) {
    if (text[0] != kLead) known += text[0];
  }
  return known;
}

std::string Unknowns::Make(Unknown unknown) {
  std::vector<size_t> causes = NumbersIn(unknown.cause);
  causes.resize(std::min(causes.size(), kMostCauses));
  unknown.cause.clear();
  for (const size_t number : causes) unknown.cause += Marker(number);

  std::string identity = fmt::format("{} {} {} {}", static_cast<int>(unknown.kind), unknown.starts_list,
                                     unknown.may_be_list, unknown.name);
  if (!unknown.IsVariable() && unknown.kind != Unknown::Kind::kArgument)
    identity += fmt::format(" {} {} {}", unknown.place.file, unknown.place.offset, unknown.cause);
  if (const auto found = markers_.find(identity); found != markers_.end()) return found->second;
  if (unknowns_.size() == kMostUnknowns)
    report_.Refuse(unknown.place, "runaway-script", "the script has too many values that are not known");
  unknowns_.push_back(std::move(unknown));
  return markers_[identity] = Marker(unknowns_.size() - 1);
}

std::string Unknowns::Derive(std::string_view cause, Place place) {
  return Make({.kind = Unknown::Kind::kDerived, .place = place, .cause = std::string(cause)});
}

std::vector<const Unknown*> Unknowns::In(std::string_view text) const {
  std::vector<const Unknown*> found;
  for (const size_t number : NumbersIn(text)) found.push_back(&unknowns_.at(number));
  return found;
}

void Unknowns::NoteHolder(std::string_view text, const std::string& variable) {
  for (const size_t number : NumbersIn(text)) {
    if (unknowns_.at(number).holder.empty()) unknowns_[number].holder = variable;
  }
}

std::string Unknowns::Show(std::string_view text) const {
  std::string shown;
  for (; !text.empty(); text.remove_prefix(std::max<size_t>(MarkerSize(text), 1))) {
    if (MarkerSize(text) == 0) {
      shown += text[0];
      continue;
    }
    const Unknown& unknown = unknowns_.at(NumberOf(text));
    const bool has_name = unknown.IsVariable() || unknown.kind == Unknown::Kind::kArgument;
    shown += has_name ? "${" + unknown.name + "}" : "$(...)";
  }
  return shown;
}

std::optional<std::string> Unknowns::AsPath(std::string_view text) const {
  const auto is_expanded = [](const Unknown* unknown) {
    return unknown->IsVariable() && !unknown->starts_list;
  };
  if (!std::ranges::all_of(In(text), is_expanded)) return std::nullopt;
  std::string escaped;
  for (const char c : text) escaped.append(c == '$' ? 2 : 1, c);
  return Show(escaped);
}

void Unknowns::WarnOfEmpty(const Unknown& variable) {
  report_.Warn(
      variable.place, "unset-variable",
      fmt::format("`${}` is taken to be empty, as nothing that runs before this sets it", variable.name),
      {fmt::format("if the script inherits it, give it with `--env {}=VALUE`", variable.name)});
}

Diagnostic Unknowns::Explain(Place place, const std::string& subject, std::string_view text) const {
  Diagnostic diagnostic{.location = report_.Locate(place),
                        .code = "not-known",
                        .message = subject + " depends on what only a real run would know"};
  Trace(text, 0, diagnostic);
  return diagnostic;
}

void Unknowns::Trace(std::string_view text, int depth, Diagnostic& diagnostic) const {
  constexpr int kDeepest = 5;
  for (const Unknown* unknown : In(text)) {
    if (diagnostic.notes.size() >= kMostCauses) return;
    const std::string where = report_.Where(unknown->place);
    std::string variable = unknown->holder;
    switch (unknown->kind) {
      case Unknown::Kind::kUnset:
      case Unknown::Kind::kProvided:
        AddOnce(diagnostic.notes,
                fmt::format("`${}` at {} comes from the environment", unknown->name, where));
        variable = unknown->name;
        break;
      case Unknown::Kind::kArgument:
        AddOnce(diagnostic.notes, fmt::format("`${}` at {} was not given", unknown->name, where));
        AddOnce(diagnostic.hints, "give the script's arguments after its name");
        continue;
      case Unknown::Kind::kOutput:
        AddOnce(diagnostic.notes, fmt::format("{} at {} is not known", unknown->name, where));
        break;
      case Unknown::Kind::kCondition:
        AddOnce(diagnostic.notes, fmt::format("{} differs with the condition at {}", unknown->name, where));
        if (unknown->place.file == 0) {
          AddOnce(diagnostic.hints,
                  fmt::format("decide the condition with `--assume {0}=true` or `--assume {0}=false`",
                              report_.Locate(unknown->place).line));
        }
        [[fallthrough]];
      case Unknown::Kind::kDerived:
        if (depth < kDeepest) Trace(unknown->cause, depth + 1, diagnostic);
        if (!diagnostic.hints.empty()) continue;
        break;
    }
    if (!variable.empty())
      AddOnce(diagnostic.hints, fmt::format("supply it with `--env {}=VALUE`", variable));
  }
}

}  // namespace mplan::importer
