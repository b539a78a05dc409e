#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/data/mapped_file.h"

namespace mplan {

// The arrays behind one part of a sample order, in this process's memory or mapped from a file.
class Table {
 public:
  // Nothing if the file is missing or not whole.
  static std::optional<Table> Map(const std::filesystem::path& path);
  // The file appears only when it is whole.
  void Save(const std::filesystem::path& path) const;

  template <typename T>
  void Add(std::vector<T> values) {
    const auto owner = std::make_shared<const std::vector<T>>(std::move(values));
    arrays_.emplace_back(reinterpret_cast<const char*>(owner->data()), owner->size() * sizeof(T));
    owners_.push_back(owner);
  }

  template <typename T>
  std::span<const T> Array(size_t array) const {
    if (array >= arrays_.size()) RefuseDamage();
    return {reinterpret_cast<const T*>(arrays_[array].data()), arrays_[array].size() / sizeof(T)};
  }

  // A file is too large to be checked whole, so each place that comes from it is.
  template <typename T>
  T At(std::span<const T> array, int64_t place) const {
    if (place < 0 || place >= std::ssize(array)) RefuseDamage();
    return array[place];
  }
  [[noreturn]] void RefuseDamage() const;
  void RequireReadable() const;

 private:
  std::vector<std::string_view> arrays_;
  std::vector<std::shared_ptr<const void>> owners_;
  std::shared_ptr<const MappedFile> file_;
};

// How to make a table.
struct Recipe {
  std::string key;    // All that the table depends on.
  int64_t bytes = 0;  // Roughly.
  std::function<Table()> build;
};

}  // namespace mplan
