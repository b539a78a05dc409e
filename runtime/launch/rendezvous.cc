#include "runtime/launch/rendezvous.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "runtime/launch/handshake.h"
#include "runtime/launch/host_list.h"
#include "runtime/launch/torchrun_store.h"
#include "schema/error.h"

namespace mplan {
namespace {

using std::chrono::milliseconds;

constexpr auto kConnectPatience = std::chrono::seconds(5);
// A crowd may be ahead in rank 0's queue.
constexpr Seconds kAnswerPatience(60);
// Rank 0 nearly always gets its first port, so each further one is tried only this much later.
constexpr Seconds kDoubt(2);
// For rank 0's files, its device and the callers at its port.
constexpr int kSpareDescriptors = 32;

constexpr const char* kOwnPort = "give each job its own port, with MASTER_PORT or --master HOST:PORT";

// A node's own name often stands for a loopback address on that node alone, so that is not private.
bool IsPrivate(const std::string& host) { return IsLoopback(host) || host == "localhost"; }

std::vector<std::string> ResolveMaster(const std::string& host) {
  try {
    std::vector<std::string> addresses = Resolve(host);
    if (IsPrivate(host)) addresses.resize(1);  // Rank 0 holds the port on no other, so anyone could.
    return addresses;
  } catch (const Error& error) {
    throw Error(
        "cannot find rank 0's node: {}; set MASTER_ADDR (or --master) to an address of it that every node "
        "can reach",
        error.what());
  }
}

Socket Listen(const MeetingPoint& meeting, const std::string& address) {
  if (meeting.listener) return std::move(*meeting.listener);
  if (!meeting.signpost.empty()) return Socket::Listen(address, 0);
  for (const int port : meeting.ports) {
    if (Socket socket = Socket::Listen(address, port)) return socket;
  }
  throw Error(
      "rank 0 cannot listen on port {} of {}, which another job or a second rank 0 holds; start rank 0 only "
      "once, and {}",
      fmt::join(meeting.ports, " or "), HostName(), kOwnPort);
}

// A thread for each port that is tried, because whatever else holds one may never answer. Such a
// thread is left behind, so the threads share this.
//
// A closed port is no reason to stay with it: another job may have held it when rank 0 came.
class Search : public std::enable_shared_from_this<Search> {
 public:
  Search(const Seat& seat, Secret secret)
      : seat_(seat), secret_(std::move(secret)), addresses_(ResolveMaster(seat.meeting.host)) {}

  Lifeline Run(Seconds patience) {
    std::unique_lock lock(mutex_);
    size_t tried = 0;
    for (AwakeClock clock; !found_ && refusal_.empty() && clock.Now() < patience;
         changed_.wait_for(lock, milliseconds(100))) {
      if (tried < seat_.meeting.ports.size() && clock.Now() >= tried * kDoubt)
        std::thread([self = shared_from_this(), port = seat_.meeting.ports[tried++]] {
          self->Knock(port);
        }).detach();
    }
    over_ = true;
    if (found_) return std::move(*found_);
    if (!refusal_.empty()) throw Error("{}", refusal_);
    throw Error("rank 0 did not answer at {}, port {}, within {:g} s (`parallel.timeout_seconds`): {}",
                seat_.meeting.host, seat_.meeting.ports.front(), patience.count(), obstacle_);
  }

 private:
  void Knock(int port) {
    for (milliseconds pause(10); !Over(); pause = std::min(pause * 5 / 4, milliseconds(1000))) {
      for (const std::string& address : addresses_) {
        try {
          if (Enter(address, port)) return;
        } catch (const Error& error) {
          NoteObstacle(error.what());
        }
      }
      std::this_thread::sleep_for(pause);
    }
  }

  bool Over() {
    const std::scoped_lock lock(mutex_);
    return over_;
  }

  void NoteObstacle(std::string obstacle) {
    const std::scoped_lock lock(mutex_);
    obstacle_ = std::move(obstacle);
  }

  // True if that settles the search.
  bool Enter(const std::string& address, int port) {
    Socket socket = Socket::Connect(address, port, kConnectPatience);
    // Only once torchrun is there, since its client's own attempts to connect come seconds apart.
    if (socket && !seat_.meeting.signpost.empty()) {
      socket = {};
      port = static_cast<int>(ParseCount(GetAtTorchrun(address, port, seat_.meeting.signpost)).value_or(0));
      socket = Socket::Connect(address, port, kConnectPatience);
    }
    if (!socket) return false;
    NoteObstacle(fmt::format("something else holds port {}, and does not prove this job's secret; {}", port,
                             kOwnPort));

    Lifeline lifeline(std::move(socket));
    const std::optional<Note> challenge = AwaitNote(lifeline);
    if (!challenge || challenge->kind != Note::Kind::kChallenge) return false;
    // With only one port to go to, a rank of another job goes in, to be told so.
    if (seat_.meeting.ports.size() > 1 && !Handshake::IsOfJob(*challenge, seat_.job)) return false;
    const Handshake handshake(secret_, port);
    lifeline.Send(handshake.Proof(*challenge));
    const std::optional<Note> answer = AwaitNote(lifeline);
    if (!answer) return false;

    const std::scoped_lock lock(mutex_);
    if (answer->kind == Note::Kind::kRefused) {
      refusal_ = DescribeRefusal(port);
    } else if (!handshake.IsWelcome(*challenge, *answer)) {
      return false;
    } else if (!found_) {
      found_ = std::move(lifeline);
    }
    changed_.notify_all();
    return true;
  }

  std::optional<Note> AwaitNote(Lifeline& lifeline) {
    for (AwakeClock clock; !Over() && clock.Now() < kAnswerPatience;) {
      lifeline.socket().AwaitInput(milliseconds(100));
      const std::optional<std::vector<Note>> notes = lifeline.Receive();
      if (!notes) break;
      if (!notes->empty()) return notes->front();
    }
    return std::nullopt;
  }

  std::string DescribeRefusal(int port) const {
    return fmt::format(
        "rank {} on {} was turned away at {}, port {}: its secret, from {}, is not rank 0's; give all ranks "
        "the same MRUN_SECRET, which they need unless their nodes share a home folder; or, if that is "
        "another "
        "job's rank 0, {}",
        seat_.rank, seat_.node, seat_.meeting.host, port, secret_.source(), kOwnPort);
  }

  const Seat seat_;
  const Secret secret_;
  const std::vector<std::string> addresses_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string obstacle_ =
      "check that it was started, that its log shows no error, that this node can reach that address, and "
      "that no other process took this rank, since the port closes once a job has all its ranks";
  std::string refusal_;
  std::optional<Lifeline> found_;
  bool over_ = false;
};

}  // namespace

Socket HostRendezvous(const Seat& seat) {
  if (const int64_t needed = int64_t{seat.world} + kSpareDescriptors; DescriptorLimit() < needed) {
    throw Error(
        "rank 0 needs at least {} file descriptors for {} ranks, and {} allows it {}; raise `ulimit -Hn`",
        needed, seat.world, seat.node, DescriptorLimit());
  }
  const MeetingPoint& meeting = seat.meeting;
  const std::string master = ResolveMaster(meeting.host).front();
  Socket listener = Listen(meeting, IsPrivate(meeting.host) ? master : "");
  if (!meeting.signpost.empty())
    SetAtTorchrun(master, meeting.ports.front(), meeting.signpost, std::to_string(listener.Port()));
  return listener;
}

MeetingPoint OwnMeetingPoint(const Seat& seat, const Socket& listener) {
  return {.host = IsPrivate(seat.meeting.host) ? listener.Address() : "127.0.0.1",
          .ports = {listener.Port()}};
}

Lifeline JoinRendezvous(const Seat& seat, const Secret& secret, Seconds patience) {
  return std::make_shared<Search>(seat, secret)->Run(patience);
}

}  // namespace mplan
