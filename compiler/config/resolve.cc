#include "compiler/config/resolve.h"

#include <algorithm>

#include "compiler/config/checks.h"
#include "compiler/config/config_json.h"
#include "compiler/config/layer_specs.h"
#include "compiler/config/plan_settings.h"

namespace mplan {

std::optional<Config> Resolve(KeyTable& table, const std::string& name, const Layer& written,
                              Diagnostics& diagnostics, bool shares_schedule) {
  Review review(table, written, diagnostics);
  Spec& spec = review.spec();
  spec.parallel.data = DataParallelSize(spec);
  MoeSpec& moe = spec.model.moe;
  if (moe.experts_per_rank > 0) moe.experts = moe.experts_per_rank * spec.parallel.expert;
  CheckPrerequisites(review);
  RequireExpertCount(review);
  RequireLatentRank(review);
  SettleArchitecture(review);
  review.SettleIdleKeys();
  if (moe.experts == 0) moe.shared_ffn_hidden = 0;
  spec.model.layer_specs = LayerSpecs(spec.model);
  spec.model.mtp.layer = PredictionLayer(spec.model);
  CheckModel(review);
  CheckAttention(review);
  CheckLayout(review);
  CheckExperts(review);
  CheckOptimizerInstances(review);
  CheckBatches(review);
  CheckFp8(review);
  CheckRun(review, shares_schedule);
  CheckCapture(review);
  // A value that was refused while it was read has left only a stand-in.
  const auto is_refused = [](const auto& entry) { return !entry.second.value; };
  if (HasErrors(diagnostics) || std::ranges::any_of(written.settings, is_refused)) return std::nullopt;
  if (moe.experts == 0) moe.dense_ffn_hidden = spec.model.ffn_hidden;

  Config config{.spec = spec, .settings = PlanSettings(spec), .origins = {{"", written.tables.at("")}}};
  config.settings.set_name(name);
  config.settings.set_config_json(ConfigJson(table, review));
  ListKeys(table, config.settings);
  for (const auto& [key, setting] : written.settings) config.origins[key] = setting.location;
  return config;
}

}  // namespace mplan
