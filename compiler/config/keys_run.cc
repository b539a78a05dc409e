// The keys of [train], the rate's schedule, [data], [checkpoint], [log] and [job].
#include <algorithm>

#include "compiler/config/keys.h"
#include "compiler/config/text.h"
#include "support/units.h"

namespace mplan {
namespace {

constexpr double kMaxBatch = 1 << 24;
constexpr double kMaxSteps = 1e10;
constexpr double kMaxSamples = 1e15;

bool IsName(std::string_view text) { return text.find_first_of(" \"'\\#") == std::string_view::npos; }

bool IsTimeLimit(std::string_view text) {
  const auto is_number = [](std::string_view part) {
    return !part.empty() && std::ranges::all_of(part, IsDigit);
  };
  const size_t dash = text.find('-');
  if (dash != std::string_view::npos && !is_number(text.substr(0, dash))) return false;
  const std::vector<std::string_view> parts = Split(text.substr(dash + 1), ":");
  return text.empty() || (parts.size() <= 3 && std::ranges::all_of(parts, is_number));
}

bool IsAssignment(std::string_view text) {
  const std::string_view name = text.substr(0, text.find('='));
  return !name.empty() && name.size() < text.size() && !IsDigit(name[0]) &&
         std::ranges::all_of(name, IsNameCharacter);
}

bool IsDirective(std::string_view text) {
  return text.starts_with('-') && std::ranges::none_of(text, IsControl);
}

}  // namespace

void KeyTable::DeclareBatches() {
  TrainSpec& train = spec_.train;
  const Condition ramps{"`train.ramp_up.samples` above 0", {"train.ramp_up.samples"}, [&train] {
                          return train.ramp_up.samples > 0;
                        }};
  Add("train.steps", train.steps, "The run's length in optimizer steps.")
      .Required()
      .InGroup("length")
      .Between(1, kMaxSteps)
      .KnownAs("train_iters train_steps max_steps max_iters num_steps iterations");
  Add("train.samples", train.samples, "The run's length in samples.")
      .InGroup("length")
      .Between(1, kMaxSamples)
      .KnownAs("train_samples");
  Add("train.tokens", train.tokens, "The run's length in tokens.")
      .InGroup("length")
      .Between(1, 1e18)
      .KnownAs("train_tokens");
  Add("train.micro_batch", train.micro_batch, "Samples that a replica runs at a time.")
      .Changes(Effect::kNone)
      .Default(1)
      .Between(1, 1 << 16)
      .KnownAs("micro_batch_size per_device_train_batch_size mbs");
  Add("train.global_batch", train.global_batch, "Samples in one step, over all replicas and micro-batches.")
      .Required()
      .Between(1, kMaxBatch)
      .KnownAs("global_batch_size batch_size batch gbs");
  Add("train.round_batch_down", train.round_batch_down,
      "Round a batch down to one that the replicas can share.")
      .Default(false)
      .KnownAs("decrease_batch_size_if_needed");
  Add("train.ramp_up.samples", train.ramp_up.samples, "Samples over which the batch grows to `global_batch`.")
      .IfUnset("no ramp-up")
      .Between(0, kMaxSamples);
  Add("train.ramp_up.start", train.ramp_up.start, "The first step's batch.")
      .Between(1, kMaxBatch)
      .Needs(ramps)
      .KnownAs("rampup_batch_size");
  Add("train.ramp_up.increment", train.ramp_up.increment, "Samples that the batch grows by at a time.")
      .Between(1, kMaxBatch)
      .Needs(ramps);
}

void KeyTable::DeclareTraining() {
  TrainSpec& train = spec_.train;
  Add("train.precision", train.precision,
      "The format of weights and activations. `fp8` is bf16, with FP8 in the GEMMs of the layers and their "
      "experts.")
      .OneOf("fp32|float32|f32|float bf16|bfloat16 fp16|float16|f16|half fp8|float8")
      .Default("bf16")
      .KnownAs("dtype torch_dtype mixed_precision bf16 fp16");
  Add("train.fp8_recipe", train.fp8_recipe,
      "How FP8 values are scaled: each tensor by the amax of earlier steps, or each block of 128 by its own, "
      "as in DeepSeek-V3.")
      .OneOf("delayed blockwise")
      .Default("delayed")
      .Needs({"fp8", {"train.precision"}, [&train] { return train.precision == Precision::kFp8; }});
  Add("train.fp8_head", train.fp8_head, "Run the output layer's GEMMs in FP8 too.")
      .Default(false)
      .Needs({"fp8, with untied embeddings",
              {"train.precision", "model.tie_embeddings"},
              [this] { return spec_.train.precision == Precision::kFp8 && !spec_.model.tie_embeddings; }},
             false);
  Add("train.fp8_attention", train.fp8_attention,
      "Run attention's forward pass in FP8 too, in the layers without a window.")
      .Default(false)
      .Needs({"fp8", {"train.precision"}, [&train] { return train.precision == Precision::kFp8; }}, false);
  Add("train.keep_fp8_weights", train.keep_fp8_weights,
      "Cast the weights once a step, for 2 more bytes each, and not in every micro-batch.")
      .Changes(Effect::kNone)
      .Default(true)
      .Needs({"fp8, without FSDP", {"train.precision", "parallel.fsdp"}, [this] {
                return spec_.train.precision == Precision::kFp8 && !spec_.parallel.fsdp;
              }});
  Add("train.offload_activations", train.offload_activations,
      "Keep the layers' activations in host memory between the forward and the backward pass.")
      .Changes(Effect::kNone)
      .Default(false)
      .Needs({"a stage of several layers",
              {"model.layers", "parallel.pipeline", "parallel.virtual_stages"},
              [this] {
                return !spec_.parallel.stage_layers.empty() || spec_.model.layers > spec_.parallel.Stages();
              }},
             false)
      .KnownAs("cpu_offloading cpu_offloading_activations activation_offloading");
  Add("train.loss_chunk_tokens", train.loss_chunk_tokens,
      "The most tokens whose logits exist at once. The output layer and the loss run in chunks of so many.")
      .Changes(Effect::kNone)
      .Default(8192)
      .Between(8, 1e12);
  Add("train.recompute", train.recompute,
      "Activation checkpointing: what the backward pass computes again. `auto` is as little as fits.")
      .Changes(Effect::kNone)
      .OneOf("none|false|off selective full auto")
      .Default("none")
      .KnownAs(
          "recompute_granularity recompute_activations checkpoint_activations gradient_checkpointing "
          "activation_checkpointing");
  Add("train.skip_steps", train.skip_steps,
      "Steps whose batches are consumed without training on them. They count from the run's first, as 1.")
      .IfUnset("none")
      .Between(1, kMaxSteps)
      .KnownAs("iterations_to_skip skip_iterations skip_batches");
  Add("train.seed", train.seed, "Seeds the initial weights, dropout and the sample order.")
      .Default(1234)
      .Between(0, UINT32_MAX);
  Add("train.deterministic", train.deterministic, "Repeat a run bit for bit, at some cost in speed.")
      .Changes(Effect::kNone)
      .Default(false)
      .KnownAs("deterministic_mode");
  Add("train.corruption_checks", train.corruption_checks,
      "In every step, compare checksums of the weights and the optimizer's state, and multiply two matrices "
      "whose product is known.")
      .Changes(Effect::kNone)
      .Default(true)
      .KnownAs("checksums sdc rerun_mode");
}

void KeyTable::DeclareEvaluation() {
  TrainSpec& train = spec_.train;
  const DataSpec& data = spec_.data;
  const auto has_validation = [&data] { return data.HasValidation() || !data.validation_paths.empty(); };
  const Condition held_out{"a validation or test part in `data.split`, or `data.validation_paths`",
                           {"data.split", "data.validation_paths"},
                           [&data, has_validation] { return has_validation() || data.HasTest(); }};
  const Condition validates{
      "`train.eval_steps` above 0, and a validation part in `data.split` or `data.validation_paths`",
      {"train.eval_steps", "data.split", "data.validation_paths"},
      [&train, has_validation] { return train.eval_steps > 0 && has_validation(); }};
  const auto usual_steps = [&data]() -> int64_t {
    const int64_t sources = data.ValidationSources() > 0 ? data.ValidationSources() : std::ssize(data.paths);
    return sources == 0 ? 0 : CeilDiv(100, data.eval_mode == EvalMode::kBlend ? 1 : sources);
  };
  Add("train.eval_steps", train.eval_steps,
      "Global batches of each dataset, or of the blend, in each validation and in the final test. 0 turns "
      "both off.")
      .Changes(Effect::kNone)
      .DefaultFrom({"data.paths", "data.validation_paths", "data.eval_mode"},
                   "`100` shared among the datasets, or `0` on synthetic tokens", usual_steps)
      .Between(0, 1e6)
      .Needs(held_out, 0)
      .KnownAs("eval_iters");
  Add("train.eval_interval", train.eval_interval, "Steps from one validation to the next.")
      .Changes(Effect::kNone)
      .Default(1000)
      .Between(1, kMaxSteps)
      .Needs(validates)
      .KnownAs("eval_every");
}

void KeyTable::DeclareRate() {
  OptimizerSpec& rate = spec_.optimizer;
  const KeyList warmups = {"optimizer.warmup_steps", "optimizer.warmup_samples", "optimizer.warmup_fraction"};
  const Condition warms{"a warm-up", warmups, [&rate] {
                          return rate.warmup_steps > 0 || rate.warmup_samples > 0 || rate.warmup_fraction > 0;
                        }};
  const Condition decays{"a schedule that decays", {"optimizer.schedule"}, [&rate] {
                           return rate.schedule != RateSchedule::kConstant;
                         }};
  const Condition has_length{"a schedule that decays, or a warm-up",
                             {"optimizer.schedule", warmups[0], warmups[1], warmups[2]},
                             [decays, warms] { return decays.holds() || warms.holds(); }};
  const Condition wsd{"the `wsd` schedule", {"optimizer.schedule"}, [&rate] {
                        return rate.schedule == RateSchedule::kWarmupStableDecay;
                      }};
  Add("optimizer.lr", rate.lr, "The peak learning rate.")
      .Default(3e-4)
      .Between(0, 1000)
      .KnownAs("learning_rate max_lr");
  Add("optimizer.min_lr", rate.min_lr, "The rate at the end of the decay, and after it.")
      .Default(0.0)
      .Between(0, 1000)
      .Needs(decays)
      .KnownAs("min_learning_rate");
  Add("optimizer.schedule", rate.schedule, "How the rate falls after the warm-up.")
      .OneOf("constant linear cosine inverse-square-root|inverse-sqrt wsd|warmup-stable-decay")
      .Default("linear")
      .KnownAs("lr_decay_style lr_scheduler_type lr_schedule");
  Add("optimizer.warmup_steps", rate.warmup_steps, "The warm-up's length in steps.")
      .Default(0)
      .InGroup("warm-up")
      .Between(0, kMaxSteps)
      .KnownAs("lr_warmup_iters warmup_iters warmup");
  Add("optimizer.warmup_samples", rate.warmup_samples, "The warm-up's length in samples.")
      .InGroup("warm-up")
      .Between(0, kMaxSamples)
      .KnownAs("lr_warmup_samples");
  Add("optimizer.warmup_fraction", rate.warmup_fraction, "The warm-up's length as a part of the schedule's.")
      .InGroup("warm-up")
      .BelowOne()
      .KnownAs("lr_warmup_fraction warmup_ratio");
  Add("optimizer.warmup_start_lr", rate.warmup_start_lr, "The rate that the warm-up starts from.")
      .Default(0.0)
      .Between(0, 1000)
      .Needs(warms)
      .KnownAs("lr_warmup_init");
  Add("optimizer.decay_steps", rate.decay_steps, "The schedule's length in steps, warm-up included.")
      .IfUnset("the run's length")
      .InGroup("decay")
      .Between(1, kMaxSteps)
      .Needs(has_length)
      .KnownAs("lr_decay_iters");
  Add("optimizer.decay_samples", rate.decay_samples, "The schedule's length in samples, warm-up included.")
      .InGroup("decay")
      .Between(1, kMaxSamples)
      .Needs(has_length)
      .KnownAs("lr_decay_samples");
  Add("optimizer.wsd_decay_steps", rate.wsd_decay_steps, "The final decay's length in steps.")
      .InGroup("final decay")
      .Between(1, kMaxSteps)
      .Needs(wsd)
      .KnownAs("lr_wsd_decay_iters");
  Add("optimizer.wsd_decay_samples", rate.wsd_decay_samples, "The final decay's length in samples.")
      .InGroup("final decay")
      .Between(1, kMaxSamples)
      .Needs(wsd)
      .KnownAs("lr_wsd_decay_samples");
  Add("optimizer.wsd_decay_style", rate.wsd_decay_style, "The final decay's shape.")
      .OneOf("exponential linear cosine minus-sqrt")
      .Default("exponential")
      .Needs(wsd)
      .KnownAs("lr_wsd_decay_style");
}

void KeyTable::DeclareData() {
  DataSpec& data = spec_.data;
  const Condition real{"`data.paths`", {"data.paths"}, [&data] { return !data.paths.empty(); }};
  const Condition splits{"`data.paths`, or `train.eval_steps` above 0",
                         {"data.paths", "train.eval_steps"},
                         [this, real] { return real.holds() || spec_.train.eval_steps > 0; }};
  Add("data.paths", data.paths, "Each dataset's `.bin` and `.idx` files, without the extension.")
      .Changes(Effect::kNone)
      .IfUnset("synthetic tokens")
      .KnownAs("data_path train_data_path dataset datasets");
  Add("data.synthetic", data.synthetic,
      "Train on random tokens on purpose, so that an expensive run is no trial. Not with `paths`.")
      .Default(false)
      .Changes(Effect::kNone)
      .KnownAs("mock_data");
  Add("data.weights", data.weights, "Each dataset's share of the samples.")
      .IfUnset("by size")
      .Positive(1e18)
      .Needs(real, std::vector<double>{});
  Add("data.split", data.split, "The shares of each dataset for training, validation and the test.")
      .Changes(Effect::kNone)
      .Default(std::vector<double>{969, 30, 1})
      .Between(0, 1e18)
      .Needs(splits);
  Add("data.validation_paths", data.validation_paths,
      "Datasets that are only validated on, beside the validation part of each of `paths`.")
      .Changes(Effect::kNone)
      .IfUnset("none")
      .KnownAs("valid_data_path valid_paths val_paths eval_paths");
  Add("data.eval_mode", data.eval_mode,
      "`per-source` gives each dataset a loss, always on the same samples. `blend` gives one loss, on the "
      "next samples of the training blend, as Megatron-LM does.")
      .Changes(Effect::kNone)
      .OneOf("per-source blend")
      .Default("per-source")
      .Needs({"`data.paths` or `data.validation_paths`", {"data.paths", "data.validation_paths"}, [&data] {
                return !data.paths.empty() || !data.validation_paths.empty();
              }});
  Add("data.order", data.order, "`cyclic` shuffles each split's samples once more, across its epochs.")
      .OneOf("single cyclic")
      .Default("single")
      .Needs(real)
      .KnownAs("dataloader_type");
  Add("data.cache_dir", data.cache_dir, "Where the tables of the sample order are kept. Runs may share it.")
      .Changes(Effect::kNone)
      .IfUnset("in `checkpoint.dir`")
      .Needs(real)
      .KnownAs("data_cache_path path_to_cache cache");

  DocumentSpec& documents = data.documents;
  const Condition bounded{
      "`reset_positions`, `reset_attention` or `mask_end_loss`",
      {"data.documents.reset_positions", "data.documents.reset_attention", "data.documents.mask_end_loss"},
      [&documents] { return documents.Matter(); }};
  Add("data.documents.end_token", documents.end_token,
      "The id that ends a document in the data. `mdata tokenize` prints it.")
      .Between(0, 1 << 24)
      .Needs(bounded)
      .KnownAs("eod eod_id eod_token eos_token_id");
  Add("data.documents.reset_positions", documents.reset_positions,
      "Count positions from each document's start.")
      .Default(false)
      .KnownAs("reset_position_ids");
  Add("data.documents.reset_attention", documents.reset_attention,
      "A token attends only to its own document.")
      .Default(false)
      .KnownAs("reset_attention_mask");
  Add("data.documents.mean_length", documents.mean_length,
      "The documents' mean length in tokens. Predictions, and with them the balance of stages, count on it.")
      .IfUnset("attention counts as if each sequence were one document")
      .Between(1, int64_t{1} << 30)
      .Needs({"`reset_attention`",
              {"data.documents.reset_attention"},
              [&documents] { return documents.reset_attention; }})
      .Changes(Effect::kNone);
  Add("data.documents.mask_end_loss", documents.mask_end_loss,
      "Leave the prediction that follows an end token out of the loss.")
      .Default(false)
      .KnownAs("eod_mask_loss");
}

void KeyTable::DeclareCheckpoints() {
  CheckpointSpec& checkpoint = spec_.checkpoint;
  const Condition saves{
      "`checkpoint.dir`", {"checkpoint.dir"}, [&checkpoint] { return !checkpoint.dir.empty(); }};
  Add("checkpoint.dir", checkpoint.dir, "The folder that the run saves to, and resumes from by itself.")
      .IfUnset("nothing is saved")
      .KnownAs("save save_dir checkpoint_dir output_dir path folder load");
  Add("checkpoint.interval", checkpoint.interval,
      "Steps from one save to the next. A run also saves when it ends.")
      .Default(500)
      .Between(1, kMaxSteps)
      .Needs(saves)
      .KnownAs("save_interval save_steps every");
  Add("checkpoint.minutes", checkpoint.minutes,
      "The longest time between saves. Only the newest such save stays. 0 turns them off.")
      .Default(30.0)
      .Between(0, 1e6)
      .Needs(saves)
      .KnownAs("save_minutes train_time_interval");
  Add("checkpoint.mtbf_hours", checkpoint.mtbf_hours,
      "The job's mean time between failures. Timed saves then come as often as their measured cost pays for.")
      .IfUnset("`minutes` alone decides")
      .Positive(1e6)
      .Needs(saves)
      .KnownAs("mtbf mttf");
  Add("checkpoint.keep", checkpoint.keep,
      "How many of the newest checkpoints stay, without counting timed ones. 0 keeps all.")
      .Default(3)
      .Between(0, 1e6)
      .Needs(saves)
      .KnownAs("save_total_limit keep_last");
  Add("checkpoint.keep_every", checkpoint.keep_every, "Steps between the checkpoints that stay for good.")
      .IfUnset("none")
      .Between(1, kMaxSteps)
      .Needs(saves)
      .KnownAs("save_retain_interval keep_period");
  Add("checkpoint.margin_seconds", checkpoint.margin_seconds,
      "Time to spare between the last save and the end of the job.")
      .Default(60.0)
      .Between(0, 65535)
      .Needs(saves)
      .KnownAs("exit_duration_in_mins");
  Add("checkpoint.init_from", checkpoint.init_from,
      "Where the first weights come from: a checkpoint, another run's folder or a Hugging Face folder.")
      .IfUnset("random weights")
      .InGroup("origin")
      .KnownAs("finetune pretrained_checkpoint pretrained model_name_or_path");
  Add("checkpoint.branch_from", checkpoint.branch_from,
      "A run's folder or one checkpoint, whose weights, optimizer and position this run continues.")
      .InGroup("origin")
      .KnownAs("resume_from resume_from_checkpoint fork_from ckpt_step");
}

void KeyTable::DeclareLog() {
  Add("log.interval", spec_.log.interval, "Steps from one progress line to the next.")
      .Default(10)
      .Between(1, kMaxSteps)
      .KnownAs("log_interval logging_steps log_every");
  Add("log.norms_interval", spec_.log.norms_interval,
      "Updates from one record of each layer's gradient, weight and update norms to the next. 0: none.")
      .Default(0)
      .Between(0, kMaxSteps)
      .KnownAs("log_params_norm");
  Add("log.tensorboard_dir", spec_.log.tensorboard_dir, "The folder for TensorBoard event files.")
      .KnownAs("tensorboard logging_dir");
}

void KeyTable::DeclareJob() {
  JobSpec& job = spec_.job;
  const Condition contained{
      "a container runtime", {"job.container_runtime"}, [&job] { return job.container_runtime != "none"; }};
  Add("job.partition", job.partition, "The partition or queue.")
      .Matching(IsName, "a name without spaces, quotes or `#`")
      .KnownAs("queue");
  Add("job.account", job.account, "The account or project to charge.")
      .Matching(IsName, "a name without spaces, quotes or `#`")
      .KnownAs("project");
  Add("job.time_limit", job.time_limit, "The job's time limit.")
      .Matching(IsTimeLimit,
                R"(a time as Slurm takes it, such as "90" (minutes), "04:00:00" or "2-00:00:00")")
      .KnownAs("time walltime");
  Add("job.qos", job.qos, "Slurm's quality of service.")
      .Matching(IsName, "a name without spaces, quotes or `#`");
  Add("job.cpus_per_task", job.cpus_per_task, "CPU cores for each rank.")
      .IfUnset("`8` with GPUs")
      .Between(1, 4096)
      .KnownAs("cpus");
  Add("job.memory_gib", job.memory_gib, "The host memory of each node.")
      .IfUnset("what the plan needs")
      .Positive(1e6)
      .KnownAs("mem");
  Add("job.exclusive", job.exclusive, "Share no node with other jobs.").Default(false);
  Add("job.restarts", job.restarts,
      "How often in a row, without a new checkpoint, a Slurm job starts its ranks again after a fault.")
      .Default(5)
      .Between(0, 1e6)
      .Needs({"`checkpoint.dir`", {"checkpoint.dir"}, [this] { return !spec_.checkpoint.dir.empty(); }}, 0)
      .KnownAs("max_restarts");
  Add("job.spare_nodes", job.spare_nodes, "More nodes to ask for, which take the places of those that fail.")
      .Default(0)
      .Between(0, 1e4)
      .Needs({"`checkpoint.dir`, and `job.restarts` above 0",
              {"checkpoint.dir", "job.restarts"},
              [this] { return !spec_.checkpoint.dir.empty() && spec_.job.restarts > 0; }},
             0)
      .KnownAs("spares hot_spares");
  Add("job.directives", job.directives,
      "More options for the scheduler, such as `[\"--constraint=h100\"]`. Each replaces the script's own of "
      "that name.")
      .Matching(IsDirective, "one line that starts with `-`, such as \"--constraint=h100\"")
      .KnownAs("sbatch_options");
  Add("job.container_runtime", job.container_runtime, "What runs the container.")
      .OneOf("none pyxis|enroot apptainer|singularity")
      .Default("none");
  Add("job.container_image", job.container_image, "The container's image.")
      .Needs(contained, "")
      .KnownAs("image container");
  Add("job.container_mounts", job.container_mounts, "Folders to mount, each as `HOST` or `HOST:CONTAINER`.")
      .Needs(contained, std::vector<std::string>{})
      .KnownAs("mounts");
  Add("job.environment", job.environment,
      "Variables to export, such as `[\"NCCL_DEBUG=INFO\"]`. Only the plan and its job script hold the "
      "values.")
      .Matching(IsAssignment, "of the form NAME=value")
      .Secret()
      .KnownAs("env");
}

}  // namespace mplan
