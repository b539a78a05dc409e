// The reference kernels. Only files in this folder include this header, as it brings in LibTorch.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include <optional>

#include "runtime/kernels/binding.h"
#include "runtime/kernels/step_state.h"

namespace mplan::reference {

// An op's operands as LibTorch tensors that share the arena's bytes.
class Arena {
 public:
  Arena(const Binding& binding, std::optional<int> gpu);

  const Rank& rank() const { return binding_.rank; }
  bool accumulate() const { return binding_.accumulate; }
  at::Device device() const { return device_; }

  at::Tensor operator[](TensorId id) const;
  // May share the arena's bytes, so it must not be changed in place.
  at::Tensor Float(TensorId id) const { return (*this)[id].to(at::kFloat); }
  // A column of integers, as a vector that can index.
  at::Tensor Indices(TensorId id) const { return (*this)[id].flatten().to(at::kLong); }

  void Store(TensorId id, const at::Tensor& value) const;
  // For SUM operands: stores or adds.
  void Sum(TensorId id, const at::Tensor& value) const;

  StepState LoadState(TensorId id) const;
  void StoreState(TensorId id, StepState state) const;

 private:
  Binding binding_;
  at::Device device_;
};

// [tokens, cols]: 0 for a dropped element, otherwise 1 / (1 - probability). A token's random
// stream is entered at `first_group`.
at::Tensor DropoutScales(const pb::Dropout& dropout, const at::Tensor& token_ids, int64_t cols,
                         int64_t first_group = 0);

// What Quantize does, for it and for the ops that it is fused into.
struct Cast {
  TensorId unit = kNoTensor;
  TensorId maximum = kNoTensor;
  TensorId out = kNoTensor;
  TensorId transposed = kNoTensor;
};
void StoreCast(const Cast& cast, const at::Tensor& value, const Arena& arena);

void Run(const pb::SplitBatch& op, const Arena& arena);
void Run(const pb::FindDocuments& op, const Arena& arena);
void Run(const pb::Embed& op, const Arena& arena);
void Run(const pb::EmbedBackward& op, const Arena& arena);
void Run(const pb::Gemm& op, const Arena& arena);
void Run(const pb::Add& op, const Arena& arena);
void Run(const pb::Norm& op, const Arena& arena);
void Run(const pb::NormBackward& op, const Arena& arena);
void Run(const pb::HeadNorm& op, const Arena& arena);
void Run(const pb::HeadNormBackward& op, const Arena& arena);
void Run(const pb::RopeTable& op, const Arena& arena);
void Run(const pb::Rope& op, const Arena& arena);
void Run(const pb::Attention& op, const Arena& arena);
void Run(const pb::AttentionBackward& op, const Arena& arena);
void Run(const pb::Activation& op, const Arena& arena);
void Run(const pb::ActivationBackward& op, const Arena& arena);
void Run(const pb::SwigluGemm& op, const Arena& arena);
void Run(const pb::SwigluGemmBackward& op, const Arena& arena);
void Run(const pb::LogitStats& op, const Arena& arena);
void Run(const pb::CrossEntropy& op, const Arena& arena);
void Run(const pb::ColumnSum& op, const Arena& arena);
void Run(const pb::SumSquares& op, const Arena& arena);
void Run(const pb::PrepareUpdate& op, const Arena& arena);
void Run(const pb::AdamW& op, const Arena& arena);
void Run(const pb::Initialize& op, const Arena& arena);
void Run(const pb::Zero& op, const Arena& arena);
void Run(const pb::Copy& op, const Arena& arena);
void Run(const pb::Quantize& op, const Arena& arena);
void Run(const pb::Transpose& op, const Arena& arena);
void Run(const pb::UpdateScales& op, const Arena& arena);
void Run(const pb::Fill& op, const Arena& arena);
void Run(const pb::ChooseExperts& op, const Arena& arena);
void Run(const pb::AssignRows& op, const Arena& arena);
void Run(const pb::Gate& op, const Arena& arena);
void Run(const pb::GateBackward& op, const Arena& arena);
void Run(const pb::Permute& op, const Arena& arena);
void Run(const pb::Combine& op, const Arena& arena);
void Run(const pb::CombineBackward& op, const Arena& arena);
void Run(const pb::Regroup& op, const Arena& arena);
void Run(const pb::ExpertOffsets& op, const Arena& arena);
void Run(const pb::GroupedGemm& op, const Arena& arena);
void Run(const pb::GroupedWeightGradient& op, const Arena& arena);
void Run(const pb::SumRouter& op, const Arena& arena);
void Run(const pb::CountChoices& op, const Arena& arena);
void Run(const pb::TopLogits& op, const Arena& arena);

}  // namespace mplan::reference
