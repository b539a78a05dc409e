// Stands where nccl.cc and gpu_copy.cc do in a build without CUDA, where no GPU can be opened.

#include "runtime/comm/gpu_copy.h"
#include "runtime/comm/nccl.h"
#include "support/error.h"

namespace mplan {

void PrepareNccl(const pb::Plan& /*plan*/, int /*rank*/, bool /*share_gpu*/) {}

std::unique_ptr<Nccl> MakeNccl(const Rank& /*rank*/, Store& /*store*/, Device& /*device*/) {
  throw Error("this mrun was built without CUDA");
}

void CopyOnGpu(void* /*to*/, const void* /*from*/, int64_t /*bytes*/, Stream /*stream*/) {
  throw Error("this mrun was built without CUDA");
}

void FillAndHoldSms(const Fill& /*fill*/, double /*seconds*/, int /*sms*/, Stream /*stream*/) {
  throw Error("this mrun was built without CUDA");
}

}  // namespace mplan
