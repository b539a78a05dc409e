#include "runtime/capture/store/connection.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <memory>
#include <utility>

#include "runtime/checkpoint/file.h"

namespace mplan::dmi {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kHttpPort = 8123;
constexpr int kHttpsPort = 8443;

bool Contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::string ReadPassword() {
  if (const char* password = std::getenv("DMI_DB_PASSWORD"); password != nullptr && *password != '\0')
    return password;
  const char* path = std::getenv("DMI_DB_PASSWORD_FILE");
  if (path == nullptr || *path == '\0') return "";
  std::string text;
  try {
    text = ReadWholeFile(path);
  } catch (const Error&) {
    // The variable's value stays out of the message, since it may be the password itself.
    throw Error("cannot read the file that DMI_DB_PASSWORD_FILE names");
  }
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  const size_t end = std::min(text.find_first_of("\r\n"), text.size());
  if (text.find('\0') != std::string::npos || text.find_first_not_of(" \t\r\n", end) != std::string::npos) {
    throw Error(
        "the file that DMI_DB_PASSWORD_FILE names must hold the password alone, as one line of UTF-8");
  }
  return text.substr(0, end);
}

std::string Escape(std::string_view text) {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  if (!escaped) throw std::bad_alloc();
  return escaped.get();
}

// Only the start of an answer matters, whatever listens at that port.
size_t Collect(const char* data, size_t /*one*/, size_t size, void* body) {
  constexpr size_t kLongestAnswer = size_t{1} << 20;
  auto& text = *static_cast<std::string*>(body);
  if (text.size() < kLongestAnswer) text.append(data, size);
  return size;
}

using Request = std::unique_ptr<CURL, decltype(&curl_easy_cleanup)>;

Request NewRequest(const std::string& url, std::string& answer) {
  Request request(curl_easy_init(), curl_easy_cleanup);
  if (!request) throw std::bad_alloc();
  curl_easy_setopt(request.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(request.get(), CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(request.get(), CURLOPT_WRITEFUNCTION, Collect);
  curl_easy_setopt(request.get(), CURLOPT_WRITEDATA, &answer);
  return request;
}

struct Watch {
  const std::atomic<bool>& cancelled;
  std::chrono::milliseconds silence;
  curl_off_t moved = 0;
  Clock::time_point last_move = Clock::now();
};

int ShouldAbort(void* state, curl_off_t /*to_receive*/, curl_off_t received, curl_off_t /*to_send*/,
                curl_off_t sent) {
  Watch& watch = *static_cast<Watch*>(state);
  if (std::exchange(watch.moved, received + sent) != received + sent) watch.last_move = Clock::now();
  return watch.cancelled || Clock::now() - watch.last_move > watch.silence ? 1 : 0;
}

[[noreturn]] void RefusePlainPort(const std::string& server) {
  throw Error(
      "{} does not speak TLS; set --dmi-db-port to its https_port, usually {}, or drop --dmi-db-secure",
      server, kHttpsPort);
}

// Sends no password.
bool AnswersInTheClear(const std::string& endpoint) {
  std::string answer;
  const Request request = NewRequest(fmt::format("http://{}/ping", endpoint), answer);
  curl_easy_setopt(request.get(), CURLOPT_TIMEOUT, 1L);
  return curl_easy_perform(request.get()) == CURLE_OK && answer == "Ok.\n";
}

bool HasFinishedHandshake(CURL* curl) {
  curl_off_t microseconds = 0;
  curl_easy_getinfo(curl, CURLINFO_APPCONNECT_TIME_T, &microseconds);
  return microseconds > 0;
}

[[noreturn]] void FailInTransport(CURLcode code, std::string_view detail, const std::string& server,
                                  bool tls) {
  if (detail.empty()) detail = curl_easy_strerror(code);
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    throw Error(
        "cannot trust {}: {}; give the name that its certificate holds as --dmi-db-host, and its authority's "
        "certificate as --dmi-db-ca-file",
        server, detail);
  }
  // OpenSSL's words for an answer in the clear depend on its version.
  if (code == CURLE_SSL_CONNECT_ERROR &&
      (Contains(detail, "wrong version number") || Contains(detail, "packet length too long"))) {
    RefusePlainPort(server);
  }
  if (code == CURLE_ABORTED_BY_CALLBACK) throw Unavailable("{} does not answer", server);
  const bool hung_up = !tls && (code == CURLE_RECV_ERROR || code == CURLE_GOT_NOTHING);
  throw Unavailable("cannot reach {}: {}{}", server, detail,
                    hung_up ? " (if that port expects TLS, add --dmi-db-secure)" : "");
}

// An installation's libcurl knows only the place on the system that built it.
std::string SystemAuthorities() {
  if (const char* named = std::getenv("SSL_CERT_FILE"); named != nullptr && *named != '\0') return named;
  for (const char* path :
       {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"}) {
    if (std::error_code ignored; std::filesystem::exists(path, ignored)) return path;
  }
  return "";
}

}  // namespace

void CheckAddress(const ClickHouseAddress& address) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || Contains(".-_:[]", std::string(1, c));
  };
  if (!std::ranges::all_of(address.host, is_plain) || std::ranges::count(address.host, ':') == 1) {
    // A URL may hold a password, so it is not repeated.
    throw Error(
        "--dmi-db-host takes only a name or an address; the rest goes in --dmi-db-port, --dmi-db-secure, "
        "--dmi-db-user and the variable DMI_DB_PASSWORD");
  }
  if (address.port < 0 || address.port > 65535)
    throw Error("--dmi-db-port is {}, which is no port", address.port);
  if (address.database.empty()) throw Error("--dmi-db-database is empty");
  if (address.table.empty()) throw Error("--dmi-clickhouse-table is empty");
  if (!address.ca_file.empty() && !address.tls) throw Error("--dmi-db-ca-file needs --dmi-db-secure");
}

Connection::Connection(ClickHouseAddress address, std::chrono::milliseconds silence)
    : address_(std::move(address)), password_(ReadPassword()), silence_(silence) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) throw Error("cannot start libcurl: {}", curl_easy_strerror(started));
  CheckAddress(address_);
  if (address_.port == 0) address_.port = address_.tls ? kHttpsPort : kHttpPort;
}

std::string Connection::Describe() const { return DescribeServer(address_); }

std::string Connection::Query(std::string_view sql) {
  const std::string parameters = "default_format=TabSeparated";
  Reply reply = Post(address_.port, parameters, sql, /*as_table=*/false);
  if (reply.status == 400 && Contains(reply.body, "is for clickhouse-client program")) {
    reply = FollowNativePort(reply, parameters, sql);
  }
  return Accept(std::move(reply), address_);
}

void Connection::Execute(std::string_view sql, const Table& table, std::string_view blocks,
                         std::string_view query_id) {
  const std::string parameters =
      fmt::format("query={0}&query_id={1}&replace_running_query=0&{2}_format=Native&{2}_structure={3}",
                  Escape(sql), Escape(query_id), kIncoming, Escape(Structure(table)));
  if (!Accept(Post(address_.port, parameters, blocks, /*as_table=*/true), address_).empty()) {
    throw Unavailable("{} did not confirm an insert", Describe());
  }
}

// The native port answers with its own number and that of the HTTP port. If the first is not the one that we
// dialled, the port is forwarded, and the second may be another program's on this side.
Reply Connection::FollowNativePort(const Reply& refusal, const std::string& parameters,
                                   std::string_view sql) {
  const std::string problem = fmt::format("{} is the native protocol's port, and capture uses HTTP",
                                          Endpoint(address_.host, address_.port));
  if (address_.tls) {
    throw Error("{}; set --dmi-db-port to the server's https_port, usually {}", problem, kHttpsPort);
  }
  const int http_port = NumberAfter(refusal.body, "use port ");
  if (http_port != 0 && NumberAfter(refusal.body, "Port ") == address_.port) {
    try {
      Reply reply = Post(http_port, parameters, sql, /*as_table=*/false);
      address_.port = http_port;
      return reply;
    } catch (const Unavailable& error) {
      throw Error("{0}: {1}; open port {2}, and set --dmi-db-port {2}", problem, error.what(), http_port);
    }
  }
  throw Error("{}; set --dmi-db-port to the port that leads to the server's http_port, which is {}", problem,
              http_port != 0 ? std::to_string(http_port) : "switched off");
}

// Each request has its own connection: an idle one would hold a thread of the server for every rank.
Reply Connection::Post(int port, const std::string& parameters, std::string_view body, bool as_table) {
  // Without wait_end_of_query, a failure may come after the status 200.
  const std::string endpoint = Endpoint(address_.host, port);
  const std::string url =
      fmt::format("{}://{}/?wait_end_of_query=1&{}", address_.tls ? "https" : "http", endpoint, parameters);
  Reply reply;
  const Request request = NewRequest(url, reply.body);
  CURL* curl = request.get();
  const std::unique_ptr<curl_mime, decltype(&curl_mime_free)> form(curl_mime_init(curl), curl_mime_free);
  if (as_table) {
    curl_mimepart* part = curl_mime_addpart(form.get());
    curl_mime_name(part, kIncoming);
    curl_mime_filename(part, kIncoming);
    if (curl_mime_data(part, body.data(), body.size()) != CURLE_OK) throw std::bad_alloc();
    curl_easy_setopt(curl, CURLOPT_MIMEPOST, form.get());
  } else {
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, static_cast<const void*>(body.data()));
  }
  curl_easy_setopt(curl, CURLOPT_USERNAME, address_.user.c_str());
  curl_easy_setopt(curl, CURLOPT_PASSWORD, password_.c_str());
  const std::string authorities = address_.ca_file.empty() ? SystemAuthorities() : address_.ca_file.string();
  if (!authorities.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, authorities.c_str());

  Watch watch{cancelled_, silence_};
  std::array<char, CURL_ERROR_SIZE> detail{};
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, ShouldAbort);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &watch);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  const CURLcode code = curl_easy_perform(curl);
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  // Now and then, a plain port takes a handshake's random bytes for the start of a request, and waits.
  if (code == CURLE_ABORTED_BY_CALLBACK && address_.tls && !cancelled_ && !HasFinishedHandshake(curl) &&
      AnswersInTheClear(endpoint)) {
    RefusePlainPort("ClickHouse at " + endpoint);
  }
  // A server that refuses a request may hang up on the rest of it.
  if (code != CURLE_OK && reply.status < 400) {
    FailInTransport(code, detail.data(), "ClickHouse at " + endpoint, address_.tls);
  }
  return reply;
}

}  // namespace mplan::dmi
