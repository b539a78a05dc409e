// Which of a run's checkpoints stay.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "runtime/checkpoint/manifest.h"
#include "schema/plan.pb.h"

namespace mplan {

// The published checkpoints of a folder whose lock this process holds.
class Keeper {
 public:
  Keeper(std::filesystem::path folder, const pb::Checkpointing& settings);

  void Add(const Manifest& manifest);
  // Removes those that need not stay.
  void Prune();
  // Those of them that later saves will replace.
  int64_t CountPassing() const;

 private:
  struct Entry {
    Retention retention;
    size_t leg = 0;
  };

  void Refresh();
  std::optional<int64_t> BestStep(std::optional<size_t> leg) const;
  std::vector<int64_t> BeforeBlowUp() const;

  std::filesystem::path folder_;
  const pb::Checkpointing* settings_;
  std::map<int64_t, Entry, std::greater<>> entries_;  // By step, newest first.
};

inline bool StaysForGood(const pb::Checkpointing& settings, int64_t step) {
  return settings.keep_every() > 0 && step % static_cast<int64_t>(settings.keep_every()) == 0;
}

}  // namespace mplan
