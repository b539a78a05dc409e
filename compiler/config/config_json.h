#pragma once

#include <string>

#include "compiler/config/keys.h"
#include "compiler/config/review.h"
#include "schema/plan.pb.h"

namespace mplan {

// The resolved config, nested as in TOML. Written back as TOML, it means the same from any folder, but for
// the values of secret keys, which are masked.
std::string ConfigJson(const KeyTable& table, const Review& review);

// Tells the plan what each key means for stored weights.
void ListKeys(const KeyTable& table, pb::Plan& plan);

}  // namespace mplan
