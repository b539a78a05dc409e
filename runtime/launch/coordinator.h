#pragma once

#include <map>
#include <optional>
#include <string>

#include "runtime/launch/acceptor.h"
#include "runtime/launch/agreement.h"
#include "runtime/launch/control_store.h"
#include "runtime/launch/membership.h"

namespace mplan {

// How long rank 0 waits to tell late ranks that the run has failed, and a failed rank to tell rank 0.
inline constexpr Seconds kLinger(5);

// Rank 0's end of all heartbeat links, its own included. It admits and compares the ranks, holds their
// barriers and their store, and alone decides that the run has failed and why, so the cause is printed once.
class Coordinator {
 public:
  // `plan` is null if rank 0 could not read it.
  Coordinator(Socket listener, Secret secret, Hello own, Launcher launcher, const pb::Plan* plan,
              Seconds timeout);

  // Returns when all ranks are done. After a failure it ends the process instead.
  void Run();

 private:
  struct Peer {
    HeartbeatLink link;
    std::optional<Hello> hello;  // Once admitted.
    RankFingerprint fingerprint;
    bool ready = false;
    bool failed = false;
    Seconds heard_at{};
    bool awaits_others = false;
    std::string activity = "starting";
  };

  void Decide();
  void Linger();
  void Poll();
  void Read(int descriptor);
  // False if it is turned away.
  bool Admit(Peer& peer, const ControlMessage& message);
  void Handle(Peer& peer, const ControlMessage& message);
  void Blame(const Hello& hello, std::string_view kind, const std::string& text, Seconds wait_for_more);
  void OpenBarrier();
  void CheckClocks();
  void AnnounceAbsent();
  void AnnounceStall();
  void WarnOfSlowRanks();
  void TellRankZero(const ControlMessage& message) const;
  void TellAll(const ControlMessage& message) const;
  void Announce(const std::string& verdict);

  Poller poller_;
  Acceptor acceptor_;
  Hello own_;
  Launcher launcher_;
  const pb::Plan* plan_;
  Seconds timeout_;
  Tally tally_;
  StoreServer store_;
  StragglerFinder stragglers_;

  std::map<int, Peer> peers_;           // By descriptor. All have proved the secret.
  std::map<int, std::string> arrived_;  // Each rank's node.
  std::string public_address_;
  int ready_ = 0;
  int barriers_ = 0;
  bool is_last_barrier_ = false;
  bool finished_ = false;

  AwakeClock clock_;
  Seconds now_{};
  Seconds checked_at_{};
  Seconds moved_at_{};
  bool warned_ = false;

  Findings failures_;
  int failed_ = 0;
  std::optional<Seconds> announce_at_;
  std::optional<std::string> verdict_;
};

}  // namespace mplan
