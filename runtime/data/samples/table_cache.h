#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/data/samples/table.h"
#include "schema/plan.pb.h"

namespace mplan {

// The processes that need the same tables, and share the work of building them.
struct Builders {
  int index = 0;
  int count = 1;
  bool may_tidy = false;  // This one holds the lock of the run's folder.
  std::function<void()> wait_for_all = [] {};
  std::function<void(const std::string&)> say = [](const std::string&) {};
};

// Where a plan's tables are kept from one start to the next: in `data.cache_dir`, or else in the run's
// folder, or else in the user's cache. Nothing is written beside the data.
class TableCache {
 public:
  explicit TableCache(const pb::Plan& plan);

  // Builds this process's share of those that are missing, and waits for the other shares.
  void Prepare(const std::vector<Recipe>& recipes, const Builders& builders);
  // Maps it, or else builds it. Safe from any thread.
  Table Get(const Recipe& recipe);

 private:
  enum class Place : uint8_t { kChosen, kRunFolder, kUserCache };

  std::filesystem::path PathOf(const Recipe& recipe) const;
  Table Build(const Recipe& recipe);
  void Tidy(const std::vector<Recipe>& recipes) const;

  Place place_;
  std::filesystem::path folder_;  // Empty: tables stay in memory.
  std::mutex mutex_;
  std::map<std::string, Table> tables_;
  std::once_flag warned_;
};

}  // namespace mplan
