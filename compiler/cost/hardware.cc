#include "compiler/cost/hardware.h"

#include <nlohmann/json.hpp>

#include "compiler/config/layer.h"
#include "compiler/config/presets.h"
#include "compiler/cost/kernels.h"
#include "compiler/cost/network.h"
#include "schema/error.h"

namespace mplan {
namespace {

// docs/planning.md says what each set was fitted to.
constexpr Efficiencies kMrun = {.gemm = 0.69,
                                .fp8_gemm = 0.63,
                                .attention = 0.83,
                                .memory = 0.88,
                                .link = kLinkEfficiency,
                                .kernel_seconds = 2e-6,
                                .interference = 0.15};
constexpr Efficiencies kMegatron = {.gemm = 0.66,
                                    .fp8_gemm = 0.60,
                                    .attention = 0.83,
                                    .memory = 0.73,
                                    .link = 0.53,
                                    .kernel_seconds = 2e-6,
                                    .interference = 0.15,
                                    .replicas_in_background = true};

Value ProfileValue(const std::string& profile, const std::string& key) {
  const KeyTable table;
  Diagnostics ignored;
  const std::optional<Preset> preset = FindPreset(ClusterProfiles(), profile);
  if (const auto document = preset ? ParseDocument(profile, preset->text, ignored) : std::nullopt) {
    const Layer layer = ReadLayer(table, *document, "", ignored);
    if (layer.settings.contains(key)) return layer.settings.at(key).value.value();
  }
  return table.Find(key)->default_value();
}

void AddMeasurements(const MeasuredSpec& measured, Hardware& hardware) {
  hardware.measured_device = measured.device;
  for (const std::string& line : measured.kernels) {
    const KernelTime time = ParseKernelTime(line).value();
    hardware.measured_kernels.Add(time, FormulaSeconds(time.shape, hardware));
  }
  for (const std::string& line : measured.collectives) {
    const CollectiveTime time = ParseCollectiveTime(line).value();
    hardware.measured_links.Add(time, FormulaSeconds(time, hardware));
  }
}

// Only the keys that decide a time.
ClusterSpec ReadCluster(const nlohmann::json& cluster) {
  const auto number = [&cluster](const std::string& key) {
    if (cluster.contains(key)) return cluster.at(key).get<double>();
    return std::get<double>(ProfileValue(cluster.value("profile", ""), "cluster." + key));
  };
  const nlohmann::json measured = cluster.value("measured", nlohmann::json::object());
  return {.gpu_tflops = number("gpu_tflops"),
          .gpu_memory_gb_per_s = number("gpu_memory_gb_per_s"),
          .nvlink_gb_per_s = number("nvlink_gb_per_s"),
          .network_gbit_per_s = number("network_gbit_per_s"),
          .efficiency =
              cluster.value("efficiency", "mrun") == "megatron" ? Efficiency::kMegatron : Efficiency::kMrun,
          .measured = {.device = measured.value("device", ""),
                       .kernels = measured.value("kernels", std::vector<std::string>()),
                       .collectives = measured.value("collectives", std::vector<std::string>())}};
}

}  // namespace

Hardware HardwareOf(const ClusterSpec& cluster) {
  const bool is_ours = cluster.efficiency == Efficiency::kMrun;
  Hardware hardware = {.flops = cluster.gpu_tflops * 1e12,
                       .memory_bytes_per_second = cluster.gpu_memory_gb_per_s * 1e9,
                       .nvlink_bytes_per_second = cluster.nvlink_gb_per_s * 1e9,
                       .network_bytes_per_second = cluster.network_gbit_per_s * 1e9 / 8,
                       .kernels = is_ours ? "mrun" : "megatron",
                       .efficiencies = is_ours ? kMrun : kMegatron};
  if (is_ours) AddMeasurements(cluster.measured, hardware);
  return hardware;
}

Hardware HardwareOf(const pb::Plan& plan) {
  try {
    return HardwareOf(ReadCluster(nlohmann::json::parse(plan.config_json()).at("cluster")));
  } catch (const std::exception&) {
    throw Error("the config inside plan `{}` cannot be read", plan.name());
  }
}

}  // namespace mplan
