#include "runtime/launch/team.h"

#include <algorithm>

#include "runtime/comm/communication_error.h"
#include "runtime/launch/coordinator.h"
#include "runtime/launch/rendezvous.h"

namespace mplan {
namespace {

constexpr auto kTick = std::chrono::milliseconds(100);
constexpr Seconds kTimeoutWithoutPlan(60);
// A broken connection usually means that its other end has failed, and rank 0 will say how.
constexpr Seconds kWaitForCause(2);
constexpr Seconds kLongestTeardown(20);

}  // namespace

Team::Team(Seat seat, Secret secret, const std::filesystem::path& plan_path, const StoredPlan* plan,
           const Progress& progress)
    : seat_(std::move(seat)),
      secret_(std::move(secret)),
      card_{.rank = seat_.rank,
            .world = seat_.world,
            .job = seat_.job,
            .node = seat_.node,
            .plan_path = plan_path,
            .plan_hash = plan != nullptr ? fmt::format("{:016x}", plan->hash) : ""},
      timeout_(plan != nullptr ? Seconds(plan->plan.placement().timeout_seconds()) : kTimeoutWithoutPlan),
      ranks_per_node_(seat_.local_rank >= 0 ? seat_.local_count : 1),
      progress_(progress),
      agreement_([this](const Note& note) { Send(note); }),
      store_([this](const Note& note) { Send(note); }) {
  if (seat_.rank == 0) {
    Socket listener = HostRendezvous(seat_);
    seat_.meeting = OwnMeetingPoint(seat_, listener);
    coordinator_ = std::thread(
        &Coordinator::Run, std::make_unique<Coordinator>(std::move(listener), secret_, card_, seat_.launcher,
                                                         plan != nullptr ? &plan->plan : nullptr, timeout_));
  }
  watchdog_ = std::thread(&Team::Watch, this);
}

Team::~Team() {
  {
    const std::scoped_lock lock(mutex_);
    destroyed_ = true;
  }
  changed_.notify_all();
  watchdog_.join();
  if (coordinator_.joinable()) coordinator_.join();
}

void Team::Agree(const Kit& kit) { SendAndWait(kit.AsNote()); }
void Team::Barrier() { SendAndWait({.kind = Note::Kind::kReady}); }
void Team::Finish(int status) {
  status_ = status;
  SendAndWait({.kind = Note::Kind::kDone});
}

// A rank on rank 0's node may have reached it by loopback, which is of no use to other nodes.
std::string Team::Address() const {
  const std::string own = lifeline_->socket().Address();
  return IsLoopback(own) && !public_address_.empty() ? public_address_ : own;
}

void Team::Send(const Note& note) {
  const std::scoped_lock lock(mutex_);
  lifeline_->Send(note);
}

void Team::SendAndWait(const Note& note) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return joined_; });
  finishing_ = note.kind == Note::Kind::kDone;
  lifeline_->Send(note);
  changed_.wait(lock, [this, passed = barriers_] { return barriers_ > passed; });
}

// While this waits, the watchdog ends the process with rank 0's verdict.
void Team::Fail(const std::exception& error) {
  if (dynamic_cast<const CommunicationError*>(&error) != nullptr) std::this_thread::sleep_for(kWaitForCause);
  std::unique_lock lock(mutex_);
  if (changed_.wait_for(lock, std::min(kLinger, timeout_ / 2), [this] { return joined_; })) {
    lifeline_->Send({.kind = Note::Kind::kFailed, .fields = {error.what()}});
    lock.unlock();
    std::this_thread::sleep_for(2 * kLinger);
  }
  // Nobody else may know, so it speaks whatever its rank.
  PrintErrors(fmt::format("rank {} on {}: {}", seat_.rank, seat_.node, error.what()));
  ExitNow(kExitFailed);
}

void Team::Watch() {
  try {
    Join();
    Listen();
  } catch (const std::exception& error) {
    Leave(error.what(), lifeline_ ? KnownTo::kAllOthers : KnownTo::kThisRank);
  }
  std::unique_lock lock(mutex_);
  lifeline_.reset();
  if (!changed_.wait_for(lock, kLongestTeardown, [this] { return destroyed_; })) ExitNow(status_);
}

void Team::Join() {
  lifeline_ = JoinRendezvous(seat_, secret_, timeout_);
  lifeline_->Send(card_.AsNote());
  const std::scoped_lock lock(mutex_);
  joined_ = true;
  changed_.notify_all();
}

void Team::Listen() {
  const Seconds interval = BeatInterval(timeout_);
  AwakeClock clock;
  Seconds heard_at{};
  Seconds beat_at = -interval;
  while (true) {
    lifeline_->socket().AwaitInput(kTick);
    const Seconds now = clock.Now();
    const std::optional<std::vector<Note>> notes = lifeline_->Receive();
    if (!notes)
      throw Error(
          "rank 0 died without a word: it was killed (as for lack of memory), it crashed, or its node was "
          "lost");
    for (const Note& note : *notes) {
      heard_at = now;
      if (!Handle(note)) return;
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
      Beat();
    }
  }
}

bool Team::Handle(const Note& note) {
  if (note.kind == Note::Kind::kRefused) Leave(note[0], KnownTo::kThisRank);
  if (note.kind == Note::Kind::kVerdict && seat_.rank != 0) Leave(note[0], KnownTo::kRankZero);
  agreement_.Hear(note);
  store_.Hear(note);
  if (note.kind != Note::Kind::kGo) return true;
  const std::scoped_lock lock(mutex_);
  if (barriers_++ == 0) public_address_ = note[0];
  changed_.notify_all();
  return !finishing_;
}

void Team::Beat() {
  const Progress::Reading reading = progress_.Read();
  const bool moved = std::exchange(stamp_, reading.stamp) != reading.stamp;
  Send({.kind = Note::Kind::kBeat,
        .fields = {moved ? "1" : "", reading.place.awaits_others ? "1" : "", reading.place.activity}});
}

// Each log should give the cause once: srun and mpirun keep one for the job, torchrun and --local
// one for each node, and ranks that are started singly have their own.
void Team::Leave(const std::string& why, KnownTo known_to) const {
  const bool has_own_log = seat_.launcher == Launcher::kVariables;
  const bool shares_job_log = seat_.launcher == Launcher::kSlurm || seat_.launcher == Launcher::kMpi;
  const bool leads_log = has_own_log || seat_.local_rank <= 0;
  const int log = has_own_log ? seat_.rank : seat_.rank / ranks_per_node_;
  bool speaks = leads_log && log < kMostSpeakers;
  if (known_to == KnownTo::kRankZero) {
    speaks &= !shares_job_log;
  } else if (seat_.rank == 1) {
    speaks = true;
  } else if (known_to == KnownTo::kThisRank && !speaks && (leads_log || shares_job_log)) {
    // If others have the same trouble, they speak and the launcher ends this rank meanwhile.
    std::this_thread::sleep_for(kWaitForCause);
    speaks = true;
  }
  if (speaks) PrintErrors(why);
  ExitNow(kExitFailed);
}

}  // namespace mplan
