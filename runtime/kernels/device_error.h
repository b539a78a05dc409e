#pragma once

#include "support/error.h"

namespace mplan {

// The GPU or its driver failed, which a new process or another node may cure.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace mplan
