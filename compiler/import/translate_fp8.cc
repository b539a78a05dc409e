// The FP8 recipes here are fixed, so the flags that tune Megatron-LM's can only be noted.
#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "compiler/config/text.h"
#include "compiler/import/translate.h"

namespace mplan::importer {
namespace {

constexpr std::array<std::string_view, 3> kSwitches = {"fp8-format", "fp8-hybrid", "fp8-e4m3"};

// The table's neutral values are not among the flags that were given.
constexpr std::string_view kRecipeFlags =
    "fp8-margin fp8-interval fp8-amax-history-len fp8-amax-compute-algo no-fp8-wgrad "
    "first-last-layers-bf16";

}  // namespace

void TranslateFp8(const Translation& run) {
  const std::string key = "train.precision";
  const auto* const flag =
      std::ranges::find_if(kSwitches, [&run](std::string_view name) { return run.flags.Has(name); });
  if (flag == kSwitches.end() || run.draft.IsOverridden(key)) return;
  const std::string format = Folded(run.Text("fp8-format", key).value_or("hybrid"));
  if (format != "hybrid" && format != "e4m3") {
    run.session.report.Fail(run.Because(*flag).place, "bad-flag", "`--fp8-format` needs `hybrid` or `e4m3`");
    return;
  }
  run.draft.Parse(key, "fp8", run.Because(*flag));

  std::vector<std::string> others;
  const std::string recipe = Folded(run.Text("fp8-recipe", "train.fp8_recipe").value_or("delayed"));
  const bool blockwise = recipe == "blockwise";
  if (blockwise) run.draft.Parse("train.fp8_recipe", recipe, run.Because("fp8-recipe"));
  if (!blockwise && recipe != "delayed") others.emplace_back("`--fp8-recipe`");
  if (blockwise != (format == "e4m3" || run.flags.Has("fp8-e4m3")))
    others.emplace_back(blockwise ? "E5M2 gradients" : "E4M3 gradients");
  if (!run.flags.Has("bf16"))
    others.emplace_back(run.flags.Has("fp16") ? "fp16 elsewhere" : "fp32 elsewhere");
  for (const std::string& name : Words(kRecipeFlags)) {
    if (run.flags.Has(name)) others.push_back(fmt::format("`--{}`", name));
  }
  if (others.empty()) return;
  run.session.report.Note(
      fmt::format("FP8 here is E4M3, with {} and bf16 outside the layers' GEMMs; it does not follow: {}",
                  blockwise ? "a scale for each block" : "E5M2 gradients, delayed scales for each tensor",
                  Join(others, ", ")));
}

}  // namespace mplan::importer
