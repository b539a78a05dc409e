// Sorting the tokens by expert would write each of them `top_k` times, and keep that for the backward pass. A
// grouped GEMM can fetch them from where they are.

#include <unordered_map>

#include "compiler/ir/builder.h"
#include "compiler/ir/uses.h"
#include "compiler/passes/passes.h"

namespace mplan {
namespace {

// Calls use(value, redirect) for each operand that the op could gather. redirect(x, tokens) makes it do so.
void ForEachSorted(pb::Op& op, const auto& use) {
  if (op.has_grouped_gemm()) {
    pb::GroupedGemm& gemm = *op.mutable_grouped_gemm();
    use(gemm.x(), [&gemm](TensorId x, TensorId tokens) { gemm.set_x(x), gemm.set_tokens(tokens); });
  } else if (op.has_grouped_weight_gradient()) {
    pb::GroupedWeightGradient& sum = *op.mutable_grouped_weight_gradient();
    use(sum.x(), [&sum](TensorId x, TensorId tokens) { sum.set_x(x), sum.set_x_tokens(tokens); });
    if (sum.d_bias() != kNoTensor) return;
    use(sum.d_out(), [&sum](TensorId x, TensorId tokens) { sum.set_d_out(x), sum.set_d_out_tokens(tokens); });
  }
}

void GatherInGemms(Module& module, Graph& graph) {
  Readers others = CountReaders(module.tensors, graph);
  for (Instruction& next : graph.code)
    ForEachSorted(next.op, [&others](TensorId value, auto) { --others[value]; });

  std::unordered_map<TensorId, pb::Permute> dropped;  // By their results.
  std::unordered_map<TensorId, TensorId> tokens;      // By the rows that they invert.
  Code code;
  code.reserve(graph.code.size());
  Builder b(module, code);
  for (Instruction& next : graph.code) {
    if (!next.op.has_permute() || others[next.op.permute().out()] > 0) {
      ForEachSorted(next.op, [&](TensorId value, const auto& redirect) {
        if (const auto found = dropped.find(value); found != dropped.end())
          redirect(found->second.x(), tokens.at(found->second.rows()));
      });
      code.push_back(std::move(next));
      continue;
    }
    const pb::Permute& permute = dropped[next.op.permute().out()] = next.op.permute();
    if (tokens.contains(permute.rows())) continue;
    b.Named(next.op.name()).Enter(next.layer, next.phase);
    const Type sorted = b.TypeOf(permute.out());
    pb::ListTokens& list = *b.Emit().mutable_list_tokens();
    list.set_rows(permute.rows());
    list.set_out(
        tokens[permute.rows()] =
            b.New({.dtype = pb::I32, .rows = sorted.rows, .cols = 1, .offsets = sorted.offsets}, ".tokens"));
  }
  graph.code = std::move(code);
}

}  // namespace

void GatherInGemms(Module& module) {
  if (!module.plan.training().has_routing()) return;
  for (Graph* graph : module.Graphs()) GatherInGemms(module, *graph);
}

}  // namespace mplan
