#pragma once

#include <string>
#include <string_view>

#include "runtime/launch/launchers.h"

namespace mplan {

// What the ranks of a job know and strangers do not. It has no way to be printed or sent.
class Secret {
 public:
  // For ranks that this process forks.
  static Secret Draw();
  // MRUN_SECRET, or else the user's own file, which the first run makes. Throws, with the fix.
  static Secret Find(const Environment& environment);

  std::string Sign(std::string_view text) const;
  // Takes the same time wherever a wrong signature differs.
  bool HasSigned(std::string_view text, std::string_view signature) const;

  // "MRUN_SECRET", or the file's path.
  const std::string& source() const { return source_; }

 private:
  Secret(std::string key, std::string source);

  std::string key_;
  std::string source_;
};

// 256 bits that nobody can predict, in hexadecimal.
std::string DrawNonce();

// HMAC-SHA256, in hexadecimal.
std::string Hmac(std::string_view key, std::string_view text);

}  // namespace mplan
