#include "runtime/capture/store/mcapture/commands.h"

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/capture/flags.h"
#include "runtime/capture/store/backlog.h"
#include "runtime/capture/store/database.h"
#include "runtime/capture/store/folders.h"
#include "runtime/capture/store/losses.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

std::vector<fs::path> RunsIn(const std::string& folder) {
  std::vector<fs::path> runs = dmi::FindRunFolders(folder);
  if (runs.empty()) throw Error("{} is neither a spool nor a capture folder: it holds no run.json", folder);
  return runs;
}

ClickHouseAddress WithVariables(ClickHouseAddress address, const CaptureSendCommand& command) {
  const CaptureRequest request({});
  request.Text(dmi::kHost, "", address.host);
  if (!command.port) address.port = request.Port(address.port);
  if (!command.tls) address.tls = request.Switch(dmi::kTls, address.tls);
  if (const auto given = request.Find(dmi::kAuthority)) address.ca_file = given->value;
  request.Text(dmi::kUser, "", address.user);
  request.Text(dmi::kDatabase, "", address.database);
  request.Text(dmi::kTable, "", address.table);
  return address;
}

// A run's own server wins over the variables, which its flags may have overruled.
ClickHouseAddress Destination(ClickHouseAddress address, const CaptureSendCommand& command) {
  if (address.host.empty()) address = WithVariables(address, command);
  address.host = command.host.value_or(address.host);
  address.port = command.port.value_or(address.port);
  address.tls = command.tls.value_or(address.tls);
  if (!address.tls) address.ca_file.clear();
  if (command.ca_file) address.ca_file = *command.ca_file;
  address.user = command.user.value_or(address.user);
  address.database = command.database.value_or(address.database);
  address.table = command.table.value_or(address.table);
  if (address.host.empty() && command.host) throw Error("--dmi-db-host is empty");
  if (address.host.empty()) throw Error("the run named no server, so give --dmi-db-host or set DMI_DB_HOST");
  return address;
}

std::string Count(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string Describe(const dmi::Amount& amount) {
  return (amount.rows > 0 ? Count(amount.rows, "row") + " in " : "") + Count(amount.files, "file");
}

std::string DescribeLosses(const fs::path& run) {
  const int64_t lost = dmi::ReadLostRows(run);
  return lost > 0 ? "; the run LOST " + Count(lost, "row") : "";
}

// The note keeps them in the run's count of lost rows.
void ReportDamage(const dmi::RowFile& file) {
  fmt::print(stderr, "mcapture: error: {} is damaged, and its {} rows are lost\n", file.path.string(),
             file.rows);
  dmi::Losses(file.path.parent_path(), [](const std::string&) {}).Add(file.rows, "");
}

void WarnOfMixedRuns(dmi::Connection& connection, const std::string& model_id) {
  try {
    if (!dmi::RunsShareAnAttempt(connection, model_id)) return;
  } catch (const Error&) {
    return;  // The rows have arrived, so the command has not failed.
  }
  fmt::print(
      stderr,
      "mcapture: warning: the tables now hold different runs with the model id `{}` and the same attempt, "
      "which queries add up; send each to its own --dmi-clickhouse-table, and give later runs their own "
      "--dmi-model-id\n",
      model_id);
}

// Returns whether no file was damaged.
bool SendRun(const fs::path& run, const CaptureSendCommand& command) {
  constexpr std::chrono::minutes kLongestInsert(2);
  constexpr std::chrono::milliseconds kPause(500);
  const dmi::RunRecord record = dmi::ReadRunRecord(run);
  dmi::Backlog backlog(record.model_id);
  for (dmi::RowFile& file : dmi::ListRowFiles(run)) backlog.Add(std::move(file));
  if (backlog.Waiting().files == 0) {
    fmt::print("{}: nothing is left to send{}\n", run.string(), DescribeLosses(run));
    return true;
  }
  dmi::Connection connection(Destination(record.server, command), kLongestInsert);
  dmi::Amount sent;
  bool intact = true;
  bool prepared = false;
  bool warned = false;
  Clock::time_point last_success = Clock::now();
  while (backlog.Waiting().files > 0) {
    try {
      if (!std::exchange(prepared, true)) dmi::PrepareTables(connection);
      const dmi::Delivery delivery = backlog.SendSome(connection);
      sent.files += delivery.sent.files;
      sent.rows += delivery.sent.rows;
      if (delivery.damaged) {
        ReportDamage(*delivery.damaged);
        intact = false;
      }
      last_success = Clock::now();
    } catch (const dmi::Unavailable& error) {
      if (Clock::now() - last_success >= std::chrono::seconds(command.wait_seconds)) {
        throw Error("{}; still to send: {}", error.what(), Describe(backlog.Waiting()));
      }
      if (!std::exchange(warned, true))
        fmt::print(stderr, "mcapture: warning: {}; trying for {} s\n", error.what(), command.wait_seconds);
      prepared = false;
      std::this_thread::sleep_for(kPause);
    }
  }
  fmt::print("{}: sent {} to {}{}\n", run.string(), Describe(sent), connection.Describe(),
             DescribeLosses(run));
  WarnOfMixedRuns(connection, record.model_id);
  return intact;
}

void PrintStatus(const fs::path& run) {
  const dmi::RunRecord record = dmi::ReadRunRecord(run);
  dmi::Amount spooled;
  dmi::Amount kept;
  for (const dmi::RowFile& file : dmi::ListRowFiles(run)) (file.spooled() ? spooled : kept).Add(file);
  fmt::print("{}\n  model id  {}\n  table     {}\n  host      {}\n  attempts  {}\n", run.string(),
             record.model_id, dmi::QualifiedName(record.server, dmi::Tables().front()),
             record.server.host.empty() ? "none" : record.server.host, dmi::NextAttemptInFolder(run));
  fmt::print("  waiting   {}, {} bytes\n  kept      {}, {} bytes\n  lost      {}\n", Describe(spooled),
             spooled.bytes, Describe(kept), kept.bytes, Count(dmi::ReadLostRows(run), "row"));
}

}  // namespace

// One run's server being down does not keep the other runs' rows back.
void Run(const CaptureSendCommand& command) {
  bool complete = true;
  for (const fs::path& run : RunsIn(command.folder)) {
    try {
      if (!SendRun(run, command)) complete = false;
    } catch (const Error& error) {
      fmt::print(stderr, "mcapture: error: {}: {}\n", run.string(), error.what());
      complete = false;
    }
  }
  if (!complete) throw Error("not all rows were sent");
}

void Run(const CaptureStatusCommand& command) {
  bool complete = true;
  for (const fs::path& run : RunsIn(command.folder)) {
    try {
      PrintStatus(run);
    } catch (const Error& error) {
      fmt::print(stderr, "mcapture: error: {}\n", error.what());
      complete = false;
    }
  }
  if (!complete) throw Error("not all runs could be read");
}

}  // namespace mplan
