#include "runtime/checkpoint/retention.h"

#include <algorithm>
#include <utility>

#include "runtime/checkpoint/file.h"
#include "runtime/checkpoint/folder.h"

namespace mplan {
namespace {

// One batch's loss differs from the next one's by a few percent.
constexpr double kBlowUp = 1.1;

}  // namespace

Keeper::Keeper(std::filesystem::path folder, const pb::Checkpointing& settings)
    : folder_(std::move(folder)), settings_(&settings) {
  Refresh();
}

// A user may have moved some away, or copied one in. Each manifest is read once, since they can be large.
void Keeper::Refresh() {
  const auto known = std::exchange(entries_, {});
  for (const FolderEntry& found : ListFolder(folder_)) {
    if (found.state != FolderEntry::State::kPublished) continue;
    Entry& entry = entries_[found.step] = {.retention = {.permanent = true}};
    if (known.contains(found.step)) {
      entry = known.at(found.step);
    } else if (!StaysForGood(*settings_, found.step)) {
      try {
        const Manifest manifest = ReadManifest(found.path);
        if (manifest.has_optimizer) entry = {manifest.retention, manifest.position.history.size()};
      } catch (const Error&) {
        entry.retention.permanent = true;  // What cannot be judged is not removed.
      }
    }
  }
}

void Keeper::Add(const Manifest& manifest) {
  entries_[manifest.position.step] = {manifest.retention, manifest.position.history.size()};
  // A phase that was cut short did not know its last checkpoint when it saved it.
  for (const int64_t step : manifest.phase.earlier_ends) {
    if (entries_.contains(step)) entries_.at(step).retention.permanent = true;
  }
}

std::optional<int64_t> Keeper::BestStep(std::optional<size_t> leg) const {
  std::optional<int64_t> best;
  for (const auto& [step, entry] : entries_) {
    if (entry.retention.loss == 0 || (leg && entry.leg != *leg)) continue;
    if (!best || entry.retention.loss < entries_.at(*best).retention.loss) best = step;
  }
  return best;
}

// Other data has another loss, so the newest is also compared within its own leg.
std::vector<int64_t> Keeper::BeforeBlowUp() const {
  std::vector<int64_t> steps;
  if (entries_.empty()) return steps;
  const Entry& newest = entries_.begin()->second;
  const double bar = newest.retention.loss / kBlowUp;
  if (const auto best = BestStep(std::nullopt); best && entries_.at(*best).retention.loss < bar)
    steps.push_back(*best);
  if (const auto best = BestStep(newest.leg); best && newest.retention.lowest_loss < bar)
    steps.push_back(*best);
  // Format 1 recorded no loss, so its newest may be the best.
  const auto unknown =
      std::ranges::find(entries_, 0.0, [](const auto& one) { return one.second.retention.loss; });
  if (unknown != entries_.end() && newest.retention.lowest_loss < bar) steps.push_back(unknown->first);
  return steps;
}

void Keeper::Prune() {
  Refresh();
  const std::vector<int64_t> spared = BeforeBlowUp();
  int64_t timed = 0;
  int64_t regular = 0;
  for (const auto& [step, entry] : entries_) {
    const bool is_recent =
        entry.retention.timed ? ++timed == 1 : settings_->keep() == 0 || ++regular <= settings_->keep();
    if (!is_recent && !entry.retention.permanent && std::ranges::count(spared, step) == 0)
      RemoveCheckpoint(folder_, step);
  }
  Refresh();
}

int64_t Keeper::CountPassing() const {
  return std::ranges::count_if(entries_, [this](const auto& one) {
    const Retention& retention = one.second.retention;
    return retention.timed || (!retention.permanent && settings_->keep() > 0);
  });
}

}  // namespace mplan
