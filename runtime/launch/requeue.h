#pragma once

namespace mplan {

// The job script requeues a failed job that has saved. A failure that each job would meet again after a save
// must take that mark back, on rank 0 and after the last save.
void ForbidRequeue();

}  // namespace mplan
