#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "runtime/comm/nccl.h"

namespace mplan {

// NCCL names its network only in its log. So the log comes through a pipe, and what the user's NCCL_DEBUG
// asks for goes on to where NCCL would have written it.
class NcclLog {
 public:
  // Sets NCCL's variables, and then starts a thread.
  NcclLog();
  ~NcclLog();

  // Of the latest communicator.
  NetworkChoice Network();

 private:
  enum class Wanted : uint8_t { kNothing, kVersion, kWarnings, kAll };

  void Drain();
  void Hear(std::string_view line);
  void PassOn(std::string_view line);

  Wanted wanted_ = Wanted::kNothing;
  std::string path_;  // Empty for the standard output.
  std::FILE* file_ = nullptr;
  std::array<int, 2> pipe_{};

  std::mutex mutex_;
  std::string unfinished_;
  NetworkChoice network_;
  std::atomic<bool> stops_ = false;
  std::thread reader_;
};

}  // namespace mplan
