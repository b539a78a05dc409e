#include "runtime/selftest/kernels/coverage.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "schema/operands.h"
#include "schema/ops/traits.h"

namespace mplan {
namespace {

// Kernels that the op's operands do not tell apart. Each has a bf16 and an fp16 instance.
struct Variant {
  std::string_view name;
  std::vector<pb::Op::KindCase> kinds;
  bool (*runs)(const Case&, const pb::Op&);
};

// Whether it takes our own kernels, which are built for each kind of tensor core.
bool IsTiled(const pb::Op& op) {
  return op.has_delta_net() || op.has_delta_net_backward() ||
         op.attention().document_positions() != kNoTensor ||
         op.attention_backward().document_positions() != kNoTensor;
}

std::vector<Variant> Variants() {
  const std::vector<pb::Op::KindCase> swiglu = {pb::Op::kSwigluGemm, pb::Op::kSwigluGemmBackward};
  const std::vector<pb::Op::KindCase> grouped = {pb::Op::kGroupedGemm, pb::Op::kGroupedWeightGradient,
                                                 pb::Op::kGroupedSwigluGemm,
                                                 pb::Op::kGroupedSwigluGemmBackward};
  const std::vector<pb::Op::KindCase> tiled = {pb::Op::kAttention, pb::Op::kAttentionBackward,
                                               pb::Op::kDeltaNet, pb::Op::kDeltaNetBackward};
  return {
      {"Hopper's", tiled, [](const Case& c, const pb::Op& op) { return IsTiled(op) && c.bind == nullptr; }},
      {"Ampere's", tiled, [](const Case& c, const pb::Op& op) { return IsTiled(op) && c.bind != nullptr; }},
      {"Hopper's", swiglu, [](const Case& c, const pb::Op&) { return c.bind != nullptr; }},
      {"the fastest", swiglu, [](const Case& c, const pb::Op&) { return c.bind == nullptr; }},
      {"Hopper's", grouped, [](const Case& c, const pb::Op&) { return c.bind == nullptr; }},
      {"Ampere's", grouped, [](const Case& c, const pb::Op&) { return c.bind != nullptr; }}};
}

std::string Label(const pb::Op& op, const OperandField& field) {
  return fmt::format("{}.{}", KindName(op), field.descriptor->name());
}

std::string Label(const pb::Op& op, const Variant& variant, pb::DType type) {
  return fmt::format("{} {} in {}", variant.name, KindName(op), DTypeName(type));
}

bool Serves(const Variant& variant, const pb::Op& op) {
  return std::ranges::find(variant.kinds, op.kind_case()) != variant.kinds.end();
}

std::set<std::string> Covered(const std::vector<KernelCheck>& checks) {
  const std::vector<Variant> variants = Variants();
  std::set<std::string> labels;
  for (const KernelCheck& check : checks) {
    for (const pb::DType type : check.types) {
      Case c(type);
      check.build(c);
      for (const pb::Op& op : c.ops()) {
        labels.emplace(KindName(op));
        for (const Operand& operand : Operands(op)) labels.insert(Label(op, *operand.field));
        for (const Variant& variant : variants) {
          if (Serves(variant, op) && variant.runs(c, op)) labels.insert(Label(op, variant, type));
        }
      }
    }
  }
  return labels;
}

}  // namespace

std::vector<std::string> Uncovered(const std::vector<KernelCheck>& checks) {
  const std::set<std::string> covered = Covered(checks);
  std::vector<std::string> missing;
  const auto require = [&](const std::string& label) {
    if (!covered.contains(label)) missing.push_back(label);
    return covered.contains(label);
  };
  const google::protobuf::OneofDescriptor& kinds = *pb::Op::descriptor()->FindOneofByName("kind");
  for (int i = 0; i < kinds.field_count(); ++i) {
    pb::Op op;
    pb::Op::GetReflection()->MutableMessage(&op, kinds.field(i));
    if (TraitsOf(op).execution != Execution::kKernel) continue;
    if (!require(std::string(KindName(op)))) continue;
    for (const OperandField& field : OperandFields(op)) require(Label(op, field));
    for (const Variant& variant : Variants()) {
      if (!Serves(variant, op)) continue;
      for (const pb::DType type : {pb::BF16, pb::F16}) require(Label(op, variant, type));
    }
  }
  return missing;
}

}  // namespace mplan
