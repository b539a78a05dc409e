#include "runtime/train/resume.h"

#include <algorithm>
#include <utility>

#include "runtime/checkpoint/changes.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/hugging_face/model_folder.h"
#include "runtime/checkpoint/pad_token.h"
#include "runtime/data/expand_path.h"
#include "runtime/launch/requeue.h"
#include "runtime/train/identity.h"
#include "runtime/train/model_state.h"
#include "support/units.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;

fs::path FindFirstWeights(const pb::Plan& plan) {
  const fs::path path = ExpandPath(plan.checkpointing().init_from());
  try {
    return FindWeights(path);
  } catch (const Error& error) {
    throw Error("cannot start from `checkpoint.init_from`: {}", error.what());
  }
}

[[noreturn]] void RefuseFreshStart(const fs::path& folder) {
  throw Error(
      "no checkpoint in {} is whole, and the run will not start again from scratch unasked; restore one from "
      "a backup, or, to start again, move the folder away or choose another `checkpoint.dir`",
      folder.string());
}

// A folder that holds weights in any other form must not be taken for an empty one.
void RequireRunFolder(const fs::path& folder) {
  RefuseMegatronFolder(folder);
  if (!IsCheckpoint(folder) && !IsHuggingFaceFolder(folder)) return;
  throw Error(
      "`checkpoint.dir` names {}, which is itself a {}; name the folder that a run saves its checkpoints in, "
      "and to start a new run from these weights, set `checkpoint.init_from`",
      folder.string(), IsCheckpoint(folder) ? "checkpoint" : "Hugging Face model");
}

// Otherwise the run would resume the one that it was to start from, and prune its checkpoints.
void RequireApart(const fs::path& folder, const std::string& given, std::string_view key) {
  const fs::path start = ExpandPath(given);
  if (start.empty()) return;
  std::error_code ignored;
  if (!equivalent(folder, start, ignored) &&
      !(IsCheckpoint(start) && equivalent(folder, start / "..", ignored)))
    return;
  throw Error(
      "`checkpoint.{0}` points into `checkpoint.dir`, {1}; to start a new run from there, give it a folder "
      "of "
      "its own, and to resume, leave `{0}` out",
      key, folder.string());
}

class Starter {
 public:
  explicit Starter(const Resources& run)
      : run_(run), plan_(run.rank.plan()), loader_(run.rank, run.device, run.executor) {}

  // A checkpoint of format 1 needs its order to tell what it has read. One rank builds that for all.
  void GoAhead() const {
    try {
      if (Leads()) ForeseeBeginning(run_.corpus);
    } catch (const Damage&) {
      return;  // The ranks report that together.
    }
  }

  std::optional<Beginning> Resume(const fs::path& folder) const {
    const std::vector<fs::path> candidates = Leads() ? PublishedIn(folder) : std::vector<fs::path>();
    for (size_t tried = 0;; ++tried) {
      const std::string name = Agree(tried < candidates.size() ? candidates[tried].filename().string() : "");
      if (name.empty() && tried > 0) RefuseFreshStart(folder);
      if (name.empty()) {
        if (Leads()) {
          RequireNoEarlierSave(folder);
          run_.reporter->Say(
              fmt::format("{} holds no checkpoint, so the run starts", absolute(folder).string()));
        }
        return std::nullopt;
      }

      std::optional<Checkpoint> checkpoint;
      Beginning beginning;
      std::string damage;
      bool is_earlier = false;
      try {
        const int phase = checkpoint.emplace(folder / name).manifest().phase.index;
        is_earlier = tried > 0 && std::cmp_less(phase, plan_.phase().index());
        if (!is_earlier) beginning = Load(*checkpoint, Start::kResume, /*after_damage=*/tried > 0);
      } catch (const Damage& error) {
        damage = error.what();
      }
      if (damage = Agree(damage); !damage.empty()) {
        if (Leads()) fmt::print(stderr, "mrun: warning: {}\n", damage);
        continue;
      }
      // Only now, so that a fault which hides all checkpoints for a while renames none.
      for (size_t i = 0; Leads() && i < tried; ++i)
        fmt::print(stderr, "mrun: warning: the damaged checkpoint is kept as {}\n",
                   SetAside(candidates[i]).string());
      if (is_earlier) throw EarlierPhase();
      if (Leads()) Announce("resuming", *checkpoint, beginning);
      return beginning;
    }
  }

  Beginning TakeOver(const fs::path& path) const {
    Checkpoint checkpoint(path);
    Beginning beginning = Load(checkpoint, Start::kResume, /*after_damage=*/false);
    Agree("");
    if (Leads()) ListChanges(checkpoint.manifest(), beginning.position);
    return beginning;
  }

  Beginning Branch() const {
    Checkpoint parent(Agree(Leads() ? FindParent(plan_).string() : ""));
    Beginning beginning = Load(parent, Start::kBranch, /*after_damage=*/false);
    Agree("");
    if (Leads()) Announce("branching", parent, beginning);
    return beginning;
  }

  Beginning FineTune() const {
    const std::string path = Agree(Leads() ? FindFirstWeights(plan_).string() : "");
    Beginning beginning = BeginAfresh(run_.corpus);
    beginning.origin = path;
    beginning.tokenizer = TakeWeights(*OpenWeights(path), path);
    if (Leads()) run_.reporter->Say(fmt::format("starting from the weights in {}", path));
    return beginning;
  }

  std::optional<TokenizerRecord> TakeWeights(WeightSource& source, const fs::path& path) const {
    const std::vector<std::string> changes = RequireSameModel(plan_, source, path, Start::kFineTune);
    std::optional<TokenizerRecord> tokenizer = RequireSameTokenizer(run_.corpus, source, path);
    loader_.Load(kWeightsRole, source.shapes(),
                 [&](const std::string& parameter, const Box& box, std::span<float> out) {
                   ShowProgress();
                   source.Read(parameter, box, out);
                 });
    Agree("");
    if (Leads()) {
      for (const std::string& change : changes) {
        if (change.starts_with("model.mtp.layers")) {
          fmt::print(stderr,
                     "mrun: warning: {}; prediction modules that these weights lack start from random ones, "
                     "and surplus ones are dropped\n",
                     change);
        } else {
          fmt::print(stderr, "mrun: warning: these weights were trained with another {}\n", change);
        }
      }
    }
    return tokenizer;
  }

 private:
  bool Leads() const { return run_.rank.index() == 0; }
  std::string Agree(const std::string& word) const { return run_.agreement.FirstWord(Topic::kStart, word); }
  void ShowProgress() const { run_.progress.Enter({.activity = "reading the weights to start from"}); }

  Beginning Load(Checkpoint& checkpoint, Start start, bool after_damage) const {
    Beginning beginning = BeginFrom(run_.corpus, checkpoint, start);
    const bool has_optimizer = checkpoint.manifest().has_optimizer;
    for (const std::string_view role : RolesOf(run_.rank.program())) {
      const bool is_stored = has_optimizer || role == kWeightsRole;
      // A damaged checkpoint may have left part of its state where the set-up block's zeros were.
      if (!is_stored && !after_damage) continue;
      loader_.Load(role, checkpoint.shapes(),
                   [&](const std::string& parameter, const Box& box, std::span<float> out) {
                     ShowProgress();
                     if (is_stored) {
                       checkpoint.Read(role, parameter, box, out);
                     } else {
                       std::ranges::fill(out, 0);
                     }
                   });
    }
    return beginning;
  }

  void Announce(std::string_view verb, const Checkpoint& checkpoint, const Beginning& beginning) const {
    const Manifest& manifest = checkpoint.manifest();
    const Position& position = beginning.position;
    run_.reporter->Say(fmt::format(
        "{} from {}, after step {}, {} samples and {} tokens", verb, checkpoint.path().string(),
        position.step, FormatCount(position.consumed_samples), FormatCount(position.consumed_tokens)));
    if (manifest.has_optimizer) ListChanges(manifest, position);
  }

  // The steps to skip that lie behind the checkpoint, and that its own config did not skip.
  std::vector<uint64_t> LateSkips(const Manifest& manifest) const {
    const nlohmann::json skipped =
        manifest.config.value("/train/skip_steps"_json_pointer, nlohmann::json::array());
    std::vector<uint64_t> late;
    for (const uint64_t step : plan_.training().skip_steps()) {
      if (std::cmp_less_equal(step, manifest.position.step) &&
          std::cmp_greater(step, manifest.phase.consumed.steps) &&
          std::ranges::none_of(skipped, [step](const nlohmann::json& some) { return some == step; }))
        late.push_back(step);
    }
    return late;
  }

  void ListChanges(const Manifest& manifest, const Position& position) const {
    for (const std::string& change : DescribeChanges(manifest.config, plan_))
      run_.reporter->Say("  changed " + change);
    if (const std::vector<uint64_t> late = LateSkips(manifest); !late.empty()) {
      run_.reporter->Say(fmt::format(
          "  `train.skip_steps` comes too late for {}, which this checkpoint has trained on; to go back, set "
          "`checkpoint.branch_from` to an earlier one",
          fmt::join(late, ", ")));
    }
    if (const Leg& leg = position.history.back(); leg.consumed == 0 && !leg.sources.empty())
      run_.reporter->Say("from here the samples have a new order, with each dataset's unread text first");
  }

  const Resources& run_;
  const pb::Plan& plan_;
  StateLoader loader_;
};

}  // namespace

std::unique_ptr<FolderLock> PrepareStart(const pb::Plan& plan, const std::string& host,
                                         const std::string& job) {
  const pb::Checkpointing& settings = plan.checkpointing();
  const fs::path folder = ExpandPath(settings.dir());
  const std::vector<FolderEntry> entries = folder.empty() ? std::vector<FolderEntry>() : ListFolder(folder);
  const auto holds = [&entries](FolderEntry::State state) {
    return std::ranges::count(entries, state, &FolderEntry::state) > 0;
  };
  if (!folder.empty()) {
    RefuseRenamedNewest(folder);
    RequireApart(folder, settings.branch_from(), "branch_from");
    RequireApart(folder, settings.init_from(), "init_from");
  }
  if (!holds(FolderEntry::State::kPublished)) {
    if (holds(FolderEntry::State::kDamaged)) RefuseFreshStart(folder);
    if (!folder.empty()) {
      RequireNoEarlierSave(folder);
      RequireRunFolder(folder);
    }
    if (!settings.branch_from().empty()) {
      const Checkpoint parent(FindParent(plan));
      RequireSameModel(plan, parent, parent.path(), Start::kBranch);
    } else if (!settings.init_from().empty()) {
      const fs::path path = FindFirstWeights(plan);
      const std::unique_ptr<WeightSource> source = OpenWeights(path);
      RequireSameModel(plan, *source, path, Start::kFineTune);
      RequirePadTokenChoice(plan, *source, path);
    }
  }
  if (folder.empty()) return nullptr;
  CreateFolders(folder);
  SyncFolder(absolute(folder) / "..");
  auto lock = std::make_unique<FolderLock>(folder, host, job);
  RemoveUnfinished(folder);
  if (holds(FolderEntry::State::kPublished)) NoteCheckpoint();
  return lock;
}

fs::path FindWeights(const fs::path& path) {
  return absolute(IsHuggingFaceFolder(path) ? path : FindCheckpoint(path));
}

std::unique_ptr<WeightSource> OpenWeights(const fs::path& path) {
  if (IsHuggingFaceFolder(path)) return OpenHuggingFace(path);
  return std::make_unique<Checkpoint>(path);
}

std::optional<TokenizerRecord> LoadWeights(const Resources& run, WeightSource& source, const fs::path& path) {
  return Starter(run).TakeWeights(source, path);
}

Beginning LoadBeginning(const Resources& run, const fs::path& handed_over) {
  if (!handed_over.empty()) return Starter(run).TakeOver(handed_over);
  const pb::Checkpointing& settings = run.rank.plan().checkpointing();
  if (settings.dir().empty() && settings.branch_from().empty() && settings.init_from().empty())
    return BeginAfresh(run.corpus);
  const Starter starter(run);
  starter.GoAhead();
  if (!settings.dir().empty()) {
    if (std::optional<Beginning> resumed = starter.Resume(ExpandPath(settings.dir()))) return *resumed;
  }
  if (!settings.branch_from().empty()) return starter.Branch();
  return settings.init_from().empty() ? BeginAfresh(run.corpus) : starter.FineTune();
}

}  // namespace mplan
