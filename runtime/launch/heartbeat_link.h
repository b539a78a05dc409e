#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/launch/socket.h"

namespace mplan {

using Seconds = std::chrono::duration<double>;

// Longer fields are cut, so that a message always fits the socket's buffer.
inline constexpr size_t kLongestField = 8000;

struct ControlMessage {
  enum class Kind : char {
    // Those of a Handshake, which comes first.
    kChallenge = 'C',  // From rank 0: its nonce, and a mark of its job.
    kProof = 'P',      // The rank's nonce and signature.
    kWelcome = 'E',    // From rank 0: its signature.
    // To rank 0.
    kHello = 'H',   // A Hello.
    kReady = 'R',   // The rank waits for kGo. The first time, it shows its RankFingerprint.
    kDone = 'D',    // Likewise, for the last time.
    kFailed = 'F',  // Why, and the kind of fault.
    // Both ways. To rank 0: whether the rank has moved, whether it awaits others, and its activity.
    kHeartbeat = 'B',
    // Those of an Agreement.
    kWord = 'W',         // A topic, and a rank's word or the first of all.
    kStop = 'S',         // A reason; from rank 0, also the last piece of work.
    kHold = 'O',         // To rank 0: the piece that the rank has begun.
    kComputeTime = 'T',  // To rank 0: a ComputeTime.
    kStraggler = 'L',    // Rank 0's answer, to itself alone.
    // Those of the store.
    kSet = '=',    // A chunk of a value, whether more follow, and the key.
    kGet = '?',    // A key, and whether to wait for it.
    kNext = '+',   // Asks for the next chunk.
    kChunk = ':',  // Rank 0's answer to all three: nothing, or a chunk and whether more follow.
    // From rank 0.
    kGo = 'G',       // The address at which other nodes reach rank 0's, if any does.
    kVerdict = 'V',  // Why the run ends.
    kRefused = 'X',  // Why this process is no part of the run.
  };

  Kind kind = Kind::kHeartbeat;
  std::vector<std::string> fields;

  // Empty beyond the last.
  std::string operator[](size_t index) const { return index < fields.size() ? fields[index] : ""; }
  // Throws unless that field is a count.
  int64_t Number(size_t index, int64_t most = INT64_MAX) const;
};

// The connection between a rank and rank 0, which lasts the whole run. The kernel closes it when a
// process dies, so a death is known at once, which no number of heartbeats through the store could match.
class HeartbeatLink {
 public:
  explicit HeartbeatLink(Socket socket) : socket_(std::move(socket)) {}

  void Send(const ControlMessage& message) const;
  // The messages that have arrived, or no value once the peer is gone.
  std::optional<std::vector<ControlMessage>> Receive();

  const Socket& socket() const { return socket_; }

 private:
  Socket socket_;
  std::string unfinished_;
};

// How often each rank reports to rank 0: at the default timeout, 1,600 messages a second from 16,384 ranks.
Seconds HeartbeatInterval(Seconds timeout);

// Leaves out the time for which the process was stopped, so that a suspended job can resume.
class AwakeClock {
 public:
  // Call it several times a second.
  Seconds Now();

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  Seconds total_{};
};

// Prints each line as an error, in one write, and in place of the progress line if there is one.
void PrintErrors(const std::string& lines);

// Ends the process from any thread. Nothing is destroyed, since that might wait for a dead rank;
// the driver ends whatever still runs on the GPU.
[[noreturn]] void ExitNow(int status);

}  // namespace mplan
