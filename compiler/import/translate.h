// Turns a launch into keys.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compiler/import/draft.h"
#include "compiler/import/flags.h"
#include "compiler/import/job_options.h"

namespace mplan::importer {

inline const std::string kMegatronsDefault = "Megatron's default";

struct Translation {
  Session& session;
  const Launch& launch;
  const JobOptions& job;
  const Flags& flags;
  Draft& draft;

  // Of a flag with one value that `key` depends on. Reports one that is not known, unless the key is
  // overridden.
  std::optional<std::string> Text(std::string_view flag, const std::string& key) const;
  std::optional<double> Number(std::string_view flag, const std::string& key) const;

  // Copies a flag that counts only in some models. Where it is absent, the key takes `fallback`, if any.
  void Copy(std::string_view flag, const std::string& key, const std::string& fallback = "") const;
  // For each layer, whether a flag with a pattern picks it. The flag is a list, or a number for `by_period`.
  // Empty if it is absent or at fault.
  std::vector<bool> Layers(std::string_view flag, const std::string& key,
                           bool (*by_period)(int64_t layer, int64_t period)) const;
  // If it was given.
  void Refuse(std::string_view flag, std::string_view feature) const;

  // As the config spells it. Nothing if it depends on more than variables.
  std::optional<std::string> Path(const std::string& word) const;

  // The flag is the reason if it was given, and otherwise the launch.
  Reason Because(std::string_view flag, const std::string& comment = "") const;
  void Warn(std::string_view flag, const std::string& code, const std::string& message,
            const std::vector<std::string>& hints = {}) const;
};

// In this order, as each reads keys that an earlier one writes.
void CopyFlags(const Translation& run);
void TranslateCluster(const Translation& run);
void TranslateModel(const Translation& run);
void TranslateExperts(const Translation& run);
void TranslateVariants(const Translation& run);
void TranslateVocabulary(const Translation& run);
void TranslateDocuments(const Translation& run);
void TranslateFp8(const Translation& run);
void TranslateOptimizer(const Translation& run);
void TranslateTraining(const Translation& run);
void TranslateBatchSchedule(const Translation& run);
void TranslateFiles(const Translation& run);
void TranslateCapture(const Translation& run);
void TranslateJob(const Translation& run);

// Megatron-LM's, where --ffn-hidden-size is not given.
int64_t DefaultFeedForward(int64_t hidden, bool is_gated);

}  // namespace mplan::importer
