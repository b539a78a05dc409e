#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "runtime/capture/settings.h"
#include "runtime/launch/devices.h"
#include "runtime/train/trainer.h"

namespace mplan {

struct CheckedRank;

struct RunOptions {
  std::filesystem::path plan;
  DeviceRequest device;
  std::optional<std::filesystem::path> metrics;
  TrainOptions train;
  GivenCaptureFlags capture;
  std::optional<std::string> evaluate;  // The weights to score, instead of training. Empty: the run's newest.
  std::string phase;                    // The one to rehearse, profile or evaluate with.
  bool force = false;
  bool local = false;
  int restarts = 0;
  std::optional<int> node_rank;
  std::string master;  // HOST or HOST:PORT
  std::optional<int> rehearse;
  bool links = false;
  bool profile = false;
  std::filesystem::path trace = "trace.json";
  std::optional<std::filesystem::path> calibrate;  // The cluster profile to write, instead of training.
  std::function<void(const CheckedRank&)> check;   // A part of the self-test, instead of either.
};

}  // namespace mplan
