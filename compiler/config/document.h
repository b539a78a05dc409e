// One TOML file or one `--set`, parsed, with the place of every key and value.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/config/diagnostics.h"

namespace mplan {

struct Position {
  int line = 1;
  int column = 1;  // In characters.

  auto operator<=>(const Position&) const = default;
};

struct Node {
  // A faulty node stands for a value whose syntax error has been reported.
  enum class Kind : uint8_t { kBool, kInteger, kFloat, kString, kList, kTable, kFaulty };

  Kind kind = Kind::kTable;
  std::string text;            // A scalar's value.
  std::vector<Node> children;  // In the order in which they were written.
  std::string key;             // In its table.
  Position key_position;
  Position position;
};

struct Document {
  std::string name;
  std::vector<std::string> lines;  // To quote, so without those that may hold a secret.
  bool numbered = true;            // The command line has no line numbers.
  Node root;

  Location At(Position position) const;
};

// Reports syntax errors, and returns nothing if one of them hides what follows it.
std::optional<Document> ParseDocument(const std::string& name, std::string_view text,
                                      Diagnostics& diagnostics);

// Nothing unless the text is one TOML value. All of it is placed at `position`.
std::optional<Node> ParseValue(std::string_view text, Position position);

}  // namespace mplan
