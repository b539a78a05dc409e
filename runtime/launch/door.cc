#include "runtime/launch/door.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "schema/error.h"

namespace mplan {

Door::Door(Socket listener, Secret secret, std::string job, size_t room, const Poller& poller)
    : listener_(std::move(listener)),
      port_(listener_.Port()),
      secret_(std::move(secret)),
      job_(std::move(job)),
      room_(room),
      poller_(poller) {
  // Callers that must wait for room would otherwise keep the poller spinning.
  if (!poller_.Watch(listener_, Poller::Wake::kOnArrival))
    throw Error("rank 0 cannot watch its port: {}", std::strerror(errno));
}

void Door::Tend(Seconds now) {
  std::erase_if(callers_, [now](const auto& entry) { return now - entry.second.since > kTimeToProve; });
  for (size_t taken = 0; listener_ && taken < room_; ++taken) {
    auto oldest = callers_.end();
    if (callers_.size() == room_) {
      oldest = std::ranges::min_element(callers_, {}, [](const auto& entry) { return entry.second.since; });
      if (now - oldest->second.since < kLeastTimeToProve) return;
    }
    Socket socket = listener_.Accept();
    if (!socket || !poller_.Watch(socket, Poller::Wake::kWhileUnread)) return;
    if (oldest != callers_.end()) callers_.erase(oldest);
    const int descriptor = socket.descriptor();
    Caller caller{
        .lifeline = Lifeline(std::move(socket)), .handshake = Handshake(secret_, port_), .since = now};
    caller.lifeline.Send(caller.handshake.Challenge(job_));
    callers_.emplace(descriptor, std::move(caller));
  }
}

std::optional<Lifeline> Door::Read(int descriptor) {
  const auto found = callers_.find(descriptor);
  if (found == callers_.end()) return std::nullopt;
  const std::optional<std::vector<Note>> notes = found->second.lifeline.Receive();
  if (notes && notes->empty()) return std::nullopt;
  Caller caller = std::move(found->second);
  callers_.erase(found);
  if (!notes || notes->front().kind != Note::Kind::kProof) return std::nullopt;
  const std::optional<Note> welcome = caller.handshake.Welcome(notes->front());
  if (!welcome) {
    Refuse(caller.lifeline);
    return std::nullopt;
  }
  caller.lifeline.Send(*welcome);
  return std::move(caller.lifeline);
}

// One line, and none of the caller's words, so that strangers cannot fill the log.
void Door::Refuse(const Lifeline& lifeline) {
  if (refused_.empty()) {
    refused_ = lifeline.socket().PeerAddress();
    if (!refused_.empty()) {
      const std::string line = fmt::format(
          "mrun: warning: rank 0 turned away a process at {} that lacks this job's secret (from {})\n",
          refused_, secret_.source());
      std::fputs(line.c_str(), stderr);
    }
  }
  lifeline.Send({.kind = Note::Kind::kRefused});
}

void Door::Close() {
  if (listener_) listener_.StopListening();
  callers_.clear();
}

size_t RoomForCallers(int world) { return std::clamp<int64_t>((DescriptorLimit() - world) / 8, 1, 1024); }

}  // namespace mplan
