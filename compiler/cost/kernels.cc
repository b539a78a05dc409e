#include "compiler/cost/kernels.h"

#include <algorithm>
#include <cmath>

#include "schema/fused_gemm.h"

namespace mplan {
namespace {

// A GEMM computes whole tiles of its output, and some processors idle while the last tiles finish.
constexpr double kTile = 128;
constexpr double kIdleTiles = 32;
constexpr double kLongestIdleDepth = 8192;  // The library splits a deeper GEMM over the idle processors.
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
// Of cuDNN's forward kernel, in a step of Llama 3 8B's layers on an H200. The softmax is no faster.
constexpr double kFp8AttentionSpeedup = 1.5;
// Blockwise GEMMs against those with delayed scales, in a step of Qwen3 30B-A3B's layers on an H100.
constexpr double kDenseBlockwiseSlowdown = 1.43;
constexpr double kGroupedBlockwiseSlowdown = 1.1;

// A step of a scan keeps one of so many processors for as long as so many FLOPs keep all at their peak: 1.3
// us on an H200.
constexpr double kProcessors = 132;
constexpr double kScanStepFlops = 1.29e9;

// `groups` GEMMs of [rows, depth] and [depth, cols].
double TiledFlops(double groups, double rows, double cols, double depth) {
  const double tiles = groups * std::ceil(rows / kTile) * std::ceil(cols / kTile);
  return 2 * kTile * kTile * (tiles * depth + kIdleTiles * std::min(depth, kLongestIdleDepth));
}

// `gemms` for each head, each halved by the causal mask.
double AttentionFlops(const KernelShape& shape, double gemms) {
  return gemms * shape.groups * shape.rows * (shape.cols + kEdgeKeys) * (shape.depth + kSoftmaxColumns);
}

// With the work that is wasted. The experts' groups are uneven, so on average each ends in half a tile, which
// also covers the rounding.
double ExecutedFlops(const KernelShape& shape) {
  switch (shape.cost) {
    case CostClass::kOptimizerGemm:
    case CostClass::kGemm: return TiledFlops(shape.groups, shape.rows, shape.cols, shape.depth);
    case CostClass::kGroupedGemm:
      return TiledFlops(1, shape.groups * (shape.rows + kTile / 2), shape.cols, shape.depth);
    case CostClass::kGroupedWeightGradient:
      return TiledFlops(shape.groups, shape.rows, shape.cols, shape.depth + kTile / 2);
    case CostClass::kAttention: return AttentionFlops(shape, 2);
    case CostClass::kAttentionBackward: return AttentionFlops(shape, 5);
    case CostClass::kScan:
    case CostClass::kMemoryBound:
    case CostClass::kOptimizer:
    case CostClass::kCommunication: break;
  }
  return 0;
}

double ArithmeticSeconds(const KernelShape& shape, const Hardware& hardware) {
  const Efficiencies& reached = hardware.efficiencies;
  const double peak = hardware.flops / (shape.type == pb::F32 ? kFp32Slowdown : 1);
  const double of_gemms = shape.type == pb::E4M3 ? kFp8Speedup * reached.fp8_gemm : reached.gemm;
  const double of_attention = reached.attention * (shape.type == pb::E4M3 ? kFp8AttentionSpeedup : 1);
  return ExecutedFlops(shape) / (peak * (IsAttention(shape.cost) ? of_attention : of_gemms));
}

double ScanSeconds(const KernelShape& shape, const Hardware& hardware) {
  if (shape.cost != CostClass::kScan) return 0;
  return std::ceil(shape.groups / kProcessors) * shape.depth * kScanStepFlops / hardware.flops;
}

double BlockwiseSlowdown(const pb::Op& op) {
  if (op.gemm().scaling() != pb::PER_TENSOR) return kDenseBlockwiseSlowdown;
  const bool in_blocks = op.grouped_gemm().scaling() != pb::PER_TENSOR ||
                         op.grouped_weight_gradient().scaling() != pb::PER_TENSOR;
  return in_blocks ? kGroupedBlockwiseSlowdown : 1;
}

}  // namespace

double FormulaSeconds(const KernelShape& shape, const Hardware& hardware) {
  const double arithmetic = ArithmeticSeconds(shape, hardware);
  const double traffic = shape.bytes / (hardware.memory_bytes_per_second * hardware.efficiencies.memory);
  return hardware.efficiencies.kernel_seconds + ScanSeconds(shape, hardware) +
         std::pow(std::pow(arithmetic, kOverlapNorm) + std::pow(traffic, kOverlapNorm), 1 / kOverlapNorm);
}

double Kernels::Seconds(const pb::Program& program, const pb::Op& op, bool accumulates) {
  // At its power limit, a GPU gains only about a quarter of the activation's time by hiding it.
  if (const auto parts = PartsOf(op))
    return Seconds(program, parts->gemm, accumulates) + Seconds(program, parts->activation, accumulates);
  const KernelShape shape = ShapeOf(plan_, program, op, accumulates);
  if (hardware_.measured_kernels.empty() || shape.bytes == 0)
    return BlockwiseSlowdown(op) * FormulaSeconds(shape, hardware_);
  const std::string flavour = FlavourOf(plan_, program, op, accumulates);
  const auto [entry, is_new] = corrected_seconds_.try_emplace({shape, flavour});
  if (is_new) {
    const double seconds = FormulaSeconds(shape, hardware_);
    entry->second = seconds * hardware_.measured_kernels.Ratio(shape, flavour, seconds);
  }
  return entry->second;
}

}  // namespace mplan
