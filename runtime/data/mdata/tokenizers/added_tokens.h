#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace mplan {

// A token that is cut out of the text before the model sees it.
struct AddedToken {
  int32_t id = 0;
  bool strip_left = false;  // It swallows the white space before it.
  bool strip_right = false;
};

class AddedTokens {
 public:
  void Add(std::string_view text, AddedToken token);

  // Appends the id of each token in the text, taking the leftmost and then the longest. Calls
  // `encode` for the stretches between them, in order.
  void Split(std::string_view text, std::vector<int32_t>& ids,
             const std::function<void(std::string_view)>& encode) const;

 private:
  struct Node {
    std::map<char, size_t> children;
    bool ends_token = false;
    AddedToken token;
  };
  struct Match {
    size_t length = 0;
    AddedToken token;
  };

  Match LongestPrefix(std::string_view text) const;

  std::vector<Node> trie_ = std::vector<Node>(1);
  std::array<bool, 256> starts_token_{};
};

}  // namespace mplan
