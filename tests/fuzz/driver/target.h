// What each file in targets/ defines.
#pragma once

#include <functional>
#include <random>
#include <string>

namespace mplan::fuzz {

// Does what a program does with a user's input. A refusal is an Error or a filesystem_error, which the
// programs print with a cause and a place. Any other exception is a finding, like a crash.
void Consume(const std::string& input);

using Random = std::mt19937_64;
using ByteMutator = std::function<void(std::string&)>;

// A change that keeps enough of the input's form to get past the first checks.
void Mutate(std::string& input, Random& random, const ByteMutator& mutate_bytes);

template <typename List>
const auto& PickFrom(const List& list, Random& random) {
  return *std::next(std::begin(list), static_cast<std::ptrdiff_t>(random() % std::size(list)));
}

}  // namespace mplan::fuzz
