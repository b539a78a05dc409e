#include "runtime/launch/control_plane.h"

#include <algorithm>

#include "runtime/comm/communication_error.h"
#include "runtime/launch/coordinator.h"
#include "runtime/launch/faults.h"
#include "runtime/launch/rendezvous.h"

namespace mplan {
namespace {

constexpr auto kTick = std::chrono::milliseconds(100);
constexpr Seconds kTimeoutWithoutPlan(60);
// A broken connection usually means that its other end has failed, and rank 0 will say how.
constexpr Seconds kWaitForCause(2);
constexpr Seconds kLongestTeardown(20);

}  // namespace

ControlPlane::ControlPlane(RankInfo rank_info, Secret secret, const std::filesystem::path& plan_path,
                           const StoredPlan* plan, const Progress& progress)
    : rank_info_(std::move(rank_info)),
      secret_(std::move(secret)),
      hello_{.rank = rank_info_.rank,
             .world = rank_info_.world,
             .job = rank_info_.job,
             .node = rank_info_.node,
             .plan_path = plan_path,
             .plan_hash = plan != nullptr ? fmt::format("{:016x}", plan->hash) : ""},
      timeout_(plan != nullptr ? Seconds(plan->plan.placement().timeout_seconds()) : kTimeoutWithoutPlan),
      ranks_per_node_(rank_info_.local_rank >= 0 ? rank_info_.local_count : 1),
      progress_(progress),
      agreement_([this](const ControlMessage& message) { Send(message); }),
      store_([this](const ControlMessage& message) { Send(message); }) {
  if (rank_info_.rank == 0) {
    Socket listener = HostRendezvous(rank_info_);
    rank_info_.rendezvous = OwnRendezvousAddress(rank_info_, listener);
    coordinator_ =
        std::thread(&Coordinator::Run,
                    std::make_unique<Coordinator>(std::move(listener), secret_, hello_, rank_info_.launcher,
                                                  plan != nullptr ? &plan->plan : nullptr, timeout_));
  }
  watchdog_ = std::thread(&ControlPlane::Watch, this);
}

ControlPlane::~ControlPlane() {
  {
    const std::scoped_lock lock(mutex_);
    destroyed_ = true;
  }
  changed_.notify_all();
  watchdog_.join();
  if (coordinator_.joinable()) coordinator_.join();
}

void ControlPlane::Agree(const RankFingerprint& fingerprint) { SendAndWait(fingerprint.AsMessage()); }
void ControlPlane::Barrier() { SendAndWait({.kind = ControlMessage::Kind::kReady}); }
void ControlPlane::Finish(int status) {
  status_ = status;
  SendAndWait({.kind = ControlMessage::Kind::kDone});
}

// A rank on rank 0's node may have reached it by loopback, which is of no use to other nodes.
std::string ControlPlane::Address() const {
  const std::string own = link_->socket().Address();
  return IsLoopback(own) && !public_address_.empty() ? public_address_ : own;
}

void ControlPlane::Send(const ControlMessage& message) {
  const std::scoped_lock lock(mutex_);
  link_->Send(message);
}

void ControlPlane::SendAndWait(const ControlMessage& message) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return joined_; });
  finishing_ = message.kind == ControlMessage::Kind::kDone;
  link_->Send(message);
  changed_.wait(lock, [this, passed = barriers_] { return barriers_ > passed; });
}

// While this waits, the watchdog ends the process with rank 0's verdict.
void ControlPlane::Fail(const std::exception& error) {
  if (dynamic_cast<const CommunicationError*>(&error) != nullptr) std::this_thread::sleep_for(kWaitForCause);
  std::unique_lock lock(mutex_);
  if (changed_.wait_for(lock, std::min(kLinger, timeout_ / 2), [this] { return joined_; })) {
    link_->Send(
        {.kind = ControlMessage::Kind::kFailed, .fields = {error.what(), std::string(KindOfFault(error))}});
    lock.unlock();
    std::this_thread::sleep_for(2 * kLinger);
  }
  // Nobody else may know, so it speaks whatever its rank.
  NoteFault(KindOfFault(error), rank_info_.rank, rank_info_.node);
  PrintErrors(fmt::format("rank {} on {}: {}", rank_info_.rank, rank_info_.node, error.what()));
  ExitNow(kExitFailed);
}

void ControlPlane::Watch() {
  try {
    Join();
    Listen();
  } catch (const std::exception& error) {
    Leave(error.what(), link_ ? KnownTo::kAllOthers : KnownTo::kThisRank);
  }
  std::unique_lock lock(mutex_);
  link_.reset();
  if (!changed_.wait_for(lock, kLongestTeardown, [this] { return destroyed_; })) ExitNow(status_);
}

void ControlPlane::Join() {
  link_ = JoinRendezvous(rank_info_, secret_, timeout_);
  link_->Send(hello_.AsMessage());
  const std::scoped_lock lock(mutex_);
  joined_ = true;
  changed_.notify_all();
}

void ControlPlane::Listen() {
  const Seconds interval = HeartbeatInterval(timeout_);
  AwakeClock clock;
  Seconds heard_at{};
  Seconds beat_at = -interval;
  while (true) {
    link_->socket().AwaitInput(kTick);
    const Seconds now = clock.Now();
    const std::optional<std::vector<ControlMessage>> messages = link_->Receive();
    if (!messages)
      throw Error(
          "rank 0 died without a word: it was killed (as for lack of memory), it crashed, or its node was "
          "lost");
    for (const ControlMessage& message : *messages) {
      heard_at = now;
      if (!Handle(message)) return;
    }
    // Later than rank 0 itself would give up, so that its fuller report comes first.
    if (now - heard_at > timeout_ + 2 * interval + kWaitForCause) {
      throw Error(
          "the run hangs: rank 0 is stopped or frozen, and has not answered within the timeout of {:g} s "
          "(`parallel.timeout_seconds`)",
          timeout_.count());
    }
    // Before the first barrier, not all ranks are there to answer.
    if (barriers_ > 0) agreement_.ProposeStopIfSignalled();
    if (now - beat_at >= interval) {
      beat_at = now;
      SendHeartbeat();
    }
  }
}

bool ControlPlane::Handle(const ControlMessage& message) {
  if (message.kind == ControlMessage::Kind::kRefused) Leave(message[0], KnownTo::kThisRank);
  if (message.kind == ControlMessage::Kind::kVerdict && rank_info_.rank != 0)
    Leave(message[0], KnownTo::kRankZero);
  agreement_.Hear(message);
  store_.Hear(message);
  if (message.kind != ControlMessage::Kind::kGo) return true;
  const std::scoped_lock lock(mutex_);
  if (barriers_++ == 0) public_address_ = message[0];
  changed_.notify_all();
  return !finishing_;
}

void ControlPlane::SendHeartbeat() {
  const Progress::Reading reading = progress_.Read();
  const bool moved = std::exchange(stamp_, reading.stamp) != reading.stamp;
  Send({.kind = ControlMessage::Kind::kHeartbeat,
        .fields = {moved ? "1" : "", reading.place.awaits_others ? "1" : "", reading.place.activity}});
}

// Each log should give the cause once: srun and mpirun keep one for the job, torchrun and --local
// one for each node, and ranks that are started singly have their own.
void ControlPlane::Leave(const std::string& why, KnownTo known_to) const {
  const bool has_own_log = rank_info_.launcher == Launcher::kVariables;
  const bool shares_job_log =
      rank_info_.launcher == Launcher::kSlurm || rank_info_.launcher == Launcher::kMpi;
  const bool leads_log = has_own_log || rank_info_.local_rank <= 0;
  const int log = has_own_log ? rank_info_.rank : rank_info_.rank / ranks_per_node_;
  bool speaks = leads_log && log < kMostSpeakers;
  if (known_to == KnownTo::kRankZero) {
    speaks &= !shares_job_log;
  } else if (rank_info_.rank == 1) {
    speaks = true;
  } else if (known_to == KnownTo::kThisRank && !speaks && (leads_log || shares_job_log)) {
    // If others have the same trouble, they speak and the launcher ends this rank meanwhile.
    std::this_thread::sleep_for(kWaitForCause);
    speaks = true;
  }
  if (speaks && known_to == KnownTo::kAllOthers) NoteFault(kDied, 0);
  if (speaks) PrintErrors(why);
  ExitNow(kExitFailed);
}

}  // namespace mplan
