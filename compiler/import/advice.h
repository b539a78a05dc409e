#pragma once

#include "compiler/config/spec.h"
#include "compiler/import/translate.h"

namespace mplan::importer {

// Warns of what the script trains but its author probably did not mean.
void Advise(const Translation& run, const Spec& spec, int64_t parameters);

}  // namespace mplan::importer
