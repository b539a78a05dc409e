// The store with which torchrun holds MASTER_PORT. Anyone can read and write it, so all that goes there
// is the number of rank 0's own port. Both functions throw Error.
#pragma once

#include <string>

namespace mplan {

void SetAtTorchrun(const std::string& address, int port, const std::string& key, const std::string& value);
// Waits until the key is set.
std::string GetAtTorchrun(const std::string& address, int port, const std::string& key);

}  // namespace mplan
