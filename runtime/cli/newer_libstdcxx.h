#pragma once

namespace mplan {

// A process has one libstdc++, and an installation's own comes first. A site's network plugin may need the
// machine's newer one, and NCCL would pass over it in silence. So this starts the program again with that
// one.
void PreferNewerLibstdcxx(char** argv);

}  // namespace mplan
