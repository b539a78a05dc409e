#include "runtime/data/mdata/part.h"

#include <zlib.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "support/error.h"

namespace mplan {
namespace {

int64_t ArrayVariable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) {
    throw Error(
        "{} is not set, so this is no task of a Slurm array; use `sbatch --array`, or give `--part` and "
        "`--parts`",
        name);
  }
  const std::string_view text = value;
  int number = 0;
  const auto [end, failure] = std::from_chars(text.begin(), text.end(), number);
  if (failure != std::errc() || end != text.end() || number < 0)
    throw Error("{} is `{}`, which is no count", name, text);
  return number;
}

int CountOfArray() {
  const int64_t count = ArrayVariable("SLURM_ARRAY_TASK_COUNT");
  const int64_t first = ArrayVariable("SLURM_ARRAY_TASK_MIN");
  const int64_t last = ArrayVariable("SLURM_ARRAY_TASK_MAX");
  if (first > 1 || last - first + 1 != count || count == 0) {
    throw Error(
        "the array's tasks ({} from {} to {}) do not count up from 0 or 1; to make only some parts, say how "
        "many there "
        "are in all with `--parts`",
        count, first, last);
  }
  if (count > kMostParts) throw Error("the array has {} tasks, and the limit is {}", count, kMostParts);
  return static_cast<int>(count);
}

}  // namespace

std::optional<Part> ChoosePart(const PartFlags& flags) {
  if (!flags.array && !flags.count) return std::nullopt;
  const int count = flags.count ? *flags.count : CountOfArray();
  if (flags.index) {
    if (*flags.index >= count)
      throw Error("`--part` is {}, but {} parts have the numbers 0 to {}", *flags.index, count, count - 1);
    return Part{.index = *flags.index, .count = count};
  }
  const int64_t task = ArrayVariable("SLURM_ARRAY_TASK_ID");
  if (task > count) throw Error("this is task {} of its array, but there are only {} parts", task, count);
  // The last task of an array from 1 makes part 0, so a task's part does not depend on which others run.
  return Part{.index = static_cast<int>(task % count), .count = count};
}

std::string PartPrefix(const std::string& prefix, Part part) {
  return fmt::format("{}.part-{:05}-of-{:05}", prefix, part.index, part.count);
}

std::vector<Input> InputsOf(Part part, const std::vector<Input>& inputs) {
  int64_t total = 0;
  for (const Input& input : inputs) {
    if (!input.size)
      throw Error("{} cannot be split into parts; name files or folders",
                  input.path == "-" ? "standard input" : input.path);
    total += *input.size;
  }
  int64_t begin = Interpolate(total, part.index, part.count);
  int64_t end = Interpolate(total, part.index + 1, part.count);
  std::vector<Input> own;
  for (Input input : inputs) {
    const int64_t size = *input.size;
    // An empty file holds no document, but one task must see whether it should.
    if (size == 0 ? part.index == 0 : std::max<int64_t>(begin, 0) < std::min(end, size)) {
      if (size > 0)
        input.range = {.begin = std::max<int64_t>(begin, 0), .end = end < size ? end : kWholeFile.end};
      own.push_back(input);
    }
    begin -= size;
    end -= size;
  }
  return own;
}

void ContentChecksum::Append(std::span<const int32_t> ids) {
  // A null pointer would start it anew.
  if (!ids.empty()) value_ = crc32_z(value_, reinterpret_cast<const Bytef*>(ids.data()), ids.size_bytes());
}

void ContentChecksum::EndSequence(bool ends_document) {
  const int32_t mark = ends_document ? -2 : -1;
  Append({&mark, 1});
}

}  // namespace mplan
