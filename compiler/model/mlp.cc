#include "compiler/model/mlp.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace mplan {

static_assert(static_cast<int>(ActivationKind::kClampedSwiGlu) == pb::CLAMPED_SWIGLU);

Mlp::Mlp(Module& module, const LayerPlace& place, std::string prefix, int64_t width, int64_t experts)
    : prefix_(std::move(prefix)), has_experts_(experts > 0) {
  const ModelSpec& model = module.spec.model;
  const std::string scope = place.scope + prefix_;
  std::vector<Part> ins;
  std::vector<Part> outs;
  for (int64_t expert = 0; expert < std::max<int64_t>(experts, 1); ++expert) {
    const std::string own = has_experts_ ? fmt::format("{}experts.{}.", scope, expert) : scope;
    if (model.HasGatedMlp()) ins.push_back({own + "gate", width});
    ins.push_back({own + "up", width, model.HasGatedMlp() && !module.spec.optimizer.muon.split_gate_up});
    outs.push_back({own + "down", model.hidden});
  }
  in_ = LinearLayer::ColumnParallel(module, scope + "mlp_in", ins, model.bias, {.experts = experts});
  out_ = LinearLayer::RowParallel(module, scope + "down", outs, width, {.experts = experts});
}

TensorId Mlp::Apply(Forward& pass, TensorId x) const {
  const TensorId wide = Project(pass, prefix_ + "mlp_in", x, in_);
  const TensorId active = Activation(pass.At(prefix_ + "activation"), wide,
                                     static_cast<pb::Nonlinearity>(pass.module().spec.model.activation));
  return Project(pass, prefix_ + "mlp_out", active, out_);
}

TensorId Mlp::Project(Forward& pass, const std::string& name, TensorId x, const LinearLayer& layer) const {
  return has_experts_ ? GroupedLinear(pass.At(name), x, layer.matrix, layer.bias)
                      : layer.Apply(pass, name, x);
}

}  // namespace mplan
