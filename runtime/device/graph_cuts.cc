#include "runtime/device/graph_cuts.h"

#include <algorithm>
#include <map>

namespace mplan {
namespace {

// Of each stream, the latest kernel that must have ended.
using Ended = std::map<int, int>;

// When each kernel ends, itself included.
std::vector<Ended> EndedWith(const std::vector<StreamedKernel>& kernels) {
  std::vector<Ended> all;
  std::map<int, Ended> of_stream;
  for (const StreamedKernel& kernel : kernels) {
    Ended& ended = of_stream[kernel.stream];
    for (const int awaited : kernel.after) {
      for (const auto& [stream, index] : all.at(awaited)) ended[stream] = std::max(ended[stream], index);
    }
    ended[kernel.stream] = static_cast<int>(all.size());
    all.push_back(ended);
  }
  return all;
}

}  // namespace

std::vector<std::vector<StreamedKernel>> CutIntoGraphs(std::vector<StreamedKernel> kernels) {
  const std::vector<Ended> ended = EndedWith(kernels);
  Ended latest;  // In the current piece.
  const auto awaits_piece = [&latest](const Ended& awaited) {
    return std::ranges::all_of(latest, [&awaited](const auto& last) {
      return awaited.contains(last.first) && awaited.at(last.first) >= last.second;
    });
  };
  std::vector<std::vector<StreamedKernel>> pieces(1);
  for (int index = 0, first = 0, beside = 0; index < std::ssize(kernels); ++index) {
    if (beside >= kSideKernelsOfAGraph && std::all_of(ended.begin() + index, ended.end(), awaits_piece)) {
      pieces.emplace_back();
      latest.clear();
      first = index;
      beside = 0;
    }
    StreamedKernel& kernel = pieces.back().emplace_back(std::move(kernels[index]));
    std::erase_if(kernel.after, [first](int awaited) { return awaited < first; });
    for (int& awaited : kernel.after) awaited -= first;
    latest[kernel.stream] = index;
    beside += kernel.stream != 0 ? 1 : 0;
  }
  return pieces;
}

}  // namespace mplan
