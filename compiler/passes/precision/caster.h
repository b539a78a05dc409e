// The layers that compute in FP8, and the casts that give them their operands under either recipe.
#pragma once

#include <string>
#include <unordered_map>

#include "compiler/ir/builder.h"

namespace mplan {

// The rows of a layer in the table of delayed scales.
enum class Fp8Role : uint8_t { kInput, kWeight, kGradient };

struct Fp8Layer {
  int64_t index = 0;
  TensorId weight = kNoTensor;
  int64_t matrices = 0;       // As in Quantize.
  TensorId kept = kNoTensor;  // Casts of the weight that serve a whole step.
  TensorId kept_transposed = kNoTensor;
};

// By the weight's value and by its gradient.
using Fp8Layers = std::unordered_map<TensorId, Fp8Layer>;

// Also declares what the layers keep: their weights' casts, and delayed scales with their update.
Fp8Layers DeclareFp8Layers(Module& module);

// Appends casts, named after the op that they are `For`. Each result's type has its scale.
class Caster {
 public:
  Caster(Builder& b, bool training) : b_(b), training_(training) {}

  void For(std::string name) { name_ = std::move(name); }
  bool IsBlockwise() const;

  TensorId Tokens(TensorId x, const Fp8Layer& layer, Fp8Role role);
  TensorId Weight(const Fp8Layer& layer);
  TensorId TransposedWeight(const Fp8Layer& layer);
  // Of a cast of tokens. With `tokens`, of the rows that those list.
  TensorId Transpose(TensorId x, const std::string& suffix, TensorId tokens = kNoTensor,
                     int64_t matrices = 0);

 private:
  pb::Quantize& Emit(TensorId x, TensorId result, const Fp8Layer& layer, Fp8Role role);

  Builder& b_;
  bool training_;
  std::string name_;
};

}  // namespace mplan
