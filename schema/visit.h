#pragma once

#include "schema/error.h"
#include "schema/ops.pb.h"

namespace mplan {

// Calls the visitor with the op's own message. This is the only switch over op kinds, so a new
// op fails to compile wherever its overload is missing.
template <typename Visitor>
decltype(auto) VisitOp(const pb::Op& op, const Visitor& visitor) {
  switch (op.kind_case()) {
    case pb::Op::kFetchBatch: return visitor(op.fetch_batch());
    case pb::Op::kSplitBatch: return visitor(op.split_batch());
    case pb::Op::kEmbed: return visitor(op.embed());
    case pb::Op::kEmbedBackward: return visitor(op.embed_backward());
    case pb::Op::kGemm: return visitor(op.gemm());
    case pb::Op::kAdd: return visitor(op.add());
    case pb::Op::kNorm: return visitor(op.norm());
    case pb::Op::kNormBackward: return visitor(op.norm_backward());
    case pb::Op::kRopeTable: return visitor(op.rope_table());
    case pb::Op::kRope: return visitor(op.rope());
    case pb::Op::kAttention: return visitor(op.attention());
    case pb::Op::kAttentionBackward: return visitor(op.attention_backward());
    case pb::Op::kActivation: return visitor(op.activation());
    case pb::Op::kActivationBackward: return visitor(op.activation_backward());
    case pb::Op::kSwigluGemm: return visitor(op.swiglu_gemm());
    case pb::Op::kSwigluGemmBackward: return visitor(op.swiglu_gemm_backward());
    case pb::Op::kLogitStats: return visitor(op.logit_stats());
    case pb::Op::kCrossEntropy: return visitor(op.cross_entropy());
    case pb::Op::kColumnSum: return visitor(op.column_sum());
    case pb::Op::kSumSquares: return visitor(op.sum_squares());
    case pb::Op::kPrepareUpdate: return visitor(op.prepare_update());
    case pb::Op::kAdamW: return visitor(op.adam_w());
    case pb::Op::kInitialize: return visitor(op.initialize());
    case pb::Op::kZero: return visitor(op.zero());
    case pb::Op::kCopy: return visitor(op.copy());
    case pb::Op::kCollective: return visitor(op.collective());
    case pb::Op::kTransfer: return visitor(op.transfer());
    case pb::Op::kChooseExperts: return visitor(op.choose_experts());
    case pb::Op::kAssignRows: return visitor(op.assign_rows());
    case pb::Op::kGate: return visitor(op.gate());
    case pb::Op::kGateBackward: return visitor(op.gate_backward());
    case pb::Op::kPermute: return visitor(op.permute());
    case pb::Op::kCombine: return visitor(op.combine());
    case pb::Op::kCombineBackward: return visitor(op.combine_backward());
    case pb::Op::kExchangeRows: return visitor(op.exchange_rows());
    case pb::Op::kRegroup: return visitor(op.regroup());
    case pb::Op::kExpertOffsets: return visitor(op.expert_offsets());
    case pb::Op::kGroupedGemm: return visitor(op.grouped_gemm());
    case pb::Op::kGroupedWeightGradient: return visitor(op.grouped_weight_gradient());
    case pb::Op::kSumRouter: return visitor(op.sum_router());
    case pb::Op::kCountChoices: return visitor(op.count_choices());
    case pb::Op::kTopLogits: return visitor(op.top_logits());
    case pb::Op::kDeliver: return visitor(op.deliver());
    case pb::Op::kQuantize: return visitor(op.quantize());
    case pb::Op::kTranspose: return visitor(op.transpose());
    case pb::Op::kUpdateScales: return visitor(op.update_scales());
    case pb::Op::kFill: return visitor(op.fill());
    case pb::Op::kFindDocuments: return visitor(op.find_documents());
    case pb::Op::kHeadNorm: return visitor(op.head_norm());
    case pb::Op::kHeadNormBackward: return visitor(op.head_norm_backward());
    case pb::Op::KIND_NOT_SET: break;
  }
  throw Error("op `{}` is of a kind that this release does not know", op.name());
}

}  // namespace mplan
