#include "compiler/tune/bounds.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "compiler/compile.h"
#include "compiler/config/layer_specs.h"
#include "compiler/cost/memory.h"
#include "compiler/ir/flops.h"
#include "compiler/passes/passes.h"
#include "compiler/pipeline/stage_layers.h"
#include "schema/nccl_memory.h"
#include "schema/tensor.h"

namespace mplan {
namespace {

// A stage's ops are fused, overlapped and packed a little differently from a short model's.
constexpr double kTimeMargin = 0.998;
constexpr double kActivationMargin = 0.99;
// A cast to one FP8 copy moves three bytes a weight, and one to both copies four.
constexpr double kOneCast = 0.75;

// A rank holds the micro-batches of its warm-up, and one more.
std::vector<int64_t> LeastSlots(const Layout& layout, int micro_batches) {
  const int64_t chunks = layout.virtual_stages;
  std::vector<int64_t> slots;
  for (int64_t later_ranks = layout.pipeline - 1; later_ranks >= 0; --later_ranks) {
    int64_t warm_up = chunks == 1 ? later_ranks : 2 * later_ranks + (chunks - 1) * layout.pipeline;
    if (PipelineOf(layout).WeavesPasses()) warm_up = 2 * later_ranks + (chunks - 1) * layout.pipeline + 1;
    if (layout.schedule == PipelineSchedule::kZeroBubbleV)
      warm_up = std::min<int64_t>(2 * layout.pipeline - 1, micro_batches);
    slots.push_back(std::min(warm_up + 1, micro_batches * chunks));
  }
  return slots;
}

// A rank does all its work after the first micro-batch has reached it, and before the last has left. Only the
// first stage's gathers and reductions are certain to hold a pass up.
double LeastSeconds(const Layout& layout, const std::vector<StageSketch>& stages, int micro_batches) {
  const ParallelSpec parallel = PipelineOf(layout);
  const bool defers = parallel.DefersWeightGradients();
  const auto first_forward = [&](int64_t stage) {
    return std::max(stages[stage].forward, stage == 0 ? stages[stage].gather : 0);
  };
  const auto last_backward = [&](int64_t stage) {
    return std::max(stages[stage].backward, stage == 0 && !defers ? stages[stage].reduce : 0) -
           stages[stage].first_saving;
  };
  double seconds = 0;
  double way_there_and_back = 0;
  for (int64_t rank = 0; rank < layout.pipeline; ++rank) {
    double work = 0;
    for (int64_t chunk = 0; chunk < layout.virtual_stages; ++chunk) {
      const int stage = parallel.StageOf(rank, chunk);
      work += (micro_batches - 1) * (stages[stage].forward + stages[stage].backward) + first_forward(stage) +
              last_backward(stage);
    }
    seconds = std::max(seconds, way_there_and_back + work);
    way_there_and_back += first_forward(rank);
    // With deferred weight gradients, a rank still works while the last micro-batch is on its way back.
    if (!defers) way_there_and_back += last_backward(rank);
  }
  return seconds;
}

// Under FSDP, each micro-batch gathers the weights, casts them for FP8, starts its gradients afresh and
// reduces them. The transfers slow the arithmetic. Both they and the casts may be free beside other
// transfers.
StageSketch WithFsdp(const StageSketch& stage, const PartCost& cost, double second_gather,
                     const Efficiencies& efficiencies) {
  // A backward pass has more attention than the mean, and so a smaller share of GEMMs.
  const double of_gemms = cost.seconds > 0 ? 0.9 * cost.gemm_seconds / cost.seconds : 0;
  const double interference = efficiencies.InterferenceWith(of_gemms);
  const auto exposed = [&cost](double seconds) { return std::max(0.0, seconds - cost.side_seconds); };
  const auto pass = [&](double work, double traffic) {
    return std::max(traffic, work + exposed(kOneCast * cost.cast_seconds) + interference * exposed(traffic));
  };
  const double backward = pass(stage.backward - stage.first_saving, second_gather + stage.reduce);
  return {.forward = pass(stage.forward, stage.gather),
          .backward = backward,
          .weight_gradients = backward - pass(stage.backward - stage.weight_gradients, second_gather)};
}

// Of one micro-batch on the busiest rank, whose exchanges share one stream.
double ExchangeSeconds(const Layout& layout, const std::vector<PartCost>& stages) {
  std::vector<double> of_ranks(layout.pipeline);
  for (int stage = 0; stage < std::ssize(stages); ++stage)
    of_ranks[PipelineOf(layout).RankOf(stage)] += stages[stage].exchange_seconds;
  return std::ranges::max(of_ranks);
}

ModelFlops FlopsOfDistinctLayers(const Config& config) {
  Spec spec = config.spec;
  spec.model = WithLayers(spec.model, DistinctLayers(spec.model));
  Module module{.spec = spec, .plan = config.settings};
  BuildDecoder(module);
  return CountFlops(module);
}

}  // namespace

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
  // A short model lacks the layers that patterns name. Training only the final norm costs the least.
  OptimizerSpec& optimizer = config_.spec.optimizer;
  optimizer.lr_factors = optimizer.weight_decays = optimizer.muon.exclude = {};
  if (!optimizer.frozen.empty()) optimizer.frozen = {"[!f]*"};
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
  const bool is_woven = config.spec.parallel.WeavesPasses();
  if (is_woven) config.spec.parallel.expert_dispatch = ExpertDispatch::kAllGather;
  const pb::Plan plan = Compile(std::move(config));
  // A pipeline has other groups, for which NCCL may need less.
  room_bytes_ = static_cast<double>(plan.device_bytes()) - static_cast<double>(plan.reserve_bytes()) +
                static_cast<double>(NcclBytes(plan) - kMarginBytes);
  return CostOf(plan, hardware_, is_woven);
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
      PartCost part = parts.kinds[kinds_[layer++]];
      if (layout.offload_activations && depth + 1 < count) part.activation_bytes = 0;
      stage = stage.Plus(part);
    }
  }
  // In a pipeline, only the head's GEMMs are known to be in the last stage.
  PartCost ends = {.seconds = usual.ends.gemm_seconds,
                   .weight_gradient_seconds = usual.ends.weight_gradient_seconds,
                   .first_saving = usual.ends.first_saving};
  if (layout.pipeline == 1) ends = usual.ends;
  ends.activation_bytes = 0;
  stages.back() = stages.back().Plus(ends);
  stages.back().scratch_bytes = std::min(usual.ends.activation_bytes, whole.ends.activation_bytes);
  return stages;
}

double FamilyBounds::OptimizerBytes(const Layout& layout, const PartCost& stage) const {
  return stage.optimizer_bytes *
         static_cast<double>(config_.spec.parallel.distributed_optimizer ? layout.pipeline : 1);
}

// The update follows all else, and the state of the mean rank has to come in for it.
double FamilyBounds::OffloadSeconds(const Layout& layout, const std::vector<PartCost>& stages) const {
  if (!layout.offload_optimizer) return 0;
  double bytes = 0;
  for (const PartCost& stage : stages) bytes += OptimizerBytes(layout, stage);
  return HostCopySeconds(bytes / static_cast<double>(layout.pipeline), hardware_);
}

double FamilyBounds::StateBytes(const Layout& layout, const PartCost& stage) const {
  const Spec& spec = config_.spec;
  double bytes =
      stage.weight_and_gradient_bytes + (layout.offload_optimizer ? 0 : OptimizerBytes(layout, stage));
  if (!layout.fsdp) return bytes;
  bytes -= stage.cast_bytes;
  for (const WeightKind kind : {kDenseWeights, kExpertWeights}) {
    const auto [weights, gradients] = stage.replicated.at(kind);
    bytes -= (weights + gradients) * (1 - 1.0 / ShardGroup(layout, spec, kind).members);
  }
  return bytes;
}

bool FamilyBounds::MayFit(const Layout& layout, const std::vector<PartCost>& stages,
                          const std::vector<int64_t>& slots) const {
  const ParallelSpec parallel = PipelineOf(layout);
  bool has_room_to_work = false;
  for (int64_t rank = 0; rank < layout.pipeline; ++rank) {
    double bytes = 0;
    double slot_bytes = 0;
    for (int64_t chunk = 0; chunk < layout.virtual_stages; ++chunk) {
      const int stage = parallel.StageOf(rank, chunk);
      bytes += StateBytes(layout, stages[stage]);
      // Beside what its layers keep, a slot holds the output and the gradients that pass between stages.
      const double passed_bytes = (stage == 0 ? 2 : 3) * MessageBytes(layout);
      // The last stage needs no slot for them, as its backward pass follows at once.
      if (stage + 1 < std::ssize(stages))
        slot_bytes = std::max(slot_bytes, stages[stage].activation_bytes + passed_bytes);
      if (parallel.WeavesPasses()) slot_bytes = std::max(slot_bytes, stages[stage].activation_bytes);
    }
    double activation_bytes = static_cast<double>(slots[rank]) * slot_bytes;
    if (rank == parallel.RankOf(parallel.Stages() - 1))
      activation_bytes = std::max(activation_bytes, stages.back().activation_bytes);
    if (bytes + kActivationMargin * activation_bytes > room_bytes_) return false;
    has_room_to_work |= bytes + kActivationMargin * stages.back().scratch_bytes <= room_bytes_;
  }
  return has_room_to_work;
}

StageSketch FamilyBounds::Sketch(const Layout& layout, const PartCost& stage) const {
  StageSketch sketch = {.forward = stage.forward_seconds,
                        .backward = stage.seconds - stage.forward_seconds,
                        .weight_gradients = stage.weight_gradient_seconds,
                        .first_saving = stage.first_saving};
  const Spec& spec = config_.spec;
  if (!spec.parallel.distributed_optimizer) return sketch;
  for (const WeightKind kind : {kDenseWeights, kExpertWeights}) {
    const Spread group = ShardGroup(layout, spec, kind);
    const auto [weights, gradients] = stage.replicated.at(kind);
    // Experts' gradients are never deferred, so their reduction may come earlier than the sketch has it.
    if (group.members == 1 || weights <= 0 || (kind == kExpertWeights && !layout.fsdp)) continue;
    sketch.gather += LeastCollectiveSeconds(pb::Collective::ALL_GATHER, group, weights, hardware_);
    sketch.reduce += LeastCollectiveSeconds(pb::Collective::REDUCE_SCATTER, group, gradients, hardware_);
  }
  if (!layout.fsdp) return sketch;
  // Without a pipeline, some of the weights stay for the backward pass, and in a small model all.
  const double second_gather = layout.pipeline > 1 ? sketch.gather : 0;
  return WithFsdp(sketch, stage, second_gather, hardware_.efficiencies);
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
  return MessageSeconds(MessageBytes(layout), stride >= spec.cluster.NvlinkGpus(), hardware_);
}

Bound FamilyBounds::Of(const Layout& layout, bool closer) {
  const Spec& spec = config_.spec;
  const auto micro_batches =
      static_cast<int>(spec.train.global_batch * layout.pipeline / (spec.parallel.data * layout.micro_batch));
  // The compiler may choose either way to run the transfers.
  std::vector<ScheduleSketch> schedules;
  for (const Transfers transfers : {Transfers::kBlocking, Transfers::kOverlapped}) {
    if (closer && (transfers == Transfers::kBlocking || MayOverlapTransfers(PipelineOf(layout))))
      schedules.emplace_back(layout, micro_batches, TransferSeconds(layout), transfers);
  }
  std::vector<int64_t> slots = closer ? schedules.front().Slots() : LeastSlots(layout, micro_batches);
  if (closer) std::ranges::transform(slots, schedules.back().Slots(), slots.begin(), std::ranges::min);

  const int64_t most = layout.recompute == Recompute::kAuto ? spec.model.layers : 0;
  std::vector<PartCost> stages =
      Stages(layout, layout.recompute == Recompute::kFull ? spec.model.layers : most);
  bool may_fit = MayFit(layout, stages, slots);
  for (int64_t whole_layers = 1; may_fit && whole_layers <= most; ++whole_layers) {
    stages = Stages(layout, whole_layers);
    if (MayFit(layout, stages, slots)) break;
  }
  // In the place of whole layers, the compiler may give up one of the weights' two FP8 casts.
  if (most > 0 && !layout.fsdp && KeepsFp8Weights(spec)) {
    std::vector<PartCost> lean = Stages(layout, 0);
    for (PartCost& stage : lean) stage.weight_and_gradient_bytes -= stage.cast_bytes / 2;
    if (MayFit(layout, lean, slots)) {
      may_fit = true;
      stages = std::move(lean);
    }
  }
  std::vector<StageSketch> sketches;
  sketches.reserve(stages.size());
  for (const PartCost& stage : stages) sketches.push_back(Sketch(layout, stage));
  double seconds =
      closer ? std::numeric_limits<double>::infinity() : LeastSeconds(layout, sketches, micro_batches);
  for (ScheduleSketch& schedule : schedules)
    seconds = std::min(seconds, std::move(schedule).Seconds(sketches));
  seconds = std::max(seconds, micro_batches * ExchangeSeconds(layout, stages));
  return {.seconds = kTimeMargin * (seconds + OffloadSeconds(layout, stages)), .may_fit = may_fit};
}

}  // namespace mplan
