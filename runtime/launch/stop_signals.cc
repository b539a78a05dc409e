#include "runtime/launch/stop_signals.h"

#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <tuple>

namespace mplan {
namespace {

// `timeout` signals its child and then its own group.
constexpr std::chrono::milliseconds kEchoOfSameSender(100);
// A launcher may have to wait for a busy machine first.
constexpr std::chrono::milliseconds kEchoOfOtherSender(2000);

std::atomic<int> caught = 0;
std::atomic<bool> owes_answer = false;
CtrlCPresses presses;

void Handle(int signal, siginfo_t* info, void* /*context*/) {
  int none = 0;
  caught.compare_exchange_strong(none, signal);
  if (signal != SIGINT) return;
  const int saved_errno = errno;
  if (presses.IsSecond(*info)) {
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
  } else if (owes_answer.exchange(false)) {
    constexpr std::string_view kAnswer =
        "\nmrun: the run will save and stop; another Ctrl-C ends it at once\n";
    std::ignore = write(STDERR_FILENO, kAnswer.data(), kAnswer.size());
  }
  errno = saved_errno;
}

bool IsIgnored(int signal) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  return action.sa_handler == SIG_IGN;
}

}  // namespace

void CatchStopSignals(std::initializer_list<int> signals) {
  struct sigaction action{};
  action.sa_sigaction = Handle;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  for (const int signal : signals) {
    if ((signal != SIGINT && signal != SIGHUP) || !IsIgnored(signal)) sigaction(signal, &action, nullptr);
  }
}

std::optional<std::string> CaughtStopSignal() {
  switch (caught) {
    case SIGHUP: return "SIGHUP";
    case SIGINT: return "SIGINT";
    case SIGTERM: return "SIGTERM";
    case SIGUSR1: return "SIGUSR1";
    case SIGUSR2: return "SIGUSR2";
    default: return std::nullopt;
  }
}

void AnswerCtrlC() { owes_answer = true; }

// The way of sending is the mark.
void Relay(pid_t process, int signal) { sigqueue(process, signal, {}); }

bool CtrlCPresses::IsSecond(const siginfo_t& info, Clock::time_point now) {
  if (info.si_code == SI_QUEUE) return false;
  Clock::time_point first{};
  if (first_at_.compare_exchange_strong(first, now)) {
    first_sender_ = info.si_pid;
    return false;
  }
  return now - first > (info.si_pid == first_sender_ ? kEchoOfSameSender : kEchoOfOtherSender);
}

}  // namespace mplan
