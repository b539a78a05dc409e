// run.toml, the configs and profiles that it names, and the lines of `set` as --set options.
#include "compiler/config/config.h"

#include <algorithm>
#include <stdexcept>

#include "compiler/compile.h"
#include "compiler/verify/verify.h"
#include "schema/phases.h"
#include "schema/plan_file.h"
#include "support/error.h"
#include "tests/fuzz/driver/files.h"
#include "tests/fuzz/driver/plan_readers.h"

namespace mplan::fuzz {
namespace {

bool CompilesQuickly(const Config* phase) {
  const Spec& spec = phase->spec;
  return spec.model.layers <= 4 && spec.model.moe.experts <= 8 && spec.cluster.nodes <= 2 &&
         spec.cluster.gpus_per_node <= 8 && spec.train.global_batch / spec.train.micro_batch <= 32;
}

pb::Plan CompileProven(const Config& config) {
  pb::Plan plan = Compile(config, {.checks_passes = true});
  for (const Config& later : config.later_phases)
    *plan.add_later_phases() = Compile(later, {.checks_passes = true});
  try {
    for (const pb::Plan* phase : PhasesOf(plan)) Verify(*phase);
    return DecodePlan(EncodePlan(plan), "the plan").plan;
  } catch (const Error& error) {
    throw std::logic_error(std::string("a valid config gave a faulty plan: ") + error.what());
  }
}

}  // namespace

void Consume(const std::string& input) {
  Files files = Unpack(input);
  Lay(files);
  Diagnostics diagnostics;
  const std::optional<Config> config =
      LoadConfig({.name = "run.toml", .overrides = Lines(files["set"])}, diagnostics);
  std::string messages;
  for (const Diagnostic& diagnostic : diagnostics) messages += Render(diagnostic);
  if (!config && !HasErrors(diagnostics)) throw std::logic_error("a config was refused without a reason");
  if (!config) throw Error("{}", messages);
  if (!std::ranges::all_of(PhasesOf(*config), CompilesQuickly)) return;
  const pb::Plan run = CompileProven(*config);
  for (const pb::Plan* phase : PhasesOf(run)) Describe(*phase);
}

void Mutate(std::string& input, Random& random, const ByteMutator& mutate_bytes) {
  MutateFiles(input, random, mutate_bytes);
}

}  // namespace mplan::fuzz
