#include "compiler/cost/memory.h"

#include <fmt/format.h>

#include <algorithm>

#include "schema/nccl_memory.h"
#include "schema/rank.h"
#include "schema/tensor.h"
#include "schema/units.h"

namespace mplan {
namespace {

// The CUDA context, the libraries' kernels and handles, and the instantiated graphs.
constexpr int64_t kContextBytes = 3 * kGiB / 2;
// The reference attention holds about this many fp32 matrices of scores, with its allocator's slack.
constexpr int64_t kScoreMatrices = 7;

// What attention allocates where cuDNN has no kernel for it.
int64_t SlowAttentionBytes(const pb::Plan& plan, const pb::Op& op, const pb::Program& program) {
  const pb::AttentionShape& shape = op.attention().shape();
  const bool slow =
      plan.training().dtype() == pb::F32 || shape.head_size() % 8 != 0 ||
      (op.attention().document_positions() != kNoTensor && plan.training().seq_length() % 8 != 0) ||
      (shape.has_dropout() && GroupSize(plan, shape.context_axis()) > 1);
  if (!op.has_attention() || !slow) return 0;
  const int64_t queries = Elements(program.tensors(static_cast<int>(op.attention().stats())));
  return kScoreMatrices * queries * plan.training().seq_length() * ElementBytes(pb::F32);
}

// Likewise for the experts: fp32 copies of one expert's operands, which may be all the rows, and as much
// slack.
int64_t SlowExpertBytes(const pb::Op& op, const pb::Program& program) {
  const pb::Tensor& x = program.tensors(static_cast<int>(op.grouped_gemm().x()));
  const pb::Tensor& out = program.tensors(static_cast<int>(op.grouped_gemm().out()));
  if (!op.has_grouped_gemm() || (x.dtype() != pb::F32 && x.cols() % 8 == 0 && out.cols() % 8 == 0)) return 0;
  return 2 * (Elements(x) + Elements(out) + static_cast<int64_t>(x.cols() * out.cols())) *
         ElementBytes(pb::F32);
}

}  // namespace

ArenaUse MeasureArena(const pb::Program& program) {
  ArenaUse use;
  for (const pb::Buffer& buffer : program.buffers()) {
    const auto bytes = static_cast<int64_t>(buffer.bytes());
    if (buffer.kind() == pb::Buffer::WEIGHT) use.weights += bytes;
    if (buffer.kind() == pb::Buffer::GRADIENT) use.gradients += bytes;
    if (buffer.kind() == pb::Buffer::OPTIMIZER) use.optimizer += bytes;
    if (buffer.kind() == pb::Buffer::CAPTURE) use.capture += bytes;
  }
  use.activations = static_cast<int64_t>(program.arena_bytes()) - use.total();
  return use;
}

const pb::Program& FullestProgram(const pb::Plan& plan) {
  return *std::ranges::max_element(plan.programs(), {}, &pb::Program::arena_bytes);
}

std::string Describe(const ArenaUse& use) {
  return fmt::format("{} weights, {} gradients, {} optimizer, {} activations and workspaces{}",
                     FormatBytes(use.weights), FormatBytes(use.gradients), FormatBytes(use.optimizer),
                     FormatBytes(use.activations),
                     use.capture > 0 ? fmt::format(" ({} for capture)", FormatBytes(use.capture)) : "");
}

int64_t ReserveBytes(const pb::Plan& plan) {
  int64_t attention = 0;
  int64_t experts = 0;
  for (const pb::Program& program : plan.programs()) {
    for (const pb::Block& block : program.blocks()) {
      for (const pb::Op& op : block.ops()) {
        attention = std::max(attention, SlowAttentionBytes(plan, op, program));
        experts = std::max(experts, SlowExpertBytes(op, program));
      }
    }
  }
  return kContextBytes + NcclBytes(plan) + attention + experts;
}

int64_t NeededBytes(const pb::Plan& plan) {
  return static_cast<int64_t>(FullestProgram(plan).arena_bytes() + plan.reserve_bytes());
}

bool Fits(const pb::Plan& plan) { return NeededBytes(plan) <= static_cast<int64_t>(plan.device_bytes()); }

bool FitsWithMargin(const pb::Plan& plan) {
  return NeededBytes(plan) + kMarginBytes <= static_cast<int64_t>(plan.device_bytes());
}

}  // namespace mplan
