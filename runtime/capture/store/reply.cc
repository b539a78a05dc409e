#include "runtime/capture/store/reply.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <sstream>
#include <utility>

namespace mplan::dmi {
namespace {

// ClickHouse's codes for what passes by itself.
constexpr std::array kPassingCodes = {
    57,   // TABLE_ALREADY_EXISTS, while another rank creates it
    159,  // TIMEOUT_EXCEEDED
    202,  // TOO_MANY_SIMULTANEOUS_QUERIES
    209,  // SOCKET_TIMEOUT
    210,  // NETWORK_ERROR
    216,  // QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING
    241,  // MEMORY_LIMIT_EXCEEDED
    242,  // TABLE_IS_READ_ONLY, while a replica has lost its Keeper
    252,  // TOO_MANY_PARTS
    319,  // UNKNOWN_STATUS_OF_INSERT
    394,  // QUERY_WAS_CANCELLED, as at a shutdown
    439,  // CANNOT_SCHEDULE_TASK
    999,  // KEEPER_EXCEPTION
};

}  // namespace

std::string Endpoint(const std::string& host, int port) {
  const bool is_bare_ipv6 = host.find(':') != std::string::npos && !host.starts_with('[');
  return is_bare_ipv6 ? fmt::format("[{}]:{}", host, port) : fmt::format("{}:{}", host, port);
}

std::string DescribeServer(const ClickHouseAddress& server) {
  return "ClickHouse at " + Endpoint(server.host, server.port);
}

int NumberAfter(std::string_view text, std::string_view lead) {
  int number = 0;
  const size_t at = text.find(lead);
  if (at != std::string_view::npos)
    std::from_chars(text.data() + at + lead.size(), text.data() + text.size(), number);
  return number;
}

// What does not come from ClickHouse is not repeated: a proxy's page may quote the request's headers.
std::string Accept(Reply reply, const ClickHouseAddress& server) {
  if (reply.status == 200) {
    // A failure that comes after the status is a line of the answer. No row that we ask for starts so.
    const size_t failure = ("\n" + reply.body).find("\nCode: ");
    if (failure == std::string::npos) return std::move(reply.body);
    reply.body.erase(0, failure);
  }
  if (!reply.body.starts_with("Code: ")) {
    // 408 and 429 are a proxy's timeout and its limit on requests.
    if (reply.status >= 500 || reply.status == 408 || reply.status == 429)
      throw Unavailable("cannot reach {}: HTTP status {}", DescribeServer(server), reply.status);
    throw Error(
        "{} gave the HTTP status {} and is not ClickHouse; check --dmi-db-host, --dmi-db-port and {}_proxy",
        Endpoint(server.host, server.port), reply.status, server.tls ? "https" : "http");
  }
  constexpr size_t kLongestReason = 400;
  const std::string reason =
      reply.body.substr(0, std::min({reply.body.find('\n'), reply.body.find(", e.what()"), kLongestReason}));
  if (std::ranges::count(kPassingCodes, NumberAfter(reason, "Code: ")) > 0) {
    throw Unavailable("{} is busy: {}", DescribeServer(server), reason);
  }
  if (reply.status == 401 || reply.status == 403) {
    throw Error(
        "{} refuses the user {}: {}; check --dmi-db-user, and DMI_DB_PASSWORD or DMI_DB_PASSWORD_FILE",
        DescribeServer(server), QuoteName(server.user), reason);
  }
  throw Error("{} refuses: {}", DescribeServer(server), reason);
}

std::vector<Fields> SplitRows(const std::string& answer, size_t width, const ClickHouseAddress& server) {
  std::vector<Fields> rows;
  std::istringstream lines(answer);
  for (std::string line; std::getline(lines, line);) {
    Fields& fields = rows.emplace_back();
    std::istringstream cells(line + '\t');
    for (std::string cell; std::getline(cells, cell, '\t');) fields.push_back(cell);
    if (fields.size() != width) {
      throw Error("what answers as {} is something else; check --dmi-db-host and --dmi-db-port",
                  DescribeServer(server));
    }
  }
  return rows;
}

int32_t AttemptAfter(std::string_view answer) {
  int32_t attempt = -1;
  std::from_chars(answer.data(), answer.data() + answer.size(), attempt);
  if (attempt == INT32_MAX)
    throw Error("the model's attempt_id cannot go higher; choose another --dmi-model-id");
  return attempt + 1;
}

}  // namespace mplan::dmi
