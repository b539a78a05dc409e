// What the reports that are made of JSON share.
#pragma once

#include <nlohmann/json.hpp>

#include "compiler/cost/time.h"

namespace mplan {

using Json = nlohmann::ordered_json;

// The resolved config by dotted key, in the order of the reference page.
Json StoredSettings(const pb::Plan& plan);

// What `explain --json` prints.
Json Report(const pb::Plan& plan, const Prediction& prediction);

// On one line. A name that is not UTF-8 gets replacement characters.
std::string Dump(const Json& json);

}  // namespace mplan
