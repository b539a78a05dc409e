#include "runtime/launch/coordinator.h"

#include <algorithm>

#include "runtime/launch/faults.h"
#include "support/error.h"

namespace mplan {
namespace {

constexpr auto kTick = std::chrono::milliseconds(50);
// A failure is often shared, and the message should say by whom.
constexpr Seconds kWaitForMore(1);
// A busy machine may keep a healthy rank's thread waiting, however short the timeout.
constexpr Seconds kLeastSilence(2);

}  // namespace

Coordinator::Coordinator(Socket listener, Secret secret, Hello own, Launcher launcher, const pb::Plan* plan,
                         Seconds timeout)
    : acceptor_(std::move(listener), std::move(secret), own.job, RoomForCallers(own.world), poller_),
      own_(std::move(own)),
      launcher_(launcher),
      plan_(plan),
      timeout_(timeout),
      tally_(own_.world),
      store_([this](int descriptor, const ControlMessage& message) {
        if (const auto peer = peers_.find(descriptor); peer != peers_.end()) peer->second.link.Send(message);
      }) {}

void Coordinator::Run() {
  try {
    while (!finished_ && !verdict_) {
      Poll();
      Decide();
    }
    Linger();
  } catch (const std::exception& error) {
    NoteFault(kLastingError);
    Announce(error.what());
  }
  if (verdict_) ExitNow(kExitFailed);
}

void Coordinator::Decide() {
  if (announce_at_) {
    if (now_ >= *announce_at_ || failed_ + ready_ >= own_.world) Announce(failures_.Describe(own_.world));
  } else if (ready_ == own_.world) {
    OpenBarrier();
  } else {
    CheckClocks();
  }
}

// Late ranks should hear the verdict too, and closing a connection first could lose its last message.
void Coordinator::Linger() {
  const Seconds start = now_;
  while (std::ssize(arrived_) < own_.world && now_ < start + kLinger) Poll();
  const size_t stay = verdict_ ? 1 : 0;  // Rank 0 itself.
  for (const Seconds end = now_ + (verdict_ ? kWaitForMore : kLinger); peers_.size() > stay && now_ < end;)
    Poll();
}

void Coordinator::Poll() {
  const std::vector<int> descriptors = poller_.Wait(kTick);
  now_ = clock_.Now();
  for (const int descriptor : descriptors) {
    if (peers_.contains(descriptor)) {
      Read(descriptor);
    } else if (std::optional<HeartbeatLink> link = acceptor_.Read(descriptor)) {
      peers_.emplace(descriptor, Peer{.link = std::move(*link)});
    }
  }
  // After a failure, such as a wrong world size, more ranks may come who should hear of it.
  if (std::ssize(arrived_) == own_.world && !announce_at_) acceptor_.Close();
  acceptor_.Tend(now_);
}

void Coordinator::Read(int descriptor) {
  Peer& peer = peers_.at(descriptor);
  const std::optional<std::vector<ControlMessage>> messages = peer.link.Receive();
  if (!messages) {
    // At once, because a launcher that sees a task die soon kills the rest.
    if (peer.hello && !peer.failed && !finished_) {
      Blame(*peer.hello, kDied,
            "died without a word: it was killed (as for lack of memory), it crashed, or its node was lost",
            Seconds(0));
    }
    peers_.erase(descriptor);
    return;
  }
  peer.heard_at = now_;
  for (const ControlMessage& message : *messages) {
    if (peer.hello) {
      Handle(peer, message);
    } else if (!Admit(peer, message)) {
      peers_.erase(descriptor);
      return;
    }
  }
}

// What does not belong to a run is sent away without harming it.
bool Coordinator::Admit(Peer& peer, const ControlMessage& message) {
  const std::optional<Hello> hello = Hello::From(message);
  if (!hello) return false;
  const bool is_stranger = !hello->job.empty() && !own_.job.empty() && hello->job != own_.job;
  if (is_stranger || barriers_ > 0) {
    const std::string reason = fmt::format(
        "rank {} on {} was turned away by rank 0 on {}: {}; give each job its own port, with MASTER_PORT or "
        "--master HOST:PORT",
        hello->rank, hello->node, own_.node,
        is_stranger
            ? fmt::format("it is a stranger from {}, and the port belongs to {}", hello->job, own_.job)
            : "it is a stranger or a duplicate, since that job has all its ranks");
    fmt::print(stderr, "mrun: warning: {}\n", reason);
    peer.link.Send({.kind = ControlMessage::Kind::kRefused, .fields = {reason}});
    return false;
  }
  peer.hello = hello;
  moved_at_ = now_;
  if (const std::string address = peer.link.socket().Address(); !IsLoopback(address))
    public_address_ = address;
  const auto [first, is_new] = arrived_.emplace(hello->rank, hello->node);
  if (const std::optional<std::string> difference = CompareHellos(*hello, own_)) {
    Blame(*hello, kLastingError, *difference, kWaitForMore);
  } else if (!is_new) {
    Blame(*hello, kLastingError,
          fmt::format(
              "a duplicate: a process on {} has the same rank; give each its own RANK or --node-rank, and "
              "each job its own port",
              first->second),
          kWaitForMore);
  }
  if (verdict_) peer.link.Send({.kind = ControlMessage::Kind::kVerdict, .fields = {*verdict_}});
  return true;
}

void Coordinator::Handle(Peer& peer, const ControlMessage& message) {
  if (message.kind == ControlMessage::Kind::kHeartbeat) {
    if (!message[0].empty()) moved_at_ = now_;
    peer.awaits_others = !message[1].empty();
    peer.activity = message[2];
    peer.link.Send({.kind = ControlMessage::Kind::kHeartbeat});
  } else if (message.kind == ControlMessage::Kind::kFailed) {
    peer.failed = true;
    ++failed_;
    Blame(*peer.hello, message[1], message[0], kWaitForMore);
  } else if (message.kind == ControlMessage::Kind::kComputeTime) {
    const Straggler who{.rank = peer.hello->rank, .node = peer.hello->node, .gpu = peer.fingerprint.gpu_uuid};
    for (const Straggler& found : stragglers_.Add(who, ComputeTime::From(message), now_))
      TellRankZero(AsMessage(found));
  } else if (message.kind == ControlMessage::Kind::kReady || message.kind == ControlMessage::Kind::kDone) {
    peer.ready = true;
    peer.awaits_others = false;
    ++ready_;
    moved_at_ = now_;
    is_last_barrier_ = message.kind == ControlMessage::Kind::kDone;
    if (barriers_ == 0) peer.fingerprint = RankFingerprint::From(message);
  } else if (const std::optional<ControlMessage> decision = tally_.Count(peer.hello->rank, message)) {
    TellAll(*decision);
  } else {
    store_.Hear(peer.link.socket().descriptor(), message);
  }
}

void Coordinator::Blame(const Hello& hello, std::string_view kind, const std::string& text,
                        Seconds wait_for_more) {
  if (failures_.empty()) NoteFault(kind, hello.rank, hello.node);
  failures_.Add(hello, text);
  announce_at_ = std::min(announce_at_.value_or(Seconds::max()), now_ + wait_for_more);
}

void Coordinator::OpenBarrier() {
  if (barriers_ == 0) {
    std::vector<std::pair<Hello, RankFingerprint>> ranks(own_.world);
    for (const auto& [descriptor, peer] : peers_) {
      if (peer.hello) ranks.at(peer.hello->rank) = {*peer.hello, peer.fingerprint};
    }
    CompareFingerprints(*plan_, launcher_, ranks, failures_);
    if (!failures_.empty()) {
      NoteFault(kLastingError);
      return Announce(failures_.Describe(/*world=*/0));
    }
  }
  for (auto& [descriptor, peer] : peers_) {
    if (std::exchange(peer.ready, false))
      peer.link.Send({.kind = ControlMessage::Kind::kGo, .fields = {public_address_}});
  }
  ready_ = 0;
  ++barriers_;
  finished_ = is_last_barrier_;
}

// A rank may wait for long in a healthy step, as a pipeline's stages do. So the run has hung only
// when one waits and no rank at all moves on.
void Coordinator::CheckClocks() {
  if (now_ - checked_at_ < kTick) return;
  checked_at_ = now_;
  if (std::ssize(arrived_) < own_.world && now_ > timeout_) return AnnounceAbsent();
  const Seconds limit = timeout_ + HeartbeatInterval(timeout_);
  const bool stalled = now_ - moved_at_ > limit;
  for (const auto& [descriptor, peer] : peers_) {
    const bool is_silent = now_ - peer.heard_at > std::max(limit, kLeastSilence);
    if (peer.hello && (is_silent || (stalled && peer.awaits_others))) return AnnounceStall();
  }
  if (stalled && !warned_) WarnOfSlowRanks();
  warned_ = stalled;
}

void Coordinator::AnnounceAbsent() {
  std::vector<int> absent;
  for (int rank = 0; rank < own_.world; ++rank) {
    if (!arrived_.contains(rank)) absent.push_back(rank);
  }
  const std::string refusal =
      acceptor_.refused().empty()
          ? ""
          : fmt::format("; a process at {} came with another secret, so give all ranks the same MRUN_SECRET",
                        acceptor_.refused());
  NoteFault(kNeverArrived, absent.front());
  Announce(fmt::format(
      "{} did not arrive within {:g} s (`parallel.timeout_seconds`); check that all {} ranks were started, "
      "with the same address and port for rank 0, and that their nodes can reach {}{}",
      DescribeRanks(absent), timeout_.count(), own_.world, own_.node, refusal));
}

// The likeliest culprits come first: the silent, and then those that wait for nobody.
void Coordinator::AnnounceStall() {
  Findings findings;
  for (const int suspicion : {2, 1, 0}) {
    for (const auto& [descriptor, peer] : peers_) {
      const bool is_silent = now_ - peer.heard_at > timeout_ / 2 + HeartbeatInterval(timeout_);
      const bool waits = peer.awaits_others || peer.ready;
      if (!peer.hello || suspicion != (is_silent ? 2 : static_cast<int>(!waits))) continue;
      if (findings.empty())
        suspicion > 0 ? NoteFault(kHung, peer.hello->rank, peer.hello->node) : NoteFault(kHung);
      findings.Add(*peer.hello, is_silent
                                    ? "not answering, so stopped or frozen; it was last " + peer.activity
                                : peer.ready ? "waiting for the others"
                                             : peer.activity);
    }
  }
  Announce(
      fmt::format("the run hangs: ranks have waited for each other beyond the timeout of {:g} s "
                  "(`parallel.timeout_seconds`)\n{}",
                  timeout_.count(), findings.Describe(/*world=*/0, "  ")));
}

// Setting up has no limit, since shuffling a large dataset or timing algorithms may take any time.
// Nor has reading, since a file system that has stalled on all ranks may come back.
void Coordinator::WarnOfSlowRanks() {
  Findings findings;
  for (const auto& [descriptor, peer] : peers_) {
    if (peer.hello && !peer.ready) findings.Add(*peer.hello, peer.activity);
  }
  fmt::print(stderr, "mrun: warning: after {:g} s, the run still waits for\n{}", timeout_.count(),
             findings.Describe(/*world=*/0, "  "));
}

// It is printed before any rank exits, which makes a launcher kill the rest.
void Coordinator::Announce(const std::string& verdict) {
  PrintErrors(verdict);
  verdict_ = verdict;
  TellAll({.kind = ControlMessage::Kind::kVerdict, .fields = {verdict}});
}

void Coordinator::TellRankZero(const ControlMessage& message) const {
  for (const auto& [descriptor, peer] : peers_) {
    if (peer.hello && peer.hello->rank == 0) peer.link.Send(message);
  }
}

void Coordinator::TellAll(const ControlMessage& message) const {
  for (const auto& [descriptor, peer] : peers_) {
    if (peer.hello) peer.link.Send(message);
  }
}

}  // namespace mplan
