#include <fmt/format.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "runtime/telemetry/reporters.h"
#include "runtime/telemetry/sink.h"
#include "runtime/telemetry/terminal.h"
#include "runtime/telemetry/time_left.h"
#include "runtime/telemetry/wording.h"
#include "schema/schedule.h"

namespace mplan {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";
constexpr double kRedrawSeconds = 0.1;

// Leaves out the last fields where they do not fit, and fills spare room with a bar.
std::string FitLine(const std::vector<std::string>& fields, double done, size_t width) {
  constexpr size_t kShortestBar = 10;
  constexpr size_t kLongestBar = 30;
  constexpr std::string_view kSeparator = " | ";
  std::string line = fields.front().substr(0, width);
  for (size_t i = 1; i < fields.size(); ++i) {
    if (line.size() + kSeparator.size() + fields[i].size() > width) return line;
    line.append(kSeparator).append(fields[i]);
  }
  // Only wide terminals get one, so that it does not come and go with the length of the numbers.
  const size_t used = std::max<size_t>(line.size(), 85) + std::string_view("[] ").size();
  if (width < used + kShortestBar) return line;
  const size_t bar = std::min(width - used, kLongestBar);
  const std::string filled(static_cast<size_t>(std::min(done, 1.0) * static_cast<double>(bar)), '=');
  return fmt::format("[{:<{}}] {}", filled, bar, line);
}

void AddRouting(std::vector<std::string>& fields, const RoutingRecord& routing) {
  fields.push_back(fmt::format("max load {:.2f}x", routing.load_max));
  if (routing.dropped_tokens > 0) fields.push_back(FormatDropped(routing.dropped_fraction));
  if (routing.balance_loss) fields.push_back(fmt::format("balance {:.3f}", *routing.balance_loss));
}

class ProgressLine final : public Reporter {
 public:
  ProgressLine(const pb::Training& training, int descriptor)
      : descriptor_(descriptor),
        sink_(descriptor, "the terminal"),
        steps_(TotalSteps(training)),
        samples_(TotalSamples(training)),
        time_left_(training) {}
  ~ProgressLine() override { Finish(); }

  void Report(const StepRecord& record) override {
    latest_ = record;
    time_left_.Add(record);
    seconds_ += record.step_seconds;
    if (record.step >= steps_) {
      Finish();
    } else if (seconds_ >= next_draw_) {
      next_draw_ = seconds_ + kRedrawSeconds;
      sink_.Write(Line());
    }
  }

  void Report(const EvaluationRecord& record) override { Say(FormatEvaluation(record)); }

  void Say(const std::string& line) override {
    sink_.Write(fmt::format("{}{}\n{}", kEraseLine, line, Line()));
  }

  void Expect(int64_t steps, int64_t samples) override {
    steps_ = steps;
    samples_ = samples;
    time_left_.Expect(samples);
  }

 private:
  // Empty when no step is on display.
  std::string Line() const {
    if (!latest_) return "";
    const StepRecord& step = *latest_;
    std::vector<std::string> fields = {fmt::format("step {}/{}", step.step, steps_)};
    if (!std::isnan(step.loss)) fields.push_back(fmt::format("loss {:.4f}", step.loss));
    if (step.step >= steps_) {
      fields.push_back("took " + FormatDuration(seconds_));
    } else if (const auto seconds = time_left_.Seconds()) {
      fields.push_back(FormatDuration(*seconds) + " left");
    }
    fields.push_back(FormatThroughput(step.tokens_per_s));
    if (step.mfu) fields.push_back(FormatMfu(*step.mfu));
    if (step.skipped) fields.emplace_back("skipped");
    if (step.routing) AddRouting(fields, *step.routing);
    const double done = static_cast<double>(step.consumed_samples) / static_cast<double>(samples_);
    return std::string(kEraseLine) + FitLine(fields, done, UsableWidth(descriptor_));
  }

  // Leaves the latest state on screen.
  void Finish() {
    if (latest_) sink_.Write(Line() + "\n");
    latest_.reset();
  }

  int descriptor_;
  Sink sink_;
  int64_t steps_;
  int64_t samples_;
  TimeLeft time_left_;
  std::optional<StepRecord> latest_;
  double seconds_ = 0;
  double next_draw_ = 0;
};

}  // namespace

std::unique_ptr<Reporter> OpenProgressLine(const pb::Plan& plan, int descriptor) {
  return std::make_unique<ProgressLine>(plan.training(), descriptor);
}

}  // namespace mplan
