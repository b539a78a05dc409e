#include "runtime/train/continuation.h"

#include <fmt/ranges.h>

#include <utility>

#include "runtime/checkpoint/folder.h"
#include "runtime/data/datasets.h"
#include "runtime/data/expand_path.h"
#include "runtime/train/batch_schedule.h"
#include "runtime/train/identity.h"
#include "runtime/train/retrace.h"
#include "schema/phases.h"
#include "schema/schedule.h"
#include "support/units.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;

void RequireNoNewSettings(const pb::Plan& plan, const Checkpoint& checkpoint) {
  const std::vector<std::string> changes =
      DescribeChanges(checkpoint.manifest().config, plan, pb::ConfigKey::TRAINING);
  if (changes.empty()) return;
  throw Error(
      "{} is already at the plan's end, so nothing would be trained with the plan's settings ({}). To train "
      "them from the start, give the run its own `checkpoint.dir`. To train on, raise its length",
      checkpoint.path().string(), fmt::join(changes, "; "));
}

// A branch that lacks its parent's phase is in its own first, whose length counts from the parent's start.
PhaseRecord StoredPhase(const pb::Plan& plan, const Checkpoint& checkpoint, Start start) {
  const PhaseRecord& stored = checkpoint.manifest().phase;
  if (PhaseOf(plan, checkpoint.manifest())) return stored;
  if (start == Start::kBranch) return {};
  const auto& names = plan.phase().names();
  throw Error(
      "{} was saved in the run's phase {}, `{}`, and the plan {}. Keep the phases that a run has begun, "
      "under their names, and add new ones after them",
      checkpoint.path().string(), stored.index + 1, stored.name,
      stored.index < names.size() ? fmt::format("has `{}` in that place", names[stored.index])
                                  : "has no such phase");
}

PhaseRecord Entering(const pb::Plan& plan, const Position& position, PhaseRecord before) {
  before.earlier_ends.push_back(position.step);
  const auto index = static_cast<int>(plan.phase().index());
  return {.index = index,
          .name = plan.phase().names(index),
          .consumed = {position.step, position.consumed_samples, position.consumed_tokens},
          .trained = {position.updates, position.trained_samples, position.trained_tokens},
          .earlier_ends = std::move(before.earlier_ends),
          .rate = position.rate};
}

// Gives `use` the newest checkpoint that it finds whole, or else the parent's. Nothing if there is neither.
template <typename Result>
std::optional<Result> FromStoredStart(const pb::Plan& plan, const auto& use) {
  const pb::Checkpointing& settings = plan.checkpointing();
  const std::vector<fs::path> own =
      settings.dir().empty() ? std::vector<fs::path>() : PublishedIn(ExpandPath(settings.dir()));
  for (const fs::path& path : own) {
    try {
      return use(Checkpoint(path), Start::kResume);
    } catch (const Damage&) {
      if (path == own.back()) throw;
    }
  }
  if (settings.branch_from().empty()) return std::nullopt;
  return use(Checkpoint(FindParent(plan)), Start::kBranch);
}

size_t PhaseAfter(const pb::Plan& run, const Checkpoint& checkpoint, Start start) {
  const Manifest& manifest = checkpoint.manifest();
  const PhaseRecord phase = StoredPhase(run, checkpoint, start);
  const pb::Plan& plan = *PhasesOf(run).at(phase.index);
  const bool has_work = BatchSchedule(plan, manifest.position, phase).last_step() > manifest.position.step ||
                        (start == Start::kResume && manifest.position.owes_validation);
  if (has_work || !HasLaterPhase(plan)) return phase.index;
  // The next phase may have other datasets, so only this one can tell that the checkpoint is the run's own.
  if (start == Start::kResume) BeginFrom(Corpus(plan), checkpoint, start);
  return phase.index + 1;
}

}  // namespace

Beginning BeginAfresh(const Corpus& corpus) {
  return {.position = {.history = {corpus.FirstLeg(Split::kTrain)}}, .tokenizer = corpus.tokenizer()};
}

Beginning BeginFrom(const Corpus& corpus, const Checkpoint& checkpoint, Start start) {
  const pb::Plan& plan = corpus.plan();
  const Manifest& manifest = checkpoint.manifest();
  const fs::path& path = checkpoint.path();
  const bool is_branch = start == Start::kBranch;
  const PhaseRecord stored_phase = StoredPhase(plan, checkpoint, start);
  const bool enters = std::cmp_less(stored_phase.index, plan.phase().index());
  RequireSameModel(plan, checkpoint, path, enters && !is_branch ? Start::kNextPhase : start);
  if (!manifest.has_optimizer) {
    if (is_branch)
      throw Error("{} holds only weights, so no run can branch from it; name it in `checkpoint.init_from`",
                  path.string());
    Beginning beginning = BeginAfresh(corpus);
    beginning.origin = absolute(path).string();
    beginning.tokenizer = RequireSameTokenizer(corpus, checkpoint, path);
    return beginning;
  }

  RequireSameState(plan, manifest, path);
  History history = manifest.first_order ? RetraceHistory(corpus, manifest) : manifest.position.history;
  if (!is_branch) RequireSameRun(corpus, manifest, enters ? nullptr : &history, path);
  if (is_branch || enters) RequireSameSplits(corpus, history, path);
  Beginning beginning{.position = manifest.position,
                      .phase = enters ? Entering(plan, manifest.position, stored_phase) : stored_phase,
                      .origin = manifest.origin,
                      .tokenizer = RequireSameTokenizer(corpus, checkpoint, path),
                      .write_seconds = manifest.write_seconds,
                      .resumes = !is_branch};
  const Position& position = manifest.position;
  const size_t legs = history.size();
  if (const BatchSchedule schedule(plan, position, beginning.phase); schedule.last_step() > position.step) {
    history =
        Continue(std::move(history), corpus.FirstLeg(Split::kTrain), schedule.final_samples(), is_branch);
  } else if (is_branch && beginning.phase.index > 0) {
    throw Error(
        "{0} is at step {1}, the end of the phase `{2}`, which leaves the branch nothing to train; raise "
        "that "
        "phase's length, as with `--set phase.{2}.train.steps=N`, append a phase, or branch from an earlier "
        "checkpoint",
        path.string(), position.step, beginning.phase.name);
  } else if (is_branch) {
    throw Error(
        "{} is at step {}, after {} tokens, which leaves the branch nothing to train; its length counts from "
        "the parent's start, so raise it, or branch from an earlier checkpoint",
        path.string(), position.step, position.consumed_tokens);
  } else if (!HasLaterPhase(plan)) {
    RequireNoNewSettings(plan, checkpoint);
  }
  if (history.size() == legs && !is_branch) beginning.lowest_loss = manifest.retention.lowest_loss;
  beginning.loss = manifest.retention.loss;
  beginning.position.history = std::move(history);
  return beginning;
}

fs::path FindParent(const pb::Plan& plan) {
  try {
    return absolute(FindCheckpoint(ExpandPath(plan.checkpointing().branch_from())));
  } catch (const Error& error) {
    throw Error("cannot start from `checkpoint.branch_from`: {}", error.what());
  }
}

std::optional<size_t> PhaseOf(const pb::Plan& run, const Manifest& manifest) {
  const PhaseRecord& stored = manifest.phase;
  const auto& names = run.phase().names();
  if (stored.index == 0 || (stored.index < names.size() && names[stored.index] == stored.name))
    return stored.index;
  return std::nullopt;
}

size_t NextPhase(const pb::Plan& run) {
  if (!run.has_phase()) return 0;
  const auto after = [&run](const Checkpoint& stored, Start start) { return PhaseAfter(run, stored, start); };
  return FromStoredStart<size_t>(run, after).value_or(0);
}

Beginning ForeseeBeginning(const Corpus& corpus) {
  const auto begin = [&corpus](const Checkpoint& stored, Start start) {
    return BeginFrom(corpus, stored, start);
  };
  const std::optional<Beginning> beginning = FromStoredStart<Beginning>(corpus.plan(), begin);
  return beginning ? *beginning : BeginAfresh(corpus);
}

Beginning ForeseeNextPhase(const Corpus& corpus, const Corpus& before, Beginning beginning) {
  Position& position = beginning.position;
  const BatchSchedule done(before.plan(), position, beginning.phase);
  if (const int64_t samples = done.final_samples() - position.consumed_samples; samples > 0) {
    Advance(position.history, *OpenSamples(before, position.history, Split::kTrain), done.final_samples());
    position.stretches = done.StretchesThrough(done.last_step());
    position.step = done.last_step();
    position.consumed_samples += samples;
    position.consumed_tokens += samples * before.plan().training().seq_length();
  }
  beginning.phase = Entering(corpus.plan(), position, beginning.phase);
  const BatchSchedule next(corpus.plan(), position, beginning.phase);
  position.history =
      Continue(std::move(position.history), corpus.FirstLeg(Split::kTrain), next.final_samples(),
               /*is_branch=*/false);
  return beginning;
}

void CheckLaterData(const pb::Plan& run, size_t first) {
  const std::vector<const pb::Plan*> phases = PhasesOf(run);
  std::optional<TokenizerRecord> tokenizer;
  for (size_t index = first; index < phases.size(); ++index) {
    try {
      const Corpus corpus(*phases[index]);
      const std::optional<TokenizerRecord>& own = corpus.tokenizer();
      if (own && tokenizer && own->fingerprint != tokenizer->fingerprint) {
        throw Error(
            "its data was made with the tokenizer {}, and that of an earlier phase with {}; tokenize "
            "all text with one",
            own->name, tokenizer->name);
      }
      if (own) tokenizer = own;
      // A blend that one epoch cannot fill. What the earlier phases take of it shows only in their order.
      Leg leg = corpus.FirstLeg(Split::kTrain);
      leg.requested = TotalSamples(phases[index]->training());
      if (index > first && !HasEnough(leg)) {
        throw Error(
            "it needs {} samples, which is more than its datasets hold, and a blend without weights "
            "never repeats; set `data.weights`, or use fewer samples",
            FormatCount(leg.requested));
      }
    } catch (const Error& error) {
      throw Error("{}: {}", DescribePhase(phases[index]->phase()), error.what());
    }
  }
}

}  // namespace mplan
