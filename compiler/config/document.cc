#include "compiler/config/document.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "compiler/config/limits.h"
#include "compiler/config/secret_lines.h"
#include "compiler/config/syntax.h"
#include "compiler/config/text.h"
#include "compiler/config/toml_library.h"

namespace mplan {
namespace {

// Each mended line costs a parse of the whole file.
constexpr size_t kMaxParses = 1000;
constexpr size_t kMaxParsedBytes = size_t{32} << 20;
// Every key and fault keeps a copy of its line to show.
constexpr size_t kLongestShownLine = size_t{64} << 10;

bool RefuseExcess(const std::string& name, std::string_view text, Diagnostics& diagnostics) {
  const std::optional<Excess> excess = FindExcess(text);
  if (excess) {
    diagnostics.push_back({.location = {.file = name, .line = excess->line, .column = 1},
                           .code = "too-large",
                           .message = excess->message});
  }
  return excess.has_value();
}

Position StartOf(const toml::source_region& region) {
  return {static_cast<int>(region.begin.line), static_cast<int>(region.begin.column)};
}

// A bare time is kept as text, because 04:00:00 is a natural way to write a time limit.
std::pair<Node::Kind, std::string> Scalar(const toml::node& node) {
  if (const auto* flag = node.as_boolean()) return {Node::Kind::kBool, flag->get() ? "true" : "false"};
  if (const auto* integer = node.as_integer()) return {Node::Kind::kInteger, std::to_string(integer->get())};
  if (const auto* number = node.as_floating_point())
    return {Node::Kind::kFloat, fmt::format("{}", number->get())};
  if (const auto* text = node.as_string()) return {Node::Kind::kString, text->get()};
  if (const auto* time = node.as_time()) {
    const toml::time& clock = time->get();
    return {Node::Kind::kString, fmt::format("{:02}:{:02}:{:02}", clock.hour, clock.minute, clock.second)};
  }
  const toml::date day = node.is_date() ? node.as_date()->get() : node.as_date_time()->get().date;
  return {Node::Kind::kString, fmt::format("{:04}-{:02}-{:02}", day.year, day.month, day.day)};
}

Node ToNode(const toml::node& source, const std::set<int>& faulty_lines) {
  Node node{.position = StartOf(source.source())};
  if (const toml::table* table = source.as_table()) {
    for (const auto& [key, value] : *table) {
      Node& child = node.children.emplace_back(ToNode(value, faulty_lines));
      child.key = key.str();
      child.key_position = StartOf(key.source());
    }
    std::ranges::sort(node.children, {}, &Node::key_position);
  } else if (const toml::array* array = source.as_array()) {
    node.kind = Node::Kind::kList;
    for (const toml::node& element : *array) node.children.push_back(ToNode(element, faulty_lines));
  } else if (faulty_lines.contains(node.position.line)) {
    node.kind = Node::Kind::kFaulty;
  } else {
    std::tie(node.kind, node.text) = Scalar(source);
  }
  return node;
}

void MoveTo(Position position, Node& node) {
  node.key_position = node.position = position;
  for (Node& child : node.children) MoveTo(position, child);
}

// toml++ stops at the first error. So the line at fault is mended or set aside, and the file is
// parsed again.
class Parser {
 public:
  Parser(const std::string& name, std::string_view text, Diagnostics& diagnostics)
      : diagnostics_(diagnostics) {
    document_.name = name;
    for (const std::string_view line : Split(text, "\n")) lines_.emplace_back(line);
    document_.lines = WithoutSecretLines(lines_);
  }

  std::optional<Document> Run() {
    for (size_t parses = 1;; ++parses) {
      std::string text;
      for (const std::string& line : lines_) text.append(line) += '\n';
      // Mending quotes changes what counts as text.
      if (parses > 1 && RefuseExcess(document_.name, text, diagnostics_)) return std::nullopt;
      const toml::parse_result result = toml::parse(text);
      if (result) {
        document_.root = ToNode(result.table(), faulty_lines_);
        return std::move(document_);
      }
      Position position = StartOf(result.error().source());
      position.line = std::clamp(position.line, 1, static_cast<int>(lines_.size()));
      if (faulty_lines_.contains(position.line)) return std::nullopt;

      // If mending does not help, the error to show is the one in the line as it was written.
      const auto [first, is_new] = errors_.try_emplace(position.line, position, result.error().description());
      const bool may_parse_again = parses < kMaxParses && parses * text.size() < kMaxParsedBytes;
      if (is_new && may_parse_again && Mend(position.line)) continue;
      const bool can_go_on = Report(first->second.first, first->second.second);
      if (!can_go_on || !may_parse_again) return std::nullopt;
    }
  }

 private:
  bool Mend(int number) {
    std::string& line = lines_[number - 1];
    const std::string before = std::exchange(line, MendLine(line));
    return line != before;
  }

  // Returns whether the line could be set aside.
  bool Report(Position position, const std::string& description) {
    std::string& line = lines_[position.line - 1];
    const std::optional<Assignment> assignment = SplitAssignment(line);
    const bool repeated = description.find("cannot redefine") != std::string::npos;
    diagnostics_.push_back(repeated ? Repetition(position.line) : SyntaxError(position, description));
    if (!assignment || !IsSelfContained(assignment->value)) return false;
    line = repeated ? "" : line.substr(0, line.find('=')) + "= 0";
    faulty_lines_.insert(position.line);
    return true;
  }

  Diagnostic SyntaxError(Position position, const std::string& description) const {
    const std::string& line = document_.lines[position.line - 1];
    // The advice, and the parser's own words, would quote a line that is not to be shown.
    const bool is_secret = line.empty() && !lines_[position.line - 1].empty();
    const SyntaxAdvice advice =
        is_secret
            ? SyntaxAdvice{"this line is not TOML, and is not shown because it may hold a secret",
                           {"a list has commas between its items, quotes around text, and a closing `]`",
                            R"(variables go under `[job]`, as in environment = ["NAME=value"])"}}
            : AdviseOnLine(line, description);
    if (advice.column > 0) position.column = advice.column;
    return {.location = document_.At(position),
            .code = "syntax",
            .message = advice.message,
            .hints = advice.hints};
  }

  Diagnostic Repetition(int number) const {
    const auto start = [this](int at) {
      return Position{at, static_cast<int>(lines_[at - 1].find_first_not_of(" \t")) + 1};
    };
    const std::string subject = SubjectOf(lines_[number - 1]);
    Diagnostic diagnostic{.location = document_.At(start(number)),
                          .code = "duplicate-key",
                          .message = fmt::format("`{}` is defined twice", subject),
                          .hints = {subject.starts_with('[') ? "move these keys under the first header"
                                                             : "remove one of the two"}};
    for (int earlier = number - 1; earlier > 0 && diagnostic.notes.empty(); --earlier) {
      if (SubjectOf(lines_[earlier - 1]) != subject) continue;
      diagnostic.notes.push_back("it is first defined at " + FormatPlace(document_.At(start(earlier))));
    }
    return diagnostic;
  }

  Document document_;
  std::vector<std::string> lines_;  // As mended.
  std::map<int, std::pair<Position, std::string>> errors_;
  std::set<int> faulty_lines_;
  Diagnostics& diagnostics_;
};

}  // namespace

Location Document::At(Position position) const {
  const std::string& line = lines.at(position.line - 1);
  return {name, numbered ? position.line : 0, position.column, line.size() > kLongestShownLine ? "" : line};
}

std::optional<Document> ParseDocument(const std::string& name, std::string_view text,
                                      Diagnostics& diagnostics) {
  if (RefuseExcess(name, text, diagnostics)) return std::nullopt;
  return Parser(name, text, diagnostics).Run();
}

std::optional<Node> ParseValue(std::string_view text, Position position) {
  const std::string line = "value = " + std::string(text);
  for (const std::string& attempt : {line, MendLine(line)}) {
    if (FindExcess(attempt)) break;
    const toml::parse_result result = toml::parse(attempt);
    if (!result || result.table().size() != 1) continue;
    Node node = ToNode(*result.table().get("value"), {});
    MoveTo(position, node);
    return node;
  }
  return std::nullopt;
}

}  // namespace mplan
