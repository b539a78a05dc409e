// The 16-bit grouped GEMMs for Hopper.
#include "runtime/kernels/experts/grouped.h"
#include "runtime/kernels/linear/sm90/products.cuh"
#include "runtime/kernels/linear/sm90/rounded_rows.cuh"
#include "runtime/kernels/linear/sm90/totals.cuh"

namespace mplan::gpu {
namespace {

using namespace sm90;

// As many pieces of a tile as the registers hold beside the next tile's sums.
constexpr int kHeldPieces = 5;

template <typename T, Major kMajorB>
void LaunchLayer(const GroupedGemmArgs& args, const Matrix& from, const Matrix& to, cudaStream_t stream) {
  RunGemm({from.data, 2 * from.cols, from.rows}, args.groups.tokens,
          {args.matrices.data, 2 * args.inputs.cols, args.outputs.cols, args.groups.count},
          RowWalk<kMajorB>(args.groups, to.rows, to.cols, 2 * from.cols), HalfSums<T, Major::K, kMajorB>(),
          PlainRows<T>{.out = to, .bias = args.bias}, stream);
}

// Only a can be gathered, since two blocks share b. So where that is the inputs, the tiles are transposed.
template <typename T, bool kTransposed>
void LaunchWeightGradient(const GroupedGemmArgs& args, cudaStream_t stream) {
  using Walk = SumWalk<false>;
  const Matrix& a = kTransposed ? args.inputs : args.outputs;
  const Matrix& b = kTransposed ? args.outputs : args.inputs;
  RunGemm(Walk::StackOf(a), args.groups.tokens, Walk::StackOf(b),
          Walk(args.groups, b.rows, a.cols, b.cols, args.accumulate), HalfSums<T, Major::MN, Major::MN>(),
          Totals<kTransposed, kHeldPieces>(args.matrices, args.groups.count, args.accumulate), stream);
}

}  // namespace

void LaunchOnHopper(const GroupedGemmArgs& args, cudaStream_t stream) {
  WithElement(args.inputs.type, [&]<typename T>() {
    switch (args.pass) {
      case GroupedPass::kForward: return LaunchLayer<T, Major::K>(args, args.inputs, args.outputs, stream);
      case GroupedPass::kInputGradient:
        return LaunchLayer<T, Major::MN>(args, args.outputs, args.inputs, stream);
      case GroupedPass::kWeightGradient:
        return args.gathers_inputs ? LaunchWeightGradient<T, true>(args, stream)
                                   : LaunchWeightGradient<T, false>(args, stream);
    }
  });
}

}  // namespace mplan::gpu
