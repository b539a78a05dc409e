#include "compiler/import/secrets.h"

#include <algorithm>
#include <vector>

#include "compiler/config/text.h"
#include "compiler/import/flag_table.h"
#include "compiler/import/shell/syntax.h"
#include "compiler/import/unknowns.h"

namespace mplan::importer {
namespace {

// As in MYPASS, DB_PW and MYSQL_PWD.
bool EndsInPassword(const std::string& folded, std::string_view value) {
  if (folded.ends_with("pwd")) {
    const bool is_folder = value.starts_with('/') || value.starts_with('.') || MarkerSize(value) > 0;
    return !is_folder && !IsAmong(folded, "pwd oldpwd");
  }
  static const std::vector<std::string> others = Words(
      "bypass compass surpass firstpass secondpass lastpass onepass twopass singlepass multipass perpass "
      "forwardpass backwardpass fwdpass bwdpass trainpass evalpass datapass");
  const auto ends_in = [&folded](const std::string& ending) { return folded.ends_with(ending); };
  return folded.ends_with("pw") || (folded.ends_with("pass") && std::ranges::none_of(others, ends_in));
}

std::string Masked(std::string_view flag, const std::string& value) {
  if (flag == "dmi-db-password" && !value.empty() && !IsOneUnknown(value)) return "***";
  const size_t at = value.rfind('@');
  if (flag != "dmi-db-host" || at == std::string::npos) return value;
  const size_t scheme = value.find("://");
  const size_t colon = value.find(':', scheme < at && scheme == value.find(':') ? scheme + 1 : 0);
  return colon < at ? value.substr(0, colon) + ":***" + value.substr(at) : value;
}

}  // namespace

bool IsSecret(const std::string& name, std::string_view value, bool is_exported) {
  const bool is_number = std::ranges::all_of(value, IsDigit);
  if ((is_number && value.size() <= 3) || IsAmong(value, "true false")) return false;
  const std::string folded = Folded(name);
  for (const char* mark : {"secret", "passw", "passphrase", "passcode", "pswd", "credential", "apikey",
                           "accesskey", "privatekey", "authkey"}) {
    if (folded.find(mark) != std::string::npos) return true;
  }
  if (EndsInPassword(folded, value)) return true;
  // EOD_TOKEN=50256 is none.
  if (is_number && value.size() <= 6) return false;
  if (folded.ends_with("token")) return true;
  return is_exported && std::ranges::any_of(Split(name, "_"), [](std::string_view part) {
           return IsAmong(Folded(part), "key token pass pw auth pat creds");
         });
}

std::vector<std::string> WithoutPasswords(std::vector<std::string> words) {
  std::string flag;
  for (std::string& word : words) {
    if (!word.starts_with("--")) {
      word = Masked(flag, word);
      continue;
    }
    const size_t end = word.find_first_of(kFlagEnds);
    flag = FlagName(word.substr(0, end));
    if (end != std::string::npos) word = word.substr(0, end + 1) + Masked(flag, word.substr(end + 1));
  }
  return words;
}

}  // namespace mplan::importer
