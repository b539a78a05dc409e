// A key that is accepted and never used would silently train another model.

#include "compiler/config/keys.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "compiler/cost/time.h"
#include "compiler/intent.h"
#include "tests/compiler/plans.h"

namespace mplan {
namespace {

struct Case {
  std::string key;
  std::string value;
  std::string context;  // Overrides under which the key applies.
};

void Add(std::vector<Case>& cases, const std::string& context, const std::string& table,
         std::initializer_list<std::pair<const char*, const char*>> changes) {
  for (const auto& [key, value] : changes) cases.push_back({table + "." + key, value, context});
}

void AddModel(std::vector<Case>& cases) {
  Add(cases, "", "model",
      {{"layers", "3"},
       {"hidden", "64"},
       {"heads", "2"},
       {"kv_heads", "2"},
       {"head_size", "16"},
       {"ffn_hidden", "64"},
       {"vocab", "102"},
       {"pad_token", "0"},
       {"seq_length", "32"},
       {"norm", "layernorm"},
       {"norm_epsilon", "1e-6"},
       {"activation", "gelu"},
       {"qkv_bias", "true"},
       {"qk_norm", "true"},
       {"window", "4"},
       {"tie_embeddings", "true"},
       {"hidden_dropout", "0.1"},
       {"attention_dropout", "0.1"},
       {"init_std", "0.01"},
       {"position", "learned"},
       {"rope_base", "500000"},
       {"rope_fraction", "0.5"},
       {"rope_scaling.factor", "8"}});
  Add(cases, "model.window=4", "model", {{"layer_types", "sliding_attention,full_attention"}});
  Add(cases, "model.qkv_bias=false", "model", {{"bias", "true"}});
  Add(cases, "model.position=learned", "model", {{"max_positions", "32"}});
  Add(cases, "model.rope_scaling.factor=8", "model.rope_scaling",
      {{"low_frequency_factor", "0.5"}, {"high_frequency_factor", "8"}, {"original_length", "64"}});
}

void AddVariants(std::vector<Case>& cases) {
  Add(cases, "", "model",
      {{"norm_placement", "after"},
       {"zero_centered_norm", "true"},
       {"scale_embedding", "true"},
       {"attention_scale", "0.1"},
       {"attention_sinks", "true"},
       {"attention_gate", "true"},
       {"rope_layers", "1,0"},
       {"z_loss", "0.1"},
       {"mtp.layers", "1"}});
  Add(cases, "model.qk_norm=true", "model", {{"qk_norm_scope", "all"}});
  Add(cases, "model.mtp.layers=1", "model.mtp", {{"loss_weight", "0.3"}});
  Add(cases, "model.window=4 model.rope_scaling.factor=8", "model",
      {{"window_rope_base", "50"}, {"rope_scaling.in_windows", "false"}, {"rope_scaling.kind", "linear"}});
  Add(cases, "model.head_size=64 model.rope_scaling.factor=8 model.rope_scaling.kind=yarn",
      "model.rope_scaling",
      {{"beta_fast", "8"},
       {"beta_slow", "4"},
       {"truncate", "false"},
       {"mscale", "2"},
       {"mscale_all_dim", "1"},
       {"attention_factor", "2"}});
  Add(cases, "model.head_size=72 model.mla.kv_rank=8", "model.mla",
      {{"kv_rank", "16"},
       {"query_rank", "8"},
       {"rope_size", "8"},
       {"value_size", "4"},
       {"norm_epsilon", "0.1"}});
  Add(cases, "model.layer_types=linear_attention", "model.delta_net",
      {{"key_heads", "8"},
       {"value_heads", "16"},
       {"key_size", "8"},
       {"value_size", "8"},
       {"conv_size", "3"}});
  Add(cases, "model.moe.experts=4", "model.moe",
      {{"dense_layers", "0"}, {"scoring", "sigmoid"}, {"route_scale", "2"}});
  const std::string sigmoid = "model.moe.experts=8 model.moe.scoring=sigmoid ";
  Add(cases, sigmoid, "model.moe", {{"normalize", "false"}, {"balancing_bias", "true"}});
  Add(cases, sigmoid + "model.moe.groups=4 model.moe.top_groups=1", "model.moe",
      {{"groups", "2"}, {"top_groups", "2"}});
  Add(cases, sigmoid + "model.moe.balancing_bias=true", "model.moe", {{"bias_update_rate", "0.1"}});
}

void AddLayout(std::vector<Case>& cases) {
  Add(cases, "", "train",
      {{"loss_chunk_tokens", "8"}, {"skip_steps", "1,3"}, {"offload_activations", "true"}});
  Add(cases, "", "optimizer", {{"offload", "true"}});
  Add(cases, "optimizer.offload=true", "cluster", {{"pcie_gb_per_s", "1"}});
  Add(cases, "", "cluster",
      {{"profile", "h200"},
       {"nodes", "2"},
       {"gpus_per_node", "2"},
       {"gpu_memory_gib", "40"},
       {"gpu_tflops", "0.1"},
       {"gpu_arch", "blackwell"},
       {"gpu_memory_gb_per_s", "100"},
       {"efficiency", "megatron"}});
  Add(cases, "cluster.nodes=2 cluster.gpus_per_node=2", "cluster",
      {{"nvlink_nodes", "2"}, {"nvlink_gb_per_s", "1"}, {"network_gbit_per_s", "1"}});
  Add(cases, "cluster.gpus_per_node=2", "cluster.measured",
      {{"device", "H100"},
       {"kernels", "['gemm~bf16~plain~1~16~32~32~4096~9']"},
       {"collectives", "['all_gather~2~1~4096~99']"}});
  const std::string cluster = "cluster.gpus_per_node=16 model.layers=4 train.global_batch=48 ";
  Add(cases, cluster, "parallel",
      {{"tensor", "2"},
       {"pipeline", "2"},
       {"context", "2"},
       {"distributed_optimizer", "false"},
       {"fsdp", "true"},
       {"optimizer_instances", "2"},
       {"bucket_elements", "1000"},
       {"net", "Socket"},
       {"timeout_seconds", "5"}});
  const std::string layout = cluster + "parallel.tensor=2 parallel.context=2 parallel.pipeline=2 ";
  Add(cases, layout + "parallel.tensor_overlap=true cluster.nvlink_gb_per_s=0.01", "parallel",
      {{"peer_memory", "false"}});
  Add(cases, layout, "parallel",
      {{"sequence", "false"},
       {"tensor_overlap", "true"},
       {"virtual_stages", "2"},
       {"schedule", "zero-bubble"},
       {"stage_layers", "1,3"},
       {"context_inner", "2"},
       {"order", "tp-cp-ep-pp-dp"}});
  Add(cases, layout + "parallel.virtual_stages=2", "parallel", {{"micro_batch_group", "3"}});
  for (const std::string kind : {"tp", "cp", "dp", "pp"}) {
    Add(cases, layout, "parallel.nccl." + kind,
        {{"min_ctas", "2"}, {"max_ctas", "8"}, {"cga_cluster_size", "2"}, {"net", "Socket"}});
  }
}

void AddExperts(std::vector<Case>& cases) {
  Add(cases, "model.moe.experts=4", "model.moe",
      {{"experts", "8"},
       {"experts_per_rank", "2"},
       {"top_k", "3"},
       {"every", "2"},
       {"shared_ffn_hidden", "32"},
       {"softmax", "before"},
       {"router_bias", "true"},
       {"router_init", "uniform"},
       {"balance_loss", "0.1"},
       {"z_loss", "0.1"},
       {"capacity_factor", "1.5"}});
  Add(cases, "model.moe.experts=4 model.moe.shared_ffn_hidden=32", "model.moe", {{"shared_gate", "true"}});
  Add(cases, "model.moe.experts=4 model.moe.every=2", "model.moe", {{"dense_ffn_hidden", "64"}});
  const std::string layout = "model.moe.experts=4 cluster.gpus_per_node=4 parallel.expert=2";
  Add(cases, layout, "parallel", {{"expert", "4"}, {"expert_tensor", "2"}, {"expert_imbalance", "1.5"}});
  Add(cases, layout + " parallel.expert_dispatch=all-to-all", "parallel",
      {{"expert_dispatch", "all-gather"}});
  Add(cases, layout, "parallel.nccl.ep",
      {{"min_ctas", "2"}, {"max_ctas", "8"}, {"cga_cluster_size", "2"}, {"net", "Socket"}});
}

void AddRun(std::vector<Case>& cases) {
  Add(cases, "", "train",
      {{"steps", "4"},
       {"samples", "40"},
       {"tokens", "640"},
       {"micro_batch", "2"},
       {"global_batch", "8"},
       {"precision", "fp16"},
       {"recompute", "selective"},
       {"seed", "1"},
       {"deterministic", "true"},
       {"corruption_checks", "false"},
       {"eval_steps", "1"}});
  Add(cases, "cluster.gpus_per_node=2 parallel.fsdp=true", "parallel", {{"check_every_gather", "true"}});
  Add(cases, "train.precision=fp8", "train",
      {{"keep_fp8_weights", "false"}, {"fp8_recipe", "blockwise"}, {"fp8_head", "true"}});
  Add(cases, "train.precision=fp8 model.head_size=16", "train", {{"fp8_attention", "true"}});
  Add(cases, "train.precision=fp8", "cluster", {{"gpu_fp8", "false"}});
  Add(cases, "train.micro_batch=3", "train", {{"round_batch_down", "true"}});
  Add(cases, "train.eval_steps=1", "train", {{"eval_interval", "2"}});
  Add(cases,
      "train.steps=100 train.global_batch=8 train.ramp_up.samples=40 train.ramp_up.start=2 "
      "train.ramp_up.increment=2",
      "train.ramp_up", {{"samples", "80"}, {"start", "4"}, {"increment", "3"}});

  Add(cases, "train.steps=100", "optimizer",
      {{"lr", "0.1"},
       {"min_lr", "1e-5"},
       {"schedule", "cosine"},
       {"warmup_steps", "1"},
       {"warmup_samples", "4"},
       {"warmup_fraction", "0.1"},
       {"decay_steps", "50"},
       {"decay_samples", "50"},
       {"beta1", "0.8"},
       {"beta2", "0.9"},
       {"epsilon", "1e-4"},
       {"weight_decay", "0.1"},
       {"clip", "2"},
       {"qk_clip", "100"},
       {"skip_sigmas", "6"}});
  Add(cases, "train.precision=bf16", "optimizer",
      {{"state_precision", "bf16"}, {"gradient_precision", "bf16"}, {"master_weights", "false"}});
  Add(cases, "optimizer.warmup_steps=1", "optimizer", {{"warmup_start_lr", "1e-5"}});
  Add(cases, "train.steps=100 optimizer.schedule=wsd optimizer.wsd_decay_steps=10", "optimizer",
      {{"wsd_decay_steps", "20"}, {"wsd_decay_samples", "20"}, {"wsd_decay_style", "linear"}});
  Add(cases, "train.precision=fp16", "optimizer.loss_scale",
      {{"initial", "1024"}, {"minimum", "2"}, {"window", "10"}, {"hysteresis", "1"}, {"fixed", "8"}});
}

void AddFilesAndJob(std::vector<Case>& cases) {
  Add(cases, "data.paths=a,b", "data", {{"paths", "a,c"}, {"weights", "1,2"}, {"split", "8,1,1"}});
  Add(cases, "data.paths=a", "data",
      {{"order", "cyclic"}, {"cache_dir", "orders"}, {"validation_paths", "b"}});
  Add(cases, "data.paths=a", "data", {{"eval_mode", "blend"}});
  Add(cases, "train.steps=1e10", "data", {{"synthetic", "true"}});
  Add(cases, "data.documents.end_token=1 data.documents.mask_end_loss=true", "data.documents",
      {{"end_token", "2"},
       {"reset_positions", "true"},
       {"reset_attention", "true"},
       {"mask_end_loss", "false"}});
  Add(cases, "data.documents.end_token=1 data.documents.reset_attention=true", "data.documents",
      {{"mean_length", "5"}});
  Add(cases, "checkpoint.dir=a", "checkpoint",
      {{"dir", "b"},
       {"interval", "2"},
       {"keep", "1"},
       {"margin_seconds", "5"},
       {"init_from", "c"},
       {"minutes", "5"},
       {"mtbf_hours", "8"},
       {"keep_every", "4"},
       {"branch_from", "c"}});
  Add(cases, "", "log", {{"interval", "1"}, {"norms_interval", "2"}, {"tensorboard_dir", "events"}});
  Add(cases, "", "job",
      {{"partition", "gpu"},
       {"account", "lab"},
       {"time_limit", "90"},
       {"cpus_per_task", "4"},
       {"memory_gib", "64"},
       {"qos", "long"},
       {"exclusive", "true"},
       {"directives", "--constraint=h100"},
       {"environment", "A=b"}});
  Add(cases, "checkpoint.dir=a", "job", {{"restarts", "1"}, {"spare_nodes", "1"}});
  Add(cases, "job.container_runtime=pyxis job.container_image=a.sqsh", "job",
      {{"container_runtime", "apptainer"}, {"container_image", "b.sqsh"}, {"container_mounts", "/data"}});
}

void AddOptimizers(std::vector<Case>& cases) {
  Add(cases, "", "optimizer",
      {{"kind", "muon"}, {"lr_factors", "head.*=2"}, {"weight_decays", "*norm*=0.1"}, {"frozen", "head.*"}});
  Add(cases, "optimizer.kind=muon", "optimizer.muon",
      {{"momentum", "0.9"},
       {"nesterov", "false"},
       {"coefficients", "quintic"},
       {"iterations", "6"},
       {"scale", "spectral"},
       {"scale_factor", "2"},
       {"split_qkv", "false"},
       {"split_gate_up", "false"},
       {"exclude", "*.down.*"}});
}

void AddCapture(std::vector<Case>& cases) {
  Add(cases, "capture.hooks=hidden-states,vocab-logits-topk train.eval_steps=1", "capture",
      {{"hooks", "token-loss"}, {"valid_hooks", "none"},  {"test_hooks", "none"},   {"layers", "1"},
       {"layer_stride", "2"},   {"interval", "2"},        {"top_logits", "3"},      {"enabled", "true"},
       {"host_gib", "1"},       {"model_id", "first"},    {"dir", "rows"},          {"db_host", "localhost"},
       {"db_port", "9000"},     {"db_database", "lab"},   {"db_table", "tensors"},  {"db_user", "me"},
       {"db_secure", "true"},   {"db_ca_file", "ca.pem"}, {"spool_dir", "waiting"}, {"spool_gib", "1"}});
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  AddModel(cases);
  AddVariants(cases);
  AddLayout(cases);
  AddExperts(cases);
  AddRun(cases);
  AddFilesAndJob(cases);
  AddOptimizers(cases);
  AddCapture(cases);
  return cases;
}

// The plan without its copy of the config, or the prediction for the keys that only steer that.
std::string Outcome(const std::string& key, const std::string& overrides) {
  // Some keys matter by letting through what is otherwise refused.
  if ((key == "train.round_batch_down" || key == "cluster.gpu_fp8") && !TryTinyConfig(overrides))
    return "refused";
  pb::Plan plan = TinyPlan(overrides);
  if (key == "data.synthetic") ReviewIntent(*TryTinyConfig(overrides), plan);
  if (key == "cluster.measured.device") return HardwareOf(plan).measured_device;
  if (key == "cluster.gpu_tflops" || key == "cluster.efficiency" || key.ends_with("_per_s") ||
      key.starts_with("cluster.measured."))
    return std::to_string(1e9 * Predict(plan).step.seconds);
  plan.clear_config_json();
  plan.clear_keys();
  plan.mutable_training()->clear_recomputation();
  return plan.SerializeAsString();
}

TEST(Keys, EachHasACase) {
  std::vector<std::string> covered;
  for (const Case& next : Cases()) covered.push_back(next.key);
  EXPECT_THAT(covered, testing::UnorderedElementsAreArray(KeyNames()));
}

TEST(Keys, EachChangesThePlan) {
  for (const auto& [key, value, context] : Cases()) {
    EXPECT_TRUE(Outcome(key, context) != Outcome(key, context + " " + key + "=" + value)) << key;
  }
}

}  // namespace
}  // namespace mplan
