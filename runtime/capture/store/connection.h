#pragma once

#include <atomic>
#include <chrono>
#include <string>
#include <string_view>

#include "runtime/capture/store/reply.h"
#include "runtime/capture/store/tables.h"

namespace mplan::dmi {

// Refuses a host, port or name that no server could take.
void CheckAddress(const ClickHouseAddress& address);

// ClickHouse's HTTP interface. Nothing else in the project sees the password.
class Connection {
 public:
  // A request fails once no byte has moved for `silence`. Reads the password, and contacts nobody.
  Connection(ClickHouseAddress address, std::chrono::milliseconds silence);

  const ClickHouseAddress& address() const { return address_; }
  std::string Describe() const;  // "ClickHouse at HOST:PORT"

  // Returns the answer as tab-separated lines.
  std::string Query(std::string_view sql);
  // Runs the statement with the Native `blocks` as the table kIncoming. The server refuses it while another
  // with the same id runs.
  void Execute(std::string_view sql, const Table& table, std::string_view blocks, std::string_view query_id);

  // From any thread: fails the request under way within a second or so, and all later ones.
  void Cancel() { cancelled_ = true; }

 private:
  Reply Post(int port, const std::string& parameters, std::string_view body, bool as_table);
  Reply FollowNativePort(const Reply& refusal, const std::string& parameters, std::string_view sql);

  ClickHouseAddress address_;
  std::string password_;
  std::chrono::milliseconds silence_;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace mplan::dmi
