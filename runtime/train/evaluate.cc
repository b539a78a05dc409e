#include "runtime/train/evaluate.h"

#include "runtime/train/amax_history.h"
#include "runtime/train/resume.h"
#include "runtime/train/stepper.h"
#include "schema/phases.h"

namespace mplan {
namespace {

// Null for a Hugging Face folder, and for an imported model.
const Manifest* TrainedManifest(const WeightSource& source) {
  const auto* checkpoint = dynamic_cast<const Checkpoint*>(&source);
  return checkpoint != nullptr && checkpoint->manifest().has_optimizer ? &checkpoint->manifest() : nullptr;
}

void Say(const Resources& run, const std::string& line) {
  if (run.reporter != nullptr) run.reporter->Say(line);
}

}  // namespace

Datasets OpenDatasetsTogether(const Resources& run, const History& history) {
  run.progress.Enter({.activity = "building the sample order"});
  Datasets datasets = OpenDatasets(run.corpus, history,
                                   {.index = run.rank.index(),
                                    .count = WorldSize(run.rank.plan()),
                                    .may_tidy = run.lock != nullptr,
                                    .wait_for_all = [&run] { run.agreement.FirstWord(Topic::kStart, ""); },
                                    .say = [&run](const std::string& line) { Say(run, line); }});
  run.progress.Enter({.activity = std::string(kBetweenSteps)});
  for (const std::string& line : datasets.summary) Say(run, line);
  return datasets;
}

size_t PhaseForWeights(const pb::Plan& run, const std::filesystem::path& weights) {
  const std::unique_ptr<WeightSource> source = OpenWeights(weights);
  const std::vector<const pb::Plan*> phases = PhasesOf(run);
  const auto suits = [&](size_t place) {
    return RequireSameModel(*phases.at(place), *source, weights, Start::kFineTune).empty();
  };
  const Manifest* manifest = TrainedManifest(*source);
  if (const auto own = manifest != nullptr ? PhaseOf(run, *manifest) : std::nullopt; own && suits(*own))
    return *own;
  for (size_t place = 0; place < phases.size(); ++place) {
    if (suits(place)) return place;
  }
  return 0;
}

void EvaluateWeights(const Resources& run, const std::filesystem::path& weights) {
  run.executor.EnqueueSetUp();
  const std::unique_ptr<WeightSource> source = OpenWeights(weights);
  LoadWeights(run, *source, weights);
  const auto* checkpoint = dynamic_cast<const Checkpoint*>(source.get());
  const Position position = checkpoint != nullptr ? checkpoint->manifest().position : Position{};
  RestoreAmaxHistory(run, position.amax_history);
  Say(run, fmt::format("evaluating the weights in {}", weights.string()));

  const Datasets datasets = OpenDatasetsTogether(run, {});
  const HeldOut& held_out = datasets.validation.samples ? datasets.validation : datasets.test;
  if (!held_out.samples) throw Error("the plan holds no data out, so there is nothing to evaluate on");
  BatchFeed feed(run.rank, run.device, *held_out.samples, run.rank.plan().training().eval_samples());
  Stepper stepper(run, /*stops_on_divergence=*/true);
  stepper.StartAt(position, {}, nullptr);
  stepper.Evaluate(feed, held_out, 0, [] { return true; });
}

}  // namespace mplan
