#pragma once

#include "runtime/selftest/kernels/case.h"

namespace mplan {

pb::RopeTable& AddRopeTable(Case& c, Shape shape);

pb::Rope& AddRope(Case& c, Shape shape, int heads, int head_size, Options options);

}  // namespace mplan
