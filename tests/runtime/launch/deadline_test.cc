#include "runtime/train/deadline.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

namespace mplan {
namespace {

constexpr double kEnd = 1800;

Deadline HalfAnHour() {
  pb::Plan plan;
  plan.mutable_checkpointing()->set_dir("saves");
  plan.mutable_checkpointing()->set_margin_seconds(60);
  setenv("MRUN_END_TIME", "1800", 1);
  const Deadline deadline(plan);
  unsetenv("MRUN_END_TIME");
  return deadline;
}

struct Times {
  double first_save_ends = 0;
  double stops = 0;
  double last_save_ends = 0;
};

// Follows the trainer on a clock of its own, from a start that takes a minute.
Times Simulate(double step_seconds, double save_seconds) {
  Deadline deadline = HalfAnHour();
  double now = 60;
  const double first_save = now + deadline.SecondsToFirstSave(now);
  Times times;
  do {
    now += step_seconds;
    deadline.NoteStep(step_seconds);
    if (times.first_save_ends > 0) {
      now < times.first_save_ends ? deadline.NoteWriting(now) : deadline.NoteSave(save_seconds);
    } else if (now >= first_save) {
      deadline.NoteSaveBegun(now);
      times.first_save_ends = now + save_seconds;
    }
  } while (!deadline.IsNear(now));
  times.stops = now;
  times.last_save_ends = std::max(now, times.first_save_ends) + save_seconds;
  return times;
}

// The preset of Llama 2 70B has steps of 110 s, and saves 828 GB: here at 5 GB/s.
TEST(Deadline, ALargeModelTrainsForMostOfAShortJob) {
  const Times times = Simulate(/*step_seconds=*/110, /*save_seconds=*/828.0 / 5);
  EXPECT_EQ(times.stops, 1160);
  EXPECT_LT(times.last_save_ends, kEnd - 60);
}

TEST(Deadline, OnASlowDiskBothSavesStillEndInTime) {
  const Times times = Simulate(/*step_seconds=*/110, /*save_seconds=*/600);
  EXPECT_EQ(times.stops, 720);
  EXPECT_EQ(times.last_save_ends, 1480);
}

TEST(Deadline, ASaveThatTakesMostOfTheJobBeginsInTime) {
  EXPECT_EQ(Simulate(/*step_seconds=*/110, /*save_seconds=*/1400).first_save_ends, 1680);
}

TEST(Deadline, AResumedRunKnowsItsSave) {
  Deadline deadline = HalfAnHour();
  EXPECT_DOUBLE_EQ(deadline.SecondsToFirstSave(40), 170);
  EXPECT_EQ(deadline.SecondsToFirstSave(kEnd), 0);
  deadline.NoteSave(100);
  EXPECT_EQ(deadline.SecondsToFirstSave(40), 0);
  EXPECT_FALSE(deadline.IsNear(1539));
  EXPECT_TRUE(deadline.IsNear(1540));
}

}  // namespace
}  // namespace mplan
