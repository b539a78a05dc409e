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

std::string Show(const json& value) { return value == "" ? "unset" : value.dump(); }

}  // namespace

void RequireSameRun(const Corpus& corpus, const Manifest& manifest, const History& history,
                    const std::filesystem::path& path) {
  const pb::Plan& plan = corpus.plan();
  std::vector<std::string> differences;
  const auto differ = [&](std::string_view key, const json& stored, const json& planned) {
    differences.push_back(
        fmt::format("`{}` is {} there and {} in the plan", key, Show(stored), Show(planned)));
  };
  const auto compare = [&](const std::string& table, const std::string& key, const json& planned) {
    const json stored = manifest.config.value(json::json_pointer("/" + table + "/" + key), json(""));
    if (stored != planned) differ(table + "." + key, stored, planned);
  };
  compare("train", "seed", plan.data().seed());
  compare("checkpoint", "branch_from", plan.checkpointing().branch_from());
  if (plan.checkpointing().branch_from().empty())
    compare("checkpoint", "init_from", plan.checkpointing().init_from());
  const auto split = manifest.config.value("/data/split"_json_pointer, std::vector<double>());
  if (!split.empty() && !plan.data().paths().empty() && !IsSameSplit(split, plan.data()))
    differ("data.split", split, std::vector(plan.data().split().begin(), plan.data().split().end()));
  // Without a history, another seed or split explains a different sample.
  if (!history.empty() || differences.empty())
    std::ranges::move(CompareDatasets(corpus, history), std::back_inserter(differences));
  if (differences.empty()) return;
  throw Error(
      "{} belongs to another run: {}. To resume it, undo that. To start a new run, give it its own "
      "`checkpoint.dir`. To go on from its weights and optimizer in that way, also set "
      "`checkpoint.branch_from` "
      "= \"{}\"",
      path.string(), fmt::join(differences, "; "), path.parent_path().string());
}

void RequireSameSplits(const Corpus& corpus, const History& history, const std::filesystem::path& path) {
  for (const Source& planned : corpus.FirstLeg(Split::kTrain).sources) {
    for (const Leg& leg : history) {
      const auto found = std::ranges::find(leg.sources, planned.fingerprint, &Source::fingerprint);
      if (found == leg.sources.end() || found->sequences == planned.sequences) continue;
      throw Error(
          "{} was trained on the first {} sequences of {}, and `data.split` would make that {}, which mixes "
          "trained text with held-out text; give the branch its parent's split",
          path.string(), found->sequences.end, planned.path, planned.sequences.end);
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
