#pragma once

namespace mplan {

// From here on, what is printed to a `stdout` or `stderr` that cannot take it is dropped. fmt::print would
// throw, and a terminal that has hung up, or a pipe whose reader Ctrl-C has ended, must not cost the run its
// last save. Call it before any thread starts.
void DropFailedPrints();

}  // namespace mplan
