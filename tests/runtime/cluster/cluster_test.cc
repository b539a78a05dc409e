#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>

#include "runtime/cluster/connect.h"
#include "runtime/comm/nccl_log.h"
#include "runtime/comm/variables.h"
#include "support/error.h"
#include "support/units.h"
#include "tests/compiler/plans.h"
#include "tests/runtime/data/files.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr int kNccl = 23207;
constexpr const char* kTwoNodes = "cluster.nodes=2 cluster.gpus_per_node=2 parallel.tensor=2 ";

// Chooses the network that it is told to, and notes where the rank stood at each connection.
class FakeNccl final : public Nccl {
 public:
  FakeNccl(std::string network, const Progress& progress)
      : network_(std::move(network)), progress_(progress) {}

  NetworkChoice Open(pb::Axis axis, const pb::NcclSettings& settings) override {
    readings.push_back(progress_.Read());
    max_ctas[axis] = settings.max_ctas();
    return {.name = network_, .remarks = {"NET/IB : No device found."}};
  }
  void WarmUp(pb::Axis /*axis*/, const Traffic& /*traffic*/) override {}
  std::optional<int64_t> HeldBytes(pb::Axis axis) const override { return axis * kMiB; }
  std::shared_ptr<std::byte> Borrow(int64_t bytes) override {
    return {static_cast<std::byte*>(std::calloc(bytes, 1)), std::free};
  }
  void ShareArena(pb::Axis /*axis*/, const pb::NcclSettings& /*settings*/) override {
    arena_.resize(shared_bytes);
  }
  std::byte* SharedArena() const override { return arena_.empty() ? nullptr : arena_.data(); }
  Kernel Bind(const pb::Collective& op, View x, View out) override {
    // The one peer has the same bytes.
    return {.launch = [x, out, copies = !(op.by_copy_engines() && loses_copies)](Stream) {
      for (int part = 0; part < 2 && copies && x.dtype == pb::U8; ++part)
        std::memmove(out.data + part * x.bytes(), x.data, x.bytes());
    }};
  }
  void Exchange(pb::Axis /*axis*/, std::span<const P2pOp> /*messages*/, Stream /*stream*/) override {}
  void Poll() override {}

  std::vector<Progress::Reading> readings;
  std::map<pb::Axis, uint32_t> max_ctas;
  size_t shared_bytes = 0;
  bool loses_copies = false;

 private:
  mutable std::vector<std::byte> arena_;
  std::string network_;
  const Progress& progress_;
};

class Cluster : public testing::Test {
 protected:
  Cluster() {
    for (const char* name : {"NCCL_ALGO", "NCCL_DEBUG", "NCCL_DEBUG_FILE", "NCCL_DEBUG_SUBSYS", "NCCL_HOSTID",
                             "NCCL_IB_DISABLE", "NCCL_IB_HCA", "NCCL_NET"})
      unsetenv(name);
  }

  void AddCard(const std::string& name, const std::string& state,
               const std::string& driver = "mlx5_core") const {
    const fs::path card = root_ / ("sys/class/infiniband/" + name);
    fs::create_directories(card / "ports/1");
    fs::create_directories(card / "device");
    fs::create_symlink("../../bus/pci/drivers/" + driver, card / "device/driver");
    std::ofstream(card / "ports/1/state") << state << "\n";
  }
  void AddDeviceFiles() const { fs::create_directories(root_ / "dev/infiniband"); }

  RankFindings Connect(const std::string& overrides, FakeNccl& nccl, bool shares_gpu = false) {
    const pb::Plan plan = TinyPlan(overrides);
    const std::unique_ptr<Device> device = OpenCpu();
    Agreement alone;
    return ConnectAndCheck({.rank = Rank(plan, 0),
                            .device = *device,
                            .agreement = alone,
                            .progress = progress_,
                            .shares_gpu = shares_gpu,
                            .root = root_.path()},
                           nccl);
  }

  // Empty if the run goes on.
  std::string Refusal(const std::string& network, const std::string& overrides = "") {
    FakeNccl nccl(network, progress_);
    try {
      Connect(kTwoNodes + overrides, nccl);
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  }

  // As NCCL does.
  static void WriteLog(const std::string& text) { std::ofstream(Variable("NCCL_DEBUG_FILE")) << text; }

  static std::string Variable(const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : "unset";
  }

  ScratchFolder root_;
  Progress progress_;
};

TEST_F(Cluster, StopsOnTcpOnlyBesideALiveCard) {
  EXPECT_EQ(Refusal("Socket"), "");
  AddCard("mlx5_0", "1: DOWN");
  EXPECT_EQ(Refusal("Socket"), "");
  AddCard("mlx5_1", "4: ACTIVE");
  EXPECT_THAT(Refusal("Socket"), AllOf(HasSubstr("over TCP, though this node has RDMA cards (mlx5_1)"),
                                       HasSubstr("NCCL said: NET/IB : No device found."),
                                       HasSubstr("`parallel.net = \"Socket\"`")));
  EXPECT_EQ(Refusal("IB"), "");
  EXPECT_EQ(Refusal("Socket", "cluster.nodes=1"), "");
}

TEST_F(Cluster, ChecksPeerMemoryAgainstNcclsKernels) {
  const std::string layout =
      "cluster.gpus_per_node=2 parallel.tensor=2 parallel.tensor_overlap=true cluster.nvlink_gb_per_s=0.01 ";
  FakeNccl nccl("", progress_);
  const auto finding = [&](const std::string& more) {
    return Connect(layout + more, nccl).groups[pb::TENSOR].peer_memory;
  };
  EXPECT_EQ(finding(""), PeerMemory::kUnavailable);
  nccl.shared_bytes = TinyPlan(layout).programs(0).arena_bytes();
  EXPECT_EQ(finding(""), PeerMemory::kChecked);
  nccl.loses_copies = true;
  EXPECT_THAT([&] { finding(""); },
              testing::ThrowsMessage<Error>(HasSubstr("set `parallel.peer_memory` to false")));
  EXPECT_EQ(finding("parallel.peer_memory=false"), PeerMemory::kUnused);
  EXPECT_EQ(finding("cluster.nodes=2 cluster.gpus_per_node=1"), PeerMemory::kUnused);
}

TEST_F(Cluster, AllowsTcpWhereItWasChosen) {
  AddCard("mlx5_0", "4: ACTIVE");
  EXPECT_EQ(Refusal("Socket", "parallel.net=socket"), "");
  EXPECT_THAT(Refusal("Socket", "parallel.nccl.dp.net=Socket"), HasSubstr("the world group's"));
  setenv("NCCL_NET", "Socket", 1);
  EXPECT_EQ(Refusal("Socket"), "");
}

TEST_F(Cluster, NamesTheFixThatSuitsTheNode) {
  AddCard("mlx5_0", "4: ACTIVE");
  EXPECT_THAT(Refusal("Socket"), HasSubstr("MELLANOX_VISIBLE_DEVICES=all"));
  AddDeviceFiles();
  EXPECT_THAT(Refusal("Socket"), HasSubstr("fix: install libibverbs"));
  setenv("NCCL_IB_HCA", "mlx4", 1);
  EXPECT_THAT(Refusal("Socket"), HasSubstr("NCCL_IB_HCA=mlx4"));
  setenv("NCCL_IB_DISABLE", "1", 1);
  EXPECT_THAT(Refusal("Socket"), HasSubstr("NCCL_IB_DISABLE=1 turns the cards off"));
  AddCard("rdmap79s0", "4: ACTIVE", "efa");
  EXPECT_THAT(Refusal("Socket"), HasSubstr("aws-ofi-nccl"));
}

TEST_F(Cluster, EachCommunicatorIsAWaitOfItsOwn) {
  FakeNccl nccl("IB", progress_);
  const RankFindings findings = Connect(kTwoNodes, nccl);
  ASSERT_EQ(nccl.readings.size(), 3);
  EXPECT_THAT(nccl.readings[1].place.activity, HasSubstr("connecting the tp group"));
  EXPECT_NE(nccl.readings[0].stamp, nccl.readings[1].stamp);
  EXPECT_NE(nccl.readings[1].stamp, nccl.readings[2].stamp);
  EXPECT_EQ(findings.groups.at(pb::TENSOR).network, "");
  EXPECT_EQ(findings.groups.at(pb::DATA_CONTEXT).network, "IB");
  EXPECT_EQ(findings.groups.at(pb::TENSOR).held_bytes, pb::TENSOR * kMiB);
  EXPECT_EQ(nccl.max_ctas.at(pb::TENSOR), 0);
}

TEST_F(Cluster, ASharedGpuGetsFewChannelsUnlessTheConfigSays) {
  FakeNccl nccl("Socket", progress_);
  Connect(std::string(kTwoNodes) + "parallel.nccl.tp.max_ctas=16 parallel.nccl.dp.min_ctas=8", nccl, true);
  EXPECT_THAT(nccl.max_ctas, ElementsAre(std::pair(pb::WORLD, 4), std::pair(pb::TENSOR, 16),
                                         std::pair(pb::DATA_CONTEXT, 8)));
}

TEST_F(Cluster, ReportsTheSlowestRankAndTheFullest) {
  pb::Plan plan = TinyPlan(kTwoNodes);
  for (pb::GroupFamily& family : *plan.mutable_placement()->mutable_families())
    family.set_bus_bytes_per_second(family.axis() == pb::TENSOR ? 360e9 : 40e9);
  const RankFindings healthy = {"gpu01",
                                {{pb::TENSOR, {"", 350e9, 400 * kMiB, 500 * kMiB}},
                                 {pb::DATA_CONTEXT, {"IB", 21e9, 90 * kMiB, 100 * kMiB}}}};
  std::vector<RankFindings> ranks(4, RankFindings::Decode(healthy.Encode()));
  EXPECT_EQ(ReportOn(plan, ranks, true).text,
            "network: IB\n"
            "  tp within a node: all_gather at 350 GB/s (profile: 360 GB/s), NCCL holds 400.0 MiB (allowed: "
            "500.0 MiB)\n"
            "  dp_cp over IB: all_gather at 21 GB/s (profile: 40 GB/s), NCCL holds 90.0 MiB (allowed: 100.0 "
            "MiB)\n");
  EXPECT_THAT(ReportOn(plan, ranks, true).warnings, IsEmpty());

  ranks[2].node = "gpu02";
  ranks[2].groups[pb::DATA_CONTEXT].bytes_per_second = 2.5e9;
  EXPECT_THAT(ReportOn(plan, ranks, true).warnings,
              ElementsAre(HasSubstr("dp_cp group of rank 2 on gpu02 reaches 2.5 GB/s, and the cluster's "
                                    "profile expects 40 GB/s")));
  EXPECT_THAT(ReportOn(plan, ranks, false).warnings, IsEmpty());

  ranks[3].groups[pb::TENSOR].held_bytes = 530 * kMiB;
  EXPECT_THAT(ReportOn(plan, ranks, false).warnings,
              ElementsAre(HasSubstr("on rank 3 on gpu01, NCCL holds 20.0 MiB more than the plan allows")));
}

TEST_F(Cluster, ReportsTheFullestGpuAgainstTheReserve) {
  pb::Plan plan = TinyPlan(kTwoNodes);
  plan.set_reserve_bytes(3 * kGiB);
  std::vector<RankFindings> ranks(4, RankFindings::Decode(RankFindings{"gpu01", {}, 2 * kGiB}.Encode()));
  EXPECT_THAT(ReportOn(plan, ranks, true).text, HasSubstr("has 2.0 GiB in use (reserve: 3.0 GiB)"));
  EXPECT_THAT(ReportOn(plan, ranks, true).warnings, IsEmpty());
  ranks[1].used_bytes = 4 * kGiB;
  EXPECT_THAT(ReportOn(plan, ranks, true).warnings,
              ElementsAre(HasSubstr("rank 1 on gpu01 has 1.0 GiB more")));
}

TEST_F(Cluster, ADeterministicRunUsesRingsUnlessTheUserSays) {
  SetNcclVariables(TinyPlan(kTwoNodes), 0, false, kNccl);
  EXPECT_EQ(Variable("NCCL_ALGO"), "unset");
  const pb::Plan plan = TinyPlan(std::string(kTwoNodes) + "train.deterministic=true");
  SetNcclVariables(plan, 0, false, kNccl);
  EXPECT_EQ(Variable("NCCL_ALGO"), "Ring");
  setenv("NCCL_ALGO", "CollnetChain", 1);
  SetNcclVariables(plan, 0, false, kNccl);
  EXPECT_EQ(Variable("NCCL_ALGO"), "CollnetChain");
}

TEST_F(Cluster, OnASharedGpuEachNodeIsAMachine) {
  const auto machine = [plan = TinyPlan(kTwoNodes)](int rank, int version) {
    SetNcclVariables(plan, rank, true, version);
    return Variable("NCCL_HOSTID");
  };
  EXPECT_EQ(machine(0, kNccl), machine(1, kNccl));
  EXPECT_NE(machine(1, kNccl), machine(2, kNccl));
  EXPECT_NE(machine(0, 22809), machine(1, 22809));
}

TEST_F(Cluster, AGpuGetsAllItsQueuesUnlessTheUserChoseSeveral) {
  unsetenv("CUDA_DEVICE_MAX_CONNECTIONS");
  RestoreGpuQueues(/*speaks=*/false);
  EXPECT_EQ(Variable("CUDA_DEVICE_MAX_CONNECTIONS"), "32");
  for (const auto& [given, left] : {std::pair("1", "32"), std::pair("16", "16")}) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", given, 1);
    RestoreGpuQueues(/*speaks=*/false);
    EXPECT_EQ(Variable("CUDA_DEVICE_MAX_CONNECTIONS"), left);
  }
}

constexpr const char* kLog =
    "gpu01:7:7 [0] NCCL INFO NET/Plugin: Could not find: libnccl-net.so\n"
    "gpu01:7:7 [0] NCCL INFO Using network AWS Libfabric\n"
    "gpu01:7:7 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0\n"
    "gpu01:7:7 [0] init.cc:1 NCCL WARN Trouble\n";

TEST_F(Cluster, TheLogNamesTheNetworkAndStaysQuiet) {
  testing::internal::CaptureStdout();
  {
    NcclLog log;
    EXPECT_EQ(Variable("NCCL_DEBUG"), "INFO");
    WriteLog(kLog);
    EXPECT_EQ(log.Network().name, "AWS Libfabric");
    EXPECT_THAT(log.Network().remarks, ElementsAre("NET/Plugin: Could not find: libnccl-net.so"));
  }
  EXPECT_EQ(testing::internal::GetCapturedStdout(), "");
}

TEST_F(Cluster, TheUserStillGetsWarnings) {
  setenv("NCCL_DEBUG", "warn", 1);
  testing::internal::CaptureStdout();
  {
    const NcclLog log;
    WriteLog(kLog);
  }
  EXPECT_EQ(testing::internal::GetCapturedStdout(), "gpu01:7:7 [0] init.cc:1 NCCL WARN Trouble\n");
}

TEST_F(Cluster, TheUserStillGetsTheWholeLogInTheirFile) {
  setenv("NCCL_DEBUG", "INFO", 1);
  setenv("NCCL_DEBUG_SUBSYS", "COLL", 1);
  setenv("NCCL_DEBUG_FILE", (root_ / "nccl.%p.log").c_str(), 1);
  {
    NcclLog log;
    EXPECT_EQ(Variable("NCCL_DEBUG_SUBSYS"), "COLL,INIT");
    WriteLog(kLog);
    EXPECT_EQ(log.Network().name, "AWS Libfabric");
  }
  EXPECT_EQ(ReadFile(root_ / fmt::format("nccl.{}.log", getpid())), kLog);
}

}  // namespace
}  // namespace mplan
