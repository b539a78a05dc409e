// A validated config with every default resolved. keys.h has each key's name, default,
// range and help.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "compiler/config/optimizer_spec.h"

namespace mplan {

enum class NormKind : uint8_t { kRms, kLayer };
enum class NormPlacement : uint8_t { kBefore, kAfter, kBoth };
enum class QkNormScope : uint8_t { kHead, kAll };
// Numbered as pb::Nonlinearity.
enum class ActivationKind : uint8_t { kSwiGlu, kGelu, kGeluTanh, kGeGlu, kClampedSwiGlu };
enum class PositionKind : uint8_t { kRope, kLearned };
enum class Precision : uint8_t { kFp32, kBf16, kFp16, kFp8 };
enum class Fp8Recipe : uint8_t { kDelayed, kBlockwise };
enum class Recompute : uint8_t { kNone, kSelective, kFull, kAuto };
enum class PipelineSchedule : uint8_t { kOneForwardOneBackward, kInterleaved, kZeroBubble, kZeroBubbleV };
enum class RankOrder : uint8_t { kDataThenPipeline, kPipelineThenData };

enum class RopeScalingKind : uint8_t { kLlama3, kYarn, kLinear };

// A stretch of the rotary frequencies. A factor of 1 changes nothing.
struct RopeScalingSpec {
  RopeScalingKind kind{};
  double factor = 0;
  int64_t original_length = 0;
  bool in_windows = true;
  double low_frequency_factor = 0;  // These two are Llama 3's, and the rest YaRN's.
  double high_frequency_factor = 0;
  double beta_fast = 0;
  double beta_slow = 0;
  bool truncate = true;
  double mscale = 1;
  double mscale_all_dim = 0;
  double attention_factor = 0;  // 0: it follows from the two above.
};

// Multi-head latent attention. A head's first `rope_size` columns are rotated, and all heads share that part
// of their keys.
struct MlaSpec {
  int64_t kv_rank = 0;     // 0: ordinary attention.
  int64_t query_rank = 0;  // 0: the queries come straight from the hidden state.
  int64_t rope_size = 0;
  int64_t value_size = 0;
  double norm_epsilon = 0;
};

struct DeltaNetSpec {
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  int64_t conv_size = 0;
};

enum class RouterScoring : uint8_t { kSoftmax, kSigmoid };
enum class RouterSoftmax : uint8_t { kAfter, kBefore };
enum class RouterInit : uint8_t { kNormal, kUniform };

struct MoeSpec {
  int64_t experts = 0;  // In each layer that has them, over all ranks. 0 in a dense model.
  int64_t experts_per_rank = 0;
  int64_t top_k = 0;
  int64_t every = 1;                  // Layers every - 1, 2 * every - 1 and so on have experts.
  std::vector<int64_t> dense_layers;  // But these have none.
  int64_t dense_ffn_hidden = 0;       // The MLP's width in the other layers.
  int64_t shared_ffn_hidden = 0;      // Of an MLP that every token takes beside its experts. 0: none.
  bool shared_gate = false;
  RouterScoring scoring{};
  RouterSoftmax softmax{};
  bool normalize = true;  // Sigmoid weights, to a sum of 1.
  double route_scale = 1;
  int64_t groups = 1;
  int64_t top_groups = 1;
  bool balancing_bias = false;
  double bias_update_rate = 0;
  bool router_bias = false;
  RouterInit router_init{};
  double balance_loss = 0;
  double z_loss = 0;
  double capacity_factor = 0;  // 0: no token is dropped.

  bool MixesLayers() const { return experts > 0 && (every > 1 || !dense_layers.empty()); }
};

// Which table of rotary positions a layer takes. kWindow is only for one that differs from the usual.
enum class LayerRope : uint8_t { kNone, kUsual, kWindow };

// What may differ from one layer to the next. Layers with equal specs cost the same.
struct LayerSpec {
  bool has_experts = false;
  int64_t ffn_hidden = 0;  // Of its MLP, or of each expert.
  int64_t window = 0;      // The keys that a query sees, its own included. 0: all earlier ones.
  LayerRope rope{};
  bool has_delta_net = false;  // In the place of attention.

  bool operator==(const LayerSpec&) const = default;
};

// Multi-token prediction.
struct MtpSpec {
  int64_t layers = 0;
  double loss_weight = 0;
  LayerSpec layer;  // Of each module.
};

struct ModelSpec {
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t ffn_hidden = 0;
  int64_t vocab = 0;
  int64_t pad_token = -1;  // -1: none.
  int64_t seq_length = 0;
  int64_t max_positions = 0;  // Rows of the learned position table.
  NormKind norm{};
  double norm_epsilon = 0;
  NormPlacement norm_placement{};
  bool zero_centered_norm = false;
  ActivationKind activation{};
  PositionKind position{};
  double rope_base = 0;
  double rope_fraction = 1;  // Of each head's columns; the others are not rotated.
  std::vector<int64_t> rope_layers;
  double window_rope_base = 0;
  RopeScalingSpec rope_scaling;
  bool bias = false;
  bool qkv_bias = false;
  bool qk_norm = false;
  QkNormScope qk_norm_scope{};
  double attention_scale = 0;  // 0: 1 / sqrt(head_size).
  bool attention_sinks = false;
  bool attention_gate = false;
  int64_t window = 0;
  std::vector<std::string> layer_types;
  bool tie_embeddings = false;
  bool scale_embedding = false;
  double z_loss = 0;
  double hidden_dropout = 0;
  double attention_dropout = 0;
  double init_std = 0;
  MlaSpec mla;
  DeltaNetSpec delta_net;
  MoeSpec moe;
  MtpSpec mtp;
  std::vector<LayerSpec> layer_specs;  // What the keys' patterns come to: one for each layer.

  bool HasMla() const { return mla.kv_rank > 0; }
  bool HasGatedMlp() const {
    return activation != ActivationKind::kGelu && activation != ActivationKind::kGeluTanh;
  }

  // Rounded down, then up to whole pairs, as in Megatron-LM.
  int64_t RotatedColumns() const {
    if (HasMla()) return mla.rope_size;
    return (static_cast<int64_t>(static_cast<double>(head_size) * rope_fraction) + 1) / 2 * 2;
  }
};

enum class Efficiency : uint8_t { kMrun, kMegatron };
// Numbered as pb::Target::Architecture.
enum class GpuArchitecture : uint8_t { kAmpere, kAda, kHopper, kBlackwell };

// What `mrun --calibrate` timed. Each text is a line that schema/measurement.h reads.
struct MeasuredSpec {
  std::string device;
  std::vector<std::string> kernels;
  std::vector<std::string> collectives;
};

struct ClusterSpec {
  std::string profile;
  int64_t nodes = 0;
  int64_t gpus_per_node = 0;
  int64_t nvlink_nodes = 1;
  double gpu_memory_gib = 0;
  double gpu_tflops = 0;  // Dense bf16, by the data sheet.
  GpuArchitecture gpu_arch = GpuArchitecture::kHopper;
  bool gpu_fp8 = true;  // Agrees with `gpu_arch`.
  double gpu_memory_gb_per_s = 0;
  double nvlink_gb_per_s = 0;  // Both links are for one GPU, in one direction.
  double network_gbit_per_s = 0;
  double pcie_gb_per_s = 0;
  Efficiency efficiency{};
  MeasuredSpec measured;

  int64_t Gpus() const { return nodes * gpus_per_node; }
  // Slurm gives a job equal segments, each within one NVLink domain.
  int64_t SegmentNodes() const {
    int64_t segment = nvlink_nodes;
    while (nodes % segment != 0) --segment;
    return segment;
  }
  int64_t NvlinkGpus() const { return SegmentNodes() * gpus_per_node; }
};

struct NcclSpec {
  int64_t min_ctas = 0;
  int64_t max_ctas = 0;
  int64_t cga_cluster_size = 0;
  std::string net;
};

// Compile replaces kAuto.
enum class ExpertDispatch : uint8_t { kAuto, kAllToAll, kAllGather, kOverlapped };

struct ParallelSpec {
  int64_t tensor = 1;
  int64_t pipeline = 1;
  int64_t virtual_stages = 1;
  int64_t context = 1;
  int64_t context_inner = 1;  // Context ranks that trade heads all-to-all. 1 is the flat form.
  int64_t data = 1;           // What remains.
  int64_t expert = 1;
  int64_t expert_tensor = 1;
  double expert_imbalance = 1;
  ExpertDispatch expert_dispatch{};
  PipelineSchedule schedule{};
  int64_t micro_batch_group = 1;      // Micro-batches that an interleaved rank runs before changing chunk.
  std::vector<int64_t> stage_layers;  // Of each of pipeline * virtual_stages stages; empty to balance.
  bool sequence = false;
  bool tensor_overlap = false;
  bool peer_memory = false;
  RankOrder order{};
  bool distributed_optimizer = false;
  bool fsdp = false;
  bool check_every_gather = false;
  int64_t optimizer_instances = 1;
  int64_t bucket_elements = 0;
  double timeout_seconds = 0;
  std::string net;                       // NCCL's network module, for the groups that name none.
  std::map<std::string, NcclSpec> nccl;  // By kind of group: "tp", "cp", "dp", "pp" or "ep".

  int Stages() const { return static_cast<int>(pipeline * virtual_stages); }
  bool GathersTokens() const { return expert_dispatch >= ExpertDispatch::kAllGather; }
  // One micro-batch's forward pass takes turns with another's backward pass.
  bool WeavesPasses() const { return expert_dispatch == ExpertDispatch::kOverlapped; }
  bool DefersWeightGradients() const { return pipeline > 1 && schedule >= PipelineSchedule::kZeroBubble; }
  // Stages go round the pipeline's ranks, or in ZB-V down them and back up. Stage s is its rank's chunk
  // s / pipeline.
  int StageOf(int64_t rank, int64_t chunk) const {
    const bool returns = schedule == PipelineSchedule::kZeroBubbleV && chunk == 1;
    return static_cast<int>(chunk * pipeline + (returns ? pipeline - 1 - rank : rank));
  }
  int RankOf(int64_t stage) const {
    return StageOf(stage % pipeline, stage / pipeline) % static_cast<int>(pipeline);
  }
};

struct RampUpSpec {
  int64_t start = 0;
  int64_t increment = 0;
  int64_t samples = 0;  // 0: no ramp-up.
};

struct TrainSpec {
  // The run's length as it was given: two of the three are 0. run_length.h has the steps it takes.
  int64_t steps = 0;
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t micro_batch = 0;
  int64_t global_batch = 0;
  bool round_batch_down = false;
  RampUpSpec ramp_up;
  Precision precision{};
  Fp8Recipe fp8_recipe{};
  bool fp8_head = false;
  bool fp8_attention = false;
  bool keep_fp8_weights = true;
  Recompute recompute{};
  bool offload_activations = false;
  int64_t loss_chunk_tokens = 0;
  std::vector<int64_t> skip_steps;
  int64_t seed = 0;
  bool deterministic = false;
  bool corruption_checks = false;
  int64_t eval_steps = 0;
  int64_t eval_interval = 0;
};

// What happens where one document of a sequence ends and the next begins.
struct DocumentSpec {
  int64_t end_token = 0;
  bool reset_positions = false;
  bool reset_attention = false;
  int64_t mean_length = 0;
  bool mask_end_loss = false;

  bool Matter() const { return reset_positions || reset_attention || mask_end_loss; }
};

enum class SampleOrder : uint8_t { kSingle, kCyclic };
enum class EvalMode : uint8_t { kPerSource, kBlend };

struct DataSpec {
  std::vector<std::string> paths;
  std::vector<double> weights;
  std::vector<double> split;
  std::vector<std::string> validation_paths;
  EvalMode eval_mode{};
  bool synthetic = false;
  SampleOrder order{};
  std::string cache_dir;
  DocumentSpec documents;

  // Parts that the split leaves out are 0.
  double Share(size_t part) const { return part < split.size() ? split[part] : 0; }
  bool HasValidation() const { return Share(1) > 0; }
  bool HasTest() const { return Share(2) > 0; }
  int64_t ValidationSources() const {
    return std::ssize(validation_paths) + (HasValidation() ? std::ssize(paths) : 0);
  }
};

struct CheckpointSpec {
  std::string dir;
  int64_t interval = 0;
  double minutes = 0;
  double mtbf_hours = 0;
  int64_t keep = 0;
  int64_t keep_every = 0;
  double margin_seconds = 0;
  std::string init_from;
  std::string branch_from;
};

struct LogSpec {
  int64_t interval = 0;
  int64_t norms_interval = 0;
  std::string tensorboard_dir;
};

// Hooks are named as users type them; schema/hooks.h reads the names.
struct CaptureSpec {
  bool enabled = false;
  std::vector<std::string> hooks;
  std::vector<std::string> valid_hooks;
  std::vector<std::string> test_hooks;
  std::vector<int64_t> layers;  // Empty: every `layer_stride`-th, from 0.
  int64_t layer_stride = 1;
  int64_t interval = 1;
  int64_t top_logits = 0;  // The k of vocab-logits-topk.
  double host_gib = 0;
  std::string model_id;
  std::string dir;
  std::string db_host;
  int64_t db_port = 0;
  std::string db_database;
  std::string db_table;
  std::string db_user;
  bool db_tls = false;
  std::string db_ca_file;
  std::string spool_dir;
  double spool_gib = 0;
};

struct JobSpec {
  std::string partition;
  std::string account;
  std::string time_limit;
  int64_t cpus_per_task = 0;
  double memory_gib = 0;
  std::string qos;
  bool exclusive = false;
  int64_t restarts = 0;
  int64_t spare_nodes = 0;
  std::vector<std::string> directives;
  std::string container_runtime;
  std::string container_image;
  std::vector<std::string> container_mounts;
  std::vector<std::string> environment;
};

struct Spec {
  ModelSpec model;
  ClusterSpec cluster;
  ParallelSpec parallel;
  TrainSpec train;
  OptimizerSpec optimizer;
  DataSpec data;
  CheckpointSpec checkpoint;
  LogSpec log;
  CaptureSpec capture;
  JobSpec job;
};

}  // namespace mplan
