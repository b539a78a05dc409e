#include "runtime/cluster/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "schema/measurement.h"
#include "schema/rank.h"
#include "schema/traffic.h"
#include "support/units.h"

namespace mplan {
namespace {

// A healthy link stays well above this share of its profile. One without NVLink or GPUDirect does not.
constexpr double kLeastShare = 0.5;

// Over the ranks of one family.
struct Worst {
  std::set<std::string> networks;
  double bytes_per_second = 0;
  size_t slowest_rank = 0;
  int64_t held_bytes = 0;
  int64_t allowed_bytes = 0;
  PeerMemory peer_memory = PeerMemory::kUnused;

  void Add(size_t rank, const GroupFinding& group) {
    if (!group.network.empty()) networks.insert(group.network);
    if (group.bytes_per_second > 0 && (bytes_per_second == 0 || group.bytes_per_second < bytes_per_second)) {
      bytes_per_second = group.bytes_per_second;
      slowest_rank = rank;
    }
    held_bytes = std::max(held_bytes, group.held_bytes);
    allowed_bytes = std::max(allowed_bytes, group.allowed_bytes);
    peer_memory = std::max(peer_memory, group.peer_memory);
  }
};

std::string FormatRate(double bytes_per_second) {
  const double giga = bytes_per_second / 1e9;
  return giga < 10 ? fmt::format("{:.2g} GB/s", giga) : fmt::format("{:.0f} GB/s", giga);
}

std::string Line(pb::Axis axis, const Worst& worst, const LinkTest* test, double expected) {
  std::vector<std::string> parts;
  if (test != nullptr && worst.bytes_per_second > 0) {
    parts.push_back(fmt::format("{} at {}{}", test->kind ? CollectiveName(*test->kind) : kSend,
                                FormatRate(worst.bytes_per_second),
                                expected > 0 ? fmt::format(" (profile: {})", FormatRate(expected)) : ""));
  }
  if (worst.held_bytes > 0) {
    parts.push_back(fmt::format("NCCL holds {} (allowed: {})", FormatBytes(worst.held_bytes),
                                FormatBytes(worst.allowed_bytes)));
  }
  if (worst.peer_memory == PeerMemory::kChecked) parts.emplace_back("peer memory checked");
  if (worst.peer_memory == PeerMemory::kUnavailable)
    parts.emplace_back("no peer memory, so its all-gathers hold SMs");
  if (parts.empty()) return "";
  const std::string way =
      worst.networks.empty() ? "within a node" : fmt::format("over {}", fmt::join(worst.networks, " and "));
  return fmt::format("  {} {}: {}\n", AxisName(axis), way, fmt::join(parts, ", "));
}

std::string SlowLink(pb::Axis axis, const Worst& worst, const std::string& node, double expected) {
  return fmt::format(
      "the {} group of rank {} on {} reaches {}, and the cluster's profile expects {}; {}", AxisName(axis),
      worst.slowest_rank, node, FormatRate(worst.bytes_per_second), FormatRate(expected),
      worst.networks.empty()
          ? "see that `nvidia-smi topo -m` shows NVLink and that each rank sees all of its node's GPUs, or "
            "correct `cluster.nvlink_gb_per_s`"
          : "see that NCCL_DEBUG=INFO shows every card and GDRDMA, or correct `cluster.network_gbit_per_s`");
}

// Of the rank that is furthest over, if any is.
void AddExcess(std::span<const RankFindings> ranks, std::vector<std::string>& warnings) {
  const auto excess = [](const RankFindings& rank) {
    int64_t bytes = 0;
    for (const auto& [axis, group] : rank.groups) bytes += group.held_bytes - group.allowed_bytes;
    return bytes;
  };
  const auto worst = std::ranges::max_element(ranks, {}, excess);
  if (excess(*worst) <= 0) return;
  warnings.push_back(fmt::format(
      "on rank {} on {}, NCCL holds {} more than the plan allows it; if memory runs out, set `max_ctas` in "
      "`[parallel.nccl]`'s tables, or lower `cluster.gpu_memory_gib` by that much",
      worst - ranks.begin(), worst->node, FormatBytes(excess(*worst))));
}

void AddMemoryInUse(const pb::Plan& plan, std::span<const RankFindings> ranks, ClusterReport& report) {
  const auto fullest = std::ranges::max_element(ranks, {}, &RankFindings::used_bytes);
  const auto reserve = static_cast<int64_t>(plan.reserve_bytes());
  if (fullest->used_bytes == 0) return;
  report.text += fmt::format("  once connected, the fullest GPU has {} in use (reserve: {})\n",
                             FormatBytes(fullest->used_bytes), FormatBytes(reserve));
  if (fullest->used_bytes <= reserve) return;
  report.warnings.push_back(fmt::format(
      "the GPU of rank {} on {} has {} more in use than the plan's reserve; if memory runs out, end other "
      "processes on it, or lower `cluster.gpu_memory_gib` by more than that",
      fullest - ranks.begin(), fullest->node, FormatBytes(fullest->used_bytes - reserve)));
}

}  // namespace

std::string RankFindings::Encode() const {
  nlohmann::json rows = nlohmann::json::array();
  for (const auto& [axis, group] : groups)
    rows.push_back({axis, group.network, group.bytes_per_second, group.held_bytes, group.allowed_bytes,
                    group.peer_memory});
  const std::vector<uint8_t> bytes = nlohmann::json::to_cbor(nlohmann::json::array({node, rows, used_bytes}));
  return {bytes.begin(), bytes.end()};
}

RankFindings RankFindings::Decode(const std::string& text) {
  const nlohmann::json fields = nlohmann::json::from_cbor(text);
  RankFindings findings{.node = fields.at(0), .used_bytes = fields.at(2)};
  for (const nlohmann::json& row : fields.at(1)) {
    findings.groups[row.at(0).get<pb::Axis>()] = {.network = row.at(1),
                                                  .bytes_per_second = row.at(2),
                                                  .held_bytes = row.at(3),
                                                  .allowed_bytes = row.at(4),
                                                  .peer_memory = row.at(5)};
  }
  return findings;
}

ClusterReport ReportOn(const pb::Plan& plan, std::span<const RankFindings> ranks, bool has_own_gpus) {
  std::map<pb::Axis, Worst> families;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const auto& [axis, group] : ranks[rank].groups) families[axis].Add(rank, group);
  }
  const std::map<pb::Axis, LinkTest> tests = LinkTestsOf(plan);
  ClusterReport report;
  std::set<std::string> networks;
  for (const auto& [axis, worst] : families) {
    networks.insert(worst.networks.begin(), worst.networks.end());
    const pb::GroupFamily* family = FindFamily(plan, axis);
    const double expected = family != nullptr ? family->bus_bytes_per_second() : 0;
    report.text += Line(axis, worst, tests.contains(axis) ? &tests.at(axis) : nullptr, expected);
    if (has_own_gpus && worst.bytes_per_second > 0 && worst.bytes_per_second < kLeastShare * expected)
      report.warnings.push_back(SlowLink(axis, worst, ranks[worst.slowest_rank].node, expected));
  }
  report.text.insert(0, networks.empty() ? "network: none, on one node\n"
                                         : fmt::format("network: {}\n", fmt::join(networks, " and ")));
  AddExcess(ranks, report.warnings);
  AddMemoryInUse(plan, ranks, report);
  return report;
}

}  // namespace mplan
