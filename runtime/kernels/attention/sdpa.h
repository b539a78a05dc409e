// cuDNN's fused causal attention, without its very large header.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <string>

#include "runtime/kernels/attention/kernels.h"

struct cudnnContext;

namespace mplan::gpu {

// Distances, in elements, within a tensor that has one row a token and its heads side by side.
struct TokenStrides {
  int64_t sequence = 0;
  int64_t token = 0;

  auto operator<=>(const TokenStrides&) const = default;
};

// The last query sees the last key.
struct SdpaProblem {
  bool backward = false;
  Type type = Type::kBf16;
  bool fp8 = false;  // Only forward: q, k, v and the result are E4M3 in place of that type.
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t qk_size = 0;
  int64_t v_size = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  float scale = 1;
  int64_t window = 0;  // A query sees only so many keys, its own included. 0: all earlier ones.
  TokenStrides q, k, v;
  TokenStrides out;  // And d_out.
  TokenStrides d_q, d_k, d_v;
  float dropout = 0;
  int64_t max_workspace_bytes = 0;

  auto operator<=>(const SdpaProblem&) const = default;
};

// All are aligned to 16 bytes. Those that the problem has no use for may be null.
struct SdpaPointers {
  void* q;
  void* k;
  void* v;
  void* out;
  void* stats;
  void* d_out;
  void* d_q;
  void* d_k;
  void* d_v;
  uint64_t* seed_and_offset;
  void* workspace;
  Fp8AttentionScales* scales;
};

std::shared_ptr<cudnnContext> OpenCudnn();

// A problem and the kernels that cuDNN compiled for it, which takes about a second.
class Sdpa {
 public:
  Sdpa(std::shared_ptr<cudnnContext> cudnn, const SdpaProblem& problem);

  // Why cuDNN cannot serve the problem, or empty.
  const std::string& refusal() const { return refusal_; }
  int64_t WorkspaceBytes() const;
  void Run(const SdpaPointers& pointers, cudaStream_t stream) const;

 private:
  class Graph;

  std::shared_ptr<cudnnContext> cudnn_;
  std::shared_ptr<Graph> graph_;
  std::string refusal_;
};

}  // namespace mplan::gpu
