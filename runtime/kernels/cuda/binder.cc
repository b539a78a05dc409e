#include "runtime/kernels/cuda/binder.h"

#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/cuda/fallback.h"
#include "schema/kernel_support.h"
#include "schema/visit.h"

namespace mplan::gpu {
namespace {

// A plan runs on any GPU that has its kernels, so the target is looked at only when one is missing.
std::string Remedy(const pb::Plan& plan) {
  const pb::Target::Architecture target = plan.target().architecture();
  if (target == CurrentArchitecture())
    return "The plan has no memory for a fallback. Report this as a bug, with the config and `mrun "
           "--version`";
  return fmt::format(
      "The plan was compiled for {}, and this GPU is the {}. Compile it again with this cluster's "
      "`cluster.profile` or `cluster.gpu_arch`",
      pb::Target::Architecture_Name(target), CurrentGpu().name);
}

}  // namespace

pb::Target::Architecture CurrentArchitecture() {
  const cudaDeviceProp gpu = CurrentGpu();
  if (gpu.major >= 10) return pb::Target::BLACKWELL;
  if (gpu.major == 9) return pb::Target::HOPPER;
  return gpu.major == 8 && gpu.minor >= 9 ? pb::Target::ADA : pb::Target::AMPERE;
}

Gemms& BindContext::gemms() const { return binder_.gemms_; }
Attentions& BindContext::attentions() const { return binder_.attentions_; }
const void* BindContext::UploadBytes(std::string_view bytes) const { return binder_.Upload(bytes); }

TensorCores BindContext::tensor_cores() const {
  if (binder_.tensor_cores_ == TensorCores::kNone) throw NoKernel("it needs an Ampere GPU or a later one");
  return binder_.tensor_cores_;
}

View BindContext::Typed(TensorId id, pb::DType dtype) const {
  const View view = binding_[id];
  if (view && view.dtype != dtype)
    throw Error("it has an operand of type {} where {} belongs", DTypeName(view.dtype), DTypeName(dtype));
  return view;
}

std::byte* BindContext::WorkspaceOf(TensorId id, int64_t bytes) const {
  const std::span<std::byte> workspace = ToWorkspace(binding_[id]);
  if (std::ssize(workspace) < bytes)
    throw NoKernel("its kernel needs {} bytes of workspace, and the plan leaves it {}", bytes,
                   workspace.size());
  return workspace.data();
}

Kernel Binder::Bind(const pb::Op& op, const Binding& binding) {
  const Rank& rank = binding.rank;
  if (std::string reason = FallbackReason(rank.plan(), rank.program(), op); !reason.empty())
    return BindFallback(op, binding, ordinal_, std::move(reason));
  try {
    const BindContext context(*this, binding);
    return VisitOp(op, [&context](const auto& details) { return gpu::Bind(details, context); });
  } catch (const NoKernel& error) {
    throw Error("op `{}` cannot run on this GPU: {}. {}", op.name(), error.what(), Remedy(rank.plan()));
  } catch (const Error& error) {
    throw Error("op `{}` cannot run on the GPU: {}", op.name(), error.what());
  }
}

const void* Binder::Upload(std::string_view bytes) {
  if (const auto found = uploads_.find(bytes); found != uploads_.end()) return found->second.get();
  void* address = nullptr;
  Check(cudaMalloc(&address, bytes.size()), "allocate an op's constants");
  DeviceMemory memory(address);
  Check(cudaMemcpyAsync(address, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream_),
        "copy an op's constants");
  Check(cudaStreamSynchronize(stream_), "copy an op's constants");
  uploads_.emplace(bytes, std::move(memory));
  return address;
}

}  // namespace mplan::gpu
