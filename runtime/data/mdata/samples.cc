// `mdata samples` and `mdata prepare`.
#include <fmt/ranges.h>

#include <functional>
#include <utility>

#include "runtime/data/datasets.h"
#include "runtime/data/mdata/commands.h"
#include "runtime/train/batch_schedule.h"
#include "runtime/train/continuation.h"
#include "schema/phases.h"
#include "schema/plan_file.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

// Visits the phases that the run has left, each with what it will start from, while `visit` returns true.
void ForEachPhaseLeft(const pb::Plan& run,
                      const std::function<bool(const Corpus&, const Beginning&)>& visit) {
  const std::vector<const pb::Plan*> phases = PhasesOf(run);
  size_t index = NextPhase(run);
  Corpus corpus(*phases[index]);
  Beginning beginning = ForeseeBeginning(corpus);
  while (visit(corpus, beginning) && ++index < phases.size()) {
    Corpus next(*phases[index]);
    beginning = ForeseeNextPhase(next, corpus, std::move(beginning));
    corpus = std::move(next);
  }
}

void RequireSamples(const SamplesCommand& command, const Corpus& corpus, const Samples* samples) {
  if (samples != nullptr && command.skip + command.count > samples->size()) {
    throw Error("the {} split of {} has {} samples; lower `--count {}`{}", SplitName(command.split),
                command.plan, FormatCount(samples->size()), command.count,
                command.skip > 0 ? " or `--skip`" : "");
  }
  if (corpus.plan().data().paths().empty() && (command.split == Split::kTrain || !corpus.EvaluatesBySource()))
    fmt::print(stderr, "data: synthetic random tokens, because `data.paths` is not set\n");
}

void Print(const Samples& samples, int64_t seq_length, int64_t first, int64_t end) {
  std::vector<int32_t> tokens(seq_length + 1);
  for (int64_t index = first; index < end; ++index) {
    samples.Read(index % samples.size(), tokens);
    fmt::print("[{}]\n", fmt::join(tokens, ", "));
  }
}

void PrintTraining(const SamplesCommand& command, const Corpus& corpus, const History& history) {
  const int64_t end = command.skip + command.count;
  std::unique_ptr<Samples> last;
  if (end > SamplesBeforeLastLeg(history)) last = OpenSamples(corpus, history, Split::kTrain);
  RequireSamples(command, corpus, last.get());
  int64_t index = command.skip;
  for (History legs; index < end;) {
    legs.push_back(history[legs.size()]);
    const bool is_last = legs.size() == history.size();
    const int64_t leg_end = is_last ? end : std::min(end, SamplesBeforeLastLeg(legs) + legs.back().consumed);
    if (index >= leg_end) continue;
    const std::unique_ptr<Samples> earlier = is_last ? nullptr : OpenSamples(corpus, legs, Split::kTrain);
    Print(is_last ? *last : *earlier, legs.back().seq_length, std::exchange(index, leg_end), leg_end);
  }
}

// As the phase reads them that the run is in.
void PrintHeldOut(const SamplesCommand& command, const pb::Plan& run) {
  const Corpus corpus(*PhasesOf(run).at(NextPhase(run)));
  const HeldOut held_out = OpenHeldOut(corpus, command.split);
  if (!held_out.samples) {
    throw Error("{} uses no {} samples: its evaluation is off, or `data.split` gives that split no share",
                command.plan, SplitName(command.split));
  }
  const bool is_read_again = command.split == Split::kValidation && !held_out.sources.empty();
  RequireSamples(command, corpus, is_read_again ? nullptr : held_out.samples.get());
  Print(*held_out.samples, corpus.plan().training().seq_length(), command.skip, command.skip + command.count);
}

}  // namespace

void Run(const SamplesCommand& command) {
  const pb::Plan run = LoadPlan(command.plan).plan;
  if (command.split != Split::kTrain) return PrintHeldOut(command, run);
  ForEachPhaseLeft(run, [&command](const Corpus& corpus, const Beginning& beginning) {
    const bool goes_on =
        HasLaterPhase(corpus.plan()) &&
        command.skip + command.count >
            BatchSchedule(corpus.plan(), beginning.position, beginning.phase).final_samples();
    if (!goes_on) PrintTraining(command, corpus, beginning.position.history);
    return goes_on;
  });
}

void Run(const PrepareCommand& command) {
  const pb::Plan run = LoadPlan(command.plan).plan;
  const auto say = [](const std::string& line) {
    fmt::print("{}\n", line);
    std::fflush(stdout);
  };
  ForEachPhaseLeft(run, [&say](const Corpus& corpus, const Beginning& beginning) {
    if (corpus.plan().has_phase()) say(DescribePhase(corpus.plan().phase()));
    for (const std::string& line : OpenDatasets(corpus, beginning.position.history, {.say = say}).summary)
      say(line);
    return true;
  });
}

}  // namespace mplan
