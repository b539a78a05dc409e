// Usage: other_model CONFIG PLAN
// Compiles a model that no config describes, to show that the passes assume nothing of the decoder. It has
// separate projections of one input, values wider than the keys, gated attention, columns that nothing reads,
// a value that skips every stage, a second loss, and optimizer state on the host.
// tests/oracle/test_other_model.py runs it.

#include <cstdlib>
#include <iostream>

#include "compiler/compile.h"
#include "compiler/model/layers.h"
#include "compiler/verify/verify.h"
#include "schema/plan_file.h"
#include "schema/state.h"
#include "support/error.h"

namespace mplan {
namespace {

constexpr std::string_view kEarlyLoss = "early_loss";
constexpr double kEarlyWeight = 0.3;

class GatedAttention {
 public:
  GatedAttention(Module& module, const std::string& scope)
      : model_(module.spec.model),
        keys_(model_.heads * model_.head_size),
        norm_(NormLayer::Declare(module, scope + "norm", model_.hidden)),
        query_(Column(module, scope + "query", {{scope + "query", keys_}, {scope + "gate", 2 * keys_}})),
        key_(Column(module, scope + "key", {{scope + "key", keys_}, {scope + "unused", keys_}})),
        value_(Column(module, scope + "value", {{scope + "value", 2 * keys_}})),
        out_(LinearLayer::RowParallel(module, scope + "out", {{scope + "out", model_.hidden}}, 2 * keys_)) {}

  TensorId Apply(Forward& pass, TensorId x) const {
    const TensorId normal = norm_.Apply(pass, "norm", x);
    const TensorId q_gate = query_.Apply(pass, "query", normal);
    const auto [q, gate] = Split(pass.At("q_gate"), q_gate, keys_);
    const TensorId k_unused = key_.Apply(pass, "key", normal);
    pb::Attention op;
    op.set_q(q);
    op.set_k(Split(pass.At("k_unused"), k_unused, keys_).left);
    op.set_v(value_.Apply(pass, "value", normal));
    pb::AttentionShape& shape = *op.mutable_shape();
    shape.set_batch(pass.module().spec.train.micro_batch);
    shape.set_heads(model_.heads);
    shape.set_kv_heads(model_.heads);
    shape.set_qk_size(model_.head_size);
    shape.set_v_size(2 * model_.head_size);
    shape.set_scale(0.5);
    Build(pass.At("attention"), op);
    const TensorId gated = Multiply(pass.At("gated"), op.out(), gate, /*sigmoid=*/true);
    const TensorId branch = out_.Apply(pass, "out", gated);
    return Add(pass.At("sum"), branch, x);
  }

 private:
  static LinearLayer Column(Module& module, const std::string& name, const std::vector<Part>& parts) {
    return LinearLayer::ColumnParallel(module, name, parts, /*with_bias=*/false);
  }

  const ModelSpec& model_;
  int64_t keys_;
  NormLayer norm_;
  LinearLayer query_;
  LinearLayer key_;
  LinearLayer value_;
  LinearLayer out_;
};

void BuildOtherModel(Module& module) {
  const ModelSpec& model = module.spec.model;
  DeclareTotals(module, {kEarlyLoss});
  const auto table = [&](const std::string& name, int64_t inputs, Weight::Role role) {
    return DeclareMatrix(module, name, {{name, model.vocab}}, inputs,
                         {.role = role, .parallel = Weight::Parallel::kVocabulary},
                         {.deviation = model.init_std});
  };
  const TensorId embedding = table("embedding", model.hidden, Weight::Role::kTable);
  std::vector<GatedAttention> layers;
  layers.reserve(model.layers);
  for (int layer = 0; layer < model.layers; ++layer) layers.emplace_back(module, LayerScope(layer));
  const LinearLayer head = {.matrix = table("head", 2 * model.hidden, Weight::Role::kHead)};

  Stage& stage = module.stages.emplace_back(Stage{.layers = static_cast<int>(model.layers)});
  for (Graph* graph : {&stage.training, &stage.evaluation}) {
    Forward pass(module, *graph, graph == &stage.training);
    pass.Enter(kEmbeddingLayer);
    const TensorId embedded = Embed(pass.At("embedding"), pass.tokens(), embedding);
    std::vector<TensorId> states = {embedded};
    for (int layer = 0; layer < model.layers; ++layer) {
      pass.Enter(layer);
      states.push_back(layers[layer].Apply(pass, states.back()));
    }
    pass.Enter(kHeadLayer);
    const TensorId both = Concat(pass.At("both"), states.back(), embedded);
    pass.PredictTokens(kLossTotal, head.Apply(pass, "logits", both), 1);
    pass.PredictTokens(kEarlyLoss, LinearLayer{.matrix = embedding}.Apply(pass, "early_logits", states[1]),
                       kEarlyWeight);
  }
}

std::vector<ParameterGroup> GroupsOnHost(const Module& module) {
  std::vector<ParameterGroup> groups = ParameterGroups(module);
  for (StateSpec& state : groups.back().optimizer.state) state.space = pb::Buffer::HOST;
  return groups;
}

void CompileOtherModel(const std::string& config_path, const std::string& plan_path) {
  Diagnostics diagnostics;
  const std::optional<Config> config = LoadConfig({.name = config_path}, diagnostics);
  if (!config) throw Error("{} is refused; `mplan check` says why", config_path);
  const pb::Plan plan =
      Compile(*config, {.model = BuildOtherModel, .groups = GroupsOnHost, .checks_passes = true});
  Verify(plan);
  SavePlan(plan, plan_path);
  std::cout << plan.programs(0).host_arena_bytes() << '\n';
}

}  // namespace
}  // namespace mplan

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv, argv + argc);
  mplan::CompileOtherModel(arguments.at(1), arguments.at(2));
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
