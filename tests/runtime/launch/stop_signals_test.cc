#include "runtime/launch/stop_signals.h"

#include <gtest/gtest.h>

namespace mplan {
namespace {

constexpr pid_t kTerminal = 0;
constexpr pid_t kLauncher = 77;

class Presses : public testing::Test {
 protected:
  bool IsSecond(pid_t sender, int milliseconds, int code = SI_USER) {
    siginfo_t info{};
    info.si_pid = sender;
    info.si_code = sender == kTerminal ? SI_KERNEL : code;
    return presses_.IsSecond(info, start_ + std::chrono::milliseconds(milliseconds));
  }

 private:
  CtrlCPresses presses_;
  CtrlCPresses::Clock::time_point start_ = CtrlCPresses::Clock::now();
};

TEST_F(Presses, ALaunchersEchoIsNoSecondOne) {
  EXPECT_FALSE(IsSecond(kTerminal, 0));
  EXPECT_FALSE(IsSecond(kLauncher, 300));
  EXPECT_TRUE(IsSecond(kTerminal, 400));
}

TEST_F(Presses, OneSenderMaySignalTheProcessAndItsGroup) {
  EXPECT_FALSE(IsSecond(kLauncher, 0));
  EXPECT_FALSE(IsSecond(kLauncher, 1));
  EXPECT_TRUE(IsSecond(kLauncher, 400));
}

TEST_F(Presses, ALateOneCountsFromAnySenderUnlessItIsRelayed) {
  EXPECT_FALSE(IsSecond(kTerminal, 0));
  EXPECT_FALSE(IsSecond(kLauncher, 60'000, SI_QUEUE));
  EXPECT_TRUE(IsSecond(kLauncher, 60'000));
}

}  // namespace
}  // namespace mplan
