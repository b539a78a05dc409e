#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "compiler/cost/live_memory.h"
#include "compiler/cost/memory.h"
#include "compiler/report/report.h"
#include "schema/fp8_scale.h"
#include "schema/hooks.h"
#include "schema/host_memory.h"
#include "schema/kernel_support.h"
#include "schema/rank.h"
#include "schema/schedule.h"
#include "schema/seen_keys.h"
#include "schema/segments.h"
#include "schema/tensor.h"
#include "support/units.h"

namespace mplan {
namespace {

std::string Bytes(uint64_t bytes) { return FormatBytes(static_cast<int64_t>(bytes)); }

std::string Counted(int64_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", FormatCount(count), count == 1 ? one : many);
}

std::string Layout(const pb::Plan& plan) {
  const int64_t world = WorldSize(plan);
  if (world == 1) return "1 GPU";
  return fmt::format("{} GPUs on {}: tensor {} x context {} x pipeline {} x data {}{}", FormatCount(world),
                     Counted(world / plan.placement().gpus_per_node(), "node", "nodes"),
                     GroupSize(plan, pb::TENSOR), GroupSize(plan, pb::CONTEXT), GroupSize(plan, pb::PIPELINE),
                     GroupSize(plan, pb::DATA), UsesFsdp(plan) ? ", with FSDP" : "");
}

std::string Experts(const pb::Plan& plan) {
  const pb::Routing& routing = plan.training().routing();
  std::string text = fmt::format("{} in each of {}, top-{}", routing.experts(),
                                 Counted(routing.layers(), "layer", "layers"), routing.top_k());
  if (WorldSize(plan) == 1) return text;
  const std::string_view dispatch = DispatchOf(plan);
  return fmt::format("{}, {} on each GPU: expert {} x expert tensor {} x expert data {}{}", text,
                     routing.experts() / GroupSize(plan, pb::EXPERT), GroupSize(plan, pb::EXPERT),
                     GroupSize(plan, pb::EXPERT_TENSOR), GroupSize(plan, pb::EXPERT_DATA),
                     dispatch.empty() ? "" : fmt::format(", dispatch {}", dispatch));
}

std::string ExpertsLeftInBf16(const pb::Plan& plan) {
  if (!plan.training().fp8()) return "";
  for (const pb::Program& program : plan.programs()) {
    for (const pb::Block& block : program.blocks()) {
      for (const pb::Op& op : block.ops()) {
        if (op.grouped_gemm().x_scale() != kNoTensor) return "";
      }
    }
  }
  return fmt::format(
      "          they compute in bf16: in FP8 they need a Hopper GPU, and a multiple of {} columns on each "
      "rank\n",
      kFp8Multiple);
}

std::string Frozen(const pb::Plan& plan) {
  int64_t count = 0;
  for (const pb::Parameter& parameter : plan.parameters())
    count += parameter.frozen() ? static_cast<int64_t>(parameter.rows() * parameter.cols()) : 0;
  return count == 0 ? "" : fmt::format("  frozen  {} parameters\n", FormatCount(count));
}

// A run in fp32 is for checking, and never fast.
std::string Fallbacks(const pb::Plan& plan) {
  const std::vector<std::string> reasons = FallbackReasons(plan);
  if (reasons.empty() || plan.training().dtype() == pb::F32) return "";
  return fmt::format(
      "  slow    on a GPU, some ops take a fallback, which the predicted speed does not allow for:\n         "
      " {}\n",
      fmt::join(reasons, "\n          "));
}

std::string Saves(const pb::Plan& plan) {
  const pb::Checkpointing& saves = plan.checkpointing();
  if (saves.dir().empty()) return "nothing, because `checkpoint.dir` is not set";
  return fmt::format("{} every {} to {}, through {} of host memory a rank",
                     FormatBytes(CheckpointBytes(plan)),
                     Counted(static_cast<int64_t>(saves.interval()), "step", "steps"), saves.dir(),
                     FormatBytes(SnapshotBytes(plan)));
}

int64_t FullBatch(const pb::Plan& plan) { return plan.training().phases().rbegin()->samples(); }

std::string Layers(const pb::Program& program) {
  std::vector<std::string> ranges;
  for (const pb::Block* block : ForwardBlocks(program)) {
    if (block->layers() > 0)
      ranges.push_back(
          fmt::format("{}-{}", block->first_layer(), block->first_layer() + block->layers() - 1));
  }
  return ranges.empty() ? "none" : fmt::format("{}", fmt::join(ranges, ", "));
}

std::string Share(double seconds, const StepTime& step) {
  return fmt::format("{:.1f}%", 100 * seconds / step.seconds);
}

std::string_view DomainName(const pb::Plan& plan) {
  return plan.placement().nvlink_nodes() > 1 ? "rack" : "node";
}

// Which groups stay on NVLink.
std::string Placement(const pb::Plan& plan) {
  const std::string_view domain = DomainName(plan);
  std::vector<std::string> parts;
  for (const pb::Axis axis : {pb::TENSOR, pb::CONTEXT, pb::EXPERT, pb::DATA, pb::PIPELINE}) {
    const Spread spread = SpreadOf(plan, axis);
    if (spread.members == 1) continue;
    parts.push_back(spread.nodes == 1 ? fmt::format("{} within a {}", AxisName(axis), domain)
                                      : fmt::format("{} over {} {}s", AxisName(axis), spread.nodes, domain));
  }
  return parts.empty() ? "" : fmt::format("  groups  {}\n", fmt::join(parts, ", "));
}

std::string Speed(const pb::Plan& plan, const Prediction& prediction) {
  const Hardware& hardware = prediction.hardware;
  std::string text = fmt::format(
      "  speed   about {} a step: {} tokens/s, {:.1f}% MFU{}\n", FormatSeconds(prediction.step.seconds),
      FormatCount(std::llround(prediction.tokens_per_second)), 100 * prediction.mfu,
      WorldSize(plan) > 1
          ? fmt::format(", {} tokens/s a GPU",
                        FormatCount(std::llround(prediction.tokens_per_second / WorldSize(plan))))
          : "");
  if (plan.training().mean_document_length() == 0 && BatchFlops(plan).DependsOnDocuments())
    text +=
        "          if each sequence is one document; for shorter ones, set `data.documents.mean_length`\n";
  text += fmt::format("          with {}'s kernels", hardware.kernels);
  if (!hardware.measured_kernels.empty())
    text += hardware.measured_device.empty() ? " as measured" : " as measured on " + hardware.measured_device;
  if (WorldSize(plan) > 1) {
    const auto source = [&hardware](bool crosses_nodes) {
      return hardware.measured_links.Covers(crosses_nodes) ? " (measured)" : "";
    };
    text += fmt::format(", and for each GPU {:g} GB/s in its {}{} and {:g} Gbit/s beyond{}",
                        hardware.nvlink_bytes_per_second / 1e9, DomainName(plan), source(false),
                        hardware.network_bytes_per_second * 8 / 1e9, source(true));
  }
  if (GroupSize(plan, pb::EXPERT) > 1) {
    const double seconds = ImbalancedSeconds(plan, hardware);
    text += fmt::format(
        "\n          if the busiest expert rank gets {:g}x the mean load; at {:g}x, {} ({:+.1f}%)",
        std::max(1.0, plan.training().routing().imbalance()), kUsualImbalance, FormatSeconds(seconds),
        100 * (seconds / prediction.step.seconds - 1));
  }
  text += fmt::format("\n  finish  in {}, for {} GPU-hours; a checkpoint is {}\n",
                      FormatSeconds(prediction.run_seconds), FormatGpuHours(prediction.gpu_hours),
                      FormatBytes(CheckpointBytes(plan)));
  return text + fmt::format("  improve {}\n", Advice(plan, prediction.step));
}

std::string TimeTable(const StepTime& step) {
  std::string text;
  const auto add_row = [&](std::string_view name, double seconds) {
    text += fmt::format("{:<26}{:>12}{:>8}\n", name, FormatSeconds(seconds), Share(seconds, step));
  };
  for (const Activity activity : kActivities) {
    const double seconds = step.breakdown[activity];
    if (activity == Activity::kGemm) add_row("compute", step.breakdown.Compute());
    if (activity == Activity::kTensor) add_row("exposed communication", step.breakdown.Communication());
    if (activity == Activity::kBubble) {
      add_row("bubble", seconds);
    } else if (seconds > 0) {
      add_row(fmt::format("  {}", ActivityName(activity)), seconds);
    }
  }
  return text;
}

std::string Activations(const pb::Plan& plan) {
  const ActivationUse use = MeasureActivations(FullestProgram(plan));
  std::string text =
      fmt::format("\nactivations of the fullest rank: {} kept for the backward pass", FormatBytes(use.kept));
  if (use.logits > 0) text += fmt::format(", {} of logits", FormatBytes(use.logits));
  if (use.expert_scratch > 0)
    text += fmt::format(", {} of the experts' scratch", FormatBytes(use.expert_scratch));
  return text + "\n";
}

std::string StageTable(const pb::Plan& plan, const StepTime& step) {
  constexpr std::string_view kRow = "{:<14}{:>12}{:>12}{:>12}{:>13}{:>12}{:>8}  {}\n";
  std::string text = fmt::format(kRow, "pipeline rank", "weights", "gradients", "optimizer", "activations",
                                 "arena", "bubble", "layers");
  for (int rank = 0; rank < plan.programs_size(); ++rank) {
    const ArenaUse use = MeasureArena(plan.programs(rank));
    text += fmt::format(kRow, rank, FormatBytes(use.weights), FormatBytes(use.gradients),
                        FormatBytes(use.optimizer), FormatBytes(use.activations), FormatBytes(use.total()),
                        Share(step.ranks[rank].breakdown.Bubble(), step), Layers(plan.programs(rank)));
  }
  return text;
}

}  // namespace

// Evaluation's blocks come after them.
std::vector<const pb::Block*> ForwardBlocks(const pb::Program& program) {
  std::vector<const pb::Block*> blocks;
  for (const pb::Block& block : program.blocks()) {
    if (block.phases().starts_with('F') && std::ranges::count(blocks, block.chunk(), &pb::Block::chunk) == 0)
      blocks.push_back(&block);
  }
  return blocks;
}

std::string FormatSeconds(double seconds) {
  if (seconds == 0) return "0 s";
  if (seconds < 1e-3) return fmt::format("{:.0f} us", seconds * 1e6);
  if (seconds < 1) return fmt::format("{:.1f} ms", seconds * 1e3);
  if (seconds < 600) return fmt::format("{:.2f} s", seconds);
  if (seconds < 2 * 3600) return fmt::format("{:.0f} minutes", seconds / 60);
  if (seconds < 48 * 3600) return fmt::format("{:.1f} hours", seconds / 3600);
  return fmt::format("{:.1f} days", seconds / (24 * 3600));
}

std::string FormatGpuHours(double hours) {
  return hours < 100 ? fmt::format("{:.2f}", hours) : FormatCount(std::llround(hours));
}

std::string Summarise(const pb::Plan& plan) {
  const pb::Training& training = plan.training();
  const pb::Program& fullest = FullestProgram(plan);
  std::string text =
      fmt::format("{}: {} parameters in {}, recomputation {}\n", plan.name(),
                  FormatCount(CountParameters(plan)), PrecisionName(plan), training.recomputation());
  text += fmt::format("  layout  {}\n", Layout(plan));
  if (training.has_routing()) {
    text += fmt::format("  experts {}\n", Experts(plan));
    text += fmt::format("          {} parameters are active for a token\n",
                        FormatCount(static_cast<int64_t>(training.active_parameters())));
    text += ExpertsLeftInBf16(plan);
  }
  text += Frozen(plan) + Fallbacks(plan);
  text += fmt::format("  memory  {} arena + {} reserve, of {}{}\n", Bytes(fullest.arena_bytes()),
                      Bytes(plan.reserve_bytes()), Bytes(plan.device_bytes()),
                      Fits(plan) ? "" : ": DOES NOT FIT");
  text += fmt::format("          {}\n", Describe(MeasureArena(fullest)));
  if (const int64_t offloaded = HostArenaBytes(plan); offloaded > 0)
    text += fmt::format("  offload {} of pinned host memory a rank, and {} a node\n", FormatBytes(offloaded),
                        FormatBytes(OffloadedBytes(plan)));
  text +=
      fmt::format("  run     {} of {}{} ({} a replica), {} tokens in all\n",
                  Counted(TotalSteps(training), "step", "steps"), training.phases_size() > 1 ? "up to " : "",
                  Counted(FullBatch(plan), "sample", "samples"),
                  Counted(MicroBatches(plan, FullBatch(plan)), "micro-batch", "micro-batches"),
                  FormatCount(TotalSamples(training) * training.seq_length()));
  text += fmt::format("  data    {}\n", plan.data().paths().empty()
                                            ? "synthetic tokens"
                                            : fmt::format("{}", fmt::join(plan.data().paths(), ", ")));
  if (training.trial_seconds() > 0) {
    text += fmt::format("  trial   ends after {}, unless `data.paths` or `data.synthetic` is set\n",
                        FormatSeconds(training.trial_seconds()));
  }
  if (const std::string& start = plan.checkpointing().init_from(); !start.empty())
    text += fmt::format("  start   from the weights in {}\n", start);
  if (const HookSet hooks = AllHooks(plan.capture()); !hooks.empty())
    text += fmt::format("  capture {}{}\n", JoinHooks(hooks, ", "), plan.capture().enabled() ? "" : " (off)");
  return text + fmt::format("  saves   {}\n", Saves(plan));
}

std::string Explain(const pb::Plan& plan, const Prediction& prediction) {
  return fmt::format("{}{}{}\n{}\n{}{}", Summarise(plan), Placement(plan), Speed(plan, prediction),
                     TimeTable(prediction.step), StageTable(plan, prediction.step), Activations(plan));
}

}  // namespace mplan
