#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "compiler/config/text.h"
#include "compiler/import/shell/parser.h"

namespace mplan::importer {
namespace {

using Kind = Command::Kind;

template <typename... Children>
Command Parent(Kind kind, Place place, Children... children) {
  Command command{.kind = kind, .place = place};
  (command.children.push_back(std::move(children)), ...);
  return command;
}

Command OnlyChildOr(Command command) {
  return command.children.size() == 1 ? std::move(command.children[0]) : std::move(command);
}

}  // namespace

void Parser::SkipBlanks() {
  while (Take(" ") || Take("\t") || Take("\\\n")) {
  }
  if (Rest() == "\\") ++at_;
  if (Peek() == '#') at_ = std::min(text_.find('\n', at_), text_.size());
}

void Parser::SkipLines() {
  for (SkipBlanks(); Take("\n"); SkipBlanks()) ReadHereDocuments();
}

std::string_view Parser::PeekKeyword() {
  SkipBlanks();
  return Rest().substr(0, Rest().find_first_of(kWordEnds));
}

bool Parser::TakeKeyword(std::string_view keyword) { return PeekKeyword() == keyword && Take(keyword); }

void Parser::Expect(std::string_view keyword, std::string_view opening, Place place) {
  SkipLines();
  if (AtEnd()) Unclosed(opening, place);
  if (!(keyword == ")" ? Take(keyword) : TakeKeyword(keyword))) Unexpected(fmt::format("`{}`", keyword));
}

std::optional<Command> Parser::NextLine() {
  SkipLines();
  if (AtEnd()) return std::nullopt;
  Command line = Sequence(/*stops_at_newline=*/true);
  if (!AtEnd() && !Take("\n")) Unexpected();
  ReadHereDocuments();
  return line;
}

bool Parser::AtEndOfSequence() {
  return IsAmong(PeekKeyword(), "then elif else fi do done esac }") || AtEnd() || Peek() == ')' ||
         Peek() == ';' || Peek() == '\n';
}

Command Parser::Sequence(bool stops_at_newline) {
  SkipLines();
  Command sequence{.place = Here()};
  while (!AtEndOfSequence()) {
    sequence.children.push_back(AndOr());
    if (Take("&")) {
      sequence.children.back() = Parent(Kind::kSubshell, Here(), std::move(sequence.children.back()));
    } else if (Rest().starts_with(";;") || Rest().starts_with(";&") || (!Take(";") && Peek() != '\n')) {
      break;
    }
    if (!stops_at_newline) SkipLines();
  }
  return sequence;
}

Command Parser::AndOr() {
  Command chain{.kind = Kind::kAndOr, .place = Here()};
  chain.children.push_back(Pipeline());
  while (Take("&&") || Take("||")) {
    chain.name += text_[at_ - 1];
    SkipLines();
    chain.children.push_back(Pipeline());
  }
  return OnlyChildOr(std::move(chain));
}

Command Parser::Pipeline() {
  const Nesting nesting(depth_, report_, Here());
  Command pipeline{.kind = Kind::kPipeline, .place = Here()};
  if (TakeKeyword("!")) return Parent(Kind::kNot, pipeline.place, Pipeline());
  TakeKeyword("time");
  pipeline.children.push_back(OneCommand());
  while (!Rest().starts_with("||") && (Take("|&") || Take("|"))) {
    SkipLines();
    pipeline.children.push_back(OneCommand());
  }
  return OnlyChildOr(std::move(pipeline));
}

Command Parser::OneCommand() {
  const Nesting nesting(depth_, report_, Here());
  std::optional<Command> compound = Compound();
  if (!compound) return Simple();
  while (TakeRedirection(*compound)) {
  }
  return std::move(*compound);
}

std::optional<Command> Parser::Compound() {
  SkipBlanks();
  const Place place = Here();
  if (AtArithmetic() && Take("((")) {
    Command command{.kind = Kind::kArithmetic, .place = place, .words = {Balanced('(', ')')}};
    if (!Take("))")) Unclosed("((", place);
    return command;
  }
  if (Take("(")) {
    Command command = Parent(Kind::kSubshell, place, Sequence());
    Expect(")", "(", place);
    return command;
  }
  if (TakeKeyword("{")) {
    Command command = Sequence();
    Expect("}", "{", place);
    return command;
  }
  if (const bool is_until = TakeKeyword("until"); is_until || TakeKeyword("while")) {
    Command condition = is_until ? Parent(Kind::kNot, place, Sequence()) : Sequence();
    return Parent(Kind::kWhile, place, std::move(condition), LoopBody(place));
  }
  if (TakeKeyword("if")) return If(place);
  if (TakeKeyword("for")) return For(place);
  if (TakeKeyword("case")) return Case(place);
  if (TakeKeyword("[[")) return Test(place);
  if (TakeKeyword("function")) return Function(NeedWord().front().text, place);
  return std::nullopt;
}

Command Parser::If(Place place) {
  const Nesting nesting(depth_, report_, place);
  Command command = Parent(Kind::kIf, place, Sequence());
  Expect("then", "if", place);
  command.children.push_back(Sequence());
  if (const Place next = Here(); TakeKeyword("elif")) {
    command.children.push_back(If(next));
    return command;
  }
  if (TakeKeyword("else")) command.children.push_back(Sequence());
  Expect("fi", "if", place);
  return command;
}

Command Parser::LoopBody(Place place) {
  SkipBlanks();
  Take(";");
  Expect("do", "do", place);
  Command body = Sequence();
  Expect("done", "do", place);
  return body;
}

Command Parser::For(Place place) {
  SkipBlanks();
  if (Take("((")) {
    const auto clause = [&](std::string_view end) {
      SkipBlanks();
      Word expression = Balanced('(', ')', ";");
      if (!Take(end)) Unexpected(fmt::format("`{}`", end));
      if (expression.empty()) expression = {{.place = place, .text = "1"}};
      return Command{.kind = Kind::kArithmetic, .place = place, .words = {expression}};
    };
    Command start = clause(";");
    Command condition = clause(";");
    Command step = clause("))");
    return Parent(Kind::kSequence, place, std::move(start),
                  Parent(Kind::kWhile, place, std::move(condition), LoopBody(place), std::move(step)));
  }
  Command loop{.kind = Kind::kFor, .place = place, .name = NeedWord().front().text};
  SkipLines();
  if (TakeKeyword("in")) {
    for (SkipBlanks(); !AtEnd() && Peek() != ';' && Peek() != '\n'; SkipBlanks())
      loop.words.push_back(NeedWord());
  } else {
    loop.words = {
        {{.kind = Part::Kind::kParameter, .place = place, .is_quoted = true, .text = "@", .all = '@'}}};
  }
  loop.children.push_back(LoopBody(place));
  return loop;
}

Command Parser::Case(Place place) {
  Command command{.kind = Kind::kCase, .place = place, .words = {NeedWord()}};
  Expect("in", "case", place);
  for (SkipLines(); !TakeKeyword("esac"); SkipLines()) {
    if (AtEnd()) Unclosed("case", place);
    Command arm{.place = Here()};
    Take("(");
    do {
      arm.words.push_back(NeedWord());
      SkipBlanks();
    } while (Take("|"));
    Expect(")", "case", place);
    arm.children.push_back(Sequence());
    if (Rest().starts_with(";&") || Rest().starts_with(";;&"))
      report_.Refuse(Here(), "shell-syntax", "the importer cannot follow a `case` that falls through");
    Take(";;");
    command.children.push_back(std::move(arm));
  }
  return command;
}

Command Parser::Test(Place place) {
  Command test{.kind = Kind::kTest, .place = place};
  for (SkipLines(); !TakeKeyword("]]"); SkipLines()) {
    if (AtEnd()) Unclosed("[[", place);
    const bool is_regex = !test.words.empty() && test.words.back().front().IsBare("=~");
    if (is_regex) {
      test.words.push_back(Balanced('(', ')', " \t\n"));
      if (test.words.back().empty()) Unexpected();
    } else if (Rest().starts_with("&&") || Rest().starts_with("||")) {
      AddText(test.words.emplace_back(), 2, /*is_quoted=*/false);
    } else if (std::string_view("()<>").find(Peek()) != std::string_view::npos) {
      AddText(test.words.emplace_back(), 1, /*is_quoted=*/false);
    } else {
      test.words.push_back(NeedWord());
    }
  }
  return test;
}

Command Parser::Function(std::string name, Place place) {
  SkipBlanks();
  if (Take("(")) Expect(")", "(", place);
  SkipLines();
  Command function = Parent(Kind::kFunction, place, OneCommand());
  function.name = std::move(name);
  return function;
}

Command Parser::Simple() {
  Command command{.kind = Kind::kSimple, .place = Here()};
  const size_t start = at_;
  while (true) {
    if (TakeRedirection(command)) continue;
    if (AtEnd() || std::string_view("\n;&|)").find(Peek()) != std::string_view::npos) break;
    if (Peek() == '(' && command.words.size() == 1) return Function(command.words[0][0].text, command.place);
    if (command.words.empty() || command.kind == Kind::kDeclaration) {
      if (std::optional<Assignment> assignment = TakeAssignment()) {
        command.assignments.push_back(std::move(*assignment));
        continue;
      }
    }
    if (command.words.empty() && IsAmong(PeekKeyword(), "export local declare typeset readonly"))
      command.kind = Kind::kDeclaration;
    command.words.push_back(NeedWord());
  }
  if (at_ == start) Unexpected("a command");
  return command;
}

std::optional<Assignment> Parser::TakeAssignment() {
  const size_t size = NameSize(Rest());
  // Decided by looking ahead, because parsing twice would take exponential time on nested words.
  const auto equals_follow = [this](size_t from) {
    if (Peek(from) == '[') from = std::min(Rest().find_first_of("]\n", from), Rest().size());
    while (Peek(from) == ']' || Peek(from) == '}' || Peek(from) == '"') ++from;
    return Peek(from) == '=' || (Peek(from) == '+' && Peek(from + 1) == '=');
  };
  const auto take_index = [this]() -> std::shared_ptr<const Word> {
    if (!Take("[")) return nullptr;
    auto index = std::make_shared<Word>(Balanced('[', ']'));
    if (!Take("]")) Unexpected("`]`");
    return index;
  };
  if (size == 0 || Peek(size) == '"' || !equals_follow(size)) return std::nullopt;
  const Place place = Here();
  Assignment assignment{.name = std::string(Rest().substr(0, size))};
  at_ += size;
  const std::shared_ptr<const Word> index = take_index();
  assignment.appends = Take("+");
  if (!Take("=")) Unexpected("`=`");
  assignment.is_list = Take("(");
  if (!assignment.is_list) {
    assignment.elements.push_back({.index = index});
    AddParts(assignment.elements[0].value, kWordEnds, /*is_quoted=*/false);
    return assignment;
  }
  for (SkipLines(); !Take(")"); SkipLines()) {
    if (AtEnd()) Unclosed("(", place);
    Assignment::Element& element = assignment.elements.emplace_back();
    if (Peek() == '[' && equals_follow(0)) {
      element.index = take_index();
      Take("=");
      AddParts(element.value, kWordEnds, /*is_quoted=*/false);
    } else {
      element.value = NeedWord();
    }
  }
  return assignment;
}

bool Parser::TakeRedirection(Command& command) {
  SkipBlanks();
  const size_t start = at_;
  while (IsDigit(Peek())) ++at_;
  const bool is_standard_output = at_ == start || text_.substr(start, at_ - start) == "1";
  if (Take("<<<")) {
    command.input = std::make_shared<Word>(NeedWord());
    command.input->push_back({.place = Here(), .is_quoted = true, .text = "\n"});
    return true;
  }
  if (Take("<<")) {
    HereDocument document{.strips_tabs = Take("-"), .body = std::make_shared<Word>()};
    for (const Part& part : NeedWord()) {
      document.delimiter += part.text;
      document.expands &= !part.is_quoted;
    }
    command.input = document.body;
    pending_.push_back(std::move(document));
    return true;
  }
  for (const std::string_view symbol : {"&>>", "&>", ">>", ">&", ">|", "<&", "<>", ">", "<"}) {
    if ((symbol.size() == 1 && Peek(1) == '(') || !Take(symbol)) continue;
    command.redirects_output |= is_standard_output && symbol[0] != '<';
    Word target = NeedWord();
    const bool is_descriptor =
        symbol == ">&" && target[0].text.find_first_not_of("0123456789-") == std::string::npos;
    if (symbol == "<") command.input_file = std::make_shared<Word>(target);
    if (symbol[0] == '<' || is_descriptor) return true;
    if (is_standard_output) {
      command.output_file = command.outputs.size();
      command.appends_output = symbol.ends_with(">>");
    }
    command.outputs.push_back(std::move(target));
    return true;
  }
  at_ = start;
  return false;
}

void Parser::ReadHereDocuments() {
  for (const HereDocument& document : std::exchange(pending_, {})) {
    const Place place = document.strips_tabs ? Here().Roughly() : Here();
    std::string body;
    while (!AtEnd()) {
      while (document.strips_tabs && Take("\t")) {
      }
      const std::string_view line = Rest().substr(0, Rest().find('\n'));
      at_ = std::min(at_ + line.size() + 1, text_.size());
      if (line == document.delimiter) break;
      body.append(line) += '\n';
    }
    Parser inner(report_, body, place, depth_);
    if (document.expands) {
      inner.AddParts(*document.body, "", /*is_quoted=*/true);
    } else {
      inner.AddText(*document.body, body.size(), /*is_quoted=*/true);
    }
  }
}

}  // namespace mplan::importer
