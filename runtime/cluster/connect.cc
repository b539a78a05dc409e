#include "runtime/cluster/connect.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "runtime/cluster/bandwidth.h"
#include "runtime/cluster/peer_memory.h"
#include "runtime/cluster/rdma.h"
#include "runtime/comm/store.h"
#include "schema/nccl_memory.h"
#include "support/units.h"

namespace mplan {
namespace {

// A larger size follows only on a network that takes it in a fraction of a second.
constexpr std::array<int64_t, 2> kSizesOnOwnGpus = {16 * kMiB, kLinkTestBytes};
constexpr double kFastEnoughBytesPerSecond = 1e9;
// These two say nothing of a cluster's speed, so they stay short.
constexpr std::array<int64_t, 2> kSizesOnSharedGpu = {kMiB, 4 * kMiB};
constexpr std::array<int64_t, 1> kSizesOnCpu = {64 << 10};

// NCCL would take the card for a very wide link, and connect all the channels that it can.
constexpr uint32_t kSharedGpuCtas = 4;

using Traffics = std::map<pb::Axis, Traffic>;

pb::NcclSettings SettingsOf(const Joining& joining, pb::Axis axis) {
  const pb::GroupFamily* family = FindFamily(joining.rank.plan(), axis);
  pb::NcclSettings settings = family != nullptr ? family->nccl() : pb::NcclSettings();
  if (joining.shares_gpu && settings.max_ctas() == 0)
    settings.set_max_ctas(std::max(kSharedGpuCtas, settings.min_ctas()));
  return settings;
}

bool LeavesNodes(const CommunicatorSetup& setup) { return setup.fewest_neighbours < setup.members; }

// Each family is a wait of its own, with the whole timeout.
void TimeGroups(const Joining& joining, const Traffics& traffics, const LinkTester& tester,
                std::span<const int64_t> sizes, RankFindings& findings) {
  for (const auto& [axis, test] : LinkTestsOf(joining.rank.plan())) {
    joining.progress.Enter(
        {.activity = fmt::format("timing the {} group", AxisName(axis)), .awaits_others = true});
    for (const int64_t bytes : sizes) {
      bool is_slow = false;
      if (const auto own = traffics.find(axis); own != traffics.end()) {
        const double rate = tester.BytesPerSecond(axis, test, own->second, bytes);
        findings.groups[axis].bytes_per_second = rate;
        is_slow = rate < kFastEnoughBytesPerSecond;
      }
      if (bytes == sizes.back() || !joining.agreement.FirstWord(Topic::kStart, is_slow ? "slow" : "").empty())
        break;
    }
  }
}

PeerMemory SharePeerMemory(const Joining& joining, Nccl& nccl, pb::Axis axis) {
  joining.progress.Enter({.activity = fmt::format(
                              "checking the {} group's peer memory (`parallel.peer_memory`)", AxisName(axis)),
                          .awaits_others = true});
  nccl.ShareArena(axis, SettingsOf(joining, axis));
  if (nccl.SharedArena() == nullptr) return PeerMemory::kUnavailable;
  CheckPeerMemory(joining.rank, axis, joining.device, nccl);
  return PeerMemory::kChecked;
}

}  // namespace

// Every rank goes through its axes in the same order, so no two wait for each other.
RankFindings ConnectAndCheck(const Joining& joining, Nccl& nccl) {
  const Rank& rank = joining.rank;
  const Traffics traffics = TrafficOf(rank.plan(), rank.program());
  RankFindings findings;
  for (const auto& [axis, traffic] : traffics) {
    joining.progress.Enter(
        {.activity =
             fmt::format("connecting the {} group through NCCL (NCCL_DEBUG=INFO shows how)", AxisName(axis)),
         .awaits_others = true});
    const pb::NcclSettings settings = SettingsOf(joining, axis);
    const NetworkChoice network = nccl.Open(axis, settings);
    CommunicatorSetup setup = SetupOf(rank.plan(), axis);
    GroupFinding& group = findings.groups[axis];
    if (LeavesNodes(setup)) {
      RefuseNeedlessTcp(axis, settings, network, joining.root);
      group.network = network.name.empty() ? "one that NCCL's log does not name" : network.name;
    }
    nccl.WarmUp(axis, traffic);
    setup.max_ctas = static_cast<int>(settings.max_ctas());
    setup.multicast &= !joining.shares_gpu;
    group.allowed_bytes = CommunicatorBytes(setup, traffic);
  }
  if (!joining.trains) return findings;

  const std::span<const int64_t> sizes = joining.shares_gpu ? kSizesOnSharedGpu : kSizesOnOwnGpus;
  std::shared_ptr<std::byte> memory = nccl.Borrow(LinkTester::MemoryBytes(rank, sizes.back()));
  TimeGroups(joining, traffics, LinkTester(rank, joining.device, nccl, memory.get()), sizes, findings);
  memory.reset();
  for (auto& [axis, group] : findings.groups) {
    if (traffics.at(axis).uses_peer_memory) group.peer_memory = SharePeerMemory(joining, nccl, axis);
    group.held_bytes = nccl.HeldBytes(axis).value_or(0);
  }
  const auto arena_bytes =
      static_cast<int64_t>(nccl.SharedArena() != nullptr ? rank.program().arena_bytes() : 0);
  if (const std::optional<MemoryUse> use = joining.device.Memory(); use && !joining.shares_gpu)
    findings.used_bytes = use->used_bytes - arena_bytes;
  return findings;
}

RankFindings CheckOnCpu(const Joining& joining, Collectives& gloo) {
  const Rank& rank = joining.rank;
  const Traffics traffics = TrafficOf(rank.plan(), rank.program());
  RankFindings findings;
  for (const auto& [axis, traffic] : traffics) findings.groups[axis].network = "Gloo's TCP";
  if (!joining.trains) return findings;

  std::vector<std::byte> memory(LinkTester::MemoryBytes(rank, kSizesOnCpu.back()));
  TimeGroups(joining, traffics, LinkTester(rank, joining.device, gloo, memory.data()), kSizesOnCpu, findings);
  return findings;
}

std::string GatherReport(const Joining& joining, Store& store, const RankFindings& own, bool has_own_gpus) {
  const auto key = [](int rank) { return fmt::format("findings/{}", rank); };
  if (joining.rank.index() != 0) {
    store.Set(key(joining.rank.index()), own.Encode());
    return "";
  }
  joining.progress.Enter({.activity = "waiting for the others to check their groups", .awaits_others = true});
  std::vector<RankFindings> ranks = {own};
  for (int rank = 1; rank < WorldSize(joining.rank.plan()); ++rank)
    ranks.push_back(RankFindings::Decode(store.Get(key(rank))));
  const ClusterReport report = ReportOn(joining.rank.plan(), ranks, has_own_gpus);
  for (const std::string& warning : report.warnings) fmt::print(stderr, "mrun: warning: {}\n", warning);
  return report.text;
}

}  // namespace mplan
