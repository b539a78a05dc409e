#include "runtime/launch/heartbeat_link.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <sstream>

#include "support/error.h"

namespace mplan {
namespace {

constexpr char kFieldStart = '\x1f';
constexpr char kNoteEnd = '\0';
constexpr size_t kLongestNote = 1 << 16;

ControlMessage Parse(const std::string& text) {
  ControlMessage message{.kind = static_cast<ControlMessage::Kind>(text.front())};
  for (const char c : std::string_view(text).substr(1)) {
    if (c == kFieldStart) {
      message.fields.emplace_back();
    } else if (!message.fields.empty()) {
      message.fields.back() += c;
    }
  }
  return message;
}

}  // namespace

int64_t ControlMessage::Number(size_t index, int64_t most) const {
  const std::string text = (*this)[index];
  int64_t number = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, number).ptr == end && number >= 0 && number <= most) return number;
  throw Error("a message between the ranks is garbled; give all ranks the same release of mrun");
}

void HeartbeatLink::Send(const ControlMessage& message) const {
  std::string bytes(1, static_cast<char>(message.kind));
  for (const std::string& field : message.fields) {
    bytes += kFieldStart;
    for (const char c : field.substr(0, kLongestField)) bytes += c == kFieldStart || c == kNoteEnd ? ' ' : c;
  }
  socket_.Send(bytes + kNoteEnd);
}

std::optional<std::vector<ControlMessage>> HeartbeatLink::Receive() {
  const std::optional<std::string> bytes = socket_.Receive();
  if (!bytes || unfinished_.size() > kLongestNote) return std::nullopt;
  std::vector<ControlMessage> messages;
  for (const char c : *bytes) {
    if (c != kNoteEnd) {
      unfinished_ += c;
    } else if (!unfinished_.empty()) {
      messages.push_back(Parse(std::exchange(unfinished_, "")));
    }
  }
  return messages;
}

Seconds HeartbeatInterval(Seconds timeout) { return std::clamp(timeout / 10, Seconds(0.1), Seconds(10)); }

Seconds AwakeClock::Now() {
  const auto now = std::chrono::steady_clock::now();
  total_ += std::min<Seconds>(now - std::exchange(last_, now), Seconds(0.5));
  return total_;
}

void PrintErrors(const std::string& lines) {
  std::string text = isatty(STDOUT_FILENO) != 0 && isatty(STDERR_FILENO) != 0 ? "\r\x1b[K" : "";
  std::istringstream stream(lines);
  for (std::string line; std::getline(stream, line);)
    text += fmt::format("{}{}\n", line.starts_with(' ') ? "" : "mrun: error: ", line);
  std::ignore = write(STDERR_FILENO, text.data(), text.size());
}

void ExitNow(int status) { std::_Exit(status); }

}  // namespace mplan
