// What the two sets of attention kernels are bound from.
#pragma once

#include <span>

#include "runtime/kernels/attention/kernels.h"
#include "runtime/kernels/cuda/bind_context.h"
#include "schema/attention_kernels.h"

namespace mplan::gpu {

// The operands of either direction.
struct AttentionOperands {
  template <typename Op>
  AttentionOperands(const Op& op, const BindContext& at)
      : shape(op.shape()),
        global_positions(at.Longs(op.global_positions())),
        q(at[op.q()]),
        k(at.Typed(op.k(), q.dtype)),
        v(at.Typed(op.v(), q.dtype)),
        out(at.Typed(op.out(), q.dtype)),
        stats(at.Typed(op.stats(), pb::F32)),
        document_positions(at.Typed(op.document_positions(), pb::I32)),
        workspace(ToWorkspace(at[op.workspace()])) {
    if constexpr (requires { op.d_out(); }) {
      d_out = at.Typed(op.d_out(), q.dtype);
      d_q = at.Typed(op.d_q(), q.dtype);
      d_k = at.Typed(op.d_k(), q.dtype);
      d_v = at.Typed(op.d_v(), q.dtype);
    }
  }

  bool backward() const { return static_cast<bool>(d_out); }
  AttentionProblem Problem() const {
    return {shape, q.rows / shape.batch(), k.rows / shape.batch(), static_cast<bool>(document_positions)};
  }

  const pb::AttentionShape& shape;
  const int64_t* global_positions;
  View q, k, v, out, stats, document_positions, d_out, d_q, d_k, d_v;
  std::span<std::byte> workspace;
  Fp8AttentionScales* scales = nullptr;  // If q, k, v and out are E4M3.
};

// Where the two pieces of a context rank's queries start in their sequence.
inline std::pair<int64_t, int64_t> PieceStarts(const AttentionProblem& problem, const Rank& rank) {
  const int64_t half = problem.queries / 2;
  const int64_t early = rank.Coordinate(problem.shape.context_axis()) * half;
  return {early, problem.keys - half - early};
}

Kernel BindCudnn(const AttentionOperands& operands, const BindContext& at);

}  // namespace mplan::gpu
