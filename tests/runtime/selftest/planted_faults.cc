// Preloaded into mrun, it makes the libraries below give wrong results. PLANTED_FAULTS says which.
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>

// How gloo::transport::UnboundBuffer starts. In the unnamed namespace, it would hide the functions that take
// it.
struct Buffer {
  void* table;
  unsigned char* data;
  size_t size;
};

namespace {

// In a plan it is the tensor axis, and in the self-test's own groups the pairs within a node.
constexpr uint64_t kFaultySlot = 2;

bool IsPlanted(const char* fault) {
  const char* faults = std::getenv("PLANTED_FAULTS");
  return faults != nullptr && std::strstr(faults, fault) != nullptr;
}

template <typename Function>
Function* Original(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

thread_local std::map<Buffer*, uint64_t> slots;

}  // namespace

#define GLOO_RECEIVE "_ZN4gloo9transport3tcp13UnboundBuffer4recvEimmm"
#define GLOO_AWAIT \
  "_ZN4gloo9transport3tcp13UnboundBuffer8waitRecvEPiNSt6chrono8durationIlSt5ratioILl1ELl1000EEEE"

void Receive(Buffer* buffer, int peer, uint64_t slot, size_t offset, size_t bytes) asm(GLOO_RECEIVE);
bool Await(Buffer* buffer, int* peer, int64_t timeout) asm(GLOO_AWAIT);
int ReduceScatter(const void* x, void* out, size_t count, int type, int reduction, void* group,
                  void* stream) asm("ncclReduceScatter");
int Multiply(void* handle, void* product, const float* alpha, void* a, void* a_layout, void* b,
             void* b_layout, void* beta, void* c, void* c_layout, void* d, void* d_layout, void* algorithm,
             void* workspace, size_t workspace_bytes, void* stream) asm("cublasLtMatmul");

void Receive(Buffer* buffer, int peer, uint64_t slot, size_t offset, size_t bytes) {
  slots[buffer] = slot;
  Original(Receive, GLOO_RECEIVE)(buffer, peer, slot, offset, bytes);
}

// One bit of each message's first fp32, or of its second bf16.
bool Await(Buffer* buffer, int* peer, int64_t timeout) {
  const bool arrived = Original(Await, GLOO_AWAIT)(buffer, peer, timeout);
  if (IsPlanted("gloo") && slots[buffer] == kFaultySlot && buffer->size >= 4) buffer->data[2] ^= 0x40;
  return arrived;
}

int ReduceScatter(const void* x, void* out, size_t count, int type, int reduction, void* group,
                  void* stream) {
  constexpr int kMaximum = 2;
  return Original(ReduceScatter, "ncclReduceScatter")(
      x, out, count, type, IsPlanted("nccl") ? kMaximum : reduction, group, stream);
}

int Multiply(void* handle, void* product, const float* alpha, void* a, void* a_layout, void* b,
             void* b_layout, void* beta, void* c, void* c_layout, void* d, void* d_layout, void* algorithm,
             void* workspace, size_t workspace_bytes, void* stream) {
  static constexpr float kTooLarge = 1.02F;
  return Original(Multiply, "cublasLtMatmul")(handle, product, IsPlanted("cublas") ? &kTooLarge : alpha, a,
                                              a_layout, b, b_layout, beta, c, c_layout, d, d_layout,
                                              algorithm, workspace, workspace_bytes, stream);
}
