#include "runtime/train/identity.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "runtime/data/samples/numpy_rules.h"

namespace mplan {
namespace {

using nlohmann::json;

constexpr size_t kMostDatasetsNamed = 4;

std::vector<double> SharesOf(std::vector<double> split) {
  split.resize(kSplits.size());
  return Normalize(split);
}

bool IsSameSplit(const std::vector<double>& stored, const pb::Data& data) {
  return std::ranges::equal(SharesOf(stored), SharesOf({data.split().begin(), data.split().end()}),
                            [](double a, double b) { return std::abs(a - b) < 1e-12; });
}

// Takes those that both have out of each.
void Cancel(std::vector<Source>& stored, std::vector<Source>& planned) {
  std::erase_if(planned, [&stored](const Source& source) {
    const auto found = std::ranges::find(stored, source.fingerprint, &Source::fingerprint);
    if (found == stored.end()) return false;
    stored.erase(found);
    return true;
  });
}

std::vector<std::string> CompareDatasets(const Corpus& corpus, const History& history) {
  if (history.empty()) return {"the plan's datasets do not give the sample that it read last"};
  std::vector<Source> stored = history.back().sources;
  std::vector<Source> planned = corpus.FirstLeg(Split::kTrain).sources;
  if (stored.empty() && !planned.empty())
    return {"it was trained on synthetic tokens, and the plan has data"};
  if (planned.empty() && !stored.empty()) return {"it was trained on data, and the plan has no `data.paths`"};
  Cancel(stored, planned);
  std::vector<std::string> differences;
  for (const Source& source : planned) {
    const bool is_replaced = std::ranges::count(stored, source.path, &Source::path) > 0;
    differences.push_back(fmt::format("the dataset {} {}", source.path,
                                      is_replaced ? "has changed since" : "is not one of its own"));
  }
  for (const Source& source : stored) {
    if (std::ranges::count(planned, source.path, &Source::path) == 0)
      differences.push_back(fmt::format("the plan lacks its dataset {}", source.path));
  }
  if (differences.size() > kMostDatasetsNamed) {
    differences[kMostDatasetsNamed - 1] =
        fmt::format("{} more datasets differ", differences.size() - kMostDatasetsNamed + 1);
    differences.resize(kMostDatasetsNamed);
  }
  return differences;
}

// What they name may be gone.
bool IsSamePath(const std::filesystem::path& a, const std::filesystem::path& b) {
  std::error_code ignored;
  return (a / "").lexically_normal() == (b / "").lexically_normal() || equivalent(a, b, ignored);
}

std::string Show(const json& value) {
  return value.is_string() && value.get<std::string>().empty() ? "unset" : value.dump();
}

}  // namespace

void RequireSameRun(const Corpus& corpus, const Manifest& manifest, const History* history,
                    const std::filesystem::path& path) {
  const pb::Plan& plan = corpus.plan();
  std::vector<std::string> differences;
  const auto differ = [&](std::string_view key, const json& stored, const json& planned) {
    differences.push_back(
        fmt::format("`{}` is {} there and {} in the plan", key, Show(stored), Show(planned)));
  };
  if (const json seed = manifest.config.value("/train/seed"_json_pointer, json()); seed != plan.data().seed())
    differ("train.seed", seed, plan.data().seed());
  const json origins = manifest.config.value("checkpoint", json::object());
  for (const auto& [key, planned] : {std::pair("init_from", plan.checkpointing().init_from()),
                                     std::pair("branch_from", plan.checkpointing().branch_from())}) {
    if (const std::string stored = origins.value(key, ""); !IsSamePath(stored, planned))
      differ(fmt::format("checkpoint.{}", key), stored, planned);
  }
  const auto split = manifest.config.value("/data/split"_json_pointer, std::vector<double>());
  if (!split.empty() && !plan.data().paths().empty() && !IsSameSplit(split, plan.data()))
    differ("data.split", split, std::vector(plan.data().split().begin(), plan.data().split().end()));
  // Without a history, another seed or split explains a different sample.
  if (history != nullptr && (!history->empty() || differences.empty()))
    std::ranges::move(CompareDatasets(corpus, *history), std::back_inserter(differences));
  if (differences.empty()) return;
  throw Error(
      "{} belongs to another run: {}. To resume it, undo that. To start a new run, give it its own "
      "`checkpoint.dir`. To go on from its weights and optimizer in that way, also set "
      "`checkpoint.branch_from` "
      "= \"{}\"",
      path.string(), fmt::join(differences, "; "), path.parent_path().string());
}

void RequireSameSplits(const Corpus& corpus, const History& history, const std::filesystem::path& path) {
  if (history.empty()) {
    throw Error(
        "{} has format 1, and tells what it has read only with its datasets at hand, which are not at the "
        "paths in its config; put them back, or name them in `data.paths` under their old file names",
        path.string());
  }
  const bool holds_out =
      corpus.FirstLeg(Split::kValidation).requested + corpus.FirstLeg(Split::kTest).requested > 0;
  const Leg planned = corpus.FirstLeg(Split::kTrain);
  for (const Leg& leg : history) {
    for (const Source& stored : leg.sources) {
      const auto same = std::ranges::find(planned.sources, stored.fingerprint, &Source::fingerprint);
      if (same != planned.sources.end() && same->sequences != stored.sequences) {
        throw Error(
            "{} was trained on the first {} sequences of {}, and `data.split` would make that {}, which "
            "mixes "
            "trained text with held-out text; give the branch its parent's split",
            path.string(), stored.sequences.end, same->path, same->sequences.end);
      }
      if (same == planned.sources.end() && holds_out &&
          std::ranges::count(planned.sources, stored.path, &Source::path) > 0) {
        throw Error(
            "{} has been rebuilt since {} was trained on it, so its held-out text may have been trained on; "
            "set `train.eval_steps = 0`, or give the dataset a new name if its text is new",
            stored.path, path.string());
      }
    }
  }
}

std::optional<TokenizerRecord> RequireSameTokenizer(const Corpus& corpus, const WeightSource& source,
                                                    const std::filesystem::path& path) {
  const std::optional<TokenizerRecord>& ours = corpus.tokenizer();
  std::optional<TokenizerRecord> theirs = source.tokenizer();
  if (!ours || !theirs || ours->fingerprint == theirs->fingerprint) return ours ? ours : theirs;
  throw Error(
      "the weights in {} go with the tokenizer {}, and the data was made with {}, so its ids mean other "
      "text; "
      "tokenize it again, with the model's tokenizer",
      path.string(), theirs->name, ours->name);
}

}  // namespace mplan
