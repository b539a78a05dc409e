// Collectives on GPUs: one NCCL communicator for each axis that the rank's program uses.

#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <map>
#include <set>

#include "runtime/comm/collectives.h"
#include "runtime/comm/communication_error.h"
#include "runtime/comm/store.h"
#include "runtime/kernels/cuda/handles.h"
#include "schema/schedule.h"
#include "schema/units.h"

namespace mplan {
namespace {

void Check(ncclResult_t status, std::string_view action, pb::Axis axis) {
  if (status == ncclSuccess) return;
  const std::string_view detail = ncclGetLastError(nullptr);
  throw CommunicationError("NCCL failed to {} in the {} group: {}{}{}", action, AxisName(axis),
                           ncclGetErrorString(status), detail.empty() ? "" : ": ", detail);
}

ncclDataType_t NcclType(pb::DType dtype) {
  switch (dtype) {
    case pb::U8:
    case pb::E4M3:
    case pb::E5M2: return ncclUint8;
    case pb::F32: return ncclFloat32;
    case pb::BF16: return ncclBfloat16;
    case pb::F16: return ncclFloat16;
    case pb::I32: return ncclInt32;
    case pb::I64: return ncclInt64;
    default: throw Error("{} values cannot be sent between ranks", DTypeName(dtype));
  }
}

// All that NCCL chooses an algorithm by.
struct Shape {
  pb::Collective::Kind kind = pb::Collective::ALL_REDUCE;
  pb::DType dtype = pb::U8;
  int64_t inputs = 0;  // Elements.
  int64_t outputs = 0;
  bool takes_maximum = false;

  int64_t InputBytes() const { return RoundUp(inputs * ElementBytes(dtype), kBufferAlignment); }
  int64_t Bytes() const { return InputBytes() + outputs * ElementBytes(dtype); }
  auto operator<=>(const Shape&) const = default;
};

// What passes through one communicator. The verifier has proved that its members agree on it.
struct Traffic {
  std::set<Shape> collectives;
  std::set<std::pair<int, bool>> routes;  // A peer, and whether this rank sends to it.
};

std::set<int> CalledBlocks(const Rank& rank) {
  const pb::Plan& plan = rank.plan();
  std::set<int> blocks = {static_cast<int>(rank.program().setup_block())};
  const auto add = [&blocks](const Schedules& schedules, int micro_batches) {
    for (const Call& call : CallsFor(schedules, micro_batches)) blocks.insert(call.block);
  };
  for (const int count : TrainingMicroBatchCounts(plan)) add(rank.program().training(), count);
  if (plan.training().eval_steps() > 0)
    add(rank.program().evaluation(), MicroBatches(plan, plan.training().eval_samples()));
  return blocks;
}

std::map<pb::Axis, Traffic> TrafficOf(const Rank& rank) {
  const pb::Program& program = rank.program();
  std::map<pb::Axis, Traffic> traffic;
  for (const int block : CalledBlocks(rank)) {
    for (const pb::Op& op : program.blocks(block).ops()) {
      if (op.has_transfer())
        traffic[pb::PIPELINE].routes.emplace(op.transfer().peer(), op.transfer().sent() != kNoTensor);
      for (int peer = 0; op.has_exchange_rows() && peer < rank.GroupSize(pb::EXPERT_GROUP); ++peer) {
        if (peer != rank.Coordinate(pb::EXPERT_GROUP))
          traffic[pb::EXPERT_GROUP].routes.insert({{peer, false}, {peer, true}});
      }
      if (!op.has_collective()) continue;
      const pb::Tensor& x = program.tensors(static_cast<int>(op.collective().x()));
      const pb::Tensor& out = program.tensors(static_cast<int>(op.collective().out()));
      traffic[op.collective().axis()].collectives.insert({.kind = op.collective().kind(),
                                                          .dtype = x.dtype(),
                                                          .inputs = Elements(x),
                                                          .outputs = Elements(out),
                                                          .takes_maximum = op.collective().takes_maximum()});
    }
  }
  return traffic;
}

class Communicator {
 public:
  Communicator(const Rank& rank, pb::Axis axis, Store& store) : axis_(axis), size_(rank.GroupSize(axis)) {
    const std::string key = fmt::format("nccl/{}/{}", AxisName(axis), rank.Group(axis).front());
    ncclUniqueId id{};
    if (rank.Coordinate(axis) == 0) {
      Check(ncclGetUniqueId(&id), "start", axis);
      store.Set(key, {id.internal, sizeof id.internal});
    } else {
      store.Get(key).copy(id.internal, sizeof id.internal);
    }
    const pb::GroupFamily* family = FindFamily(rank.plan(), axis);
    ncclConfig_t config =
        Configure(family != nullptr ? family->nccl() : pb::NcclSettings::default_instance());
    Check(ncclCommInitRankConfig(&comm_, size_, id, rank.Coordinate(axis), &config), "connect", axis);
  }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Destroying waits for the other members, which may be gone after a failure.
  ~Communicator() { std::uncaught_exceptions() > 0 ? ncclCommAbort(comm_) : ncclCommDestroy(comm_); }

  void Enqueue(const Shape& shape, std::byte* x, std::byte* out, Stream on) const {
    const ncclDataType_t type = NcclType(shape.dtype);
    auto* const stream = static_cast<cudaStream_t>(on);
    if (shape.kind == pb::Collective::ALL_REDUCE) {
      Check(ncclAllReduce(x, out, shape.inputs, type, shape.takes_maximum ? ncclMax : ncclSum, comm_, stream),
            "all-reduce", axis_);
    } else if (shape.kind == pb::Collective::ALL_GATHER) {
      Check(ncclAllGather(x, out, shape.inputs, type, comm_, stream), "all-gather", axis_);
    } else if (shape.kind == pb::Collective::REDUCE_SCATTER) {
      Check(ncclReduceScatter(x, out, shape.outputs, type, ncclSum, comm_, stream), "reduce-scatter", axis_);
    } else {
      Enqueue(AllToAll(shape, x, out), on);
    }
  }

  void Enqueue(std::span<const Message> messages, Stream on) const {
    auto* const stream = static_cast<cudaStream_t>(on);
    Check(ncclGroupStart(), "send and receive", axis_);
    // The group must end even after a failure, and its end need not report a bad argument.
    ncclResult_t status = ncclSuccess;
    for (const auto& [tensor, peer, sends] : messages) {
      status = sends ? ncclSend(tensor.data, tensor.bytes(), ncclUint8, peer, comm_, stream)
                     : ncclRecv(tensor.data, tensor.bytes(), ncclUint8, peer, comm_, stream);
      if (status != ncclSuccess) break;
    }
    const ncclResult_t ended = ncclGroupEnd();
    Check(status != ncclSuccess ? status : ended, "send and receive", axis_);
  }

  // NCCL connects an algorithm or a peer at its first use. Using each now does that outside any
  // graph, and takes far less memory than NCCL_RUNTIME_CONNECT=0, which connects them all.
  void WarmUp(const Traffic& traffic, Device& device) const {
    int64_t bytes = kBufferAlignment * (std::ssize(traffic.routes) + 1);
    for (const Shape& shape : traffic.collectives) bytes = std::max(bytes, shape.Bytes());
    void* address = nullptr;
    gpu::Check(cudaMalloc(&address, bytes), "allocate memory to connect the ranks");
    gpu::DeviceMemory memory(address);
    auto* const scratch = static_cast<std::byte*>(address);

    std::vector<Message> messages;
    for (const auto& [peer, sends] : traffic.routes) {
      std::byte* data = scratch + std::ssize(messages) * kBufferAlignment;
      messages.push_back({.tensor = Bytes(data, kBufferAlignment), .peer = peer, .sends = sends});
    }
    try {
      gpu::Check(cudaMemsetAsync(scratch, 0, bytes, static_cast<cudaStream_t>(device.MainStream())),
                 "clear memory");
      for (const Shape& shape : traffic.collectives)
        Enqueue(shape, scratch, scratch + shape.InputBytes(), device.MainStream());
      if (!messages.empty()) Enqueue(messages, device.MainStream());
      const std::unique_ptr<Fence> done = device.MakeFence();
      for (done->Record(); !done->Reached(); usleep(200)) Poll();
    } catch (...) {
      // Freeing would wait for kernels that will never end.
      std::ignore = memory.release();
      throw;
    }
  }

  void Poll() const {
    ncclResult_t status = ncclSuccess;
    Check(ncclCommGetAsyncError(comm_, &status), "report its state", axis_);
    if (status != ncclInProgress) Check(status, "communicate", axis_);
  }

 private:
  static ncclConfig_t Configure(const pb::NcclSettings& settings) {
    constexpr int kMostCtas = 64;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    if (settings.min_ctas() != 0) {
      config.minCTAs = static_cast<int>(settings.min_ctas());
      config.maxCTAs = kMostCtas;  // NCCL takes an unset maximum to be below any minimum.
    }
    if (settings.max_ctas() != 0) config.maxCTAs = static_cast<int>(settings.max_ctas());
    if (settings.cga_cluster_size() != 0)
      config.cgaClusterSize = static_cast<int>(settings.cga_cluster_size());
    if (!settings.net().empty()) config.netName = settings.net().c_str();
    return config;
  }

  static View Bytes(std::byte* data, int64_t count) {
    return {.data = data, .dtype = pb::U8, .rows = 1, .cols = count, .stride = count};
  }

  std::vector<Message> AllToAll(const Shape& shape, std::byte* x, std::byte* out) const {
    const int64_t part = shape.inputs / size_ * ElementBytes(shape.dtype);
    std::vector<Message> messages;
    for (int peer = 0; peer < size_; ++peer) {
      messages.push_back({.tensor = Bytes(x + peer * part, part), .peer = peer, .sends = true});
      messages.push_back({.tensor = Bytes(out + peer * part, part), .peer = peer, .sends = false});
    }
    return messages;
  }

  pb::Axis axis_;
  int size_;
  ncclComm_t comm_ = nullptr;
};

class NcclCollectives final : public Collectives {
 public:
  // Every rank goes through its axes in the same order, so no two wait for each other.
  NcclCollectives(const Rank& rank, Store& store, Device& device) {
    for (const auto& [axis, traffic] : TrafficOf(rank))
      communicators_.try_emplace(axis, rank, axis, store).first->second.WarmUp(traffic, device);
  }

  Kernel Bind(const pb::Collective& op, View x, View out) override {
    const Shape shape = {.kind = op.kind(),
                         .dtype = x.dtype,
                         .inputs = x.elements(),
                         .outputs = out.elements(),
                         .takes_maximum = op.takes_maximum()};
    return {.launch = [&communicator = communicators_.at(op.axis()), shape, x, out](Stream stream) {
      communicator.Enqueue(shape, x.data, out.data, stream);
    }};
  }

  void Exchange(pb::Axis axis, std::span<const Message> messages, Stream stream) override {
    communicators_.at(axis).Enqueue(messages, stream);
  }

  void Poll() override {
    for (const auto& [axis, communicator] : communicators_) communicator.Poll();
  }

  // In the order of their creation, which a map's destructor does not promise.
  ~NcclCollectives() override {
    while (!communicators_.empty()) communicators_.erase(communicators_.begin());
  }

 private:
  std::map<pb::Axis, Communicator> communicators_;
};

}  // namespace

void PrepareNccl(int rank, bool share_gpu) {
  // Registering a graph's buffers would map parts of the arena into peers while the graph is
  // captured, at a cost in memory that no plan states.
  setenv("NCCL_GRAPH_REGISTER", "0", /*replace=*/0);
  if (!share_gpu) return;
  // NCCL refuses two ranks on one GPU, unless it takes them for two machines.
  setenv("NCCL_HOSTID", fmt::format("mrun-rank-{}", rank).c_str(), /*replace=*/1);
  setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/1);
  setenv("NCCL_IB_DISABLE", "1", /*replace=*/1);
}

std::unique_ptr<Collectives> ConnectNccl(const Rank& rank, Store& store, Device& device) {
  return std::make_unique<NcclCollectives>(rank, store, device);
}

}  // namespace mplan
