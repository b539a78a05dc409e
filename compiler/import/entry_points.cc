#include "compiler/import/entry_points.h"

#include <algorithm>

#include "compiler/config/text.h"
#include "compiler/import/files.h"
#include "compiler/import/flag_table.h"
#include "compiler/import/shell/syntax.h"
#include "compiler/import/unknowns.h"

namespace mplan::importer {
namespace {

using Texts = std::vector<std::string>;

constexpr std::string_view kBatchFlags = "micro-batch-size global-batch-size";
constexpr std::string_view kTrainingFlags = "train-iters train-samples train-tokens lr";
constexpr std::string_view kLaunchers =
    "torchrun torch.distributed.run torch.distributed.launch ft_launcher deepspeed srun mpirun mpiexec";
constexpr std::string_view kOtherModels = "bert t5 mamba hybrid vlm mimo retro ict vision";

// The position of the first that is given, or the end.
size_t FindAny(const Texts& words, std::string_view flags) {
  const auto is_one = [flags](const std::string& word) {
    return word.starts_with("--") && IsAmong(FlagName(word.substr(0, word.find_first_of(kFlagEnds))), flags);
  };
  return std::ranges::find_if(words, is_one) - words.begin();
}

bool IsPythonProgram(const Texts& words, size_t at) {
  const std::string& word = words[at];
  const std::string before = at > 0 ? words[at - 1] : "";
  if (word.starts_with('-') || word.find_first_of(kFlagEnds) != std::string::npos) return false;
  if (before == "-m") return !IsAmong(word, kLaunchers);
  const Flag* flag = before.starts_with("--") ? FindFlag(before) : nullptr;
  return word.ends_with(".py") && (flag == nullptr || flag->arity == Flag::Arity::kNone);
}

bool TrainsOtherModel(const std::string& word) {
  const std::string name = BaseName(word);
  const Texts parts = Words(name, "_.");
  const auto names_other_model = [](const std::string& part, const std::string& next) {
    return part == "pretrain" && IsAmong(next, kOtherModels);
  };
  return name == "train_rl.py" || std::ranges::adjacent_find(parts, names_other_model) != parts.end();
}

}  // namespace

bool IsGptEntryPoint(const std::string& word) {
  const std::string name = BaseName(word);
  return name.starts_with("pretrain_gpt") && name.ends_with(".py") && word.find(' ') == std::string::npos;
}

std::optional<EntryPoint> FindEntryPoint(const Texts& words) {
  const size_t batch = FindAny(words, kBatchFlags);
  const size_t training = FindAny(words, kTrainingFlags);
  const bool trains = std::max(batch, training) < words.size();
  const size_t first_flag = std::min(batch, training);
  // Backwards, since wrappers may be Python programs too.
  for (size_t at = first_flag; at-- > 0;) {
    if (!IsPythonProgram(words, at)) continue;
    if (trains)
      return EntryPoint{
          TrainsOtherModel(words[at]) ? EntryPoint::Kind::kOtherModel : EntryPoint::Kind::kRenamed, at};
    const auto is_launcher = [](const std::string& word) { return IsAmong(BaseName(word), kLaunchers); };
    if (std::none_of(words.begin(), words.begin() + at, is_launcher)) return std::nullopt;
    return EntryPoint{EntryPoint::Kind::kUnrecognised, at};
  }
  for (size_t at = first_flag; trains && at-- > 1;) {
    const bool is_value = words[at - 1].starts_with("--") && words[at - 1].find('=') == std::string::npos;
    if (HasUnknown(BaseName(words[at])) && !words[at].starts_with('-') && !is_value)
      return EntryPoint{EntryPoint::Kind::kUnknown, at};
  }
  return std::nullopt;
}

}  // namespace mplan::importer
