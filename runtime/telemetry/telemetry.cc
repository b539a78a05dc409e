#include "runtime/telemetry/telemetry.h"

#include <fmt/format.h>
#include <unistd.h>

#include <csignal>
#include <vector>

#include "runtime/data/expand_path.h"
#include "runtime/telemetry/reporters.h"
#include "runtime/telemetry/terminal.h"
#include "runtime/telemetry/wording.h"

namespace mplan {
namespace {

class AllReporters final : public Reporter {
 public:
  void Add(std::unique_ptr<Reporter> reporter) { reporters_.push_back(std::move(reporter)); }

  void Report(const StepRecord& record) override {
    for (const auto& reporter : reporters_) reporter->Report(record);
    if (record.spike) Say(FormatSpike(record));
    for (const Straggler& straggler : record.stragglers) Say(FormatStraggler(straggler, record.step));
  }
  void Report(const EvaluationRecord& record) override {
    for (const auto& reporter : reporters_) reporter->Report(record);
  }
  void Report(const CheckpointRecord& record) override {
    for (const auto& reporter : reporters_) reporter->Report(record);
  }
  void Say(const std::string& line) override {
    for (const auto& reporter : reporters_) reporter->Say(line);
  }
  void Expect(int64_t steps, int64_t samples) override {
    for (const auto& reporter : reporters_) reporter->Expect(steps, samples);
  }

 private:
  std::vector<std::unique_ptr<Reporter>> reporters_;
};

}  // namespace

void Reporter::Report(const CheckpointRecord& record) {
  Say(fmt::format("saved {} in {:.1f} s, of which training paused for {:.2f} s", record.path.string(),
                  record.stall_seconds + record.write_seconds, record.stall_seconds));
}

std::unique_ptr<Reporter> OpenReporters(const pb::Plan& plan,
                                        const std::optional<std::filesystem::path>& metrics) {
  // A closed pipe or a limit on file size then fails the write, instead of ending the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  auto all = std::make_unique<AllReporters>();
  all->Add(CanRedraw(STDOUT_FILENO) ? OpenProgressLine(plan, STDOUT_FILENO)
                                    : OpenLogLines(plan, STDOUT_FILENO));
  if (metrics) all->Add(OpenMetricsFile(plan, *metrics));
  if (const std::string& folder = plan.logging().tensorboard_dir(); !folder.empty()) {
    all->Add(OpenEventFile(ExpandPath(folder)));
  }
  return all;
}

}  // namespace mplan
