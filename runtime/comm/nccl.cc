// Collectives on GPUs: one NCCL communicator for each axis that the rank's program uses.

#include "runtime/comm/nccl.h"

#include <dlfcn.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <map>
#include <utility>

#include "runtime/comm/communication_error.h"
#include "runtime/comm/nccl_log.h"
#include "runtime/comm/store.h"
#include "runtime/comm/variables.h"
#include "runtime/kernels/cuda/handles.h"
#include "support/units.h"

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 32, 0), "MPLAN_NCCL_DIR must hold NCCL 2.32 or later");

namespace mplan {
namespace {

void Check(ncclResult_t status, std::string_view action, pb::Axis axis) {
  if (status == ncclSuccess) return;
  const std::string_view detail = ncclGetLastError(nullptr);
  throw CommunicationError("NCCL failed to {} in the {} group: {}{}{}", action, AxisName(axis),
                           ncclGetErrorString(status), detail.empty() ? "" : ": ", detail);
}

// The first with collectives on copy engines. A site's own NCCL in LD_PRELOAD may be older.
constexpr int kPeerMemoryVersion = NCCL_VERSION(2, 28, 3);

int Version() {
  int version = 0;
  ncclGetVersion(&version);
  return version;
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

// There is one for the process, as NCCL has one log. Only a run on several nodes has it.
std::optional<NcclLog>& Log() {
  static std::optional<NcclLog> log;
  return log;
}

int64_t InputBytes(const CollectiveShape& shape) {
  return RoundUp(shape.inputs * ElementBytes(shape.dtype), kBufferAlignment);
}

std::shared_ptr<std::byte> BorrowZeros(int64_t bytes, Device& device) {
  void* address = nullptr;
  gpu::Check(cudaMalloc(&address, bytes), "allocate memory to connect the ranks");
  // After a failure, freeing would wait for kernels that will never end.
  std::shared_ptr<std::byte> memory(static_cast<std::byte*>(address), [](std::byte* data) {
    if (std::uncaught_exceptions() == 0) cudaFree(data);
  });
  gpu::Check(cudaMemsetAsync(address, 0, bytes, static_cast<cudaStream_t>(device.MainStream())),
             "clear memory");
  return memory;
}

class Communicator {
 public:
  Communicator(const Rank& rank, pb::Axis axis, const pb::NcclSettings& settings, Store& store,
               bool holds_no_sm = false)
      : axis_(axis), size_(rank.GroupSize(axis)), self_(rank.Coordinate(axis)) {
    const std::string key =
        fmt::format("nccl/{}/{}{}", AxisName(axis), rank.Group(axis).front(), holds_no_sm ? "/peers" : "");
    ncclUniqueId id{};
    if (self_ == 0) {
      Check(ncclGetUniqueId(&id), "start", axis);
      store.Set(key, {id.internal, sizeof id.internal});
    } else {
      store.Get(key).copy(id.internal, sizeof id.internal);
    }
    ncclConfig_t config = Configure(settings);
    if (holds_no_sm) config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
    Check(ncclCommInitRankConfig(&comm_, size_, id, self_, &config), "connect", axis);
  }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Destroying waits for the other members, which may be gone after a failure.
  ~Communicator() {
    if (std::uncaught_exceptions() > 0) {
      ncclCommAbort(comm_);
      return;
    }
    if (window_ != nullptr) ncclCommWindowDeregister(comm_, window_);
    ncclCommDestroy(comm_);
  }

  pb::Axis axis() const { return axis_; }

  // All members give as many bytes. NCCL makes no window where they cannot reach each other's memory.
  bool OpenWindow(void* memory, size_t bytes) {
    Check(ncclCommWindowRegister(comm_, memory, bytes, &window_, NCCL_WIN_COLL_SYMMETRIC),
          "map the peers' memory, which `parallel.peer_memory = false` does without,", axis_);
    return window_ != nullptr;
  }

  void Enqueue(const CollectiveShape& shape, std::byte* x, std::byte* out, Stream on) const {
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

  // NCCL makes one kernel of a group.
  void Enqueue(const CollectiveShape& shape, int64_t chunks, std::byte* x, std::byte* out, Stream on) const {
    if (chunks == 1) return Enqueue(shape, x, out, on);
    const int64_t size = ElementBytes(shape.dtype);
    Group("gather or scatter", [&] {
      for (int64_t chunk = 0; chunk < chunks; ++chunk)
        Enqueue(shape, x + chunk * shape.inputs * size, out + chunk * shape.outputs * size, on);
    });
  }

  void Enqueue(std::span<const P2pOp> messages, Stream on) const {
    auto* const stream = static_cast<cudaStream_t>(on);
    Group("send and receive", [&] {
      for (const auto& [tensor, peer, sends, seconds] : messages) {
        Check(sends ? ncclSend(tensor.data, tensor.bytes(), ncclUint8, peer, comm_, stream)
                    : ncclRecv(tensor.data, tensor.bytes(), ncclUint8, peer, comm_, stream),
              "send and receive", axis_);
      }
    });
  }

  void WarmUp(const Traffic& traffic, Device& device) const {
    std::set<std::pair<int, bool>> routes = traffic.routes;
    for (int peer = 0; traffic.dispatches && peer < size_; ++peer) {
      if (peer != self_) routes.insert({{peer, false}, {peer, true}});
    }
    int64_t bytes = kBufferAlignment * (std::ssize(routes) + 1);
    for (const CollectiveShape& shape : traffic.collectives)
      bytes = std::max(bytes, InputBytes(shape) + shape.outputs * ElementBytes(shape.dtype));
    const std::shared_ptr<std::byte> scratch = BorrowZeros(bytes, device);

    std::vector<P2pOp> messages;
    for (const auto& [peer, sends] : routes) {
      std::byte* data = scratch.get() + std::ssize(messages) * kBufferAlignment;
      messages.push_back({.tensor = ViewOfBytes(data, kBufferAlignment), .peer = peer, .sends = sends});
    }
    for (const CollectiveShape& shape : traffic.collectives)
      Enqueue(shape, scratch.get(), scratch.get() + InputBytes(shape), device.MainStream());
    if (!messages.empty()) Enqueue(messages, device.MainStream());
    const std::unique_ptr<Fence> done = device.MakeFence();
    for (done->Record(); !done->Reached(); usleep(200)) Poll();
  }

  std::optional<int64_t> HeldBytes() const {
    // By name, since a site's own NCCL in LD_PRELOAD may lack it.
    const auto count = reinterpret_cast<decltype(&ncclCommMemStats)>(dlsym(RTLD_DEFAULT, "ncclCommMemStats"));
    uint64_t bytes = 0;
    if (count == nullptr || count(comm_, ncclStatGpuMemTotal, &bytes) != ncclSuccess) return std::nullopt;
    return static_cast<int64_t>(bytes);
  }

  void Poll() const {
    ncclResult_t status = ncclSuccess;
    Check(ncclCommGetAsyncError(comm_, &status), "report its state", axis_);
    if (status != ncclInProgress) Check(status, "communicate", axis_);
  }

 private:
  // The group must end even after a failure.
  void Group(std::string_view action, const auto& enqueue) const {
    Check(ncclGroupStart(), action, axis_);
    try {
      enqueue();
    } catch (...) {
      ncclGroupEnd();
      throw;
    }
    Check(ncclGroupEnd(), action, axis_);
  }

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

  std::vector<P2pOp> AllToAll(const CollectiveShape& shape, std::byte* x, std::byte* out) const {
    const int64_t part = shape.inputs / size_ * ElementBytes(shape.dtype);
    std::vector<P2pOp> messages;
    for (int peer = 0; peer < size_; ++peer) {
      messages.push_back({.tensor = ViewOfBytes(x + peer * part, part), .peer = peer, .sends = true});
      messages.push_back({.tensor = ViewOfBytes(out + peer * part, part), .peer = peer, .sends = false});
    }
    return messages;
  }

  pb::Axis axis_;
  int size_;
  int self_;
  ncclComm_t comm_ = nullptr;
  ncclWindow_t window_ = nullptr;
};

class NcclCollectives final : public Nccl {
 public:
  NcclCollectives(const Rank& rank, Store& store, Device& device)
      : rank_(rank), store_(store), device_(device) {}

  NetworkChoice Open(pb::Axis axis, const pb::NcclSettings& settings) override {
    communicators_.try_emplace(axis, rank_, axis, settings, store_);
    std::optional<NcclLog>& log = Log();
    return log ? log->Network() : NetworkChoice();
  }

  void WarmUp(pb::Axis axis, const Traffic& traffic) override {
    communicators_.at(axis).WarmUp(traffic, device_);
  }

  void ShareArena(pb::Axis axis, const pb::NcclSettings& settings) override {
    if (Version() < kPeerMemoryVersion) return;
    const int64_t bytes =
        RoundUp(static_cast<int64_t>(rank_.program().arena_bytes()), NCCL_WIN_REQUIRED_ALIGNMENT);
    peers_.emplace(rank_, axis, settings, store_, /*holds_no_sm=*/true);
    if (const ncclResult_t status = ncclMemAlloc(&arena_, bytes); status != ncclSuccess) {
      const MemoryUse use = device_.Memory().value_or(MemoryUse());
      if (use.total_bytes - use.used_bytes >= bytes)
        Check(status, "allocate memory for its peers, which `parallel.peer_memory = false` does without,",
              axis);
      throw Error("the GPU ({}) is out of memory: the run needs {}, and {} of its {} are free",
                  device_.Name(), FormatBytes(bytes), FormatBytes(use.total_bytes - use.used_bytes),
                  FormatBytes(use.total_bytes));
    }
    if (peers_->OpenWindow(arena_, bytes)) return;
    peers_.reset();
    ncclMemFree(std::exchange(arena_, nullptr));
  }

  std::byte* SharedArena() const override { return static_cast<std::byte*>(arena_); }

  std::optional<int64_t> HeldBytes(pb::Axis axis) const override {
    std::optional<int64_t> bytes = communicators_.at(axis).HeldBytes();
    if (bytes && peers_ && peers_->axis() == axis) *bytes += peers_->HeldBytes().value_or(0);
    return bytes;
  }

  std::shared_ptr<std::byte> Borrow(int64_t bytes) override { return BorrowZeros(bytes, device_); }

  Kernel Bind(const pb::Collective& op, View x, View out) override {
    const CollectiveShape shape = ShapeOf(op, x.dtype, x.elements(), out.elements());
    const Communicator& communicator =
        op.by_copy_engines() && peers_ ? *peers_ : communicators_.at(op.axis());
    return {.launch = [&communicator, shape, chunks = ChunksOf(op), x, out](Stream stream) {
      communicator.Enqueue(shape, chunks, x.data, out.data, stream);
    }};
  }

  void Exchange(pb::Axis axis, std::span<const P2pOp> messages, Stream stream) override {
    communicators_.at(axis).Enqueue(messages, stream);
  }

  void Poll() override {
    for (const auto& [axis, communicator] : communicators_) communicator.Poll();
    if (peers_) peers_->Poll();
  }

  // In the order of their creation, which a map's destructor does not promise.
  ~NcclCollectives() override {
    while (!communicators_.empty()) communicators_.erase(communicators_.begin());
    peers_.reset();
    // After a failure, freeing would wait for kernels that will never end.
    if (arena_ != nullptr && std::uncaught_exceptions() == 0) ncclMemFree(arena_);
  }

 private:
  const Rank& rank_;
  Store& store_;
  Device& device_;
  std::map<pb::Axis, Communicator> communicators_;
  std::optional<Communicator> peers_;
  void* arena_ = nullptr;
};

}  // namespace

void PrepareNccl(const pb::Plan& plan, int rank, bool share_gpu) {
  SetNcclVariables(plan, rank, share_gpu, Version());
  if (SpansNodes(plan)) Log().emplace();
}

std::unique_ptr<Nccl> MakeNccl(const Rank& rank, Store& store, Device& device) {
  return std::make_unique<NcclCollectives>(rank, store, device);
}

}  // namespace mplan
