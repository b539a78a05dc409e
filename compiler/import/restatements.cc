#include "compiler/import/restatements.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "compiler/config/text.h"
#include "compiler/import/shell/syntax.h"

namespace mplan::importer {
namespace {

using Given = std::map<std::string, GivenFlag>;

std::string TextOf(const Given& flags, const std::string& name) {
  const auto found = flags.find(name);
  return found == flags.end() || found->second.values.empty() ? "" : found->second.values[0];
}

// NaN, which equals nothing, where it is not known.
double NumberOf(const Given& flags, const std::string& name, double megatrons_default = NAN) {
  return flags.contains(name) ? ParseNumber(TextOf(flags, name)).value_or(NAN) : megatrons_default;
}

// Whether a Python expression such as `([1]*3+[1])*2` makes a list of nothing but this item.
bool ListsOnly(std::string_view pattern, std::string_view item) {
  if (pattern.find_first_not_of("0123456789,[]()+*") != std::string_view::npos) return false;
  const std::vector<std::string_view> lists = Split(pattern, "[");
  return lists.size() > 1 && std::all_of(lists.begin() + 1, lists.end(), [item](std::string_view list) {
           return std::ranges::all_of(Words(list.substr(0, list.find(']')), ","),
                                      [item](const std::string& word) { return word == item; });
         });
}

// The window is (tokens before, tokens after), and -1 is no limit.
bool SeesAllEarlierTokens(const Given& flags) {
  const std::string layers = "window-attn-skip-freq";
  if (NumberOf(flags, layers) == 1 || ListsOnly(TextOf(flags, layers), "0")) return true;
  const std::vector<std::string> sides = Words(TextOf(flags, "window-size"), "(),");
  if (sides.size() != 2 || !IsAmong(sides[1], "0 -1")) return false;
  const double length = NumberOf(flags, "seq-length", NumberOf(flags, "encoder-seq-length"));
  return sides[0] == "-1" || ParseNumber(sides[0]).value_or(NAN) >= length - 1;
}

struct Restatement {
  std::string_view flags;
  std::string_view condition;
  bool (*holds)(const Given& flags);
};

constexpr Restatement kRestatements[] = {
    {"embedding-init-method-std", "The value equals `--init-method-std`.",
     [](const Given& flags) {
       return NumberOf(flags, "embedding-init-method-std") == NumberOf(flags, "init-method-std", 0.02);
     }},
    {"window-size", "The window spans the sequence, or `--window-attn-skip-freq` leaves it no layer.",
     SeesAllEarlierTokens},
    {"no-rope-freq", "The list has only zeros.",
     [](const Given& flags) { return ListsOnly(TextOf(flags, "no-rope-freq"), "0"); }},
    {"moe-layer-freq", "The list has only ones.",
     [](const Given& flags) { return ListsOnly(TextOf(flags, "moe-layer-freq"), "1"); }},
    {"moe-expert-capacity-factor", "The value is negative.",
     [](const Given& flags) { return NumberOf(flags, "moe-expert-capacity-factor") < 0; }},
    {"moe-router-group-topk moe-router-num-groups", "A token may choose from all groups.",
     [](const Given& flags) {
       const double chosen = NumberOf(flags, "moe-router-group-topk", 0);
       return chosen == 0 || chosen == NumberOf(flags, "moe-router-num-groups");
     }},
    {"weight-decay-incr-style",
     "The flags `--start-weight-decay` and `--end-weight-decay` equal `--weight-decay`.",
     [](const Given& flags) {
       const double decay = NumberOf(flags, "weight-decay", 0.01);
       return NumberOf(flags, "start-weight-decay") == decay && NumberOf(flags, "end-weight-decay") == decay;
     }},
    {"apply-wd-to-qk-layernorm no-weight-decay-cond-type", "The model has no `--qk-layernorm`.",
     [](const Given& flags) {
       const std::string type = TextOf(flags, "no-weight-decay-cond-type");
       return !flags.contains("qk-layernorm") && (type.empty() || type == "apply_wd_to_qk_layernorm");
     }},
    {"eval-global-batch-size", "The value equals `--global-batch-size`.",
     [](const Given& flags) {
       return NumberOf(flags, "eval-global-batch-size") == NumberOf(flags, "global-batch-size");
     }},
    {"eval-global-batch-size multiple-validation-sets start-eval-at-iter test-data-path valid-data-path",
     "There is no evaluation: `--eval-iters` is 0.",
     [](const Given& flags) { return NumberOf(flags, "eval-iters") == 0; }},
};

// Megatron-LM takes a list of balancing losses, and one of their weights.
void EraseWeightlessLosses(Given& flags) {
  const auto types = flags.find("moe-router-load-balancing-type");
  const auto weights = flags.find("moe-aux-loss-coeff");
  if (types == flags.end()) return;
  std::vector<std::string>& names = types->second.values;
  std::vector<std::string> zeros(names.size(), "0");
  std::vector<std::string>& numbers = weights != flags.end() ? weights->second.values : zeros;
  if (names.size() != numbers.size()) return;
  for (size_t i = names.size(); i-- > 0;) {
    if (names[i] != "none" && (!names[i].ends_with("aux_loss") || ParseNumber(numbers[i]) != 0)) continue;
    names.erase(names.begin() + i);
    numbers.erase(numbers.begin() + i);
  }
  if (!names.empty()) return;
  flags.erase(types);
  if (weights != flags.end()) flags.erase(weights);
}

// A schedule of one step, `0:BATCH`, is another way to give the global batch.
void ReplaceConstantSchedule(Given& flags) {
  const auto schedule = flags.find("step-batch-size-schedule");
  if (schedule == flags.end() || flags.contains("global-batch-size")) return;
  const std::vector<std::string> parts = Words(Join(schedule->second.values, " "), " ,:");
  if (parts.size() != 2 || parts[0] != "0") return;
  flags["global-batch-size"] = {
      .name = "--global-batch-size", .values = {parts[1]}, .place = schedule->second.place};
  flags.erase(schedule);
}

}  // namespace

void EraseRestatements(Given& flags) {
  ReplaceConstantSchedule(flags);
  for (const Restatement& restatement : kRestatements) {
    if (!restatement.holds(flags)) continue;
    for (const std::string& name : Words(restatement.flags)) flags.erase(name);
  }
  EraseWeightlessLosses(flags);
}

std::string RestatementReference() {
  std::string text =
      "\nSome of these are accepted where they ask for nothing:\n\n| Where | Flags |\n|---|---|\n";
  for (const Restatement& restatement : kRestatements)
    text += fmt::format("| {} | `--{}` |\n", restatement.condition, Join(Words(restatement.flags), "`, `--"));
  return text +
         "| The schedule has one step, which gives the global batch. | `--step-batch-size-schedule` |\n";
}

}  // namespace mplan::importer
