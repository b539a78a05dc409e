#include <utility>
#include <vector>

#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/linear/gemm.h"
#include "runtime/kernels/movement/kernels.h"
#include "runtime/kernels/update/bind.h"
#include "runtime/kernels/update/owned_places.h"

namespace mplan::gpu {
namespace {

// A tall matrix is not transposed: its Gram matrix is X'X, and the polynomial multiplies it from the right.
void AddIteration(const pb::Orthogonalize& op, const pb::OwnedMatrices& matrices, const BindContext& at,
                  std::vector<Kernel>& kernels) {
  const View in = at[op.x()];
  const MatrixPlaces places = PlacesOf(op, matrices, in.rows, in.cols);
  const MatrixSides sides = SidesOf(matrices, op.parts());
  const NewtonSchulzWorkspace parts(matrices, op.parts(), ElementBytes(in.dtype));
  auto* const workspace = at.Workspace<std::byte>(op.workspace(), parts.bytes);
  const auto view = [&](int64_t start, int64_t rows, int64_t cols) {
    View part = {.dtype = in.dtype, .rows = rows, .cols = cols, .stride = cols};
    part.data = workspace + start;
    return part;
  };
  const auto multiply = [&](BatchedGemm gemm) {
    gemm.count = places.count;
    gemm.workspace = {workspace + parts.gemm, kGemmWorkspaceBytes};
    kernels.push_back(at.gemms().Bind(gemm));
  };
  View x = view(parts.x, sides.rows, sides.cols);
  View next_x = view(parts.next_x, sides.rows, sides.cols);
  const View gram = view(parts.gram, sides.shorter(), sides.shorter());
  const View polynomial = view(parts.polynomial, sides.shorter(), sides.shorter());
  const bool is_tall = sides.rows > sides.cols;

  kernels.push_back(
      Launcher(GatherMatricesArgs{.x = ToMatrix(in),
                                  .places = places,
                                  .whole = x.data,
                                  .partials = reinterpret_cast<float*>(workspace + parts.partials),
                                  .least_norm = kLeastMuonNorm}));
  for (int step = 0; step < op.coefficients_size(); step += 3) {
    multiply({.a = x, .b = x, .out = gram, .transpose_a = is_tall, .transpose_b = !is_tall});
    multiply({.a = gram,
              .b = gram,
              .addend = gram,
              .out = polynomial,
              .alpha = op.coefficients(step + 2),
              .beta = op.coefficients(step + 1)});
    multiply({.a = is_tall ? x : polynomial,
              .b = is_tall ? polynomial : x,
              .addend = x,
              .out = next_x,
              .beta = op.coefficients(step)});
    std::swap(x, next_x);
  }
  kernels.push_back(Launcher(ScatterMatricesArgs{
      .whole = x.data, .places = places, .out = at.Rows(op.out()), .scale = matrices.scale()}));
}

}  // namespace

Kernel Bind(const pb::MuonDirection& op, const BindContext& at) {
  return Launcher(MuonDirectionArgs{.gradients = at.Rows(op.gradients()),
                                    .state = at[op.state()].As<StepState>(),
                                    .momentum_buffer = at.Rows(op.momentum_buffer()),
                                    .out = at.Rows(op.out()),
                                    .momentum = op.momentum(),
                                    .nesterov = op.nesterov()});
}

Kernel Bind(const pb::Orthogonalize& op, const BindContext& at) {
  const View out = at[op.out()];
  std::vector<Kernel> kernels = {Launcher(ZeroArgs{out.data, out.bytes()})};
  for (const pb::OwnedMatrices& matrices : op.matrices()) {
    if (Owns(at.rank(), op, matrices)) AddIteration(op, matrices, at, kernels);
  }
  return {.launch = [kernels](Stream stream) {
    for (const Kernel& kernel : kernels) kernel.launch(stream);
  }};
}

Kernel Bind(const pb::MuonUpdate& op, const BindContext& at) {
  return Launcher(MuonUpdateArgs{.gradients = at.Rows(op.gradients()),
                                 .state = at[op.state()].As<StepState>(),
                                 .direction = at.Rows(op.direction()),
                                 .master = MasterOf(op, at),
                                 .momentum_buffer = at.Rows(op.momentum_buffer()),
                                 .weights = RoundedCopyOf(op, at),
                                 .momentum = op.momentum(),
                                 .weight_decay = op.weight_decay(),
                                 .lr_factor = op.has_lr_factor() ? op.lr_factor() : 1,
                                 .seed = at.rank().plan().data().seed(),
                                 .checksums = at.Checksums(op.checksums())});
}

}  // namespace mplan::gpu
