#include "tests/fuzz/driver/files.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace mplan::fuzz {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMark = "\n=== ";

// Byte mutations seldom reach these.
constexpr std::array kEdgeValues = {"0",
                                    "1",
                                    "-1",
                                    "2",
                                    "3",
                                    "255",
                                    "65536",
                                    "2147483647",
                                    "2147483648",
                                    "-2147483649",
                                    "4294967295",
                                    "4294967296",
                                    "9007199254740993",
                                    "9223372036854775807",
                                    "-9223372036854775808",
                                    "18446744073709551615",
                                    "0.5",
                                    "1e-320",
                                    "1e38",
                                    "1e308",
                                    "-1e308",
                                    "nan",
                                    "inf",
                                    "true",
                                    "null",
                                    "\"\"",
                                    "[]",
                                    "{}"};

class ScratchFolder {
 public:
  ScratchFolder() {
    std::string name = fs::temp_directory_path() / "mplan-fuzz-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

bool IsInWord(unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.'; }

bool StaysInFolder(std::string_view name) {
  return !name.empty() && name.size() < 200 && name.front() != '/' && name.find("..") == std::string::npos &&
         std::ranges::all_of(name, [](char c) { return IsInWord(c) || c == '/'; });
}

// The first from a random place on that starts as `starts` asks.
template <typename Test>
std::string_view FindWord(std::string_view text, Random& random, const Test& starts) {
  const auto* begin = std::find_if(text.begin() + random() % (text.size() + 1), text.end(), starts);
  const auto* end = std::find_if_not(begin, text.end(), IsInWord);
  while (begin != text.begin() && IsInWord(*(begin - 1))) --begin;
  return {begin, end};
}

void MutateText(std::string& text, Random& random, const ByteMutator& mutate_bytes) {
  const auto replace = [&text](std::string_view word, const std::string& other) {
    text.replace(word.data() - text.data(), word.size(), other);
  };
  const auto is_digit = [](unsigned char c) { return std::isdigit(c) != 0; };
  switch (random() % 6) {
    case 0: return replace(FindWord(text, random, is_digit), PickFrom(kEdgeValues, random));
    case 1: return replace(FindWord(text, random, IsInWord), PickFrom(kEdgeValues, random));
    case 2: {
      const std::string other(FindWord(text, random, IsInWord));
      return replace(FindWord(text, random, IsInWord), other);
    }
    default: return mutate_bytes(text);
  }
}

}  // namespace

Files Unpack(const std::string& input) {
  Files files;
  for (size_t mark = input.find(kMark); mark != std::string::npos;) {
    const size_t name = mark + kMark.size();
    const size_t line_end = input.find('\n', name);
    if (line_end == std::string::npos) break;
    mark = input.find(kMark, line_end + 1);
    files[input.substr(name, line_end - name)] = input.substr(line_end + 1, mark - line_end - 1);
  }
  return files;
}

void Lay(const Files& files) {
  static const ScratchFolder folder;
  current_path(folder.path());
  for (const fs::directory_entry& entry : fs::directory_iterator(folder.path())) remove_all(entry.path());
  for (const auto& [name, bytes] : files) {
    if (!StaysInFolder(name)) continue;
    std::error_code ignored;  // A file may have the folder's name.
    create_directories((folder.path() / name).parent_path(), ignored);
    std::ofstream(folder.path() / name, std::ios::binary) << bytes;
  }
}

std::vector<std::string> Lines(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  // These stand for arguments and variables, which end at a zero byte.
  for (std::string line; std::getline(stream, line);) lines.push_back(line.substr(0, line.find('\0')));
  return lines;
}

void MutateFiles(std::string& input, Random& random, const ByteMutator& mutate_bytes) {
  const Files files = Unpack(input);
  if (files.empty() || random() % 50 == 0) return mutate_bytes(input);
  const std::string& chosen = PickFrom(files, random).first;
  input.clear();
  for (auto [name, bytes] : files) {
    if (name == chosen) MutateText(bytes, random, mutate_bytes);
    input.append(kMark).append(name).append("\n").append(bytes);
  }
}

}  // namespace mplan::fuzz
