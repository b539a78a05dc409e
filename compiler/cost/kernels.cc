#include "compiler/cost/kernels.h"

#include <algorithm>
#include <cmath>

#include "schema/products.h"

namespace mplan {
namespace {

// A GEMM computes whole tiles of its output, and some processors idle while the last tiles finish.
constexpr double kTile = 128;
constexpr double kIdleTiles = 32;
constexpr double kLongestIdleDepth = 8192;  // The library splits a deeper product over the idle processors.
// Arithmetic and memory traffic hide each other only in part: the times combine in this norm.
constexpr double kOverlapNorm = 1.5;
// Attention's set-up and its masked tiles cost as much as this many more keys, and its softmax as
// much as this many more columns in each head.
constexpr double kEdgeKeys = 512;
constexpr double kSoftmaxColumns = 64;
// Without tensor cores.
constexpr double kFp32Slowdown = 15;
// By the data sheets.
constexpr double kFp8Speedup = 2;

// `groups` products of [rows, depth] and [depth, cols].
double TiledFlops(double groups, double rows, double cols, double depth) {
  const double tiles = groups * std::ceil(rows / kTile) * std::ceil(cols / kTile);
  return 2 * kTile * kTile * (tiles * depth + kIdleTiles * std::min(depth, kLongestIdleDepth));
}

double GemmFlops(const KernelShape& shape) {
  // Real groups are uneven, so on average each ends in half a tile. That also covers the rounding.
  if (shape.op == "grouped_gemm")
    return TiledFlops(1, shape.groups * (shape.rows + kTile / 2), shape.cols, shape.depth);
  if (shape.op == "grouped_weight_gradient")
    return TiledFlops(shape.groups, shape.rows, shape.cols, shape.depth + kTile / 2);
  return TiledFlops(shape.groups, shape.rows, shape.cols, shape.depth);
}

// Two products forward and five backward, each halved by the mask.
double AttentionFlops(const KernelShape& shape) {
  return (shape.op == "attention" ? 2 : 5) * shape.groups * shape.rows * (shape.cols + kEdgeKeys) *
         (shape.depth + kSoftmaxColumns);
}

double ArithmeticSeconds(const KernelShape& shape, const Hardware& hardware) {
  if (shape.depth == 0) return 0;
  const Efficiencies& reached = hardware.efficiencies;
  const double flops = hardware.flops / (shape.type == pb::F32 ? kFp32Slowdown : 1);
  if (shape.op.starts_with("attention")) return AttentionFlops(shape) / (flops * reached.attention);
  return GemmFlops(shape) /
         (flops * (shape.type == pb::E4M3 ? kFp8Speedup * reached.fp8_gemm : reached.gemm));
}

}  // namespace

double FormulaSeconds(const KernelShape& shape, const Hardware& hardware) {
  const double arithmetic = ArithmeticSeconds(shape, hardware);
  const double traffic = shape.bytes / (hardware.memory_bytes_per_second * hardware.efficiencies.memory);
  return hardware.efficiencies.kernel_seconds +
         std::pow(std::pow(arithmetic, kOverlapNorm) + std::pow(traffic, kOverlapNorm), 1 / kOverlapNorm);
}

double Kernels::Seconds(const pb::Program& program, const pb::Op& op, bool accumulates) {
  // At its power limit, a GPU gains only about a quarter of the activation's time by hiding it.
  if (const auto parts = PartsOf(op))
    return Seconds(program, parts->product, accumulates) + Seconds(program, parts->activation, accumulates);
  const KernelShape shape = ShapeOf(plan_, program, op, accumulates);
  if (hardware_.measured_kernels.empty() || shape.bytes == 0) return FormulaSeconds(shape, hardware_);
  const std::string flavour = FlavourOf(program, op, accumulates);
  const auto [entry, is_new] = corrected_seconds_.try_emplace({shape, flavour});
  if (is_new) {
    const double seconds = FormulaSeconds(shape, hardware_);
    entry->second = seconds * hardware_.measured_kernels.Ratio(shape, flavour, seconds);
  }
  return entry->second;
}

}  // namespace mplan
