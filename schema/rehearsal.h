#pragma once

#include "schema/plan.pb.h"

namespace mplan {

// Makes the program one that a rank can rehearse alone. The copy that puts its own share in place before an
// all-gather by copy engines then writes the peers' too.
void StandInForPeers(pb::Program& program);

}  // namespace mplan
