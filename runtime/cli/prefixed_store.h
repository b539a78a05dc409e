#pragma once

#include <optional>
#include <string>
#include <utility>

#include "runtime/comm/store.h"

namespace mplan {

// A store's keys last the job, and each of its phases sets the same ones. This keeps them apart.
class PrefixedStore final : public Store {
 public:
  PrefixedStore(Store& store, std::string prefix) : store_(store), prefix_(std::move(prefix)) {}

  void Set(const std::string& key, const std::string& value) override { store_.Set(prefix_ + key, value); }
  std::string Get(const std::string& key) override { return store_.Get(prefix_ + key); }
  std::optional<std::string> Find(const std::string& key) override { return store_.Find(prefix_ + key); }

 private:
  Store& store_;
  std::string prefix_;
};

}  // namespace mplan
