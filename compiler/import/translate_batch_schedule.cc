// `--step-batch-size-schedule "0:768 250B:1536"` becomes a phase for each batch.
#include <fmt/core.h>

#include <algorithm>

#include "compiler/config/text.h"
#include "compiler/import/shell/syntax.h"
#include "compiler/import/translate.h"
#include "support/units.h"

namespace mplan::importer {
namespace {

constexpr std::string_view kFlag = "step-batch-size-schedule";

struct Rung {
  int64_t threshold = 0;  // The samples from which its batch holds.
  int64_t batch = 0;
};

std::optional<int64_t> ParseCount(std::string_view text) {
  double factor = 1;
  for (const auto& [suffix, size] : {std::pair("k", 1e3), {"m", 1e6}, {"b", 1e9}, {"t", 1e12}}) {
    if (!text.empty() && IsLetter(text.back()) && Folded(text).ends_with(suffix)) factor = size;
  }
  if (factor > 1) text.remove_suffix(1);
  const double count = ParseNumber(text).value_or(-1) * factor;
  return count >= 0 && count <= 1e18 ? std::optional(static_cast<int64_t>(count)) : std::nullopt;
}

// Empty unless it is well formed. The thresholds are given in tokens.
std::vector<Rung> ParseRungs(const std::string& text, int64_t seq_length) {
  std::vector<Rung> rungs;
  for (const std::string& entry : Words(text, " ,")) {
    const std::vector<std::string_view> parts = Split(entry, ":");
    const std::optional<int64_t> tokens = ParseCount(parts.front());
    const std::optional<int64_t> batch = ParseCount(parts.back());
    if (parts.size() != 2 || !tokens || !batch || *batch == 0) return {};
    rungs.push_back({*tokens / seq_length, *batch});
  }
  std::ranges::stable_sort(rungs, {}, &Rung::threshold);
  if (rungs.empty() || rungs.front().threshold != 0 ||
      std::ranges::adjacent_find(rungs, {}, &Rung::threshold) != rungs.end())
    return {};
  return rungs;
}

}  // namespace

void TranslateBatchSchedule(const Translation& run) {
  const GivenFlag* flag = run.flags.Find(kFlag);
  if (flag == nullptr) return;
  Draft& draft = run.draft;
  const auto refuse = [&](std::string_view problem) {
    run.session.report.Fail(flag->place, "bad-flag", fmt::format("`--{}` {}", kFlag, problem),
                            {fmt::format("`--drop {}` leaves one batch for the whole run", kFlag)});
  };
  const std::string text = Join(flag->values, " ");
  if (HasUnknown(text))
    return run.session.report.Add(run.session.unknowns.Explain(flag->place, "`" + flag->name + "`", text));
  const std::vector<Rung> rungs = ParseRungs(text, draft.Integer("model.seq_length"));
  if (rungs.empty())
    return refuse("needs pairs of TOKENS:BATCH with different thresholds, the first of them 0");
  if (run.flags.Has("global-batch-size") || run.flags.Has("rampup-batch-size") ||
      draft.IsOverridden("train.global_batch"))
    return refuse("gives the batch, and so does another flag or `--set`");
  if (!draft.Has("train.samples") || draft.IsOverridden("train.samples"))
    return refuse("needs the run's length from `--train-samples`");

  const int64_t length = draft.Integer("train.samples");
  const Reason reason = run.Because(kFlag, "The first phase of the batch's schedule");
  int64_t consumed = 0;
  for (size_t place = 0; place < rungs.size(); ++place) {
    const int64_t batch = rungs[place].batch;
    const int64_t left = length - consumed;
    // The step that passes a threshold still has the batch from before it.
    const int64_t whole = place + 1 < rungs.size()
                              ? RoundUp(std::max<int64_t>(rungs[place + 1].threshold - consumed, 0), batch)
                              : left;
    const int64_t samples = std::min(whole, left);
    if (consumed == 0) {
      draft.Parse("train.global_batch", std::to_string(batch), reason);
      draft.Set("train.samples", samples, reason);
    } else if (samples >= batch) {
      draft.AddBatchPhase(samples, batch);
    }
    consumed += samples;
  }
}

}  // namespace mplan::importer
