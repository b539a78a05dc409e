// The keys of [cluster] and [parallel].
#include <algorithm>

#include "compiler/config/keys.h"
#include "schema/measurement.h"
#include "support/units.h"

namespace mplan {
namespace {

Condition AboveOne(const std::string& key, const int64_t& field) {
  return {'`' + key + "` above 1", {key}, [&field] { return field > 1; }};
}

Condition Replicated(const Spec& spec) {
  return {"weights with a copy on several ranks", LayoutKeys(), [&spec] {
            return DataParallelSize(spec) * spec.parallel.context > 1 ||
                   (spec.model.moe.experts > 0 && ExpertDataParallelSize(spec) > 1);
          }};
}

Condition Shardable(const Spec& spec) {
  return {"more copies of some weights than `parallel.optimizer_instances`",
          LayoutKeys() + KeyList{"parallel.optimizer_instances"}, [&spec] {
            const int64_t instances = spec.parallel.optimizer_instances;
            return DataParallelSize(spec) * spec.parallel.context > instances ||
                   (spec.model.moe.experts > 0 && ExpertDataParallelSize(spec) > instances);
          }};
}

// Smaller GEMMs lose more by being cut in two than their transfers gain. FP8 needs 16 rows in each piece.
bool OverlapPays(const Spec& spec) {
  constexpr int64_t kLeast = 2048;
  constexpr int64_t kLeastElements = 1 << 24;
  const ParallelSpec& parallel = spec.parallel;
  const int64_t tokens = spec.model.seq_length / parallel.context * spec.train.micro_batch;
  return parallel.tensor > 1 && parallel.sequence && std::min(spec.model.hidden, tokens) >= kLeast &&
         tokens >= CeilDiv(kLeastElements, spec.model.hidden) &&
         spec.model.seq_length % (parallel.context * parallel.tensor * 2 * 16) == 0;
}

Condition ExpertsSpread(const ParallelSpec& parallel) {
  return {"`parallel.expert` or `parallel.expert_tensor` above 1",
          {"parallel.expert", "parallel.expert_tensor"},
          [&parallel] { return parallel.expert * parallel.expert_tensor > 1; }};
}

}  // namespace

void KeyTable::DeclareCluster() {
  ClusterSpec& cluster = spec_.cluster;
  Add("cluster.profile", cluster.profile, "A hardware profile: its name, or a file.");
  Add("cluster.nodes", cluster.nodes, "Nodes in the job.")
      .Default(1)
      .Between(1, kMaxGpus)
      .KnownAs("nnodes num_nodes");
  Add("cluster.gpus_per_node", cluster.gpus_per_node, "GPUs that the job uses on each node.")
      .Default(1)
      .Between(1, 1024)
      .KnownAs("nproc_per_node gpus num_gpus devices");
  Add("cluster.nvlink_nodes", cluster.nvlink_nodes,
      "Nodes that NVLink joins, as in a GB200 NVL72 rack. A job takes equal segments of at most so many.")
      .Default(1)
      .Between(1, 1024)
      .KnownAs("nvlink_domain nvlink_domain_size segment segment_size");
  Add("cluster.gpu_memory_gib", cluster.gpu_memory_gib,
      "The total memory that CUDA reports for one GPU, in GiB.")
      .Default(79.1)
      .Positive(1e6)
      .KnownAs("gpu_memory gpu_memory_gb memory");
  Add("cluster.gpu_tflops", cluster.gpu_tflops, "One GPU's peak dense bf16 rate, in TFLOP/s.")
      .Default(989.4)
      .Positive(1e6)
      .KnownAs("tflops peak_tflops");
  Add("cluster.gpu_arch", cluster.gpu_arch, "The GPUs' architecture, which decides the plan's kernels.")
      .OneOf("ampere ada hopper blackwell")
      .DefaultFrom({"cluster.gpu_fp8"}, R"(`"hopper"`, or `"ampere"` with `gpu_fp8 = false`)",
                   [&cluster] { return cluster.gpu_fp8 ? "hopper" : "ampere"; })
      .KnownAs("gpu_architecture architecture compute_capability");
  // Its default is found first, while an unwritten `gpu_arch` is still Hopper.
  Add("cluster.gpu_fp8", cluster.gpu_fp8, "Whether the GPUs have FP8 arithmetic.")
      .DefaultFrom({}, "`true`, but for Ampere",
                   [&cluster] { return cluster.gpu_arch != GpuArchitecture::kAmpere; });
  Add("cluster.gpu_memory_gb_per_s", cluster.gpu_memory_gb_per_s, "One GPU's memory bandwidth, in GB/s.")
      .Default(3350.0)
      .Positive(1e6)
      .KnownAs("memory_bandwidth gpu_memory_bandwidth");
  Add("cluster.nvlink_gb_per_s", cluster.nvlink_gb_per_s,
      "What one GPU can send over NVLink, in GB/s: half of the two-way figure.")
      .Default(450.0)
      .Between(0.001, 1e6)
      .KnownAs("nvlink_bandwidth intra_node_bandwidth");
  Add("cluster.network_gbit_per_s", cluster.network_gbit_per_s,
      "One GPU's share of its node's network, in Gbit/s.")
      .Default(400.0)
      .Between(0.001, 1e6)
      .KnownAs("network_bandwidth inter_node_bandwidth network_gbps");
  Add("cluster.pcie_gb_per_s", cluster.pcie_gb_per_s,
      "What one GPU can copy to its host while all of the node's do, in GB/s. Only offload uses it.")
      .DefaultFrom({"cluster.gpu_arch"}, "`64`, or `32` before Hopper",
                   [&cluster] { return cluster.gpu_arch >= GpuArchitecture::kHopper ? 64.0 : 32.0; })
      .Between(0.001, 1e6)
      .KnownAs("pcie_bandwidth host_bandwidth");
  Add("cluster.efficiency", cluster.efficiency, "Whose kernels the predicted time assumes.")
      .OneOf("mrun megatron")
      .Default("mrun");
  MeasuredSpec& measured = cluster.measured;
  const Condition ours = {"`cluster.efficiency = \"mrun\"`", {"cluster.efficiency"}, [&cluster] {
                            return cluster.efficiency == Efficiency::kMrun;
                          }};
  Add("cluster.measured.device", measured.device, "What the kernels were timed on, for reports.")
      .IfUnset("none")
      .Needs(ours);
  Add("cluster.measured.kernels", measured.kernels,
      "Times from `mrun --calibrate`, which correct the prediction.")
      .IfUnset("none")
      .Matching([](std::string_view line) { return ParseKernelTime(line).has_value(); },
                "a line that reads `" + std::string(kKernelColumns) + '`')
      .Needs(ours);
  Add("cluster.measured.collectives", measured.collectives, "The same for collectives and messages.")
      .IfUnset("none")
      .Matching([](std::string_view line) { return ParseCollectiveTime(line).has_value(); },
                "a line that reads `" + std::string(kCollectiveColumns) + '`')
      .Needs(ours);
}

void KeyTable::DeclareLayout() {
  ParallelSpec& parallel = spec_.parallel;
  const Condition tensor = AboveOne("parallel.tensor", parallel.tensor);
  Add("parallel.tensor", parallel.tensor,
      "Tensor parallelism (TP): ranks that share each layer's column- and row-parallel weights.")
      .Default(1)
      .Between(1, kMaxHeads)
      .KnownAs("tensor_model_parallel_size tensor_parallel_size tensor_parallel tp");
  Add("parallel.sequence", parallel.sequence,
      "Sequence parallelism (SP): split the sequence over the tensor ranks between the GEMMs.")
      .Default(true)
      .Needs(tensor, false)
      .KnownAs("sequence_parallel sp");
  Add("parallel.tensor_overlap", parallel.tensor_overlap,
      "Overlap tensor-parallel communication with the GEMMs.")
      .DefaultFrom({"parallel.tensor", "parallel.sequence", "parallel.context", "model.seq_length",
                    "model.hidden", "train.micro_batch"},
                   "`true` with `sequence`, unless the GEMMs are small",
                   [this] { return OverlapPays(spec_); })
      .Needs(tensor, false)
      .KnownAs("tp_comm_overlap");
  Add("parallel.pipeline", parallel.pipeline,
      "Pipeline parallelism (PP): ranks that the layers are spread over.")
      .Default(1)
      .Between(1, kMaxLayers)
      .KnownAs("pipeline_model_parallel_size pipeline_parallel_size pipeline_parallel pp");
  Add("parallel.schedule", parallel.schedule, "The order of a pipeline rank's forward and backward passes.")
      .OneOf("1f1b interleaved|interleaved-1f1b zero-bubble|zb zb-v|zbv")
      .DefaultFrom({"parallel.virtual_stages"}, R"(`"1f1b"`, or `"interleaved"` with virtual stages)",
                   [&parallel] { return parallel.virtual_stages > 1 ? "interleaved" : "1f1b"; })
      .KnownAs("pipeline_schedule");
  // Its default is found first, while an unwritten `schedule` is still 1F1B.
  Add("parallel.virtual_stages", parallel.virtual_stages, "Chunks of layers on each pipeline rank (VPP).")
      .DefaultFrom(
          {}, R"(`1`, or `2` with `schedule = "zb-v"`)",
          [&parallel] { return int64_t{parallel.schedule == PipelineSchedule::kZeroBubbleV ? 2 : 1}; })
      .Between(1, kMaxLayers)
      .KnownAs("virtual_pipeline_model_parallel_size num_layers_per_virtual_pipeline_stage vpp");
  Add("parallel.micro_batch_group", parallel.micro_batch_group,
      "Micro-batches that a rank runs before it changes chunk.")
      .DefaultFrom({"parallel.pipeline"}, "`pipeline`", [&parallel] { return parallel.pipeline; })
      .Between(1, 1 << 16)
      .Needs({"the interleaved schedule",
              {"parallel.schedule", "parallel.virtual_stages"},
              [&parallel] { return parallel.schedule == PipelineSchedule::kInterleaved; }})
      .KnownAs("microbatch_group_size_per_vp_stage microbatch_group_size_per_virtual_pipeline_stage");
  Add("parallel.stage_layers", parallel.stage_layers,
      "Layers in each of the `pipeline` x `virtual_stages` stages.")
      .IfUnset("balanced")
      .Between(0, kMaxLayers)
      .Needs(AboveOne("parallel.pipeline", parallel.pipeline), std::vector<int64_t>{})
      .KnownAs("decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers");
  Add("parallel.context", parallel.context, "Context parallelism (CP): ranks that share each sequence.")
      .Default(1)
      .Between(1, kMaxGpus)
      .KnownAs("context_parallel_size context_parallel cp");
  Add("parallel.context_inner", parallel.context_inner,
      "Neighbouring context ranks that do a Ulysses all-to-all. With 1, keys and values are only "
      "all-gathered.")
      .Default(1)
      .Between(1, kMaxHeads)
      .KnownAs("hierarchical_context_parallel_sizes");
  Add("parallel.order", parallel.order, "The axes of the rank grid, from the fastest varying to the slowest.")
      .OneOf("tp-cp-ep-dp-pp|tp-cp-dp-pp|tp-dp-pp tp-cp-ep-pp-dp|tp-cp-pp-dp|tp-pp-dp")
      .Default("tp-cp-ep-dp-pp")
      .KnownAs("use_tp_pp_dp_mapping");
}

void KeyTable::DeclareCommunication() {
  ParallelSpec& parallel = spec_.parallel;
  Add("parallel.distributed_optimizer", parallel.distributed_optimizer,
      "ZeRO-1: shard the optimizer's state over the replicas.")
      .Default(true)
      .Needs(Replicated(spec_), false)
      .KnownAs("use_distributed_optimizer zero_stage");
  Add("parallel.fsdp", parallel.fsdp,
      "FSDP, or ZeRO-3: shard the weights and gradients over the replicas too. With `optimizer_instances`, "
      "HSDP.")
      .Default(false)
      .Needs(Shardable(spec_), false)
      .KnownAs("use_torch_fsdp2 use_megatron_fsdp zero3 hsdp");
  Add("parallel.check_every_gather", parallel.check_every_gather,
      "Checksum the weights that FSDP gathers in every micro-batch, and not only in a step's first.")
      .Default(false)
      .Needs({"FSDP and corruption checks", {"parallel.fsdp", "train.corruption_checks"}, [this] {
                return spec_.parallel.fsdp && spec_.train.corruption_checks;
              }});
  Add("parallel.optimizer_instances", parallel.optimizer_instances,
      "Whole copies of the sharded optimizer state.")
      .Default(1)
      .Between(1, kMaxGpus)
      .KnownAs("num_distributed_optimizer_instances");
  Add("parallel.bucket_elements", parallel.bucket_elements,
      "Parameters whose gradients are reduced together, and that FSDP gathers together.")
      .DefaultFrom(LayoutKeys(), "1e6 for each data-parallel rank, and at least 4e7",
                   [this] { return std::max<int64_t>(40, DataParallelSize(spec_)) * 1'000'000; })
      .Between(1, 1e13)
      .KnownAs("ddp_bucket_size bucket_size");
  Add("parallel.peer_memory", parallel.peer_memory,
      "Let copy engines run all-gathers, by writing to the memory of the node's other GPUs.")
      .Default(true)
      .Needs({"`parallel.tensor_overlap`, or experts on several ranks",
              {"parallel.tensor_overlap", "parallel.tensor", "parallel.expert", "parallel.expert_tensor"},
              [&parallel] {
                return (parallel.tensor_overlap && parallel.tensor > 1) ||
                       parallel.expert * parallel.expert_tensor > 1;
              }},
             false);
  Add("parallel.timeout_seconds", parallel.timeout_seconds,
      "Seconds to wait for a collective, or for the ranks to meet.")
      .Default(600.0)
      .Positive(1e6)
      .KnownAs("distributed_timeout_minutes timeout_minutes timeout");
  Add("parallel.net", parallel.net,
      "NCCL's network module for all groups, such as `IB`. `Socket` allows TCP on nodes with RDMA cards.")
      .IfUnset("NCCL's");
  DeclareNccl("tp", AboveOne("parallel.tensor", parallel.tensor));
  DeclareNccl("cp", AboveOne("parallel.context", parallel.context));
  DeclareNccl("dp", Replicated(spec_));
  DeclareNccl("pp", AboveOne("parallel.pipeline", parallel.pipeline));
  DeclareNccl("ep", ExpertsSpread(parallel));
}

void KeyTable::DeclareNccl(const std::string& kind, const Condition& exists) {
  NcclSpec& nccl = spec_.parallel.nccl[kind];
  const std::string table = "parallel.nccl." + kind;
  Add(table + ".min_ctas", nccl.min_ctas, "The fewest thread blocks in a kernel.")
      .IfUnset("NCCL's")
      .Between(1, 64)
      .Needs(exists);
  Add(table + ".max_ctas", nccl.max_ctas, "The most thread blocks in a kernel.")
      .IfUnset("NCCL's")
      .Between(1, 64)
      .Needs(exists);
  Add(table + ".cga_cluster_size", nccl.cga_cluster_size, "Thread blocks in a cluster, on Hopper and later.")
      .IfUnset("NCCL's")
      .Between(1, 8)
      .Needs(exists);
  Add(table + ".net", nccl.net, "The network module, such as `IB` or `Socket`.")
      .IfUnset("`parallel.net`")
      .Needs(exists)
      .KnownAs("net_name");
}

KeyList LayoutKeys() {
  return {"parallel.tensor", "parallel.pipeline",     "parallel.context",
          "cluster.nodes",   "cluster.gpus_per_node", "cluster.profile"};
}

int64_t DataParallelSize(const Spec& spec) {
  const ParallelSpec& parallel = spec.parallel;
  return std::max<int64_t>(spec.cluster.Gpus() / (parallel.tensor * parallel.context * parallel.pipeline), 1);
}

}  // namespace mplan
