#pragma once

#include "runtime/checkpoint/manifest.h"
#include "runtime/data/corpus.h"

namespace mplan {

// What a checkpoint of format 1 has read. It names its datasets only by their paths, so they are looked for
// there and among the plan's, and recognised by the sample that it read last. Empty if they are not found.
History RetraceHistory(const Corpus& corpus, const Manifest& manifest);

}  // namespace mplan
