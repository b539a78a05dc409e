#include "runtime/selftest/kernels/judges.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "schema/operands.h"

namespace mplan {
namespace {

// Or else the twin would be compared with itself.
std::string SlowPathOf(const BoundCase& bound) {
  for (const std::string& reason : bound.SlowPaths()) {
    if (!reason.empty()) return "It took the slow path: " + reason;
  }
  return "";
}

bool IsNear(double ours, double theirs, double tolerance) {
  return std::abs(ours - theirs) <= tolerance * std::abs(theirs);
}

// With one-hot values, `out` is the matrix of weights. With a one-hot d_out, the values' gradient is its
// transpose, as the backward pass saw it.
Case WithOneHotValues(Case c) {
  const pb::AttentionBackward& op = c.ops()[1].attention_backward();
  const int64_t length = op.shape().head_size();
  const int64_t cols = op.shape().heads() * length;
  for (int64_t cell = 0; cell < length * cols; ++cell) {
    const double value = cell / cols == cell % length ? 1 : 0;
    c.Set(op.qkv(), cell / cols, 2 * cols + cell % cols, value);
    c.Set(op.d_out(), cell / cols, cell % cols, value);
  }
  return c;
}

Case WithoutDropout(Case c) {
  auto& ops = *c.program().mutable_blocks(0)->mutable_ops();
  ops.RemoveLast();
  ops[0].mutable_attention()->mutable_shape()->clear_dropout();
  ops[0].mutable_attention()->clear_token_ids();
  return c;
}

}  // namespace

std::string FusionFaults(Device& gpu, const Case& c) {
  BoundCase bound(gpu, c);
  std::string faults = SlowPathOf(bound);
  const Image result = bound.Run(/*as_graph=*/faults.empty());
  const pb::Op& fused = c.ops()[1];
  const pb::Quantize& cast = c.ops()[2].quantize();
  for (const Operand& operand : Operands(fused)) {
    const std::string_view name = operand.name();
    TensorId expected = name == "out" || name == "d_x" ? cast.out() : kNoTensor;
    if (name == "transposed") expected = cast.transposed();
    if (name == "maximum") expected = cast.maximum();
    if (expected != kNoTensor && c.Values(result, operand.tensor) != c.Values(result, expected))
      faults += fmt::format("{}.{} differs from a separate cast's. ", KindName(fused), name);
  }
  return faults;
}

std::string StateFaults(Device& gpu, const Case& c) {
  // A few units in the last place of the narrowest field.
  constexpr double kTolerance = 1e-6;
  BoundCase bound(gpu, c);
  std::string faults = SlowPathOf(bound);
  const Image our_image = bound.Run();
  const Image their_image = bound.RunTwins();
  for (const pb::Op& op : c.ops()) {
    const auto ours = c.First<StepState>(our_image, op.prepare_update().state());
    const auto theirs = c.First<StepState>(their_image, op.prepare_update().state());
    const auto compare = [&](std::string_view name, auto StepState::* field) {
      if (!IsNear(static_cast<double>(ours.*field), static_cast<double>(theirs.*field), kTolerance))
        faults += fmt::format("{} is {}, and the twin's is {}. ", name, ours.*field, theirs.*field);
    };
    compare("trained_samples", &StepState::trained_samples);
    compare("updates", &StepState::updates);
    compare("loss_scale", &StepState::loss_scale);
    compare("learning_rate", &StepState::learning_rate);
    compare("gradient_norm", &StepState::gradient_norm);
    compare("gradient_multiplier", &StepState::gradient_multiplier);
    compare("mean_correction", &StepState::mean_correction);
    compare("variance_correction", &StepState::variance_correction);
    compare("skipped", &StepState::skipped);
  }
  return faults;
}

std::string DropoutFaults(Device& gpu, const Case& c) {
  // Each weight has been rounded to bf16 a few times, by up to 0.4%.
  constexpr double kTolerance = 0.02;
  const Case dropping = WithOneHotValues(c);
  const Case keeping = WithoutDropout(dropping);
  const pb::AttentionBackward& op = c.ops()[1].attention_backward();
  BoundCase bound(gpu, dropping);
  if (std::string fault = SlowPathOf(bound); !fault.empty()) return fault;
  const Image result = bound.Run(/*as_graph=*/true);
  const std::vector<float> out = c.Values(result, op.out());
  const std::vector<float> d_qkv = c.Values(result, op.d_qkv());
  const std::vector<float> whole = c.Values(BoundCase(gpu, keeping).RunTwins(), op.out());

  const double probability = op.shape().dropout().probability();
  const int64_t length = op.shape().head_size();
  const int64_t cols = op.shape().heads() * length;
  double weights = 0;
  double dropped = 0;
  for (int64_t cell = 0; cell < length * cols; ++cell) {
    const int64_t query = cell / cols;
    const int64_t key = cell % length;
    if (key > query) continue;
    const float backward = d_qkv[key * 3 * cols + 2 * cols + cell % cols - key + query];
    const double expected = out[cell] == 0 ? 0 : whole[cell] / (1 - probability);
    if (!IsNear(out[cell], expected, kTolerance) || !IsNear(backward, expected, kTolerance)) {
      return fmt::format("A weight of {} is {} in the forward pass and {} in the backward. ", expected,
                         out[cell], backward);
    }
    ++weights;
    dropped += out[cell] == 0 ? 1 : 0;
  }
  const double deviation = std::sqrt(weights * probability * (1 - probability));
  if (std::abs(dropped - weights * probability) <= 5 * deviation) return "";
  return fmt::format("It drops {:.3f} of the weights, not {}. ", dropped / weights, probability);
}

}  // namespace mplan
