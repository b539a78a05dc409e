#include "compiler/import/advice.h"

#include <fmt/core.h>

#include <array>
#include <utility>

#include "compiler/compile.h"
#include "compiler/config/presets.h"
#include "compiler/config/text.h"
#include "schema/segments.h"
#include "support/shell_quote.h"
#include "support/units.h"

namespace mplan::importer {
namespace {

// A preset that differs in the feed-forward width, but not in the rest of its shape.
bool WarnOfLookalike(const Translation& run, const ModelSpec& model, int64_t parameters) {
  for (const Preset& preset : ModelPresets()) {
    Diagnostics ignored;
    const std::optional<Config> config = LoadConfig({.name = std::string(preset.name)}, ignored);
    if (!config) continue;
    const ModelSpec& other = config->spec.model;
    const auto shape = [](const ModelSpec& one) {
      return std::tuple(one.layers, one.hidden, one.heads, one.kv_heads, one.activation, one.moe.experts);
    };
    if (shape(other) != shape(model) || other.ffn_hidden == model.ffn_hidden) continue;
    const std::string_view name = preset.description().substr(0, preset.description().find(','));
    run.Warn("hidden-size", "derived-width",
             fmt::format(
                 "this is not {}: it has {} parameters and not {}, because without `--ffn-hidden-size` the "
                 "feed-forward width is {} and not {}",
                 name, FormatCount(parameters), FormatCount(CountParameters(Compile(*config))),
                 model.ffn_hidden, other.ffn_hidden),
             {fmt::format("for {}, start from `extends = \"{}\"`", name, preset.name)});
    return true;
  }
  return false;
}

void PointToMtrack(const Translation& run) {
  const auto value_of = [&run](std::string_view names) {
    for (const std::string& name : Words(names)) {
      const GivenFlag* given = run.flags.Find(name);
      if (given != nullptr && !HasUnknown(given->values[0])) return given->values[0];
    }
    return std::string();
  };
  if (!run.flags.Has("wandb-project") && !run.flags.Has("wandb-project-name")) return;
  std::string project = value_of("wandb-project wandb-project-name");
  const std::string entity = value_of("wandb-entity wandb-entity-name");
  const std::string name = value_of("wandb-exp-name");
  if (project.empty()) project = "PROJECT";
  run.session.report.Note(
      fmt::format("for Weights & Biases, give the job `--metrics FILE`, and run `mtrack FILE --wandb {}{}` "
                  "on a login node",
                  ShellQuote(entity.empty() ? project : entity + "/" + project),
                  name.empty() ? "" : " --name " + ShellQuote(name)));
}

// Flags that change no training, and whose absence a user would notice all the same.
void NameMissedFlags(const Translation& run) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 8> kMissed = {{
      {"log-params-norm", "`log.norms_interval` logs each layer's norms"},
      {"log-num-zeros-in-grad log-energy", "nothing here logs that"},
      {"profile use-pytorch-profiler", "`mrun --profile` times each op, and writes a trace"},
      {"record-memory-history", "`mplan explain --html` shows the memory through a step"},
      {"check-weight-hash-across-dp-replicas-interval", "each step checks for silent corruption"},
      {"exit-duration-in-mins", "a run saves and stops before its job's time limit"},
      {"fp8-dot-product-attention fp8-multi-head-attention",
       "`train.fp8_attention` runs its forward pass in FP8"},
      {"fp8-output-proj", "`train.fp8_head` runs the output layer in FP8"},
  }};
  for (const auto& [names, instead] : kMissed) {
    std::vector<std::string> given = Words(names);
    std::erase_if(given, [&run](const std::string& name) { return !run.flags.Has(name); });
    if (!given.empty())
      run.session.report.Note(fmt::format("left out `--{}`; {}", Join(given, "` and `--"), instead));
  }
}

}  // namespace

void Advise(const Translation& run, const Spec& spec, int64_t parameters) {
  const Draft& draft = run.draft;
  const ModelSpec& model = spec.model;
  // A log does not tell a default from a choice, so there its value must.
  const auto is_default = [&](const std::string& key, const Value& value) {
    return draft.Is(key, value) && !draft.IsOverridden(key) &&
           (run.launch.is_from_log || draft.ReasonFor(key).flag.empty());
  };
  const bool is_gated = draft.Is("model.activation", "swiglu");
  if (is_gated && is_default("model.ffn_hidden", DefaultFeedForward(model.hidden, is_gated)) &&
      !WarnOfLookalike(run, model, parameters)) {
    run.Warn("swiglu", "derived-width",
             fmt::format("without `--ffn-hidden-size`, Megatron-LM derives a feed-forward width of {}",
                         model.ffn_hidden),
             {"check `model.ffn_hidden` against the model that you mean"});
  }
  // They are right for GPT-2, and rarely meant for a Llama.
  if (is_gated || draft.Is("model.norm", "rmsnorm") || draft.Is("model.position", "rope")) {
    if (is_default("model.bias", true)) {
      run.Warn("", "biases-on",
               "the linear layers have biases, as `--disable-bias-linear` is not given; Llama has none",
               {"set `model.bias` to false"});
    }
    std::vector<std::string> dropouts;
    for (const char* key : {"model.hidden_dropout", "model.attention_dropout"}) {
      if (is_default(key, 0.1)) dropouts.emplace_back(key);
    }
    if (!dropouts.empty())
      run.Warn("", "dropout-on", "dropout is on, at Megatron-LM's default of 0.1; Llama has none",
               {"set `" + Join(dropouts, "` and `") + "` to 0"});
  }
  if (is_default("train.precision", "fp32"))
    run.Warn("", "full-precision", "without `--bf16` or `--fp16` the run is in fp32, which is slow on a GPU",
             {"set `train.precision` to \"bf16\""});
  PointToMtrack(run);
  NameMissedFlags(run);
  if (model.moe.experts_per_rank > 0) {
    run.session.report.Note(
        fmt::format("FastMoE counts experts on each GPU, so a layer has {} in all", model.moe.experts));
  }
}

}  // namespace mplan::importer
