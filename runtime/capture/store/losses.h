#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

namespace mplan::dmi {

using Warn = std::function<void(const std::string&)>;

// Counts one rank's lost rows, warns of them, and notes their number in its folder, where it outlasts a kill.
class Losses {
 public:
  Losses(const std::filesystem::path& rank_folder, Warn warn);

  void Add(int64_t rows, std::string_view reason);
  int64_t rows() const;
  // Why the first rows were lost. Empty while none is.
  std::string cause() const;

 private:
  std::filesystem::path note_;
  Warn warn_;
  mutable std::mutex mutex_;
  int64_t rows_ = 0;
  std::string cause_;
  std::optional<std::chrono::steady_clock::time_point> last_warning_;
};

}  // namespace mplan::dmi
