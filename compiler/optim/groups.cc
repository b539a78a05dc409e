#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>

#include "compiler/config/parameter_rules.h"
#include "compiler/config/text.h"
#include "compiler/optim/bad_pattern.h"
#include "compiler/optim/optimizer.h"
#include "schema/operands.h"

namespace mplan {
namespace {

using Update = Treatment::Update;

bool IsHiddenMatrix(const Weight& weight) {
  return weight.role == Weight::Role::kLinear || weight.role == Weight::Role::kExperts ||
         weight.role == Weight::Role::kRouter;
}

// As in Megatron-LM, norms and biases do not decay unless a rule says so.
Treatment TreatmentOf(const OptimizerSpec& spec, const Weight& weight, const std::string& name) {
  if (AnyMatches(spec.frozen, name)) return {.update = Update::kFrozen};
  if (weight.gradient_free) return {.update = Update::kBalancing};
  const bool takes_muon =
      spec.kind == OptimizerKind::kMuon && IsHiddenMatrix(weight) && !AnyMatches(spec.muon.exclude, name);
  return {.update = takes_muon ? Update::kMuon : Update::kAdamW,
          .lr_factor = NumberFor(spec.lr_factors, name).value_or(1),
          .weight_decay = NumberFor(spec.weight_decays, name)
                              .value_or(weight.role == Weight::Role::kVector ? 0 : spec.weight_decay)};
}

const char* KeyThatParts(const Treatment& one, const Treatment& other) {
  if (one.update == Update::kFrozen || other.update == Update::kFrozen) return "optimizer.frozen";
  if (one.update != other.update) return "optimizer.muon.exclude";
  return one.lr_factor != other.lr_factor ? "optimizer.lr_factors" : "optimizer.weight_decays";
}

// Each once, with a star for the numbers of layers and experts.
std::string NamesIn(const pb::Plan& plan) {
  std::vector<std::string> names;
  for (const pb::Parameter& parameter : plan.parameters()) {
    std::vector<std::string> words = Words(parameter.name(), ".");
    std::ranges::replace_if(words, [](const std::string& word) { return IsDigit(word.front()); }, "*");
    const std::string name = fmt::format("{}", fmt::join(words, "."));
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

// A misspelt pattern would silently train another way.
void RequireMatches(const pb::Plan& plan, const char* key, const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) {
    const auto matches = [&pattern](const pb::Parameter& some) { return Matches(pattern, some.name()); };
    if (std::ranges::any_of(plan.parameters(), matches)) continue;
    throw BadPattern(key, fmt::format("has \"{}\", which matches no parameter's whole name. The names are {}",
                                      PatternOf(pattern), NamesIn(plan)));
  }
}

}  // namespace

void TreatWeights(Module& module) {
  const OptimizerSpec& spec = module.spec.optimizer;
  RequireMatches(module.plan, "optimizer.frozen", spec.frozen);
  RequireMatches(module.plan, "optimizer.lr_factors", spec.lr_factors);
  RequireMatches(module.plan, "optimizer.weight_decays", spec.weight_decays);
  if (spec.kind == OptimizerKind::kMuon)
    RequireMatches(module.plan, "optimizer.muon.exclude", spec.muon.exclude);
  std::unordered_map<TensorId, int> layers;
  for (const Instruction& instruction : module.stages.front().training.code) {
    for (const Operand& operand : Operands(instruction.op))
      layers.try_emplace(operand.tensor, instruction.layer);
  }
  for (Weight& weight : module.weights) {
    weight.layer = layers[weight.value];
    const std::string& first =
        module.plan.parameters(static_cast<int>(weight.pieces.front().parameter())).name();
    weight.treatment = TreatmentOf(spec, weight, first);
    for (const pb::Piece& piece : weight.pieces) {
      pb::Parameter& parameter = *module.plan.mutable_parameters(static_cast<int>(piece.parameter()));
      parameter.set_frozen(weight.IsFrozen());
      const Treatment own = TreatmentOf(spec, weight, parameter.name());
      if (own == weight.treatment) continue;
      throw BadPattern(
          KeyThatParts(own, weight.treatment),
          fmt::format("tells `{}` from `{}`, but one GEMM takes them as one tensor; match both or neither",
                      parameter.name(), first));
    }
  }
  if (std::ranges::all_of(module.weights,
                          [](const Weight& some) { return some.IsFrozen() || some.gradient_free; }))
    throw BadPattern("optimizer.frozen", "leaves nothing to train");
}

std::vector<ParameterGroup> ParameterGroups(const Module& module) {
  constexpr std::array kNames = {"frozen", "balancing_biases", "adamw", "muon"};
  std::set<Treatment> treatments;
  for (const Weight& weight : module.weights) treatments.insert(weight.treatment);
  std::vector<ParameterGroup> groups;
  for (const Treatment& treatment : treatments) {
    ParameterGroup& group = groups.emplace_back(
        ParameterGroup{.name = kNames.at(static_cast<size_t>(treatment.update)),
                       .takes = [treatment](const Weight& weight) { return weight.treatment == treatment; }});
    if (treatment.update == Update::kBalancing) group.optimizer = LoadBalancing();
    if (treatment.update < Update::kAdamW) continue;
    group.optimizer = (treatment.update == Update::kMuon ? Muon : AdamW)(module.spec.optimizer, treatment);
    group.name += fmt::format(", decay {}", treatment.weight_decay);
    if (treatment.lr_factor != 1) group.name += fmt::format(", rate x {}", treatment.lr_factor);
  }
  return groups;
}

}  // namespace mplan
