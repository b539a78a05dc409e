#include <array>
#include <string_view>

#include "runtime/device/device.h"
#include "runtime/device/gpu_address.h"
#include "runtime/device/gpu_sequence.h"
#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/cuda/binder.h"
#include "runtime/kernels/cuda/marks.h"
#include "runtime/kernels/device_error.h"
#include "runtime/kernels/sums/bind.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

using gpu::Check;

// Dense TFLOP/s. The fp32 figure is without tensor cores, since TF32 is never used.
struct DataSheet {
  std::string_view name;
  double half;
  double single;
};

// The first whose name is part of the GPU's applies.
constexpr std::array<DataSheet, 9> kDataSheets = {{{"A100-", 312, 19.5},
                                                   {"A100 ", 312, 19.5},
                                                   {"H100 PCIe", 756, 51.2},
                                                   {"H100 NVL", 835.5, 60},
                                                   {"H100", 989.4, 66.9},
                                                   {"H200 NVL", 835.5, 60},
                                                   {"H200", 989.4, 66.9},
                                                   {"GB200", 2500, 90},
                                                   {"B200", 2250, 80}}};

cudaDeviceProp Properties(int ordinal) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    int driver = 0;
    const bool has_driver = cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0;
    throw DeviceError("no GPU can be used: {}",
                      has_driver ? cudaGetErrorString(status) : "this machine has no NVIDIA driver");
  }
  if (ordinal < 0 || ordinal >= count)
    throw DeviceError("there is no GPU {}: this process sees {}", ordinal, count);
  cudaDeviceProp properties{};
  Check(cudaGetDeviceProperties(&properties, ordinal), "describe a GPU");
  return properties;
}

class GpuFence final : public Fence {
 public:
  explicit GpuFence(cudaStream_t stream) : stream_(stream), event_(gpu::MakeEvent(cudaEventDefault)) {}

  void Record() override { Check(cudaEventRecord(event_.get(), stream_), "record a fence"); }

  bool Reached() override {
    const cudaError_t status = cudaEventQuery(event_.get());
    if (status == cudaErrorNotReady) return false;
    Check(status, "run the queued work");
    return true;
  }

  double SecondsSince(const Fence& earlier) override {
    float milliseconds = 0;
    Check(cudaEventElapsedTime(&milliseconds, dynamic_cast<const GpuFence&>(earlier).event_.get(),
                               event_.get()),
          "read the time between fences");
    return milliseconds / 1e3;
  }

 private:
  cudaStream_t stream_;
  gpu::Event event_;
};

// Work is enqueued from the thread that opened it, whose current GPU it is.
class Gpu final : public Device {
 public:
  Gpu(int ordinal, std::string name)
      : ordinal_(ordinal), name_(std::move(name)), main_(streams_[0]), binder_(ordinal, main_) {}

  std::string Name() const override { return name_; }

  std::optional<pb::Target::Architecture> Architecture() const override { return gpu::CurrentArchitecture(); }

  std::optional<double> PeakFlops(pb::DType dtype) const override {
    if (name_.find("MIG") != std::string::npos) return std::nullopt;
    for (const DataSheet& sheet : kDataSheets) {
      if (name_.find(sheet.name) != std::string::npos)
        return 1e12 * (dtype == pb::F32 ? sheet.single : sheet.half);
    }
    return std::nullopt;
  }

  // The memory moves data on both edges of its clock.
  std::optional<double> PeakBytesPerSecond() const override {
    int kilohertz = 0;
    int bits = 0;
    Check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, ordinal_), "describe the GPU");
    Check(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, ordinal_), "describe the GPU");
    return 2 * 1e3 * kilohertz * bits / 8;
  }

  std::optional<MemoryUse> Memory() const override { return CardMemory(); }

  std::byte* Allocate(int64_t bytes) override {
    void* address = nullptr;
    const cudaError_t status = cudaMalloc(&address, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      const MemoryUse use = CardMemory();
      throw DeviceError("GPU {} ({}) is out of memory: the run needs {}, and {} of its {} are free", ordinal_,
                        name_, FormatBytes(bytes), FormatBytes(use.total_bytes - use.used_bytes),
                        FormatBytes(use.total_bytes));
    }
    Check(status, "allocate GPU memory");
    device_memory_.emplace_back(address);
    return static_cast<std::byte*>(address);
  }

  std::byte* AllocateHost(int64_t bytes) override {
    void* address = nullptr;
    Check(cudaMallocHost(&address, bytes), fmt::format("pin {} of host memory", FormatBytes(bytes)));
    host_memory_.emplace_back(address);
    return static_cast<std::byte*>(address);
  }

  Kernel Bind(const pb::Op& op, const Binding& binding) override { return binder_.Bind(op, binding); }

  std::function<void()> Sequence(std::vector<StreamedKernel> kernels, bool as_graph) override {
    return gpu::MakeSequence(std::move(kernels), as_graph, streams_, side_streams_);
  }

  std::unique_ptr<SideStream> MakeSideStream() override { return side_streams_.Make(main_); }

  Stream MainStream() const override { return main_; }

  void Copy(void* to, const void* from, int64_t bytes) override {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, main_), "copy memory");
  }

  void Post(uint64_t* word, uint64_t value, Stream stream) override {
    gpu::Launch(gpu::PostArgs{.word = word, .value = value}, static_cast<cudaStream_t>(stream));
  }

  void Append(const StampLog& log, uint64_t label, Stream stream) override {
    gpu::Launch(gpu::StampArgs{.log = log, .label = label}, static_cast<cudaStream_t>(stream));
  }

  void GiveWay(Stream stream) override { gpu::Pause(static_cast<cudaStream_t>(stream)); }

  void AddChecksum(View x, uint64_t* out) override { gpu::BindChecksum(x, out).launch(main_); }

  std::unique_ptr<Fence> MakeFence() override { return std::make_unique<GpuFence>(main_); }
  void Synchronize() override { Check(cudaStreamSynchronize(main_), "run the queued work"); }

  void CopyToHostAsync(void* to, const void* from, int64_t bytes) override {
    Check(cudaEventRecord(ready_.get(), main_), "record an event");
    Check(cudaStreamWaitEvent(copy_streams_[0], ready_.get()), "await an event");
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, copy_streams_[0]), "copy memory");
    Check(cudaEventRecord(copied_.get(), copy_streams_[0]), "record an event");
  }
  std::unique_ptr<Fence> MakeAsyncCopyFence() override {
    return std::make_unique<GpuFence>(copy_streams_[0]);
  }
  void AwaitAsyncCopies() override { Check(cudaStreamWaitEvent(main_, copied_.get()), "await an event"); }

 private:
  static MemoryUse CardMemory() {
    size_t free = 0;
    size_t total = 0;
    Check(cudaMemGetInfo(&free, &total), "measure GPU memory");
    return {.used_bytes = static_cast<int64_t>(total - free), .total_bytes = static_cast<int64_t>(total)};
  }

  int ordinal_;
  std::string name_;
  gpu::Streams streams_;
  cudaStream_t main_;
  gpu::SideStreams side_streams_;
  gpu::Streams copy_streams_;  // Only its first is used.
  gpu::Event ready_ = gpu::MakeEvent(cudaEventDisableTiming);
  gpu::Event copied_ = gpu::MakeEvent(cudaEventDisableTiming);
  gpu::Binder binder_;
  // Last, because freeing memory waits for the work that may still use the members above.
  std::vector<gpu::Owned<void*, cudaFreeHost>> host_memory_;
  std::vector<gpu::DeviceMemory> device_memory_;
};

}  // namespace

int GpuCount() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

std::string GpuAddress(int ordinal) {
  std::array<char, 32> address{};
  Check(cudaDeviceGetPCIBusId(address.data(), address.size(), ordinal), "find a GPU on its bus");
  return address.data();
}

// As nvidia-smi prints it.
std::string GpuUuid(int ordinal) {
  const cudaUUID_t uuid = Properties(ordinal).uuid;
  std::string text = "GPU";
  for (size_t i = 0; i < sizeof uuid.bytes; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", static_cast<uint8_t>(uuid.bytes[i]));
  }
  return text;
}

std::unique_ptr<Device> OpenGpu(int ordinal) {
  const cudaDeviceProp properties = Properties(ordinal);
  std::string name = properties.name;
  Check(cudaSetDevice(ordinal), fmt::format("open GPU {} ({})", ordinal, name));
  if (!gpu::HasKernelsForGpu()) {
    throw Error(
        "this build has no code for GPU {0} ({1}): it was built for the architectures {2}. "
        "Build it again with CUDAARCHS={3}{4} scripts/build",
        ordinal, name, MPLAN_CUDA_ARCHITECTURES, properties.major, properties.minor);
  }
  return std::make_unique<Gpu>(ordinal, std::move(name));
}

}  // namespace mplan
