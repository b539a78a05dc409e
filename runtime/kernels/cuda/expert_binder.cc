#include "runtime/kernels/cuda/expert_binder.h"

#include <algorithm>

#include "schema/workspace.h"

namespace mplan::gpu {
namespace {

// Refuses what no grouped kernel can multiply, and gives Hopper's their workspace if it fits.
GroupedProductArgs WithBestKernel(GroupedProductArgs args, std::span<std::byte> workspace) {
  const GroupedKernels best = BestGroupedKernels();
  if (best == GroupedKernels::kNone) throw NoFastKernel("grouped GEMMs need an Ampere GPU or a later one");
  if (args.inputs.type == Type::kF32) throw NoFastKernel("grouped GEMMs take bf16 or fp16, not fp32");
  if (args.inputs.cols % 8 != 0 || args.outputs.cols % 8 != 0) {
    throw NoFastKernel("grouped GEMMs take widths that are multiples of 8, not {} and {}", args.inputs.cols,
                       args.outputs.cols);
  }
  for (const Matrix& matrix : {args.inputs, args.outputs, args.matrices, args.bias}) {
    if (!IsAligned(matrix.data))
      throw NoFastKernel("grouped GEMMs take tensors that start at a multiple of {} bytes",
                         kOperandAlignment);
  }
  const int64_t needed = HopperWorkspaceBytes(args.groups, std::max(args.inputs.cols, args.outputs.cols));
  if (best == GroupedKernels::kHopper && std::ssize(workspace) >= needed) args.workspace = workspace.data();
  return args;
}

}  // namespace

Choices ExpertBinder::ChoicesOf(const auto& op) const {
  const int top_k = Columns(op.choices());
  if (top_k > kMaxTopK)
    throw NoFastKernel("the fused router takes at most {} experts a token, not {}", kMaxTopK, top_k);
  return {.token_ids = Longs(op.token_ids()),
          .experts = Ints(op.choices()),
          .tokens = static_cast<int>(binding_[op.token_ids()].elements()),
          .places = static_cast<int>(binding_[op.choices()].rows),
          .seq_length = static_cast<int>(rank_.plan().training().seq_length()),
          .top_k = top_k};
}

Routing ExpertBinder::RoutingOf(const auto& op) const {
  return {.logits = ToMatrix(Typed(op.logits(), pb::F32)),
          .bias = Rows(op.bias()),
          .choices = ChoicesOf(op),
          .demand = Ints(op.demand()),
          .softmax_first = op.softmax_first()};
}

Answers ExpertBinder::AnswersOf(const auto& op) const {
  return {.y = Rows(op.y()),
          .rows = Ints(op.rows()),
          .weights = Floats(op.weights()),
          .top_k = Columns(op.rows()),
          .pairs = binding_[op.rows()].elements()};
}

Arrivals ExpertBinder::ArrivalsOf(const auto& op) const {
  const View all = binding_[op.all_offsets()];
  const int64_t own = (all.cols - 1) / rank_.GroupSize(pb::EXPERT);
  return {.offsets = Ints(op.all_offsets()) + rank_.Coordinate(pb::EXPERT) * own,
          .stride = all.stride,
          .senders = static_cast<int>(all.rows),
          .experts = static_cast<int>(own)};
}

Kernel ExpertBinder::operator()(const pb::ChooseExperts& op) const {
  return Launcher(ChooseExpertsArgs{
      .logits = ToMatrix(Typed(op.logits(), pb::F32)), .bias = Rows(op.bias()), .choices = ChoicesOf(op)});
}

Kernel ExpertBinder::operator()(const pb::AssignRows& op) const {
  const Choices choices = ChoicesOf(op);
  const int experts = Columns(op.demand());
  if (experts > kMaxSortedExperts)
    throw NoFastKernel("the fused router takes at most {} experts, not {}", kMaxSortedExperts, experts);
  const int64_t bytes = AssignRowsWorkspaceBytes(choices.places, choices.tokens, choices.top_k, experts);
  return Launcher(AssignRowsArgs{.choices = choices,
                                 .experts = experts,
                                 .capacity = static_cast<int>(op.capacity()),
                                 .rows = Ints(op.rows()),
                                 .offsets = Ints(op.offsets()),
                                 .demand = Ints(op.demand()),
                                 .load = Floats(op.load()),
                                 .workspace = Workspace<int32_t>(op.workspace(), bytes),
                                 .accumulate = binding_.accumulate});
}

Kernel ExpertBinder::operator()(const pb::Gate& op) const {
  return Launcher(
      GateArgs{.routing = RoutingOf(op), .weights = Floats(op.weights()), .losses = Floats(op.losses())});
}

Kernel ExpertBinder::operator()(const pb::GateBackward& op) const {
  return Launcher(GateBackwardArgs{.routing = RoutingOf(op),
                                   .d_weights = Floats(op.d_weights()),
                                   .state = binding_[op.state()].As<StepState>(),
                                   .d_logits = Rows(op.d_logits()),
                                   .balance_weight = op.balance_weight(),
                                   .z_weight = op.z_weight()});
}

Kernel ExpertBinder::operator()(const pb::Permute& op) const {
  return Launcher(PermuteArgs{.x = Rows(op.x()),
                              .out = Like(op.x(), op.out()),
                              .rows = Ints(op.rows()),
                              .top_k = Columns(op.rows())});
}

Kernel ExpertBinder::operator()(const pb::Combine& op) const {
  return Launcher(CombineArgs{
      .answers = AnswersOf(op), .addend = Like(op.y(), op.addend()), .out = Like(op.y(), op.out())});
}

Kernel ExpertBinder::operator()(const pb::CombineBackward& op) const {
  return Launcher(CombineBackwardArgs{.answers = AnswersOf(op),
                                      .d_out = Like(op.y(), op.d_out()),
                                      .d_y = Like(op.y(), op.d_y()),
                                      .d_weights = Floats(op.d_weights())});
}

Kernel ExpertBinder::operator()(const pb::Regroup& op) const {
  return Launcher(RegroupArgs{
      .x = Rows(op.x()), .out = Like(op.x(), op.out()), .arrivals = ArrivalsOf(op), .back = op.back()});
}

Kernel ExpertBinder::operator()(const pb::ExpertOffsets& op) const {
  return Launcher(ExpertOffsetsArgs{.arrivals = ArrivalsOf(op), .out = Ints(op.out())});
}

Kernel ExpertBinder::operator()(const pb::GroupedGemm& op) const {
  const Matrix x = Rows(op.x());
  const Matrix out = Like(op.x(), op.out());
  return Launcher(WithBestKernel({.product = op.backward() ? Product::kInputs : Product::kOutputs,
                                  .inputs = op.backward() ? out : x,
                                  .outputs = op.backward() ? x : out,
                                  .matrices = Like(op.x(), op.matrices()),
                                  .bias = op.backward() ? Matrix{} : Like(op.x(), op.bias()),
                                  .offsets = Ints(op.offsets()),
                                  .groups = Columns(op.offsets()) - 1},
                                 ToWorkspace(binding_[op.workspace()])));
}

Kernel ExpertBinder::operator()(const pb::GroupedWeightGradient& op) const {
  const Matrix d_out = Rows(op.d_out());
  const int groups = Columns(op.offsets()) - 1;
  const GroupedProductArgs product = WithBestKernel({.product = Product::kMatrices,
                                                     .inputs = Like(op.d_out(), op.x()),
                                                     .outputs = d_out,
                                                     .matrices = ToMatrix(Typed(op.d_matrices(), pb::F32)),
                                                     .offsets = Ints(op.offsets()),
                                                     .groups = groups,
                                                     .accumulate = binding_.accumulate},
                                                    ToWorkspace(binding_[op.workspace()]));
  if (op.d_bias() == kNoTensor) return Launcher(product);
  // The two take turns with the workspace.
  const ColumnSumArgs sum{
      .x = d_out,
      .out = Floats(op.d_bias()),
      .workspace = Workspace<float>(op.workspace(), 4 * kMaxGroupPartialSums * groups * d_out.cols),
      .weight = 1,
      .accumulate = binding_.accumulate,
      .offsets = product.offsets,
      .groups = groups};
  return {.launch = [product, sum](Stream stream) {
    Launch(sum, ToCuda(stream));
    Launch(product, ToCuda(stream));
  }};
}

}  // namespace mplan::gpu
