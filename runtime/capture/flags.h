// The flags and variables of a capture. A flag wins over its variable.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace mplan {

struct CaptureFlag {
  std::string_view name;
  std::string_view variable;
  std::string_view value_name;  // Empty for a switch.
  std::string_view help;
  bool takes_several = false;
};

namespace dmi {

inline constexpr CaptureFlag kEnable = {"--dmi-enable", "DMI_ENABLE", "",
                                        "Switch capture on; =false switches it off"};
inline constexpr CaptureFlag kFolder = {"--capture-dir", "DMI_CAPTURE_DIR", "DIR",
                                        "Capture, to files in this folder"};
inline constexpr CaptureFlag kHooks = {"--dmi-hook-selection", "DMI_HOOK_SELECTION", "HOOK,...",
                                       "Choose among the plan's hooks; default: all of them"};
inline constexpr CaptureFlag kModel = {"--dmi-model-id", "DMI_MODEL_ID", "ID",
                                       "What tells this run's rows from others; default: the plan's name"};
inline constexpr CaptureFlag kHost = {"--dmi-db-host", "DMI_DB_HOST", "HOST",
                                      "The ClickHouse server; empty: none"};
inline constexpr CaptureFlag kPort = {"--dmi-db-port", "DMI_DB_PORT", "PORT",
                                      "Default: 8123, or 8443 with TLS"};
inline constexpr CaptureFlag kDatabase = {"--dmi-db-database", "DMI_DB_DATABASE", "NAME", "Default: default"};
inline constexpr CaptureFlag kTable = {"--dmi-clickhouse-table", "DMI_CLICKHOUSE_TABLE", "NAME",
                                       "Default: dmi_training_tensors"};
inline constexpr CaptureFlag kUser = {"--dmi-db-user", "DMI_DB_USER", "NAME",
                                      "The password comes from DMI_DB_PASSWORD or DMI_DB_PASSWORD_FILE"};
inline constexpr CaptureFlag kTls = {"--dmi-db-secure", "DMI_DB_SECURE", "", "Connect with TLS"};
inline constexpr CaptureFlag kAuthority = {"--dmi-db-ca-file", "DMI_DB_CA_FILE", "FILE",
                                           "The authority that signed the server's certificate"};
inline constexpr CaptureFlag kSpool = {"--dmi-spool-dir", "DMI_SPOOL_DIR", "DIR",
                                       "Where rows wait for the server; default: capture-spool"};
inline constexpr CaptureFlag kLayerStride = {"--dmi-layer-stride", "DMI_LAYER_STRIDE", "N",
                                             "Check that the plan captures every Nth layer"};
inline constexpr CaptureFlag kLayers = {"--dmi-layer-indices", "DMI_LAYER_INDICES", "LAYER",
                                        "Check that the plan captures these layers", /*takes_several=*/true};
inline constexpr CaptureFlag kTopLogits = {"--dmi-vocab-logits-top-k", "DMI_VOCAB_LOGITS_TOP_K", "K",
                                           "Check that the plan captures this many logits of a token"};

}  // namespace dmi

std::span<const CaptureFlag> CaptureFlags();

// The names of the DMI_* variables that are set, and that nothing here reads.
std::vector<std::string> UnknownCaptureVariables();

// Those that were given, by name. A switch's value is "true" or "false"; several values have commas between.
using GivenCaptureFlags = std::map<std::string, std::string, std::less<>>;

// What the user asked for. It throws Error for a bad value.
class CaptureRequest {
 public:
  struct Given {
    std::string value;
    std::string_view source;  // The flag or the variable.
    bool is_flag = false;
  };

  explicit CaptureRequest(GivenCaptureFlags flags) : flags_(std::move(flags)) {}

  // An empty value takes a sink away, and otherwise says nothing.
  std::optional<Given> Find(const CaptureFlag& flag) const;
  // The names under which the user gave any of these.
  std::vector<std::string_view> Sources(std::span<const CaptureFlag> flags) const;

  void Text(const CaptureFlag& flag, const std::string& planned, std::string& field) const;
  bool Switch(const CaptureFlag& flag, bool planned) const;
  int Port(int planned) const;
  // Naming a folder switches it on too, but never against a flag, or as a variable against a variable.
  bool Enables(bool planned) const;

 private:
  GivenCaptureFlags flags_;
};

}  // namespace mplan
