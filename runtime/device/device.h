#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/kernels/binding.h"
#include "runtime/kernels/stamp.h"

namespace mplan {

// A kernel's place among the streams of a run of ops.
struct StreamedKernel {
  Kernel kernel;
  int stream = 0;
  std::vector<int> after;  // Earlier kernels of the same run that it awaits.
  std::string name;        // These two are for NVIDIA's profilers.
  std::string block;
};

struct MemoryUse {
  int64_t used_bytes = 0;  // By everything on the card, the CUDA context included.
  int64_t total_bytes = 0;
};

// A point in the main stream that the host can wait for.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual void Record() = 0;
  // Never blocks, so that the caller can watch for a dead peer meanwhile. Throws after a fault.
  virtual bool Reached() = 0;
  // Device time from an earlier fence to this one. Both must have been reached.
  virtual double SecondsSince(const Fence& earlier) = 0;
};

// Work beside the main stream's, which outlasts a sequence.
class SideStream {
 public:
  virtual ~SideStream() = default;
  // It starts after the main stream's work so far, and after this stream's. It must outlive its run.
  virtual void Enqueue(const Kernel& kernel) = 0;
  // Makes the main stream's later work await all that was enqueued but the `latest`.
  virtual void AwaitAllBut(int latest) = 0;
};

// The CPU, or one GPU. Work is ordered by the main stream; on the CPU it runs at once.
// Memory and work that a device hands out are valid for as long as it lives.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string Name() const = 0;
  // Only a GPU has one.
  virtual std::optional<pb::Target::Architecture> Architecture() const { return std::nullopt; }
  virtual std::optional<double> PeakFlops(pb::DType dtype) const = 0;
  virtual std::optional<double> PeakBytesPerSecond() const = 0;
  virtual std::optional<MemoryUse> Memory() const = 0;

  // Aligned to kBufferAlignment, and not initialised.
  virtual std::byte* Allocate(int64_t bytes) = 0;
  // Host memory that Copy reads and writes without blocking.
  virtual std::byte* AllocateHost(int64_t bytes) = 0;

  // Binds a computing op. It may be slow, and may overwrite the op's operands to time algorithms,
  // so every op is bound before the first one runs.
  virtual Kernel Bind(const pb::Op& op, const Binding& binding) = 0;

  // Work that runs the kernels: their streams fork from the main stream and join it again.
  // With `as_graph` they are captured now and replayed later, so all must be capturable.
  virtual std::function<void()> Sequence(std::vector<StreamedKernel> kernels, bool as_graph) = 0;

  virtual std::unique_ptr<SideStream> MakeSideStream() = 0;

  virtual Stream MainStream() const = 0;
  // Enqueues a copy between any two of host and device memory.
  virtual void Copy(void* to, const void* from, int64_t bytes) = 0;
  // Enqueues a write to memory from AllocateHost, which the host sees at once. A graph can hold it.
  virtual void Post(uint64_t* word, uint64_t value, Stream stream) = 0;
  // Likewise, a stamp with the device's time.
  virtual void Append(const StampLog& log, uint64_t label, Stream stream) = 0;
  // Likewise, a wait that lets a collective which has just become ready take its processors.
  virtual void GiveWay(Stream /*stream*/) {}
  // Enqueues what a Checksum op does.
  virtual void AddChecksum(View x, uint64_t* out) = 0;
  virtual std::unique_ptr<Fence> MakeFence() = 0;
  virtual void Synchronize() = 0;

  // A copy to the host that starts after the main stream's work so far, and that later work does not await.
  // A device without a second queue runs it in the main stream.
  virtual void CopyToHostAsync(void* to, const void* from, int64_t bytes) { Copy(to, from, bytes); }
  // A fence among those copies.
  virtual std::unique_ptr<Fence> MakeAsyncCopyFence() { return MakeFence(); }
  // Makes the main stream's later work await them.
  virtual void AwaitAsyncCopies() {}
};

std::unique_ptr<Device> OpenCpu();

// Zero without a driver, or in a build without CUDA.
int GpuCount();
std::string GpuUuid(int ordinal);
// Throws, with the reason, where there is no such GPU.
std::unique_ptr<Device> OpenGpu(int ordinal);

}  // namespace mplan
