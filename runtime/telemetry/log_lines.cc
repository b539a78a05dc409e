#include <fmt/format.h>

#include <utility>

#include "runtime/telemetry/reporters.h"
#include "runtime/telemetry/sink.h"
#include "runtime/telemetry/time_left.h"
#include "runtime/telemetry/wording.h"
#include "schema/schedule.h"

namespace mplan {
namespace {

class Mean {
 public:
  void Add(double value, double weight = 1) {
    sum_ += value * weight;
    weight_ += weight;
  }
  bool empty() const { return weight_ == 0; }
  double value() const { return sum_ / weight_; }

 private:
  double sum_ = 0;
  double weight_ = 0;
};

class RoutingMeans {
 public:
  void Add(const RoutingRecord& routing, bool skipped) {
    if (routing.balance_loss && !skipped) balance_loss_.Add(*routing.balance_loss);
    if (routing.z_loss && !skipped) z_loss_.Add(*routing.z_loss);
    load_min_.Add(routing.load_min);
    load_max_.Add(routing.load_max);
    dropped_.Add(routing.dropped_fraction);
  }

  // Empty for a dense model.
  std::string Fields() const {
    if (load_max_.empty()) return "";
    std::string text;
    if (!balance_loss_.empty()) text += fmt::format(" | balance loss {:.4f}", balance_loss_.value());
    if (!z_loss_.empty()) text += fmt::format(" | z loss {:.4f}", z_loss_.value());
    text += fmt::format(" | expert load {:.2f}x to {:.2f}x", load_min_.value(), load_max_.value());
    if (dropped_.value() > 0) text += " | " + FormatDropped(dropped_.value());
    return text;
  }

 private:
  Mean balance_loss_;
  Mean z_loss_;
  Mean load_min_;
  Mean load_max_;
  Mean dropped_;
};

class LogLines final : public Reporter {
 public:
  LogLines(const pb::Plan& plan, int descriptor)
      : sink_(descriptor, "standard output"),
        steps_(TotalSteps(plan.training())),
        interval_(static_cast<int64_t>(plan.logging().interval())),
        time_left_(plan.training()) {}

  // A run that stops early still shows its last step.
  ~LogLines() override {
    if (unprinted_) Print();
  }

  void Report(const StepRecord& record) override {
    latest_ = record;
    unprinted_ = true;
    time_left_.Add(record);
    tokens_per_s_.Add(record.tokens_per_s, record.step_seconds);
    if (record.mfu) mfu_.Add(*record.mfu, record.step_seconds);
    if (record.skipped) {
      ++skipped_;
    } else {
      loss_.Add(record.loss);
      for (const auto& [name, loss] : record.other_losses) other_losses_[name].Add(loss);
    }
    if (record.routing) routing_.Add(*record.routing, record.skipped);
    const bool ends_interval = interval_ > 0 && record.step % interval_ == 0;
    if (std::exchange(first_, false) || ends_interval || record.step >= steps_) Print();
    if (ends_interval) {
      loss_ = {};
      other_losses_.clear();
      routing_ = {};
      skipped_ = 0;
    }
  }

  void Report(const EvaluationRecord& record) override { Say(FormatEvaluation(record)); }

  void Say(const std::string& line) override { sink_.Write(line + "\n"); }

  void Expect(int64_t steps, int64_t samples) override {
    steps_ = steps;
    time_left_.Expect(samples);
  }

 private:
  void Print() {
    std::string line = fmt::format("step {}/{}", latest_.step, steps_);
    if (!loss_.empty()) line += fmt::format(" | loss {:.4f}", loss_.value());
    for (const auto& [name, mean] : other_losses_) line += fmt::format(" | {} {:.4f}", name, mean.value());
    line += fmt::format(" | lr {:.3e}", latest_.lr);
    if (!latest_.skipped) line += fmt::format(" | grad norm {:.3f}", latest_.grad_norm);
    if (latest_.loss_scale) line += fmt::format(" | loss scale {}", *latest_.loss_scale);
    if (skipped_ > 0) line += fmt::format(" | skipped {}", skipped_);
    line += routing_.Fields();
    line += fmt::format(" | batch {}", latest_.batch);
    if (!tokens_per_s_.empty() || !latest_.skipped) line += " | " + FormatThroughput(tokens_per_s_.value());
    if (!mfu_.empty()) line += " | " + FormatMfu(mfu_.value());
    if (const auto seconds = time_left_.Seconds(); seconds && latest_.step < steps_) {
      line += fmt::format(" | {} left", FormatDuration(*seconds));
    }
    sink_.Write(line + "\n");
    // Speeds start afresh after every line, which keeps the slow first step out of the next one.
    tokens_per_s_ = {};
    mfu_ = {};
    unprinted_ = false;
  }

  Sink sink_;
  int64_t steps_;
  int64_t interval_;
  TimeLeft time_left_;
  StepRecord latest_;
  bool first_ = true;
  bool unprinted_ = false;
  Mean loss_;
  std::map<std::string, Mean> other_losses_;
  RoutingMeans routing_;
  int64_t skipped_ = 0;
  Mean tokens_per_s_;
  Mean mfu_;
};

}  // namespace

std::unique_ptr<Reporter> OpenLogLines(const pb::Plan& plan, int descriptor) {
  return std::make_unique<LogLines>(plan, descriptor);
}

}  // namespace mplan
