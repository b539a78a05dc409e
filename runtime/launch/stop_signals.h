// The signals that ask a run to save and stop. Their handler only takes note, but for a second Ctrl-C, which
// ends the process.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <initializer_list>
#include <optional>
#include <string>

namespace mplan {

// SIGINT and SIGHUP stay ignored if they are, as in a script's background job and under nohup.
void CatchStopSignals(std::initializer_list<int> signals);

// "SIGTERM", once this process has caught that.
std::optional<std::string> CaughtStopSignal();

// Makes this process the one that tells the user what a caught Ctrl-C does.
void AnswerCtrlC();

// Passes on a signal that the process may have got itself. It never counts as a Ctrl-C of its own.
void Relay(pid_t process, int signal);

// Tells a second Ctrl-C from an echo of the first: a terminal signals a whole process group, and a launcher
// in that group passes the signal on as well. A signal's handler may use it, on any thread.
class CtrlCPresses {
 public:
  using Clock = std::chrono::steady_clock;

  // Takes a SIGINT.
  bool IsSecond(const siginfo_t& info, Clock::time_point now = Clock::now());

 private:
  std::atomic<Clock::time_point> first_at_{};
  std::atomic<pid_t> first_sender_ = -1;
};

}  // namespace mplan
