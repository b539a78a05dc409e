#include "runtime/cli/newer_libstdcxx.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

namespace mplan {
namespace {

namespace fs = std::filesystem;

constexpr const char* kName = "libstdc++.so.6";

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

fs::path LoadedCopy() {
  void* const library = dlopen(kName, RTLD_LAZY | RTLD_NOLOAD);
  const link_map* entry = nullptr;
  return library != nullptr && dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&entry)) == 0
             ? entry->l_name
             : "";
}

// The one that the machine's own programs get.
fs::path MachinesCopy() {
  utsname system{};
  uname(&system);
  std::istringstream folders(Variable("LD_LIBRARY_PATH") + ":/usr/lib/" + system.machine +
                             "-linux-gnu:/usr/lib64:/usr/lib");
  std::error_code absent;
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (folder.starts_with('/') && fs::is_regular_file(fs::path(folder) / kName, absent))
      return fs::path(folder) / kName;
  }
  return {};
}

// Each release adds a symbol version, GLIBCXX_3.4.N, and keeps the earlier ones.
int64_t Release(const fs::path& library) {
  constexpr std::string_view kVersion = "GLIBCXX_3.4.";
  std::ostringstream whole;
  whole << std::ifstream(library, std::ios::binary).rdbuf();
  const std::string bytes = std::move(whole).str();
  int64_t latest = 0;
  for (size_t at = bytes.find(kVersion); at != std::string::npos; at = bytes.find(kVersion, at + 1))
    latest = std::max<int64_t>(latest, std::strtol(bytes.c_str() + at + kVersion.size(), nullptr, 10));
  return latest;
}

}  // namespace

void PreferNewerLibstdcxx(char** argv) {
  std::string preloaded = Variable("LD_PRELOAD");
  // The user has chosen one, or this is the second start.
  if (preloaded.find("libstdc++") != std::string::npos) return;
  const fs::path loaded = LoadedCopy();
  const fs::path machines = MachinesCopy();
  std::error_code failure;
  // LD_PRELOAD takes a space for the end of a path.
  if (loaded.empty() || machines.empty() || machines.native().find(' ') != std::string::npos ||
      fs::equivalent(loaded, machines, failure) || Release(machines) <= Release(loaded))
    return;
  preloaded += (preloaded.empty() ? "" : ":") + machines.native();
  // It may need the libgcc of its own release.
  if (const fs::path libgcc = machines.parent_path() / "libgcc_s.so.1"; fs::exists(libgcc, failure))
    preloaded += ":" + libgcc.native();
  setenv("LD_PRELOAD", preloaded.c_str(), /*replace=*/1);
  execv(fs::read_symlink("/proc/self/exe", failure).c_str(), argv);
}

}  // namespace mplan
