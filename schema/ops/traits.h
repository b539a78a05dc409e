// What the passes, the verifier, the cost model and the runtime ask of an op, in place of its kind.
// Each op's answers are in its definition (see definition.h).
#pragma once

#include <cstdint>
#include <vector>

#include "schema/tensor.h"

namespace mplan {

// Who runs the op. Each value but the first and the last has one kind of op, whose message may then be read.
enum class Execution : uint8_t {
  kKernel,  // The device, alone. The op has a reference kernel.
  kCollective,
  kTransfer,
  kExpertAllToAll,
  kFetch,
  kDeliver,
  kCompilerOnly,  // Nobody: a pass replaces it, and a plan that holds it is refused.
};

// Which formula predicts the op's time, and under which heading a report counts it.
enum class CostClass : uint8_t {
  kGemm,
  kGroupedGemm,            // The routing decides each group's rows.
  kGroupedWeightGradient,  // The routing decides each group's depth.
  kAttention,
  kAttentionBackward,
  kScan,  // Memory-bound, but for steps that must follow each other.
  kMemoryBound,
  kOptimizer,
  kOptimizerGemm,
  kCommunication,
};

constexpr bool IsGemm(CostClass cost) {
  return cost == CostClass::kGemm || cost == CostClass::kGroupedGemm ||
         cost == CostClass::kGroupedWeightGradient;
}

constexpr bool IsAttention(CostClass cost) {
  return cost == CostClass::kAttention || cost == CostClass::kAttentionBackward;
}

// The op's part in training the weights.
enum class WeightRole : uint8_t {
  kNoWeightRole,
  kSumsGradient,      // Its SUM operands are sums over tokens, and may be gradients of weights.
  kMeasuresGradient,  // It reads finished gradients for their norm.
  kPreparesUpdate,    // It reads finished gradients and the optimizer's state, and changes neither.
  kUpdatesWeights,    // It reads finished gradients, and writes the weights and the optimizer's state.
  kAmendsUpdate,      // It changes the weights that an update has just written.
};

// Whether the op may have a hook.
enum class TapRole : uint8_t { kNeverTap, kMayTap, kOnlyTap };

struct Traits {
  constexpr Traits(Execution how, CostClass formula, WeightRole for_weights, TapRole for_capture)
      : execution(how), cost(formula), weights(for_weights), tap(for_capture) {}

  // It waits for other ranks.
  constexpr bool communicates() const { return cost == CostClass::kCommunication; }

  Execution execution;
  CostClass cost;
  WeightRole weights;
  TapRole tap;
};

const Traits& TraitsOf(const pb::Op& op);

// The axis over which the op communicates, or AXIS_NONE.
pb::Axis AxisOf(const pb::Op& op);

// An operand of which only the device knows how many rows are in use. It must have room for the worst
// routing.
struct RoutedOperand {
  enum class Rows : uint8_t {
    kSorted,    // This rank's (token, choice) pairs, sorted by expert.
    kCombined,  // Those pairs, once for each rank on EXPERT_TENSOR.
    kExpert,    // The rows that all ranks dispatched to this rank's experts.
  };

  TensorId tensor = kNoTensor;
  Rows rows = Rows::kSorted;
  bool is_transposed = false;  // Its columns are those rows, with each group padded as fp8_blocks.h says.
};

// Those that are present.
std::vector<RoutedOperand> RoutedOperands(const pb::Op& op);

}  // namespace mplan
