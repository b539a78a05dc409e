#include "runtime/capture/store/database.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "runtime/checkpoint/file.h"

namespace mplan::dmi {
namespace {

struct LiveTable {
  std::string engine;
  std::string primary_key;
  std::string sorting_key;
  std::vector<std::string> columns;  // "name Type"
};

std::vector<Fields> Select(Connection& connection, const std::string& sql, size_t width) {
  return SplitRows(connection.Query(sql), width, connection.address());
}

// By suffix.
std::map<std::string, LiveTable> ReadLiveTables(Connection& connection) {
  const ClickHouseAddress& address = connection.address();
  std::string names;
  for (const Table& table : Tables())
    names += (names.empty() ? "" : ", ") + QuoteText(address.table + Suffix(table));
  const auto select = [&](std::string_view name, std::string_view fields, std::string_view from) {
    return fmt::format(
        "SELECT substring({0}, {1}), {2} FROM system.{3} WHERE database = {4} AND {0} IN ({5})", name,
        address.table.size() + 1, fields, from, QuoteText(address.database), names);
  };
  std::map<std::string, LiveTable> tables;
  for (const Fields& row :
       Select(connection, select("name", "engine, primary_key, sorting_key", "tables"), 4)) {
    tables[row[0]] = {row[1], row[2], row[3]};
  }
  for (const Fields& row : Select(connection, select("table", "name, type", "columns"), 3)) {
    if (tables.contains(row[0])) tables[row[0]].columns.push_back(row[1] + " " + row[2]);
  }
  return tables;
}

// A key of one column keeps the brackets that it was declared with on some servers.
std::string WithoutBrackets(const std::string& key) {
  return key.starts_with('(') && key.ends_with(')') ? key.substr(1, key.size() - 2) : key;
}

// Empty if there is none.
std::string FindDifference(const LiveTable& live, const Table& table) {
  for (size_t i = 0; i < std::max(live.columns.size(), table.columns.size()); ++i) {
    const std::string found = i < live.columns.size() ? "`" + live.columns[i] + "`" : "absent";
    const std::string wanted = i < table.columns.size()
                                   ? fmt::format("`{} {}`", table.columns[i].name, table.columns[i].type)
                                   : "absent";
    if (found != wanted) return fmt::format("its column {} is {}, and should be {}", i + 1, found, wanted);
  }
  // The family's other engines merge rows that share a key.
  if (live.engine != "MergeTree" && live.engine != "ReplicatedMergeTree" &&
      live.engine != "SharedMergeTree") {
    return fmt::format("its engine is {}, and should be MergeTree", live.engine);
  }
  for (const auto& [name, key] :
       {std::pair("order", live.sorting_key), std::pair("primary key", live.primary_key)}) {
    if (WithoutBrackets(key) != table.key) {
      return fmt::format("its {} is ({}), and should be ({})", name, WithoutBrackets(key), table.key);
    }
  }
  return "";
}

// Returns the tables that are missing.
std::vector<const Table*> CheckTables(Connection& connection) {
  const std::map<std::string, LiveTable> live = ReadLiveTables(connection);
  std::vector<const Table*> missing;
  for (const Table& table : Tables()) {
    const auto found = live.find(Suffix(table));
    if (found == live.end()) {
      missing.push_back(&table);
    } else if (const std::string difference = FindDifference(found->second, table); !difference.empty()) {
      throw Error("the table {} of {} is not DMI's: {}; rename it, or choose another --dmi-clickhouse-table",
                  QualifiedName(connection.address(), table), connection.Describe(), difference);
    }
  }
  return missing;
}

}  // namespace

void PrepareTables(Connection& connection) {
  const std::vector<const Table*> missing = CheckTables(connection);
  if (missing.empty()) return;
  const ClickHouseAddress& address = connection.address();
  if (connection.Query("SELECT 1 FROM system.databases WHERE name = " + QuoteText(address.database))
          .empty()) {
    connection.Query("CREATE DATABASE IF NOT EXISTS " + QuoteName(address.database));
  }
  for (const Table* table : missing) connection.Query(CreateTableSql(address, *table));
  if (const std::vector<const Table*> absent = CheckTables(connection); !absent.empty()) {
    throw Unavailable("{} has not created the table {}", connection.Describe(),
                      QualifiedName(address, *absent[0]));
  }
}

// Every step writes to these two tables, and they are far smaller than that of the tensors.
int32_t NextAttemptOnServer(Connection& connection, std::string_view model_id) {
  int32_t next = 0;
  for (const Table& table : Tables()) {
    if (table.kind != "iteration_metadata" && table.kind != "scalar_int") continue;
    const std::string answer = connection.Query(
        fmt::format("SELECT attempt_id FROM {} WHERE model_id = {} ORDER BY attempt_id DESC LIMIT 1",
                    QualifiedName(connection.address(), table), QuoteText(model_id)));
    next = std::max(next, AttemptAfter(answer));
  }
  return next;
}

bool RunsShareAnAttempt(Connection& connection, std::string_view model_id) {
  const Table& manifests = *std::ranges::find(Tables(), "topology_manifest", &Table::kind);
  const std::string sql = fmt::format(
      "SELECT visitParamExtractInt(manifest_json, 'attempt_id') AS attempt FROM {} WHERE model_id = {} "
      "AND visitParamHas(manifest_json, 'attempt_id') GROUP BY attempt HAVING count() > 1",
      QualifiedName(connection.address(), manifests), QuoteText(model_id));
  return !connection.Query(sql).empty();
}

void InsertOnce(Connection& connection, const Table& table, std::string_view blocks,
                std::string_view source) {
  const ClickHouseAddress& address = connection.address();
  connection.Execute(InsertMissingSql(address, table), table, blocks,
                     "capture-" + Checksum(QualifiedName(address, table) + std::string(source)));
}

}  // namespace mplan::dmi
