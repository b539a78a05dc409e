#include "compiler/tune/bounds.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "compiler/compile.h"
#include "compiler/config/layer_specs.h"
#include "compiler/cost/block_time.h"
#include "compiler/cost/memory.h"
#include "compiler/ir/flops.h"
#include "compiler/ir/uses.h"
#include "compiler/pipeline/stage_layers.h"
#include "schema/nccl_memory.h"
#include "schema/operands.h"
#include "schema/ops/traits.h"
#include "schema/state.h"
#include "schema/tensor.h"
#include "support/units.h"

namespace mplan {
namespace {

// A stage's ops are fused, overlapped and packed a little differently from a short model's.
constexpr double kTimeMargin = 0.998;
constexpr double kActivationMargin = 0.99;

// A rank holds the micro-batches of its warm-up, and one more.
std::vector<int64_t> LeastSlots(const Layout& layout, int micro_batches) {
  const int64_t chunks = layout.virtual_stages;
  std::vector<int64_t> slots;
  for (int64_t later_ranks = layout.pipeline - 1; later_ranks >= 0; --later_ranks) {
    const int64_t warm_up = chunks == 1 ? later_ranks : 2 * later_ranks + (chunks - 1) * layout.pipeline;
    slots.push_back(std::min(warm_up + 1, micro_batches * chunks));
  }
  return slots;
}

// A rank does all its work after the first micro-batch has reached it, and before the last has left.
double LeastSeconds(const Layout& layout, const std::vector<StageSketch>& stages, int micro_batches,
                    double transfer) {
  const auto first_forward = [](const StageSketch& stage) { return std::max(stage.forward, stage.gather); };
  const auto last_backward = [](const StageSketch& stage) {
    return std::max(stage.backward, stage.reduce) - stage.first_saving;
  };
  double seconds = 0;
  double way_there_and_back = 0;
  for (int64_t rank = 0; rank < layout.pipeline; ++rank) {
    const bool is_inner = rank > 0 && rank + 1 < layout.pipeline;
    const auto sends = static_cast<double>(2 * layout.virtual_stages - (is_inner ? 0 : 1));
    double work = micro_batches * sends * transfer;
    for (int64_t index = rank; index < std::ssize(stages); index += layout.pipeline) {
      const StageSketch& stage = stages[index];
      work += (micro_batches - 1) * (stage.forward + stage.backward) + first_forward(stage) +
              last_backward(stage);
    }
    seconds = std::max(seconds, way_there_and_back + work);
    way_there_and_back += first_forward(stages[rank]);
    // With deferred weight gradients, a rank still works while the last micro-batch is on its way back.
    if (layout.schedule != PipelineSchedule::kZeroBubble) way_there_and_back += last_backward(stages[rank]);
  }
  return seconds;
}

ModelFlops FlopsOfDistinctLayers(const Config& config) {
  Spec spec = config.spec;
  spec.model = WithLayers(spec.model, DistinctLayers(spec.model));
  Module module{.spec = spec, .plan = config.settings};
  BuildDecoder(module);
  return CountFlops(module);
}

}  // namespace

PartCost PartCost::Plus(const PartCost& other, double times) const {
  return {.seconds = seconds + times * other.seconds,
          .forward_seconds = forward_seconds + times * other.forward_seconds,
          .gemm_seconds = gemm_seconds + times * other.gemm_seconds,
          .weight_gradient_seconds = weight_gradient_seconds + times * other.weight_gradient_seconds,
          .first_saving = first_saving + times * other.first_saving,
          .weight_bytes = weight_bytes + times * other.weight_bytes,
          .gradient_bytes = gradient_bytes + times * other.gradient_bytes,
          .optimizer_bytes = optimizer_bytes + times * other.optimizer_bytes,
          .activation_bytes = activation_bytes + times * other.activation_bytes};
}

FamilyBounds::FamilyBounds(Config config, const Hardware& hardware)
    : config_(std::move(config)), hardware_(hardware) {
  // One micro-batch, with the pipeline's ranks as further replicas.
  ParallelSpec& parallel = config_.spec.parallel;
  parallel.data *= std::exchange(parallel.pipeline, 1);
  parallel.micro_batch_group = 1;
  pb::Training& training = *config_.settings.mutable_training();
  config_.spec.train.global_batch = training.phases().rbegin()->samples();
  training.clear_eval_steps();
  training.clear_phases();
  pb::BatchPhase& phase = *training.add_phases();
  phase.set_steps(1);
  phase.set_samples(parallel.data * config_.spec.train.micro_batch);
  config_.origins.clear();
  config_.settings.clear_config_json();
  config_.settings.clear_capture();
  const ModelSpec& model = config_.spec.model;
  distinct_ = DistinctLayers(model);
  flops_ = FlopsOfDistinctLayers(config_);
  const std::vector<double> of_kind = std::exchange(flops_.layers, {});
  for (const LayerSpec& layer : model.layer_specs) {
    kinds_.push_back(std::ranges::find(distinct_, layer) - distinct_.begin());
    flops_.layers.push_back(of_kind[kinds_.back()]);
  }
  PartsWith(Recompute::kNone);
}

PartCost FamilyBounds::MeasureModel(std::vector<LayerSpec> layers, Recompute recompute) {
  Config config = config_;
  config.spec.model = WithLayers(config.spec.model, std::move(layers));
  config.spec.train.recompute = recompute;
  // Its traffic depends on the pipeline, and leaving it out keeps the bound low enough.
  config.spec.parallel.fsdp = false;
  const pb::Plan plan = Compile(config);
  const pb::Program& program = plan.programs(0);
  BlockTimer timer(plan, hardware_);
  const pb::Block& both_passes = program.blocks(0);
  const BlockTime usual = timer.Time(program, both_passes, {});
  const BlockTime first = timer.Time(program, both_passes, {.first = true});
  const ArenaUse use = MeasureArena(program);
  // A pipeline has other groups, for which NCCL may need less.
  room_bytes_ = static_cast<double>(plan.device_bytes()) - static_cast<double>(plan.reserve_bytes()) +
                static_cast<double>(NcclBytes(plan) - kMarginBytes);
  double forward_seconds = 0;
  double weight_gradient_seconds = 0;
  for (const TimedOp& op : usual.ops) {
    if (Writes(*op.op, FindState(program, kLossTotal))) forward_seconds = op.start;
    if (IsGemm(TraitsOf(*op.op).cost) && op.op->accumulation() != pb::Op::OVERWRITE)
      weight_gradient_seconds += op.end - op.start;
  }
  return {.seconds = usual.seconds,
          .forward_seconds = forward_seconds,
          .gemm_seconds = usual.breakdown[Activity::kGemm],
          .weight_gradient_seconds = weight_gradient_seconds,
          .first_saving = usual.breakdown[Activity::kGemm] - first.breakdown[Activity::kGemm],
          .weight_bytes = static_cast<double>(use.weights),
          .gradient_bytes = static_cast<double>(use.gradients),
          .optimizer_bytes = static_cast<double>(use.optimizer),
          .activation_bytes = static_cast<double>(use.activations)};
}

const FamilyBounds::Parts& FamilyBounds::PartsWith(Recompute recompute) {
  if (const auto found = parts_.find(recompute); found != parts_.end()) return found->second;
  const PartCost shortest = MeasureModel(distinct_, recompute);
  Parts parts = {.ends = shortest};
  for (const LayerSpec& kind : distinct_) {
    std::vector<LayerSpec> layers = distinct_;
    layers.insert(std::ranges::find(layers, kind), kind);
    parts.kinds.push_back(MeasureModel(std::move(layers), recompute).Plus(shortest, -1));
    parts.ends = parts.ends.Plus(parts.kinds.back(), -1);
  }
  return parts_[recompute] = std::move(parts);
}

// The first `whole_layers` of each stage run forward twice.
std::vector<PartCost> FamilyBounds::Stages(const Layout& layout, int64_t whole_layers) {
  const Parts& usual =
      PartsWith(layout.recompute == Recompute::kNone ? Recompute::kNone : Recompute::kSelective);
  const Parts& whole = whole_layers > 0 ? PartsWith(Recompute::kFull) : usual;
  const auto [balanced, is_new] = balanced_.try_emplace(layout.pipeline * layout.virtual_stages);
  if (is_new) balanced->second = BalancedLayers(flops_, balanced->first);
  std::vector<PartCost> stages;
  int64_t layer = 0;
  for (const int64_t count : balanced->second) {
    PartCost& stage = stages.emplace_back();
    for (int64_t depth = 0; depth < count; ++depth) {
      const Parts& parts = depth < whole_layers ? whole : usual;
      stage = stage.Plus(parts.kinds[kinds_[layer++]]);
    }
  }
  // In a pipeline, only the head's GEMMs are known to be in the last stage.
  PartCost ends = {.seconds = usual.ends.gemm_seconds,
                   .weight_gradient_seconds = usual.ends.weight_gradient_seconds,
                   .first_saving = usual.ends.first_saving};
  if (layout.pipeline == 1) ends = usual.ends;
  ends.activation_bytes = 0;
  stages.back() = stages.back().Plus(ends);
  return stages;
}

bool FamilyBounds::MayFit(const Layout& layout, const std::vector<PartCost>& stages,
                          const std::vector<int64_t>& slots) const {
  const auto optimizer_growth =
      static_cast<double>(config_.spec.parallel.distributed_optimizer ? layout.pipeline : 1);
  const ParallelSpec& parallel = config_.spec.parallel;
  // Experts can have more replicas than the other weights.
  const int64_t replicas = parallel.data / layout.pipeline * layout.context *
                           (config_.spec.model.moe.experts > 0 ? layout.tensor : 1);
  const auto shards = static_cast<double>(parallel.fsdp ? replicas : 1);
  for (int64_t rank = 0; rank < layout.pipeline; ++rank) {
    double bytes = 0;
    double slot_bytes = 0;
    for (int64_t stage = rank; stage < std::ssize(stages); stage += layout.pipeline) {
      bytes += (stages[stage].weight_bytes + stages[stage].gradient_bytes) / shards +
               stages[stage].optimizer_bytes * optimizer_growth;
      // Beside what its layers keep, a slot holds the output and the gradients that pass between stages.
      const double passed_bytes = (stage == 0 ? 2 : 3) * MessageBytes(layout);
      // The last stage needs no slot for them, as its backward pass follows at once.
      if (stage + 1 < std::ssize(stages))
        slot_bytes = std::max(slot_bytes, stages[stage].activation_bytes + passed_bytes);
    }
    double activation_bytes = static_cast<double>(slots[rank]) * slot_bytes;
    if (rank + 1 == layout.pipeline)
      activation_bytes = std::max(activation_bytes, stages.back().activation_bytes);
    if (bytes + kActivationMargin * activation_bytes > room_bytes_) return false;
  }
  return true;
}

StageSketch FamilyBounds::Sketch(const Layout& layout, const PartCost& stage) const {
  StageSketch sketch = {.forward = stage.forward_seconds,
                        .backward = stage.seconds - stage.forward_seconds,
                        .weight_gradients = stage.weight_gradient_seconds,
                        .first_saving = stage.first_saving};
  const Spec& spec = config_.spec;
  const int64_t members = spec.parallel.data / layout.pipeline * layout.context;
  // Anything but one ring over all replicas, within its block, is taken to be free.
  if (members == 1 || spec.model.moe.experts > 0 || !spec.parallel.distributed_optimizer ||
      spec.parallel.fsdp || spec.parallel.optimizer_instances > 1 ||
      hardware_.efficiencies.replicas_in_background)
    return sketch;
  const int64_t fewest_nodes = CeilDiv(members, CeilDiv(spec.cluster.gpus_per_node, layout.tensor));
  const Spread spread = {static_cast<int>(members), static_cast<int>(fewest_nodes)};
  sketch.gather = LeastCollectiveSeconds(pb::Collective::ALL_GATHER, spread, stage.weight_bytes, hardware_);
  sketch.reduce =
      LeastCollectiveSeconds(pb::Collective::REDUCE_SCATTER, spread, stage.gradient_bytes, hardware_);
  return sketch;
}

double FamilyBounds::MessageBytes(const Layout& layout) const {
  const ModelSpec& model = config_.spec.model;
  const int64_t elements =
      layout.micro_batch * model.seq_length * model.hidden / (layout.tensor * layout.context);
  return static_cast<double>(elements * ElementBytes(config_.settings.training().dtype()));
}

double FamilyBounds::TransferSeconds(const Layout& layout) const {
  if (layout.pipeline == 1) return 0;
  const Spec& spec = config_.spec;
  const int64_t stride = spec.parallel.order == RankOrder::kDataThenPipeline
                             ? spec.cluster.Gpus() / layout.pipeline
                             : layout.tensor * layout.context;
  return MessageSeconds(MessageBytes(layout), stride >= spec.cluster.gpus_per_node, hardware_);
}

Bound FamilyBounds::Of(const Layout& layout, bool closer) {
  const Spec& spec = config_.spec;
  const auto micro_batches =
      static_cast<int>(spec.train.global_batch * layout.pipeline / (spec.parallel.data * layout.micro_batch));
  const double transfer = TransferSeconds(layout);
  std::optional<ScheduleSketch> schedule;
  if (closer) schedule.emplace(layout, micro_batches, transfer);
  const std::vector<int64_t> slots = schedule ? schedule->Slots() : LeastSlots(layout, micro_batches);

  const int64_t most = layout.recompute == Recompute::kAuto ? spec.model.layers : 0;
  std::vector<PartCost> stages =
      Stages(layout, layout.recompute == Recompute::kFull ? spec.model.layers : most);
  const bool may_fit = MayFit(layout, stages, slots);
  for (int64_t whole_layers = 1; may_fit && whole_layers <= most; ++whole_layers) {
    stages = Stages(layout, whole_layers);
    if (MayFit(layout, stages, slots)) break;
  }
  std::vector<StageSketch> sketches;
  sketches.reserve(stages.size());
  for (const PartCost& stage : stages) sketches.push_back(Sketch(layout, stage));
  const double seconds = schedule ? std::move(*schedule).Seconds(sketches)
                                  : LeastSeconds(layout, sketches, micro_batches, transfer);
  return {.seconds = kTimeMargin * seconds, .may_fit = may_fit};
}

}  // namespace mplan
