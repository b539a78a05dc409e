#include "runtime/launch/local.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>

#include "runtime/launch/faults.h"
#include "runtime/launch/stop_signals.h"
#include "support/error.h"

namespace mplan {
namespace {

using Clock = std::chrono::steady_clock;

// After one rank has failed, the others have this long to say why and leave by themselves.
constexpr auto kGrace = std::chrono::seconds(3);

sigset_t WatchedSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&signals, signal);  // As under nohup.
  }
  return signals;
}

class Children {
 public:
  Children() {
    std::signal(SIGCHLD, SIG_DFL);
    watched_ = WatchedSignals();
    sigprocmask(SIG_BLOCK, &watched_, &original_mask_);
  }

  void Start(int rank, const std::function<int(int)>& run_rank) {
    std::fflush(nullptr);
    const pid_t parent = getpid();
    const pid_t child = fork();
    if (child < 0) throw Error("cannot start a process for rank {}: {}", rank, std::strerror(errno));
    if (child > 0) {
      ranks_[child] = rank;
      return;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) std::_Exit(kExitFailed);
    sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
    std::exit(run_rank(rank));
  }

  LocalEnding Wait() {
    constexpr timespec kTick = {.tv_sec = 0, .tv_nsec = 100'000'000};
    while (!ranks_.empty()) {
      siginfo_t info{};
      const int signal = sigtimedwait(&watched_, &info, &kTick);
      if (signal == SIGINT && presses_.IsSecond(info)) {
        ended_by_ = SIGINT;
        KillAll();
      } else if (signal > 0 && signal != SIGCHLD) {
        Forward(signal);
      }
      Reap();
      if (!killed_ && deadline_ && Clock::now() > *deadline_) KillAll();
    }
    sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
    // A shell that runs this in a loop stops only if it sees the signal.
    if (ended_by_ != 0) std::raise(ended_by_);
    return {.status = status_, .was_told_to_stop = forwarded_ != 0};
  }

 private:
  void SignalAll(int signal) const {
    for (const auto& [child, rank] : ranks_) kill(child, signal);
  }

  // All get it at once, so that none reports the end of another as a failure.
  void Forward(int signal) {
    forwarded_ = signal;
    SignalAll(SIGSTOP);
    for (const auto& [child, rank] : ranks_) Relay(child, signal);
    SignalAll(SIGCONT);
  }

  void KillAll() {
    killed_ = true;
    SignalAll(SIGSTOP);
    SignalAll(SIGKILL);
  }

  void Reap() {
    int status = 0;
    for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto entry = ranks_.extract(child);
      if (!entry || status == 0) continue;
      if (WIFSIGNALED(status)) NoteSignal(entry.mapped(), WTERMSIG(status));
      if (status_ == 0) status_ = WIFEXITED(status) ? WEXITSTATUS(status) : kExitFailed;
      if (!deadline_) deadline_ = Clock::now() + kGrace;
    }
  }

  void NoteSignal(int rank, int signal) {
    if (signal == forwarded_) {
      ended_by_ = signal;
    } else if (!killed_) {
      NoteFault(kDied, rank);
      fmt::print(stderr, "mrun: error: rank {} was ended by signal {} ({}){}\n", rank, signal,
                 strsignal(signal),
                 signal == SIGKILL ? ", which is also how Linux answers a lack of memory" : "");
    }
  }

  sigset_t watched_{};
  sigset_t original_mask_{};
  std::map<pid_t, int> ranks_;
  std::optional<Clock::time_point> deadline_;
  CtrlCPresses presses_;
  bool killed_ = false;
  int forwarded_ = 0;
  int ended_by_ = 0;
  int status_ = 0;
};

}  // namespace

LocalEnding RunLocalRanks(int first_rank, int count, const std::function<int(int rank)>& run_rank) {
  Children children;
  for (int rank = first_rank; rank < first_rank + count; ++rank) children.Start(rank, run_rank);
  return children.Wait();
}

}  // namespace mplan
