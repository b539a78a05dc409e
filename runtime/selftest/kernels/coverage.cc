#include "runtime/selftest/kernels/coverage.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

#include "runtime/kernels/cuda/grouped.h"
#include "schema/operands.h"

namespace mplan {
namespace {

// These move data between machines, and have no kernel.
constexpr std::array kWithoutKernel = {pb::Op::kFetchBatch, pb::Op::kCollective, pb::Op::kTransfer,
                                       pb::Op::kExchangeRows, pb::Op::kDeliver};

// Kernels that the op's operands do not tell apart. Each has a bf16 and an fp16 instance.
struct Family {
  std::string_view name;
  std::vector<pb::Op::KindCase> kinds;
  bool (*runs)(const Case&, const pb::Op&);
};

bool HasHopperWorkspace(const Case& c, const pb::Op& op) {
  const TensorId id =
      op.has_grouped_gemm() ? op.grouped_gemm().workspace() : op.grouped_weight_gradient().workspace();
  return Elements(c.tensor(id)) >= gpu::kTensorMapBytes;
}

std::vector<Family> Families() {
  const std::vector<pb::Op::KindCase> swiglu = {pb::Op::kSwigluGemm, pb::Op::kSwigluGemmBackward};
  const std::vector<pb::Op::KindCase> grouped = {pb::Op::kGroupedGemm, pb::Op::kGroupedWeightGradient};
  return {{"Hopper's", swiglu, [](const Case& c, const pb::Op&) { return c.own_products; }},
          {"the fastest", swiglu, [](const Case& c, const pb::Op&) { return !c.own_products; }},
          {"Hopper's", grouped, HasHopperWorkspace},
          {"Ampere's", grouped, [](const Case& c, const pb::Op& op) { return !HasHopperWorkspace(c, op); }}};
}

std::string Label(const pb::Op& op, const OperandField& field) {
  return fmt::format("{}.{}", KindName(op), field.descriptor->name());
}

std::string Label(const pb::Op& op, const Family& family, pb::DType type) {
  return fmt::format("{} {} in {}", family.name, KindName(op), DTypeName(type));
}

bool Serves(const Family& family, const pb::Op& op) {
  return std::ranges::find(family.kinds, op.kind_case()) != family.kinds.end();
}

std::set<std::string> Covered(const std::vector<KernelCheck>& checks) {
  const std::vector<Family> families = Families();
  std::set<std::string> labels;
  for (const KernelCheck& check : checks) {
    for (const pb::DType type : check.types) {
      Case c(type);
      check.build(c);
      for (const pb::Op& op : c.ops()) {
        labels.emplace(KindName(op));
        for (const Operand& operand : Operands(op)) labels.insert(Label(op, *operand.field));
        for (const Family& family : families) {
          if (Serves(family, op) && family.runs(c, op)) labels.insert(Label(op, family, type));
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
    if (std::ranges::find(kWithoutKernel, op.kind_case()) != kWithoutKernel.end()) continue;
    if (!require(std::string(KindName(op)))) continue;
    for (const OperandField& field : OperandFields(op)) require(Label(op, field));
    for (const Family& family : Families()) {
      if (!Serves(family, op)) continue;
      for (const pb::DType type : {pb::BF16, pb::F16}) require(Label(op, family, type));
    }
  }
  return missing;
}

}  // namespace mplan
