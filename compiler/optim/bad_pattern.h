#pragma once

#include <string>
#include <utility>

#include "support/error.h"

namespace mplan {

// A config's patterns do not suit the parameters of its model, which only building it shows.
class BadPattern : public Error {
 public:
  BadPattern(std::string key, const std::string& fault)
      : Error("`{}` {}", key, fault), key_(std::move(key)) {}

  const std::string& key() const { return key_; }

 private:
  std::string key_;
};

}  // namespace mplan
