// DMI chooses layers and the number of logits when it starts. Here the plan has fixed them.
#pragma once

#include <string>
#include <vector>

#include "runtime/capture/flags.h"
#include "schema/hooks.h"

namespace mplan {

struct FixedChoice {
  bool is_flag = false;
  std::string setting;     // What compiles it in, as KEY=VALUE. Empty if the value is bad.
  std::string difference;  // From the plan, or what is bad. Empty if there is none.
};

// Those that the user made, and that bear on any of `hooks`.
std::vector<FixedChoice> CompareFixedChoices(const pb::Plan& plan, const HookSet& hooks,
                                             const CaptureRequest& request);

}  // namespace mplan
