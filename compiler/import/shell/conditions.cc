// test, [ ] and [[ ]].
#include <algorithm>
#include <charconv>

#include "compiler/config/text.h"
#include "compiler/import/files.h"
#include "compiler/import/shell/shell.h"

namespace mplan::importer {
namespace {

std::optional<int64_t> Integer(std::string_view text) {
  text = Trim(text);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

bool Compare(const std::string& operation, std::optional<int64_t> a, std::optional<int64_t> b) {
  if (!a || !b) return false;
  return IsAmong(operation, *a < *b ? "-lt -le -ne" : *a > *b ? "-gt -ge -ne" : "-eq -le -ge");
}

}  // namespace

Truth Both(const Truth& a, const Truth& b) {
  if (a.is_known()) return a.value ? b : a;
  if (b.is_known()) return b.value ? a : b;
  const std::string cause = (a.cause + b.cause).substr(0, 64);
  if (a.is_guessed() && b.is_guessed()) return {a.value && b.value, Truth::Certainty::kGuessed, cause};
  if (a.is_guessed() && !a.value) return a;
  return b.is_guessed() && !b.value ? b : Truth::Open(cause);
}

// `verdict` judges the texts without their unknowns.
Truth Shell::Judge(const std::string& texts, const std::function<bool()>& verdict) {
  if (!HasUnknown(texts)) return {verdict()};
  std::string cause;
  for (const Unknown* unknown : unknowns_.In(texts)) cause += unknowns_.Make(*unknown);
  return Guess(texts) ? Truth{verdict(), Truth::Certainty::kGuessed, cause} : Truth::Open(cause);
}

Truth Shell::MatchOf(const std::string& pattern, const std::string& text) {
  if (pattern == "*") return {};
  if (pattern.empty() && !WithoutUnknowns(text).empty()) return {false};
  const auto matches = [&](bool ignores_case) {
    return Match(WithoutUnknowns(pattern), WithoutUnknowns(text), ignores_case);
  };
  if (!state_.ignores_case.is_known() && matches(true) != matches(false)) return state_.ignores_case;
  return Judge(pattern + text, [&] { return matches(state_.ignores_case.value); });
}

class Shell::Test {
 public:
  Test(Shell& shell, const Fields& words, const Fields& patterns)
      : shell_(shell), words_(words), patterns_(patterns) {}

  // A malformed test fails, as in bash.
  Truth Evaluate() {
    if (!is_extended() && words_.size() == 3 && IsAmong(words_[1], "-a -o"))
      return (words_[1] == "-a" ? Both : Either)(Unary('n', words_[0]), Unary('n', words_[2]));
    const Truth truth = Any();
    return at_ == words_.size() ? truth : shell_.Judge(Join(words_, ""), [] { return false; });
  }

 private:
  bool is_extended() const { return !patterns_.empty(); }

  bool Take(std::string_view word) {
    if (at_ == words_.size() || words_[at_] != word) return false;
    ++at_;
    return true;
  }

  Truth Any() {
    Truth truth = All();
    while (Take(is_extended() ? "||" : "-o")) truth = Either(truth, All());
    return truth;
  }

  Truth All() {
    Truth truth = One();
    while (Take(is_extended() ? "&&" : "-a")) truth = Both(truth, One());
    return truth;
  }

  Truth One() {
    const Nesting nesting(shell_.depth_, shell_.report_, shell_.place_);
    const size_t left = words_.size() - at_;
    if (left == 0) return {false};
    if (left >= 3 && IsAmong(words_[at_ + 1], "= == != =~ < > -eq -ne -lt -le -gt -ge -nt -ot -ef")) {
      at_ += 3;
      return Binary(words_[at_ - 3], words_[at_ - 2], words_[at_ - 1]);
    }
    if (left >= 2 && Take("!")) return !One();
    if (left >= 2 && Take("(")) {
      const Truth truth = Any();
      return Take(")") ? truth : Truth{false};
    }
    const std::string& word = words_[at_++];
    if (left >= 2 && word.size() == 2 && word[0] == '-' && IsLetter(word[1]))
      return Unary(word[1], words_[at_++]);
    return Unary('n', word);
  }

  Truth Unary(char operation, const std::string& operand) {
    if (operation == 'z') return !Unary('n', operand);
    if (operation == 'n') {
      const auto is_set = [this](const Unknown* unknown) {
        return unknown->kind == Unknown::Kind::kProvided || shell_.required_.contains(unknown->name);
      };
      if (!WithoutUnknowns(operand).empty() || std::ranges::any_of(shell_.unknowns_.In(operand), is_set))
        return {};
      return shell_.Judge(operand, [] { return false; });
    }
    if (operation == 'v' && IsName(operand)) {
      const std::optional<std::string> value = shell_.Read(operand, 0, shell_.place_);
      return value && IsOneUnknown(*value) ? Unary('n', *value) : Truth{value.has_value()};
    }
    if (operand.empty()) return {false};
    if (HasUnknown(operand) && shell_.Guess(operand) == "")
      return shell_.Judge(operand, [] { return false; });
    // A file that is here is taken to be on the cluster, but one that is not may be there all the same.
    auto file = FindFile(shell_.unknowns_.Show(shell_.Absolute(operand)), shell_.session_.request);
    if (shell_.IsWritten(operand)) file.reset();
    shell_.Spend(200);
    if (file && (operation == 'e' || operation == 'r')) return {};
    if (file && (operation == 'f' || operation == 'd')) return {is_directory(*file) == (operation == 'd')};
    return Truth::Open(shell_.Output("the outcome of the file test"));
  }

  Truth Binary(const std::string& a, const std::string& operation, const std::string& b) {
    if (IsAmong(operation, "= == !=")) {
      const Truth equal = is_extended()
                              ? shell_.MatchOf(patterns_[at_ - 1], a)
                              : shell_.Judge(a + b, [&] { return WithoutUnknowns(a) == WithoutUnknowns(b); });
      return operation == "!=" ? !equal : equal;
    }
    if (operation == "<" || operation == ">") {
      return shell_.Judge(a + b, [&] {
        return operation == "<" ? WithoutUnknowns(a) < WithoutUnknowns(b)
                                : WithoutUnknowns(a) > WithoutUnknowns(b);
      });
    }
    if (operation == "=~" && b.find_first_of("^$.[]()|*+?{}\\") == std::string::npos)
      return shell_.MatchOf("*" + b + "*", a);
    if (IsAmong(operation, "=~ -nt -ot -ef"))
      return Truth::Open(shell_.Output("the outcome of `" + operation + "`"));
    const std::string x = is_extended() && !HasUnknown(a) ? shell_.Calculate(a) : a;
    const std::string y = is_extended() && !HasUnknown(b) ? shell_.Calculate(b) : b;
    const auto number = [this](const std::string& text) {
      return is_extended() && IsOneUnknown(text) ? 0 : Integer(WithoutUnknowns(text));
    };
    return shell_.Judge(x + y, [&] { return Compare(operation, number(x), number(y)); });
  }

  Shell& shell_;
  const Fields& words_;
  const Fields& patterns_;  // For [[ ]], each word as a pattern.
  size_t at_ = 0;
};

Truth Shell::RunTest(const Fields& words, const Fields& patterns) {
  return Test(*this, words, patterns).Evaluate();
}

// An unset variable without quotes leaves no word, so `[ -n $UNSET ]` holds and `[ $UNSET != a ]` fails.
void Shell::RunPlainTest(const Command& command) {
  Fields words;
  std::string vanished;
  for (const Word& word : command.words) {
    const bool is_quoted = std::ranges::any_of(word, &Part::is_quoted);
    for (std::string& field : Expand({word})) {
      if (!is_quoted && HasUnknown(field) && Guess(field) == "") {
        vanished += field;
      } else {
        words.push_back(std::move(field));
      }
    }
  }
  if (state_.flow != Flow::kOnward) return;
  RunBuiltin(words, std::nullopt);
  Truth& truth = state_.status;
  if (!vanished.empty() && truth.certainty != Truth::Certainty::kUnknown)
    truth = Judge(vanished + truth.cause, [&truth] { return truth.value; });
}

}  // namespace mplan::importer
