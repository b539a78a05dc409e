// A bash script, parsed.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compiler/import/report.h"

namespace mplan::importer {

struct Command;
struct Part;

using Word = std::vector<Part>;

struct Part {
  enum class Kind : uint8_t { kText, kParameter, kCommand, kArithmetic };

  Kind kind = Kind::kText;
  Place place;
  bool is_quoted = false;
  std::string text;  // Or the parameter's name.

  // As in ${#name[index]}, ${name[@]} and ${name/operand/operand}.
  char prefix = 0;
  char all = 0;
  std::shared_ptr<const Word> index;
  std::string operation;
  std::vector<Word> operands;  // Or the arithmetic expression.

  std::shared_ptr<const Command> command;

  bool IsBare(std::string_view spelling) const {
    return kind == Kind::kText && !is_quoted && text == spelling;
  }
};

struct Assignment {
  struct Element {
    std::shared_ptr<const Word> index;
    Word value;
  };

  std::string name;
  bool appends = false;
  bool is_list = false;
  std::vector<Element> elements;  // One, unless it is a list.
};

struct Command {
  enum class Kind : uint8_t {
    kSimple,       // assignments, words
    kDeclaration,  // words, assignments: export, local and the like
    kSequence,     // children
    kAndOr,        // children; `name` holds the & or | before each but the first
    kPipeline,     // children
    kNot,          // child
    kSubshell,     // child
    kIf,           // children: condition, then, and perhaps else
    kWhile,        // children: condition, body, and perhaps the step of `for ((...))`
    kFor,          // name, words, child
    kCase,         // word; children, whose words are their patterns
    kFunction,     // name, child
    kTest,         // words of [[ ]]
    kArithmetic,   // word
  };

  Kind kind = Kind::kSequence;
  Place place;
  std::string name;
  std::vector<Word> words;
  std::vector<Assignment> assignments;
  std::vector<Command> children;
  std::shared_ptr<Word> input;  // A here-document or here-string.
  std::vector<Word> outputs;    // The files that its redirections write.
  std::shared_ptr<Word> input_file;
  bool redirects_output = false;
  std::optional<size_t> output_file;  // Which of `outputs` takes the standard output.
  bool appends_output = false;
};

// Of the variable name that the text starts with, or 0.
size_t NameSize(std::string_view text);
inline bool IsName(std::string_view text) { return !text.empty() && NameSize(text) == text.size(); }

// Whether `word` is among the names, which are separated by spaces.
bool IsAmong(std::string_view word, std::string_view names);

// Counts one level of nesting while it lives, and refuses a depth that would exhaust the stack.
class Nesting {
 public:
  Nesting(int& depth, const Report& report, Place place);
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

}  // namespace mplan::importer
