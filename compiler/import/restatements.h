// Flags that could ask for something unsupported, and whose value in this launch asks for nothing. Where one
// fixed value does that, the flag table has it.
#pragma once

#include <map>
#include <string>

#include "compiler/import/flags.h"

namespace mplan::importer {

// The flags are by their names in the table.
void EraseRestatements(std::map<std::string, GivenFlag>& flags);

// The table of docs/migration.md.
std::string RestatementReference();

}  // namespace mplan::importer
