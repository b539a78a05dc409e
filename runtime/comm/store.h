#pragma once

#include <optional>
#include <string>

namespace mplan {

// The keys through which a job's ranks find each other. Only they can read them. A value is any bytes.
class Store {
 public:
  virtual ~Store() = default;

  // Once it returns, every rank finds the value.
  virtual void Set(const std::string& key, const std::string& value) = 0;
  // Waits until the key is set.
  virtual std::string Get(const std::string& key) = 0;
  virtual std::optional<std::string> Find(const std::string& key) = 0;
};

}  // namespace mplan
