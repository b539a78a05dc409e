// The experts' whole MLP is a loop over the kernels of its parts.

#include <algorithm>
#include <type_traits>
#include <vector>

#include "runtime/kernels/elementwise/kernels.h"
#include "runtime/kernels/experts/bind_grouped.h"
#include "runtime/kernels/experts/kernels.h"
#include "runtime/kernels/fp8/bind.h"
#include "runtime/kernels/movement/kernels.h"
#include "schema/experts_workspace.h"

namespace mplan::gpu {
namespace {

// One chunk's values in the workspace, and the kernels of a turn.
template <typename Op>
class Turn {
 public:
  // It starts with the forward pass, up to the experts' outputs.
  Turn(const Op& op, const BindContext& at)
      : op_(op),
        at_(at),
        layout_(at.rank().program(), op, std::is_same_v<Op, pb::ExpertsBackward>),
        memory_(at.Workspace<std::byte>(op.workspace(), layout_.bytes)),
        groups_(at.Columns(op.offsets()) - 1),
        chunk_{reinterpret_cast<int32_t*>(memory_ + layout_.rows),
               reinterpret_cast<int32_t*>(memory_ + layout_.offsets)},
        inputs_(Rows(layout_.inputs, at[op.x()].cols)),
        projected_(Rows(layout_.projected, at[op.in_matrices()].rows / groups_)),
        active_(Rows(layout_.active, at[op.out_matrices()].cols)),
        outputs_(Rows(layout_.outputs, inputs_.cols)) {
    AddSort(op.x(), op.x_scale(), inputs_);
    AddGemm(GroupedPass::kForward, inputs_, projected_, op.in_matrices(), op.in_bias());
    Add(ActivationArgs{
        .x = projected_, .out = active_, .function = function(), .used_rows = chunk_.offsets + groups_});
    AddGemm(GroupedPass::kForward, active_, outputs_, op.out_matrices(), op.out_bias());
  }

  void AddToTokens(Matrix sums, const float* weights) {
    Add(UnpermuteArgs{.outputs = Outputs(weights), .addend = sums, .out = sums});
  }

  // It leaves the inputs' gradient in the place of the outputs.
  void AddBackward() {
    const Matrix d_outputs = Rows(layout_.d_outputs, outputs_.cols);
    const Matrix d_active = Rows(layout_.d_active, active_.cols);
    const bool is_narrow = op_.d_out_scale() != kNoTensor;
    if (is_narrow) AddSort(op_.d_out(), op_.d_out_scale(), d_outputs);
    Add(UnpermuteBackwardArgs{.outputs = Outputs(at_.Floats(op_.weights())),
                              .d_out = is_narrow ? d_outputs : at_.Rows(op_.d_out()),
                              .d_y = d_outputs,
                              .d_weights = at_.Floats(op_.d_weights()),
                              .keeps_others = true,
                              .is_sorted = is_narrow});
    AddGemm(GroupedPass::kInputGradient, d_active, d_outputs, op_.out_matrices());
    AddGemm(GroupedPass::kWeightGradient, active_, d_outputs, op_.d_out_matrices(), op_.d_out_bias());
    Add(ActivationBackwardArgs{.x = projected_,
                               .d_out = d_active,
                               .d_x = projected_,
                               .function = function(),
                               .used_rows = chunk_.offsets + groups_});
    AddGemm(GroupedPass::kInputGradient, outputs_, projected_, op_.in_matrices());
    AddGemm(GroupedPass::kWeightGradient, inputs_, projected_, op_.d_in_matrices(), op_.d_in_bias());
  }

  Kernel LoopAfter(std::vector<Kernel> first) && {
    const View rows = at_[op_.rows()];
    const TurnsArgs args = {.all = {at_.Ints(op_.rows()), at_.Ints(op_.offsets())},
                            .chunk = chunk_,
                            .pairs = rows.elements(),
                            .groups = groups_,
                            .chunk_rows = static_cast<int32_t>(op_.chunk_rows()),
                            .counter = reinterpret_cast<int32_t*>(memory_ + layout_.turn)};
    return {.launch = [first = std::move(first), kernels = std::move(kernels_), args](Stream stream) {
      for (const Kernel& kernel : first) kernel.launch(stream);
      const auto turn = [&kernels](cudaStream_t on) {
        for (const Kernel& kernel : kernels) kernel.launch(on);
      };
      LaunchTurns(args, CeilDiv(args.pairs, int64_t{args.chunk_rows}), turn, ToCuda(stream));
    }};
  }

 private:
  Nonlinearity function() const { return static_cast<Nonlinearity>(op_.function()); }
  Matrix Rows(int64_t offset, int64_t cols) const {
    return {memory_ + offset, at_.Rows(op_.in_matrices()).type, static_cast<int64_t>(op_.chunk_rows()), cols};
  }
  ExpertOutputs Outputs(const float* weights) const {
    return {.y = outputs_,
            .rows = chunk_.rows,
            .weights = weights,
            .top_k = at_.Columns(op_.rows()),
            .pairs = at_[op_.rows()].elements()};
  }
  void Add(const auto& args) { kernels_.push_back(Launcher(args)); }

  void AddSort(TensorId tokens, TensorId scale, Matrix sorted) {
    const int top_k = at_.Columns(op_.rows());
    if (scale == kNoTensor) return Add(PermuteArgs{at_.Rows(tokens), sorted, chunk_.rows, top_k});
    Add(WideningPermuteArgs{Fp8Input(at_.binding(), tokens, scale), at_[scale].elements() > 1, sorted,
                            chunk_.rows, top_k});
  }

  void AddGemm(GroupedPass pass, Matrix inputs, Matrix outputs, TensorId matrices,
               TensorId bias = kNoTensor) {
    const bool sums = pass == GroupedPass::kWeightGradient;
    const RowGroups groups = {chunk_.offsets, groups_};
    kernels_.push_back(GroupedKernel(at_, {.pass = pass,
                                           .inputs = inputs,
                                           .outputs = outputs,
                                           .matrices = at_.Rows(matrices),
                                           .bias = sums ? Matrix{} : at_.Rows(bias),
                                           .groups = groups,
                                           .accumulate = sums}));
    if (!sums || bias == kNoTensor) return;
    kernels_.push_back(BiasGradientKernel(outputs, groups, at_.Floats(bias),
                                          reinterpret_cast<float*>(memory_ + layout_.of_biases),
                                          /*accumulate=*/true));
  }

  const Op& op_;
  const BindContext& at_;
  ExpertsWorkspace layout_;
  std::byte* memory_;
  int groups_;
  Sorting chunk_;
  Matrix inputs_, projected_, active_, outputs_;
  std::vector<Kernel> kernels_;
};

Kernel Clear(View view) { return Launcher(ZeroArgs{view.data, view.bytes()}); }

}  // namespace

Kernel Bind(const pb::Experts& op, const BindContext& at) {
  const View addend = at[op.addend()];
  const View out = at[op.out()];
  std::vector<Kernel> first;
  if (!addend) {
    first.push_back(Clear(out));
  } else if (addend.data != out.data) {
    pb::Copy copy;
    copy.set_x(op.addend());
    copy.set_out(op.out());
    first.push_back(Bind(copy, at));
  }
  Turn turn(op, at);
  turn.AddToTokens(at.Rows(op.out()), at.Floats(op.weights()));
  return std::move(turn).LoopAfter(std::move(first));
}

Kernel Bind(const pb::ExpertsBackward& op, const BindContext& at) {
  std::vector<Kernel> first = {Clear(at[op.d_x()]), Clear(at[op.d_weights()])};
  for (const TensorId sum : {op.d_in_matrices(), op.d_in_bias(), op.d_out_matrices(), op.d_out_bias()}) {
    if (sum != kNoTensor && !at.accumulate()) first.push_back(Clear(at[sum]));
  }
  Turn turn(op, at);
  turn.AddBackward();
  turn.AddToTokens(at.Rows(op.d_x()), nullptr);
  return std::move(turn).LoopAfter(std::move(first));
}

}  // namespace mplan::gpu
