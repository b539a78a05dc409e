#pragma once

namespace mplan::gpu {

// Call it before anything of cuDNN's. That opens its parts by name, and looks in LD_LIBRARY_PATH first, where
// a cluster's module may have those of another release. This loads the ones beside it.
void LoadCudnnParts();

}  // namespace mplan::gpu
