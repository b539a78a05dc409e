#include "compiler/cost/time.h"

#include <cmath>
#include <utility>

#include "schema/rank.h"
#include "schema/rehearsal.h"
#include "support/error.h"

namespace mplan {
namespace {

// The simulation, and every report of it, takes a program's index as its place in the pipeline.
void RequireProgramPerStage(const pb::Plan& plan) {
  const int stages = GroupSize(plan, pb::PIPELINE);
  bool is_so = plan.programs_size() == stages;
  if (const pb::GroupFamily* pipelines = FindFamily(plan, pb::PIPELINE)) {
    for (int place = 0; place < stages; ++place)
      is_so &= std::cmp_equal(plan.placement().programs(static_cast<int>(pipelines->ranks(place))), place);
  }
  if (!is_so) throw Error("plan `{}` does not have one program for each pipeline rank", plan.name());
}

// A step grows evenly with its micro-batches, so a ramp-up needs only its first size simulated.
double RunSeconds(const pb::Plan& plan, const Hardware& hardware, const StepTime& full) {
  const int fewest = *TrainingMicroBatchCounts(plan).begin();
  double slope = 0;
  if (fewest < full.micro_batches)
    slope = (full.seconds - SimulateStep(plan, hardware, fewest).seconds) / (full.micro_batches - fewest);
  double seconds = 0;
  for (const pb::BatchPhase& phase : plan.training().phases()) {
    const int missing = full.micro_batches - MicroBatches(plan, phase.samples());
    seconds += static_cast<double>(phase.steps()) * (full.seconds - slope * missing);
  }
  return seconds;
}

// The timer must outlive it.
RankWork WorkOf(const pb::Program& program, int rank, BlockTimer& timer, int micro_batches) {
  return {.calls = CallsFor(program.training(), micro_batches),
          .messages = MessagesOf(program, program, rank, timer.network()),
          .time_block = [&](int block,
                            Variant variant) { return timer.Time(program, program.blocks(block), variant); },
          .time_woven =
              [&, micro_batches](const Call& first, const Call& second) {
                return timer.Time(
                    program, OpsOf(program, WeaveOf(program, first.block, second.block),
                                   first.VariantAmong(micro_batches), second.VariantAmong(micro_batches)));
              }};
}

}  // namespace

StepTime SimulateStep(const pb::Plan& plan, const Hardware& hardware, int micro_batches) {
  RequireProgramPerStage(plan);
  BlockTimer timer(plan, hardware);
  std::vector<RankWork> ranks(plan.programs_size());
  for (int rank = 0; rank < plan.programs_size(); ++rank)
    ranks[rank] = WorkOf(plan.programs(rank), rank, timer, micro_batches);
  return PlayStep(ranks, micro_batches, hardware.efficiencies);
}

double RehearsalSeconds(const pb::Plan& plan, Hardware hardware, int pipeline_rank, int micro_batches,
                        bool links) {
  hardware.rehearses = !links;
  BlockTimer timer(plan, hardware);
  pb::Program program = plan.programs(pipeline_rank);
  StandInForPeers(program);
  RankWork work = WorkOf(program, pipeline_rank, timer, micro_batches);
  for (auto& [block, message] : work.messages) {
    message.peer = Message::kAlwaysReady;
    if (!links) message.seconds = 0;
  }
  return PlayStep({work}, micro_batches, hardware.efficiencies).seconds;
}

double ImbalancedSeconds(pb::Plan plan, const Hardware& hardware) {
  plan.mutable_training()->mutable_routing()->set_imbalance(kUsualImbalance);
  return SimulateStep(plan, hardware, *TrainingMicroBatchCounts(plan).rbegin()).seconds;
}

Prediction Predict(const pb::Plan& plan) { return Predict(plan, HardwareOf(plan)); }

Prediction Predict(const pb::Plan& plan, const Hardware& hardware) {
  const pb::Training& training = plan.training();
  const int64_t samples = training.phases().rbegin()->samples();
  Prediction prediction{.hardware = hardware};
  prediction.step = SimulateStep(plan, hardware, MicroBatches(plan, samples));
  // Far beyond it, the reports' sums overflow.
  constexpr double kLongestStep = 100 * 365.0 * 24 * 3600;
  if (std::isnan(prediction.step.seconds) || prediction.step.seconds > kLongestStep)
    throw Error("a step would take over 100 years; check the rates in `[cluster]`");
  prediction.tokens_per_second =
      static_cast<double>(samples * training.seq_length()) / prediction.step.seconds;
  prediction.mfu =
      prediction.tokens_per_second * training.flops_per_token() / (WorldSize(plan) * hardware.flops);
  prediction.run_seconds = RunSeconds(plan, hardware, prediction.step);
  prediction.gpu_hours = prediction.run_seconds * WorldSize(plan) / 3600;
  return prediction;
}

}  // namespace mplan
