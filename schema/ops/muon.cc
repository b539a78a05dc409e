// Muon: the direction, its orthogonalization, and the update.

#include <algorithm>
#include <map>

#include "schema/checksum_columns.h"
#include "schema/ops/master.h"
#include "schema/owned_matrices.h"

namespace mplan::definitions {
namespace {

void CheckKept(const Checker& c, std::initializer_list<TensorId> ids, TensorId state, double momentum) {
  const double count = c[*ids.begin()].cols;
  for (const TensorId id : ids) c.Is(id, {c[id].dtype == pb::BF16 ? pb::BF16 : pb::F32, 1, count});
  c.IsStepState(state);
  c.Require(momentum >= 0 && momentum < 1, "the momentum must be in [0, 1)");
}

void CheckOrthogonalize(const pb::Orthogonalize& op, const Checker& c) {
  const Dims x = c.Typed(op.x(), c[op.x()].dtype == pb::BF16 ? pb::BF16 : pb::F32);
  c.Is(op.out(), x);
  c.Require(Divides(op.parts(), x.rows), "each part must have the same number of shards");
  c.Require(op.coefficients_size() > 0 && op.coefficients_size() % 3 == 0,
            "each step has three coefficients");
  double owners = 1;
  for (const int axis : op.axes()) {
    c.Require(pb::Axis_IsValid(axis), "its axes must be known");
    owners *= c.Members(static_cast<pb::Axis>(axis));
  }
  c.Require(!op.matrices().empty(), "it must have a matrix");
  for (const pb::OwnedMatrices& matrices : op.matrices()) {
    const auto real = [](uint64_t number) { return static_cast<double>(number); };
    const double elements = real(matrices.count()) * real(matrices.rows()) * real(matrices.cols());
    c.Require(matrices.owner() < owners, "each matrix must have an owner");
    c.Require(elements > 0 && real(matrices.count()) <= kMostOwnedMatrices &&
                  real(matrices.shard_elements()) <= x.cols &&
                  real(matrices.offset()) + elements <= x.rows / op.parts() * real(matrices.shard_elements()),
              "each matrix must lie inside its bucket");
  }
}

// All wait for the owner with the most to do.
OpWork OrthogonalizeWork(const pb::Orthogonalize& op, const Context& c) {
  // X is gathered, scaled and scattered, and a step reads it three times and writes it once.
  const double steps = op.coefficients_size() / 3.0;
  const double bytes_each = (6 + 4 * steps) * static_cast<double>(ElementBytes(c[op.x()].dtype));
  std::map<uint32_t, OpWork> owners;
  OpWork most;
  for (const pb::OwnedMatrices& matrices : op.matrices()) {
    const MatrixSides sides = SidesOf(matrices, op.parts());
    OpWork& work = owners[matrices.owner()];
    work.flops += static_cast<double>(matrices.count()) * steps * sides.StepFlops();
    work.bytes += static_cast<double>(matrices.count()) * static_cast<double>(sides.elements()) * bytes_each;
    if (work.flops > most.flops) most = work;
  }
  most.bytes += c.Bytes(op.out());
  return most;
}

// As one deep GEMM with the side of the largest Gram matrix.
Sizes OrthogonalizeSizes(const pb::Orthogonalize& op, const Context& /*c*/, const OpWork& work) {
  double side = 1;
  for (const pb::OwnedMatrices& matrices : op.matrices())
    side = std::max(side, static_cast<double>(SidesOf(matrices, op.parts()).shorter()));
  return {.rows = side, .cols = side, .depth = work.flops / (2 * side * side), .bytes = work.bytes};
}

}  // namespace

constinit const Definition<pb::MuonDirection> kMuonDirectionOp = {
    .traits = {kKernel, CostClass::kOptimizer, kPreparesUpdate, kNeverTap},
    .check =
        [](const pb::MuonDirection& op, const Checker& c) {
          CheckKept(c, {op.gradients(), op.momentum_buffer(), op.out()}, op.state(), op.momentum());
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "muon_direction",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::Orthogonalize> kOrthogonalizeOp = {
    .traits = {kKernel, CostClass::kOptimizerGemm, kNoWeightRole, kNeverTap},
    .check = CheckOrthogonalize,
    .routed = kNotRouted,
    .work = OrthogonalizeWork,
    .profile_name = "orthogonalize",
    .sizes = OrthogonalizeSizes,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::MuonUpdate> kMuonUpdateOp = {
    .traits = {kKernel, CostClass::kOptimizer, kUpdatesWeights, kNeverTap},
    .check =
        [](const pb::MuonUpdate& op, const Checker& c) {
          CheckKept(c, {op.gradients(), op.momentum_buffer(), op.direction()}, op.state(), op.momentum());
          c.Is(op.gradients(), {c[op.gradients()].dtype, 1, CheckMaster(op, c)});
          c.Is(op.checksums(), {pb::I64, 1, ChecksumColumns::kOfUpdate});
        },
    .routed = kNotRouted,
    .work = [](const pb::MuonUpdate& op, const Context& c) { return WorkOfUpdate(op, c); },
    .profile_name = "muon_update",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::MuonUpdate& op, const Context&) { return Flavour({{op.weights(), "weights"}}); },
    .support = NoFallback(),
};

}  // namespace mplan::definitions
