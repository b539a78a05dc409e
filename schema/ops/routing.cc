// The router: which experts each token goes to, and with which weights.

#include <cstdint>

#include "schema/kernel_limits.h"
#include "schema/ops/definition.h"

namespace mplan::definitions {
namespace {

// Checks which tokens the rank has and what all tokens chose, and returns the type of a value for each of the
// rank's (token, choice) pairs.
Dims CheckChoices(const auto& op, const Checker& c, double tokens, double experts) {
  const double top_k = c[op.choices()].cols;
  c.Is(op.global_positions(), {pb::I64, tokens, 1});
  c.Is(op.choices(), {pb::I32, c.MicroBatchTokens(), top_k});
  c.Require(top_k <= experts, "a token cannot choose more experts than there are");
  return {pb::F32, tokens, top_k};
}

// Likewise, with the scores.
Dims CheckRouter(const auto& op, const Checker& c) {
  const Dims logits = c.Typed(op.logits(), pb::F32);
  c.Is(op.bias(), {c.plan().training().dtype(), 1, logits.cols});
  return CheckChoices(op, c, logits.rows, logits.cols);
}

void CheckTokensPerExpert(const auto& op, const Checker& c, double experts) {
  c.Is(op.tokens_per_expert(), {pb::I32, static_cast<double>(c.plan().training().micro_batch()), experts});
}

void CheckSort(const pb::SortByExpert& op, const Checker& c) {
  const double experts = c[op.tokens_per_expert()].cols;
  const Dims pairs = CheckChoices(op, c, c[op.rows()].rows, experts);
  c.Is(op.rows(), {pb::I32, pairs.rows, pairs.cols});
  CheckTokensPerExpert(op, c, experts);
  c.Is(op.offsets(), {pb::I32, 1, experts + 1});
  c.Is(op.load(), {pb::F32, 1, experts + 1});
}

void CheckTopK(const pb::TopK& op, const Checker& c) {
  const double top_k = CheckRouter(op, c).cols;
  const double experts = c[op.logits()].cols;
  c.Is(op.balancing_bias(), {pb::F32, 1, experts});
  if (op.groups() == 0) return;
  const double in_group = experts / op.groups();
  c.Require(Divides(op.groups(), experts) && in_group >= 2,
            "the groups must be equal runs of several experts");
  c.Require(op.top_groups() <= op.groups() && op.top_groups() * in_group >= top_k,
            "the top groups must hold a token's choices");
}

constexpr auto kTopKReason = [](const auto& op, const Context& c) {
  const double top_k = c[op.choices()].cols;
  return Unless(top_k <= gpu::kMaxTopK, "the fused router takes at most {} experts a token, not {}",
                gpu::kMaxTopK, top_k);
};

std::string ChoiceReason(const pb::TopK& op, const Context& c) {
  return FirstReason({kTopKReason(op, c), Unless(op.groups() <= gpu::kMaxRouterGroups,
                                                 "the fused router takes at most {} groups, not {}",
                                                 gpu::kMaxRouterGroups, op.groups())});
}

std::string CountReason(double experts) {
  return Unless(experts <= gpu::kMaxSortedExperts, "the fused router takes at most {} experts, not {}",
                gpu::kMaxSortedExperts, experts);
}

std::string SortReason(const pb::SortByExpert& op, const Context& c) {
  return FirstReason({kTopKReason(op, c), CountReason(c[op.tokens_per_expert()].cols)});
}

// The reference kernels hold up to about this many 8-byte values for each token and expert.
constexpr double kRoutingMatrices = 6;

double RoutingBytes(const Context& c, double tokens, double experts) {
  return kRoutingMatrices * tokens * experts * sizeof(int64_t) + c.Fp32WorkingBytes();
}

constexpr auto kHoldsScores = [](const auto& op, const Context& c) {
  return RoutingBytes(c, c[op.logits()].rows, c[op.logits()].cols);
};

}  // namespace

constinit const Definition<pb::TopK> kTopKOp = {
    .traits = kMemoryBoundKernel,
    .check = CheckTopK,
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "choose_experts",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::TopK& op, const Context&) { return Flavour({{op.bias(), "bias"}}); },
    .support = {ChoiceReason, kHoldsScores},
};

constinit const Definition<pb::ExcessLoad> kExcessLoadOp = {
    .traits = kMemoryBoundGradient,
    .check =
        [](const pb::ExcessLoad& op, const Checker& c) {
          const double experts = c.plan().training().routing().experts();
          CheckChoices(op, c, c[op.global_positions()].rows, experts);
          c.Is(op.out(), {pb::F32, 1, experts});
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "excess_load",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = {[](const pb::ExcessLoad& op, const Context& c) { return CountReason(c[op.out()].cols); },
                kWorksInFp32},
};

constinit const Definition<pb::SortByExpert> kSortByExpertOp = {
    .traits = kMemoryBoundKernel,
    .check = CheckSort,
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "assign_rows",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::SortByExpert& op, const Context&) { return Flavour({{op.load(), "load"}}); },
    .support = {SortReason,
                [](const pb::SortByExpert& op, const Context& c) {
                  return RoutingBytes(c, c[op.choices()].rows, c[op.tokens_per_expert()].cols);
                }},
};

constinit const Definition<pb::Gate> kGateOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::Gate& op, const Checker& c) {
          const Dims pairs = CheckRouter(op, c);
          CheckTokensPerExpert(op, c, c[op.logits()].cols);
          c.Is(op.weights(), pairs);
          c.Is(op.losses(), {pb::F32, pairs.rows, 2});
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "gate",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::Gate& op,
                  const Context&) { return Flavour({{op.bias(), "bias"}, {op.losses(), "losses"}}); },
    .support = {kTopKReason, kHoldsScores},
};

constinit const Definition<pb::GateBackward> kGateBackwardOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::GateBackward& op, const Checker& c) {
          const Dims logits = c[op.logits()];
          c.Is(op.d_weights(), CheckRouter(op, c));
          CheckTokensPerExpert(op, c, logits.cols);
          c.IsStepState(op.state());
          c.Is(op.d_logits(), {c.plan().training().dtype(), logits.rows, logits.cols});
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "gate_backward",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::GateBackward& op, const Context&) { return Flavour({{op.bias(), "bias"}}); },
    .support = {kTopKReason, kHoldsScores},
};

}  // namespace mplan::definitions
