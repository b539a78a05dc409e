// Causal attention. schema/attention_kernels.h says which of its fast kernels an op takes.

#include <algorithm>
#include <type_traits>

#include "schema/kernel_limits.h"
#include "schema/ops/definition.h"
#include "schema/seen_keys.h"

namespace mplan::definitions {
namespace {

// The reference kernel holds about this many fp32 matrices of scores, with its allocator's slack.
constexpr double kScoreMatrices = 7;

template <typename Op>
constexpr bool kIsBackward = std::is_same_v<Op, pb::AttentionBackward>;

// Of one sequence.
double Queries(const auto& op, const Context& c) { return c[op.q()].rows / op.shape().batch(); }
double Keys(const auto& op, const Context& c) { return c[op.k()].rows / op.shape().batch(); }

template <typename Op>
void CheckAttention(const Op& op, const Checker& c) {
  const pb::AttentionShape& shape = op.shape();
  const Dims q = c.Float(op.q());
  const double heads = shape.heads();
  const double kv_heads = shape.kv_heads();
  const double members = c.Members(shape.context_axis());
  c.Require(Divides(shape.batch() * (members > 1 ? 2.0 : 1.0), q.rows),
            "the queries must be whole sequences, or two equal pieces of each");
  c.Require(Divides(kv_heads, heads), "equal runs of query heads must share a key and value head");
  c.Require(shape.scale() > 0, "the scores' scale must be positive");
  c.Is(op.q(), {q.dtype, q.rows, heads * shape.qk_size()});
  c.Is(op.k(), {q.dtype, members * q.rows, kv_heads * shape.qk_size()});
  c.Is(op.v(), {q.dtype, members * q.rows, kv_heads * shape.v_size()});
  c.Is(op.out(), {q.dtype, q.rows, heads * shape.v_size()});
  c.Is(op.stats(), {pb::F32, shape.batch() * heads, Queries(op, c)});
  c.Is(op.document_positions(), {pb::I32, q.rows, 1});
  c.Require(!shape.fp8() || (q.dtype == pb::BF16 && members == 1 && shape.window() == 0 &&
                             op.document_positions() == kNoTensor && shape.dropout().probability() == 0),
            "FP8 attention is plain causal attention of bf16 operands");
  c.DropoutFits(shape.dropout(), op.global_positions(), q.rows);
  const double sinks = heads * c.Members(shape.sink_axis());
  c.Is(op.sinks(), {q.dtype, 1, sinks});
  if constexpr (kIsBackward<Op>) {
    c.Require((op.sinks() == kNoTensor) == (op.d_sinks() == kNoTensor),
              "sinks must come with their gradient");
    c.Is(op.d_sinks(), {pb::F32, 1, sinks});
    c.Is(op.d_out(), c[op.out()]);
    c.Is(op.d_q(), q);
    c.Is(op.d_k(), c[op.k()]);
    c.Is(op.d_v(), c[op.v()]);
  } else if (op.largest_scores() != kNoTensor) {
    double all_heads = heads;
    for (int i = 0; i < shape.head_axes_size(); ++i) all_heads *= c.Members(shape.head_axes(i));
    c.Is(op.largest_scores(), {pb::F32, 1, all_heads});
    c.Require(op.score_limit() > 0, "the scores' limit must be positive");
    c.Require(!shape.fp8(), "FP8 attention does not find the largest scores");
  }
}

// Forward there are two GEMMs for each head: the scores, then the result. Backward there are five: the scores
// again and the gradients of q and k, then those of the probabilities and of v.
template <typename Op>
constexpr double kQkGemms = kIsBackward<Op> ? 3 : 1;
template <typename Op>
constexpr double kVGemms = kIsBackward<Op> ? 2 : 1;

template <typename Op>
double SummedHeadSizes(const Op& op) {
  return kQkGemms<Op> * op.shape().qk_size() + kVGemms<Op> * op.shape().v_size();
}

double SeenKeys(const auto& op, const Context& c) {
  const uint64_t mean = op.document_positions() != kNoTensor ? c.plan().training().mean_document_length() : 0;
  return ExpectedKeys(Keys(op, c), op.shape().window(), static_cast<double>(mean));
}

template <typename Op>
OpWork AttentionWork(const Op& op, const Context& c) {
  // The casts read q, k and v twice and write them once, and forward the result passes through E4M3.
  const double inputs = c.Bytes(op.q()) + c.Bytes(op.k()) + c.Bytes(op.v());
  const double of_casts = kIsBackward<Op> ? 3 * inputs : 2 * inputs + c.Bytes(op.out());
  return {.flops = 2 * c[op.q()].rows * op.shape().heads() * SeenKeys(op, c) * SummedHeadSizes(op),
          .bytes = c.OperandBytes() + (op.shape().fp8() ? of_casts : 0),
          .in_fp8 = op.shape().fp8() && !kIsBackward<Op>};
}

// Those of attention with as many FLOPs, one head size and no window.
template <typename Op>
Sizes AttentionSizes(const Op& op, const Context& c, const OpWork& work) {
  return {.groups = static_cast<double>(op.shape().batch()) * op.shape().heads(),
          .rows = Queries(op, c),
          .cols = 2 * SeenKeys(op, c),
          .depth = SummedHeadSizes(op) / (kQkGemms<Op> + kVGemms<Op>),
          .bytes = work.bytes};
}

// Whether the keys are not columns of the same tensor as the queries.
bool AreApart(const Context& c, TensorId q, TensorId k) {
  return c.tensor(q).buffer() != c.tensor(k).buffer();
}

// Each row of each operand must start at an aligned address.
template <typename Op>
bool IsAligned(const Op& op, const Context& c) {
  const auto are_aligned = [&c](std::initializer_list<TensorId> ids) {
    return c.AreAligned(ids) && std::ranges::all_of(ids, [&c](TensorId id) {
             return c.tensor(id).stride() * ElementBytes(c[id].dtype) % gpu::kOperandAlignment == 0;
           });
  };
  if constexpr (kIsBackward<Op>) {
    if (!are_aligned({op.d_out(), op.d_q(), op.d_k(), op.d_v()})) return false;
  }
  return are_aligned({op.q(), op.k(), op.v(), op.out()}) && c.AreAligned({op.stats()});
}

template <typename Op>
std::string AttentionReason(const Op& op, const Context& c) {
  const pb::AttentionShape& shape = op.shape();
  const uint32_t widest = std::max(shape.qk_size(), shape.v_size());
  return FirstReason(
      {Unless(c[op.q()].dtype != pb::F32, "tensor cores have no fp32 attention"),
       Unless(shape.qk_size() % 8 == 0 && shape.v_size() % 8 == 0,
              "fast attention needs a head size that is a multiple of 8, not {}",
              shape.qk_size() % 8 != 0 ? shape.qk_size() : shape.v_size()),
       Unless(widest <= gpu::kMaxAttentionHead, "fast attention takes a head size of at most {}, not {}",
              gpu::kMaxAttentionHead, widest),
       Unless(IsAligned(op, c), "fast attention needs operands aligned to {} bytes",
              gpu::kOperandAlignment)});
}

constexpr auto kHoldsScores = [](const auto& op, const Context& c) {
  return kScoreMatrices * c.Bytes(op.stats()) * Keys(op, c);
};

// The operands of ShareKey, or their gradients.
void CheckKeys(const Checker& c, TensorId own, TensorId shared, TensorId keys, double own_size) {
  const Dims x = c.Float(own);
  c.Require(Divides(own_size, x.cols), "the keys must be whole heads");
  c.Is(shared, {x.dtype, x.rows, c[shared].cols});
  c.Is(keys, {x.dtype, x.rows, x.cols / own_size * (own_size + c[shared].cols)});
}

}  // namespace

constinit const Definition<pb::Attention> kAttentionOp = {
    .traits = {kKernel, CostClass::kAttention, kNoWeightRole, kNeverTap},
    .check = CheckAttention<pb::Attention>,
    .routed = kNotRouted,
    .work = AttentionWork<pb::Attention>,
    .profile_name = "attention",
    .sizes = AttentionSizes<pb::Attention>,
    .flavour =
        [](const pb::Attention& op, const Context& c) {
          return Flavour({{AreApart(c, op.q(), op.k()), "kv"},
                          {op.global_positions(), "token_ids"},
                          {op.document_positions(), "document_positions"}});
        },
    .support = {AttentionReason<pb::Attention>, kHoldsScores},
};

constinit const Definition<pb::AttentionBackward> kAttentionBackwardOp = {
    .traits = {kKernel, CostClass::kAttentionBackward, kSumsGradient, kNeverTap},
    .check = CheckAttention<pb::AttentionBackward>,
    .routed = kNotRouted,
    .work = AttentionWork<pb::AttentionBackward>,
    .profile_name = "attention_backward",
    .sizes = AttentionSizes<pb::AttentionBackward>,
    .flavour =
        [](const pb::AttentionBackward& op, const Context& c) {
          return Flavour({{AreApart(c, op.q(), op.k()), "kv"},
                          {op.global_positions(), "token_ids"},
                          {AreApart(c, op.d_q(), op.d_k()), "d_kv"},
                          {op.document_positions(), "document_positions"},
                          {op.shape().kv_heads() < op.shape().heads(), "shared_kv"},
                          {op.shape().fp8(), "fp8"}});
        },
    .support = {AttentionReason<pb::AttentionBackward>, kHoldsScores},
};

constinit const Definition<pb::ShareKey> kShareKeyOp = {
    .traits = kMemoryBoundKernel,
    .check = [](const pb::ShareKey& op,
                const Checker& c) { CheckKeys(c, op.x(), op.shared(), op.out(), op.own_size()); },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "share_key",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::ShareKeyBackward> kShareKeyBackwardOp = {
    .traits = kMemoryBoundKernel,
    .check = [](const pb::ShareKeyBackward& op,
                const Checker& c) { CheckKeys(c, op.d_x(), op.d_shared(), op.d_out(), op.own_size()); },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "share_key_backward",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

}  // namespace mplan::definitions
