// The rest of the flag table: Megatron-LM's many flags that launch scripts rarely have, and whose value
// cannot change what a GPT model learns.
#pragma once

#include <span>

#include "compiler/import/flag_table.h"

namespace mplan::importer {

std::span<const FlagRow> IdleRows();

}  // namespace mplan::importer
