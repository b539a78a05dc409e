#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/capture/store/connection.h"

namespace mplan::dmi {

// Creates the database and the tables that are missing, and refuses a table that is not DMI's, by name. Where
// all are there, it needs no right to create anything.
void PrepareTables(Connection& connection);

// One more than the highest attempt_id of the model, or 0.
int32_t NextAttemptOnServer(Connection& connection, std::string_view model_id);

// Runs that never saw each other's rows count their attempts alike. Only their configs tell them apart.
bool RunsShareAnAttempt(Connection& connection, std::string_view model_id);

// Stores each row once, however often and however late it is sent, provided that all who send it name the
// same `source`. The statement skips the rows that are there. Two of them must then not overlap, as they
// would if a request that we gave up on ran beside its repetition, and their common query id rules that out.
void InsertOnce(Connection& connection, const Table& table, std::string_view blocks, std::string_view source);

}  // namespace mplan::dmi
