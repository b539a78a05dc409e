#include "runtime/launch/restarts.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <optional>
#include <string>

#include "runtime/launch/faults.h"
#include "runtime/launch/heartbeat_link.h"
#include "support/error.h"

namespace mplan {
namespace {

// The forked ranks inherit it, and nothing is left behind however this process ends.
std::string MakeFileInMemory(const char* variable) {
  const int descriptor = memfd_create(variable, MFD_CLOEXEC);
  if (descriptor < 0) throw Error("--restarts cannot make a file in memory: {}", std::strerror(errno));
  std::string path = fmt::format("/proc/self/fd/{}", descriptor);
  setenv(variable, path.c_str(), 1);
  return path;
}

struct Fault {
  std::string kind;
  std::string rank;
  int64_t saved = 0;
  int64_t reached = 0;

  bool Repeats(const Fault& last) const {
    return kind == last.kind && rank == last.rank && saved <= last.saved && reached <= last.reached;
  }
};

}  // namespace

int RunWithRestarts(int restarts, const std::function<LocalEnding()>& start) {
  const std::string fault_file = MakeFileInMemory(kFaultFileVariable);
  const std::string progress_file = MakeFileInMemory(kProgressFileVariable);
  std::optional<Fault> last;
  for (int restart = 1;; ++restart) {
    std::ofstream(fault_file, std::ios::trunc).close();
    const auto [status, was_told_to_stop] = start();
    if (status == 0 || status == kExitResumable || was_told_to_stop) return status;
    Fault fault;
    std::ifstream(fault_file) >> fault.kind >> fault.rank;
    std::ifstream(progress_file) >> fault.saved >> fault.reached;
    if (fault.kind == kLastingError) return status;
    if (last && fault.Repeats(*last)) {
      PrintErrors("the same fault has come twice in a row without progress, so the run ends");
      return status;
    }
    if (restart > restarts) {
      PrintErrors(fmt::format("the run ends, because `--restarts {}` allows no more", restarts));
      return status;
    }
    last = fault;
    fmt::print(stderr, "mrun: restart {} of at most {}\n", restart, restarts);
  }
}

}  // namespace mplan
