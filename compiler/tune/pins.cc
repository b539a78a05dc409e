#include "compiler/tune/pins.h"

#include <algorithm>
#include <array>
#include <string_view>

namespace mplan {
namespace {

constexpr std::string_view kRecompute = "train.recompute";

struct Pinnable {
  std::string_view key;
  bool (*agree)(const Layout&, const Layout&);
  void (*copy)(const Layout& from, Layout& to);
};

template <auto... Fields>
constexpr Pinnable Pin(std::string_view key) {
  return {.key = key,
          .agree = [](const Layout& a, const Layout& b) { return ((a.*Fields == b.*Fields) && ...); },
          .copy = [](const Layout& from, Layout& to) { ((to.*Fields = from.*Fields), ...); }};
}

// Those that choose among the layouts. A pinned recomputation is given to each.
constexpr std::array kPinnable = {
    Pin<&Layout::tensor>("parallel.tensor"),
    Pin<&Layout::tensor_overlap>("parallel.tensor_overlap"),
    Pin<&Layout::context, &Layout::context_inner>("parallel.context"),
    Pin<&Layout::pipeline>("parallel.pipeline"),
    Pin<&Layout::virtual_stages>("parallel.virtual_stages"),
    Pin<&Layout::schedule>("parallel.schedule"),
    Pin<&Layout::expert>("parallel.expert"),
    Pin<&Layout::expert_tensor>("parallel.expert_tensor"),
    Pin<&Layout::fsdp>("parallel.fsdp"),
    Pin<&Layout::micro_batch>("train.micro_batch"),
};

}  // namespace

std::vector<std::string> PinnableKeys() {
  std::vector<std::string> keys(kPinnable.size());
  std::ranges::transform(kPinnable, keys.begin(), &Pinnable::key);
  keys.emplace_back(kRecompute);
  return keys;
}

Layout PinnedLayout(const Pins& pins, const Spec& spec) {
  Layout layout;
  for (const Pinnable& pinnable : kPinnable) {
    if (std::ranges::count(pins, pinnable.key) > 0) pinnable.copy(LayoutOf(spec), layout);
  }
  return layout;
}

bool PinsRecomputation(const Pins& pins, const Spec& spec) {
  return std::ranges::count(pins, kRecompute) > 0 && spec.train.recompute != Recompute::kAuto;
}

LayoutFamily WithPins(LayoutFamily family, const Pins& pins, const Spec& spec) {
  const Layout own = LayoutOf(spec);
  if (PinsRecomputation(pins, spec)) {
    for (Layout& layout : family) layout.recompute = own.recompute;
  }
  for (const Pinnable& pinnable : kPinnable) {
    if (std::ranges::count(pins, pinnable.key) == 0) continue;
    std::erase_if(family, [&](const Layout& layout) { return !pinnable.agree(layout, own); });
  }
  return family;
}

}  // namespace mplan
