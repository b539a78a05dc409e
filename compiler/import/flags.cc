#include "compiler/import/flags.h"

#include <fmt/core.h>

#include <algorithm>

#include "compiler/config/text.h"
#include "compiler/import/restatements.h"

namespace mplan::importer {
namespace {

bool IsNeutral(const Flag& flag, const GivenFlag& given) {
  return given.values.size() == 1 &&
         std::ranges::any_of(flag.neutral_values, [&given](const std::string& neutral) {
           const std::optional<double> number = ParseNumber(neutral);
           return number ? ParseNumber(given.values[0]) == number
                         : Folded(given.values[0]) == Folded(neutral);
         });
}

std::string DropHint(const std::string& name) {
  return fmt::format("`--drop {}` imports the run without it", FlagName(name));
}

// Capture only watches a run, so an unknown flag of DMI's is no error.
Diagnostic UnknownFlag(const Location& location, const std::string& name) {
  const bool is_for_capture = FlagName(name).starts_with("dmi-");
  Diagnostic fault{.severity = is_for_capture ? Severity::kWarning : Severity::kError,
                   .location = location,
                   .code = is_for_capture ? "left-out" : "unknown-flag",
                   .message = fmt::format("`{}` is not a flag that the importer knows, so it {}", name,
                                          is_for_capture ? "is left out; it concerns only what is captured"
                                                         : "might change what is trained")};
  std::vector<std::string> names;
  for (const Flag& flag : KnownFlags()) names.push_back("--" + flag.name);
  if (const auto nearest = Nearest(name, names))
    fault.hints.push_back(fmt::format("did you mean `{}`?", *nearest));
  if (!is_for_capture) fault.hints.push_back(DropHint(name));
  return fault;
}

}  // namespace

Flags::Flags(Session& session, const Launch& launch, const std::map<std::string, std::string>& environment)
    : session_(session), launch_(launch), last_place_(launch.place) {
  constexpr size_t kMostFlags = 5000;
  const std::vector<std::string>& words = launch.arguments;
  for (size_t at = 0, count = 0; at < words.size(); ++count) {
    if (count == kMostFlags)
      session.report.Refuse(launch.place, "runaway-script", "the launch has over 5,000 flags");
    if (words[at].starts_with("--")) {
      at = ReadFlag(at);
    } else {
      ReadStray(words[at++]);
    }
  }
  ReadCaptureVariables(environment);

  // DeepSpeed's dense models have one expert.
  const GivenFlag* experts = Find("num-experts");
  if (experts != nullptr && !Has("fmoefy") && ParseNumber(experts->values[0]).value_or(2) <= 1)
    given_.erase("num-experts");
  EraseRestatements(given_);
  const bool is_dense = !Has("num-experts");
  std::erase_if(given_, [is_dense](const auto& entry) {
    const Flag& flag = *FindFlag(entry.first);
    return (is_dense && flag.row->is_for_experts) || IsNeutral(flag, entry.second);
  });

  std::multimap<std::pair<int, int>, const GivenFlag*> in_order;
  for (const auto& [name, flag] : given_)
    in_order.emplace(std::pair(flag.place.file, flag.place.offset), &flag);
  for (const auto& [place, given] : in_order) {
    const Flag& flag = *FindFlag(given->name);
    if (flag.row->verdict != FlagRow::Verdict::kUnsupported) continue;
    if (!flag.neutral_values.empty() && HasUnknown(given->values[0])) {
      session.report.Add(session.unknowns.Explain(given->place, "`" + given->name + "`", given->values[0]));
    } else {
      Refuse(*given, flag.row->remark);
    }
  }
  for (const std::string& name : session.request.dropped_flags) {
    if (std::ranges::find(dropped_, "--" + FlagName(name)) == dropped_.end())
      session.report.Note(fmt::format("there is no `--{}` to drop", FlagName(name)));
  }
}

// DMI reads a variable where its flag is absent.
void Flags::ReadCaptureVariables(const std::map<std::string, std::string>& environment) {
  for (const auto& [variable, value] : environment) {
    if (!variable.starts_with("DMI_") || Trim(value).empty()) continue;
    const Flag* flag = FindFlag(variable == "DMI_CAPTURE_DIR" ? "capture-dir" : variable);
    if (flag == nullptr || Has(flag->name) || Drops(flag->name)) continue;
    given_[flag->name] = {.name = "--" + flag->name,
                          .values = {std::string(Trim(value))},
                          .place = launch_.place,
                          .is_variable = true};
  }
}

const GivenFlag* Flags::Find(std::string_view name) const {
  const auto found = given_.find(FlagName(name));
  return found == given_.end() ? nullptr : &found->second;
}

void Flags::Refuse(const GivenFlag& flag, std::string_view feature) const {
  session_.report.Fail(flag.place, "unsupported-flag",
                       fmt::format("`{}` is not supported: it asks for {}", flag.name, feature),
                       {DropHint(flag.name)});
}

bool Flags::Drops(const std::string& name) {
  const auto is_it = [&name](const std::string& other) { return FlagName(other) == FlagName(name); };
  if (std::ranges::none_of(session_.request.dropped_flags, is_it)) return false;
  if (std::ranges::none_of(dropped_, is_it)) dropped_.push_back("--" + FlagName(name));
  return true;
}

// Returns the position of the word after its values.
size_t Flags::ReadFlag(size_t at) {
  const std::vector<std::string>& words = launch_.arguments;
  const std::string& word = words[at++];
  GivenFlag given{.name = word.substr(0, word.find_first_of(kFlagEnds))};
  const auto place = launch_.flag_places.find(given.name);
  last_place_ = given.place = place == launch_.flag_places.end() ? launch_.place : place->second;
  if (given.name != word) given.values = {word.substr(given.name.size() + 1)};

  const Flag* flag = FindFlag(given.name);
  const Flag::Arity arity = flag != nullptr ? flag->arity : Flag::Arity::kMany;
  for (; given.name == word && at < words.size() && !words[at].starts_with("--"); ++at) {
    if (arity == Flag::Arity::kNone || (arity == Flag::Arity::kOne && !given.values.empty())) break;
    // After a whole list, an unknown word might be more flags.
    const bool is_awaited =
        given.values.empty() ||
        (given.name.ends_with("path") && given.values.size() % 2 == 1 && ParseNumber(given.values.back())) ||
        (given.name.starts_with("--rampup") && given.values.size() < 3);
    if (IsOneUnknown(words[at]) && !is_awaited) break;
    given.values.push_back(words[at]);
  }

  Report& report = session_.report;
  if (HasUnknown(given.name)) {
    report.Add(session_.unknowns.Explain(given.place, "the name of a flag", given.name));
  } else if (Drops(given.name)) {
    return at;
  } else if (given.name != word && word[given.name.size()] != '=') {
    report.Fail(given.place, "bad-flag",
                fmt::format("`{}` and what follows it reach Megatron-LM as one word", given.name),
                {"remove the quotes that keep them together"});
  } else if (flag == nullptr) {
    report.Add(UnknownFlag(report.Locate(given.place), given.name.substr(0, 100)));
  } else if (!flag->takes_truth && (arity == Flag::Arity::kNone) != given.values.empty()) {
    report.Fail(given.place, "bad-flag",
                fmt::format("`{}` {} value", given.name, given.values.empty() ? "needs a" : "takes no"));
  } else {
    given_[FlagName(flag->name)] = std::move(given);
  }
  return at;
}

void Flags::ReadStray(const std::string& word) {
  Report& report = session_.report;
  if (!IsOneUnknown(word)) {
    report.Fail(last_place_, "bad-flag",
                Trim(word).empty()
                    ? "an empty word follows this flag; is there a space after a backslash?"
                    : "a word that belongs to no flag follows this one; `--words` shows them all");
    return;
  }
  const Unknown& unknown = *session_.unknowns.In(word)[0];
  const bool seems_empty = unknown.kind == Unknown::Kind::kArgument ||
                           (unknown.kind == Unknown::Kind::kUnset && !launch_.follows_unread_file);
  if (!seems_empty) {
    report.Add(session_.unknowns.Explain(launch_.place, "the list of flags", word));
  } else if (unknown.kind == Unknown::Kind::kUnset) {
    session_.unknowns.WarnOfEmpty(unknown);
  }
}

}  // namespace mplan::importer
