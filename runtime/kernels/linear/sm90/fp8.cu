// The FP8 GEMMs that cuBLASLt lacks: grouped ones, and those whose scales travel with their rows.
#include <tuple>

#include "runtime/kernels/linear/kernels.h"
#include "runtime/kernels/linear/sm90/products.cuh"
#include "runtime/kernels/linear/sm90/rounded_rows.cuh"
#include "runtime/kernels/linear/sm90/totals.cuh"

namespace mplan::gpu {
namespace {

using namespace sm90;
using Bf16 = __nv_bfloat16;
using OfE4m3 = gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>;
using OfE5m2 = gmma::MMA_64x128x32_F32E5M2E4M3_SS_TN<>;

int Blocks(int64_t length) { return static_cast<int>(Fp8Blocks(length)); }

ScaleTable AlongRows(const Fp8Matrix& matrix, int64_t rows_of_scales) {
  return {matrix.scales, 1, Blocks(matrix.cols), static_cast<int>(rows_of_scales) - 1};
}

ScaleTable OfTranspose(const Fp8Matrix& matrix) {
  const auto rows = static_cast<int>(matrix.rows);
  return {matrix.scales, rows, 1, rows - 1};
}

}  // namespace

void Launch(const Fp8GemmArgs& args, cudaStream_t stream) {
  const auto& [a, b] = std::tie(args.a, args.b);
  const auto run = [&](const auto& math) {
    RunGemm({a.data, a.cols, a.rows}, args.groups.tokens, {b.data, b.cols, args.out.cols, args.groups.count},
            RowWalk<Major::K>(args.groups, args.out.rows, args.out.cols, a.cols), math,
            PlainRows<Bf16>{args.out, args.bias, args.addend}, stream);
  };
  if (args.blockwise) {
    const int squares = Blocks(args.out.cols);
    run(PromotedSums<OfE4m3, false>{AlongRows(a, a.rows), AlongRows(b, args.groups.count * squares),
                                    squares});
  } else if (a.is_e5m2) {
    run(PromotedSums<OfE5m2, false>{{a.scales}, {b.scales}});
  } else if (args.fast_accumulation) {
    run(FastFp8Sums{{}, a.scales, b.scales});
  } else {
    run(PromotedSums<OfE4m3, false>{{a.scales}, {b.scales}});
  }
}

void Launch(const Fp8WeightGradientArgs& args, cudaStream_t stream) {
  const auto& [a, b] = std::tie(args.d_out, args.x);
  const auto run = [&](const auto& math, const auto& output) {
    RunGemm({a.data, a.cols, a.rows}, nullptr, {b.data, b.cols, b.rows},
            SumWalk<true>(args.groups, a.cols, a.rows, b.rows, args.accumulate), math, output, stream);
  };
  const PromotedSums<OfE4m3, true> in_blocks{OfTranspose(a), OfTranspose(b)};
  if (args.total.type == Type::kBf16)
    return run(in_blocks,
               PlainRows<Bf16>{.out = args.total, .addend = args.accumulate ? args.total : Matrix{}});
  const Totals<false, 0> totals(args.total, args.groups.count, args.accumulate);
  if (args.blockwise) return run(in_blocks, totals);
  run(PromotedSums<OfE5m2, false>{{a.scales}, {b.scales}}, totals);
}

}  // namespace mplan::gpu
