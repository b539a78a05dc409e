// Gated DeltaNet, a linear attention whose state follows the delta rule.

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "schema/kernel_limits.h"
#include "schema/ops/definition.h"

namespace mplan::definitions {
namespace {

template <typename Op>
constexpr bool kIsBackward = std::is_same_v<Op, pb::DeltaNetBackward>;

// Of one sequence, in all heads.
double StateElements(const pb::DeltaNetShape& shape) {
  return static_cast<double>(shape.value_heads()) * shape.key_size() * shape.value_size();
}

template <typename Op>
void CheckDeltaNet(const Op& op, const Checker& c) {
  const pb::DeltaNetShape& shape = op.shape();
  const Dims x = c.Float(op.x());
  const double heads = shape.value_heads();
  const double members = c.Members(shape.head_axis());
  const Dims out = {x.dtype, x.rows, heads * shape.value_size()};
  c.Require(Divides(shape.batch(), x.rows), "the rows must be whole sequences");
  c.Require(Divides(shape.key_heads(), heads) && shape.key_size() > 0,
            "equal runs of value heads must share a key head");
  c.Is(op.x(), {x.dtype, x.rows, 2.0 * shape.key_heads() * shape.key_size() + out.cols});
  c.Is(op.gates(), {x.dtype, x.rows, 2 * heads});
  c.Is(op.filters(), {x.dtype, members * x.cols, c[op.filters()].cols});
  for (const TensorId id : {op.a_log(), op.dt_bias()}) c.Is(id, {x.dtype, 1, members * heads});
  c.Is(op.document_positions(), {pb::I32, x.rows, 1});
  if constexpr (kIsBackward<Op>) {
    c.Is(op.d_out(), out);
    c.Is(op.d_x(), x);
    c.Is(op.d_gates(), c[op.gates()]);
    c.Is(op.d_filters(), {pb::F32, members * x.cols, c[op.filters()].cols});
    for (const TensorId id : {op.d_a_log(), op.d_dt_bias()}) c.Is(id, {pb::F32, 1, members * heads});
  } else {
    c.Is(op.out(), out);
  }
}

// A token multiplies the state three times: to recall its key's value, to correct that, and for its query.
template <typename Op>
OpWork DeltaNetWork(const Op& op, const Context& c) {
  const double products = 3 * StateElements(op.shape()) + c[op.x()].cols * c[op.filters()].cols;
  return {.flops = (kIsBackward<Op> ? 4 : 2) * c[op.x()].rows * products, .bytes = c.OperandBytes()};
}

// Both factors are fitted to the kernels' times on an H200, at 8,192 tokens and 32 heads of 128.
template <typename Op>
Sizes DeltaNetSizes(const Op& op, const Context& c, const OpWork& work) {
  constexpr double kWorkspacePasses = 3.1;
  constexpr double kStepsInChunk = kIsBackward<Op> ? 2.7 : 1;
  const pb::DeltaNetShape& shape = op.shape();
  const double length = c[op.x()].rows / shape.batch();
  return {.groups = std::ceil(shape.value_size() / double{gpu::kDeltaNetSlice}) * shape.batch() *
                    shape.value_heads(),
          .rows = length,
          .cols = static_cast<double>(shape.key_size()),
          .depth = kStepsInChunk * std::ceil(length / gpu::kDeltaNetChunk),
          .bytes = work.bytes + kWorkspacePasses * c[op.workspace()].elements()};
}

template <typename Op>
std::string DeltaNetReason(const Op& op, const Context& c) {
  const uint32_t key_size = op.shape().key_size();
  const uint32_t value_size = op.shape().value_size();
  bool aligned = c.AreAligned({op.x()});
  if constexpr (kIsBackward<Op>) {
    aligned = aligned && c.AreAligned({op.d_out(), op.d_x()});
  } else {
    aligned = aligned && c.AreAligned({op.out()});
  }
  return FirstReason(
      {Unless(c[op.x()].dtype != pb::F32, "tensor cores have no fp32 Gated DeltaNet"),
       Unless(key_size % 8 == 0 && value_size % 8 == 0 &&
                  std::max(key_size, value_size) <= gpu::kMaxDeltaNetHead,
              "Gated DeltaNet's head sizes must be multiples of 8 up to {}, not {} and {}",
              gpu::kMaxDeltaNetHead, key_size, value_size),
       Unless(c[op.filters()].cols <= gpu::kMaxDeltaNetTaps,
              "Gated DeltaNet's convolution takes at most {} tokens, not {}", gpu::kMaxDeltaNetTaps,
              c[op.filters()].cols),
       Unless(aligned, "Gated DeltaNet needs operands aligned to {} bytes", gpu::kOperandAlignment)});
}

// The reference kernel holds each stage of its inputs, with a query and a key for every value head.
template <typename Op>
double ReferenceBytes(const Op& op, const Context& c) {
  constexpr double kStages = 4;
  constexpr double kStateCopies = 2;
  const pb::DeltaNetShape& shape = op.shape();
  const double sharing = static_cast<double>(shape.value_heads()) / shape.key_heads();
  const double states =
      c[op.x()].rows / gpu::kDeltaNetChunk + static_cast<double>(shape.batch()) * gpu::kDeltaNetChunk;
  return (kStages + sharing) / 2 * c.Fp32WorkingBytes() +
         kStateCopies * states * StateElements(shape) * sizeof(float);
}

}  // namespace

constinit const Definition<pb::DeltaNet> kDeltaNetOp = {
    .traits = {kKernel, CostClass::kScan, kNoWeightRole, kNeverTap},
    .check = CheckDeltaNet<pb::DeltaNet>,
    .routed = kNotRouted,
    .work = DeltaNetWork<pb::DeltaNet>,
    .profile_name = "delta_net",
    .sizes = DeltaNetSizes<pb::DeltaNet>,
    .flavour = kPlain,
    .support = {DeltaNetReason<pb::DeltaNet>, ReferenceBytes<pb::DeltaNet>},
};

constinit const Definition<pb::DeltaNetBackward> kDeltaNetBackwardOp = {
    .traits = {kKernel, CostClass::kScan, kSumsGradient, kNeverTap},
    .check = CheckDeltaNet<pb::DeltaNetBackward>,
    .routed = kNotRouted,
    .work = DeltaNetWork<pb::DeltaNetBackward>,
    .profile_name = "delta_net_backward",
    .sizes = DeltaNetSizes<pb::DeltaNetBackward>,
    .flavour = kPlain,
    .support = {DeltaNetReason<pb::DeltaNetBackward>, ReferenceBytes<pb::DeltaNetBackward>},
};

}  // namespace mplan::definitions
