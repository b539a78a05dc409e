#include "compiler/config/plan_settings.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "compiler/config/captured_layers.h"
#include "compiler/config/run_length.h"
#include "schema/hooks.h"
#include "support/units.h"

namespace mplan {
namespace {

pb::DType ComputeType(Precision precision) {
  switch (precision) {
    case Precision::kFp32: return pb::F32;
    case Precision::kBf16:
    case Precision::kFp8: return pb::BF16;
    case Precision::kFp16: return pb::F16;
  }
  return pb::F32;
}

pb::LearningRate::Decay DecayOf(FinalDecay style) {
  switch (style) {
    case FinalDecay::kExponential: return pb::LearningRate::EXPONENTIAL;
    case FinalDecay::kLinear: return pb::LearningRate::LINEAR;
    case FinalDecay::kCosine: return pb::LearningRate::COSINE;
    case FinalDecay::kMinusSqrt: return pb::LearningRate::MINUS_SQRT;
  }
  return pb::LearningRate::CONSTANT;
}

pb::LearningRate::Decay DecayOf(const OptimizerSpec& optimizer) {
  switch (optimizer.schedule) {
    case RateSchedule::kConstant: return pb::LearningRate::CONSTANT;
    case RateSchedule::kLinear: return pb::LearningRate::LINEAR;
    case RateSchedule::kCosine: return pb::LearningRate::COSINE;
    case RateSchedule::kInverseSquareRoot: return pb::LearningRate::INVERSE_SQUARE_ROOT;
    case RateSchedule::kWarmupStableDecay: return DecayOf(optimizer.wsd_decay_style);
  }
  return pb::LearningRate::CONSTANT;
}

// At most one of them is above 0.
pb::Duration DurationOf(int64_t steps, int64_t samples, int64_t tokens = 0) {
  pb::Duration duration;
  if (steps == 0 && samples + tokens > 0)
    duration.set_unit(samples > 0 ? pb::Duration::SAMPLES : pb::Duration::TOKENS);
  duration.set_count(steps + samples + tokens);
  return duration;
}

pb::Duration LengthOf(const TrainSpec& train) { return DurationOf(train.steps, train.samples, train.tokens); }

void FillTraining(const Spec& spec, pb::Training& training) {
  *training.mutable_length() = LengthOf(spec.train);
  for (const BatchPhase& phase : BatchPhases(spec, RunSteps(spec))) {
    pb::BatchPhase& added = *training.add_phases();
    added.set_steps(phase.steps);
    added.set_samples(phase.samples);
  }
  training.set_micro_batch(spec.train.micro_batch);
  training.set_seq_length(spec.model.seq_length);
  training.set_vocab(spec.model.vocab);
  training.set_dtype(ComputeType(spec.train.precision));
  training.set_fp8(spec.train.precision == Precision::kFp8);
  training.set_deterministic(spec.train.deterministic);
  training.set_eval_interval(spec.train.eval_interval);
  training.set_eval_steps(spec.train.eval_steps);
  training.set_eval_samples(RunningBatch(spec, spec.train.global_batch));
  training.set_mean_document_length(spec.data.documents.mean_length);
  for (const int64_t step : spec.train.skip_steps) training.add_skip_steps(step);
}

void FillLossScale(const LossScaleSpec& spec, pb::LossScale& scale) {
  const bool fixed = spec.fixed > 0;
  scale.set_initial(fixed ? spec.fixed : spec.initial);
  scale.set_minimum(fixed ? spec.fixed : spec.minimum);
  scale.set_window(fixed ? 0 : spec.window);
  scale.set_hysteresis(fixed ? 0 : spec.hysteresis);
}

void FillDurations(const Spec& spec, pb::LearningRate& rate) {
  const OptimizerSpec& given = spec.optimizer;
  const pb::Duration own = DurationOf(given.decay_steps, given.decay_samples);
  *rate.mutable_length() = own.count() > 0 ? own : LengthOf(spec.train);
  *rate.mutable_warmup() = DurationOf(given.warmup_steps, given.warmup_samples);
  rate.set_warmup_fraction(given.warmup_fraction);
  if (given.schedule == RateSchedule::kWarmupStableDecay)
    *rate.mutable_final_decay() = DurationOf(given.wsd_decay_steps, given.wsd_decay_samples);
}

void FillOptimizer(const Spec& spec, pb::Optimizer& optimizer) {
  const RateLandmarks marks = FindRateLandmarks(spec);
  pb::LearningRate& rate = *optimizer.mutable_rate();
  rate.set_initial(spec.optimizer.warmup_start_lr);
  rate.set_peak(spec.optimizer.lr);
  rate.set_minimum(spec.optimizer.min_lr);
  rate.set_warmup_end(marks.warmup_end);
  rate.set_decay_start(marks.decay_start);
  rate.set_decay_end(marks.decay_end);
  rate.set_decay(DecayOf(spec.optimizer));
  FillDurations(spec, rate);
  optimizer.set_clip(spec.optimizer.clip);
  optimizer.set_skip_sigmas(spec.optimizer.skip_sigmas);
  if (spec.train.precision == Precision::kFp16)
    FillLossScale(spec.optimizer.loss_scale, *optimizer.mutable_loss_scale());
}

// A dataset that is named twice has one loss.
void ListEvaluated(const DataSpec& spec, pb::Data& data) {
  for (const bool whole : {false, true}) {
    std::set<std::string> seen;
    for (const std::string& path : whole ? spec.validation_paths : spec.paths) {
      if (!seen.insert(PlainDatasetPath(path)).second) continue;
      pb::Data::Evaluated& dataset = *data.add_evaluated();
      dataset.set_path(path);
      dataset.set_whole(whole);
    }
  }
}

// The requests decide how many epochs are shuffled together, and so the sample order. Those for the blend are
// Megatron-LM's.
void FillData(const Spec& spec, pb::Data& data) {
  for (const std::string& path : spec.data.paths) data.add_paths(path);
  for (const double weight : spec.data.weights) data.add_weights(weight);
  for (const double share : spec.data.split) data.add_split(share);
  data.set_seed(spec.train.seed);
  if (!spec.data.paths.empty()) data.set_cache_dir(spec.data.cache_dir);
  data.set_cyclic(spec.data.order == SampleOrder::kCyclic && !spec.data.paths.empty());
  if (spec.data.documents.Matter()) data.set_end_token(spec.data.documents.end_token);

  const int64_t steps = RunSteps(spec);
  data.add_requested_samples(std::max(NominalSamples(spec), SamplesIn(BatchPhases(spec, steps))));
  if (spec.train.eval_steps > 0 && spec.data.eval_mode == EvalMode::kPerSource)
    ListEvaluated(spec.data, data);
  if (data.evaluated().empty()) {
    data.add_requested_samples(spec.data.HasValidation() ? BlendValidationSamples(spec, steps) : 0);
    data.add_requested_samples(spec.data.HasTest() ? spec.train.eval_steps * spec.train.global_batch : 0);
    return;
  }
  const int64_t each = spec.train.eval_steps * RunningBatch(spec, spec.train.global_batch);
  data.add_requested_samples(spec.data.HasValidation() || !spec.data.validation_paths.empty() ? each : 0);
  data.add_requested_samples(spec.data.HasTest() ? each : 0);
}

void FillCheckpointing(const Spec& spec, pb::Checkpointing& checkpointing) {
  checkpointing.set_init_from(spec.checkpoint.init_from);
  checkpointing.set_branch_from(spec.checkpoint.branch_from);
  if (spec.checkpoint.dir.empty()) return;
  checkpointing.set_dir(spec.checkpoint.dir);
  checkpointing.set_interval(spec.checkpoint.interval);
  checkpointing.set_keep(spec.checkpoint.keep);
  checkpointing.set_margin_seconds(spec.checkpoint.margin_seconds);
  checkpointing.set_minutes(spec.checkpoint.minutes);
  checkpointing.set_mtbf_hours(spec.checkpoint.mtbf_hours);
  checkpointing.set_keep_every(spec.checkpoint.keep_every);
}

void FillCapture(const Spec& spec, pb::Plan& plan) {
  const CaptureSpec& wanted = spec.capture;
  pb::Capture capture;
  for (const pb::Hook hook : ReadHooks(wanted.hooks)) capture.add_train_hooks(hook);
  for (const auto& [names, hooks] : {std::pair(&wanted.valid_hooks, capture.mutable_valid_hooks()),
                                     std::pair(&wanted.test_hooks, capture.mutable_test_hooks())}) {
    for (const pb::Hook hook : ReadHooks(*names)) {
      if (spec.train.eval_steps > 0 && !InfoOf(hook).OfStep()) hooks->Add(hook);
    }
  }
  if (AllHooks(capture).empty() && !wanted.enabled) return;
  capture.set_enabled(wanted.enabled);
  capture.set_interval(wanted.interval);
  capture.set_host_bytes(static_cast<uint64_t>(wanted.host_gib * kGiB));
  capture.set_model_id(wanted.model_id);
  capture.set_dir(wanted.dir);
  capture.set_db_host(wanted.db_host);
  capture.set_db_port(wanted.db_port);
  capture.set_db_database(wanted.db_database);
  capture.set_db_table(wanted.db_table);
  capture.set_db_user(wanted.db_user);
  capture.set_db_tls(wanted.db_tls);
  capture.set_db_ca_file(wanted.db_ca_file);
  capture.set_spool_dir(wanted.spool_dir);
  capture.set_spool_bytes(static_cast<uint64_t>(wanted.spool_gib * kGiB));
  for (const int64_t layer : CapturedLayers(spec)) capture.add_layers(layer);
  capture.set_model_layers(spec.model.layers);
  capture.set_top_logits(wanted.top_logits);
  *plan.mutable_capture() = std::move(capture);
}

void FillJob(const JobSpec& spec, pb::Job& job) {
  job.set_partition(spec.partition);
  job.set_account(spec.account);
  job.set_time_limit(spec.time_limit);
  job.set_cpus_per_task(spec.cpus_per_task);
  job.set_memory_gib(spec.memory_gib);
  job.set_qos(spec.qos);
  job.set_exclusive(spec.exclusive);
  job.set_restarts(spec.restarts);
  job.set_spare_nodes(spec.spare_nodes);
  for (const std::string& directive : spec.directives) job.add_directives(directive);
  job.set_container_runtime(spec.container_runtime);
  job.set_container_image(spec.container_image);
  for (const std::string& mount : spec.container_mounts) job.add_container_mounts(mount);
  for (const std::string& variable : spec.environment) job.add_environment(variable);
}

}  // namespace

std::string PlainDatasetPath(const std::string& path) {
  std::filesystem::path plain = std::filesystem::path(path).lexically_normal();
  if (plain.extension() == ".bin" || plain.extension() == ".idx") plain.replace_extension();
  return plain;
}

pb::Target TargetOf(const ClusterSpec& cluster) {
  static_assert(static_cast<int>(GpuArchitecture::kBlackwell) == pb::Target::Architecture_MAX);
  pb::Target target;
  target.set_architecture(static_cast<pb::Target::Architecture>(cluster.gpu_arch));
  target.set_flops(cluster.gpu_tflops * 1e12);
  target.set_memory_bytes_per_second(cluster.gpu_memory_gb_per_s * 1e9);
  target.set_nvlink_bytes_per_second(cluster.nvlink_gb_per_s * 1e9);
  target.set_network_bytes_per_second(cluster.network_gbit_per_s * 1e9 / 8);
  target.set_host_bytes_per_second(cluster.pcie_gb_per_s * 1e9);
  if (cluster.efficiency == Efficiency::kMegatron) {
    target.set_kernels(pb::Target::MEGATRON);
    return target;
  }
  target.set_measured_device(cluster.measured.device);
  for (const std::string& line : cluster.measured.kernels) target.add_measured_kernels(line);
  for (const std::string& line : cluster.measured.collectives) target.add_measured_collectives(line);
  return target;
}

pb::Plan PlanSettings(const Spec& spec) {
  pb::Plan plan;
  *plan.mutable_target() = TargetOf(spec.cluster);
  FillTraining(spec, *plan.mutable_training());
  FillOptimizer(spec, *plan.mutable_optimizer());
  FillData(spec, *plan.mutable_data());
  plan.mutable_logging()->set_interval(spec.log.interval);
  plan.mutable_logging()->set_norms_interval(spec.log.norms_interval);
  plan.mutable_logging()->set_tensorboard_dir(spec.log.tensorboard_dir);
  FillCheckpointing(spec, *plan.mutable_checkpointing());
  FillCapture(spec, plan);
  FillJob(spec.job, *plan.mutable_job());
  return plan;
}

}  // namespace mplan
