// From TOML to the numbers that the runtime computes.
#include "runtime/kernels/update_rule.h"

#include "tests/compiler/config/megatron_cases.h"

namespace mplan {
namespace {

TEST_F(MegatronTest, LearningRates) {
  for (const Json& one : Cases("lr_schedule.json")) {
    SCOPED_TRACE(one["name"].dump());
    Json flags = one["config"];
    if (flags["lr_warmup_iters"] == 0) flags.erase("lr_warmup_iters");
    const std::optional<Config> config =
        Extend(Translate(flags, {{"train_iters", "train.steps"},
                                 {"global_batch_size", "train.global_batch"},
                                 {"lr", "optimizer.lr"},
                                 {"min_lr", "optimizer.min_lr"},
                                 {"lr_decay_style", "optimizer.schedule"},
                                 {"lr_decay_iters", "optimizer.decay_steps"},
                                 {"lr_warmup_fraction", "optimizer.warmup_fraction"},
                                 {"lr_warmup_iters", "optimizer.warmup_steps"},
                                 {"lr_warmup_init", "optimizer.warmup_start_lr"},
                                 {"lr_wsd_decay_iters", "optimizer.wsd_decay_steps"},
                                 {"lr_wsd_decay_style", "optimizer.wsd_decay_style"}}));
    EXPECT_EQ(config.has_value(), !one.contains("refused"));
    if (!config) continue;

    const UpdateRule rule = MakeUpdateRule(config->settings.optimizer());
    const RateMarks marks = InitialStepState(config->settings.optimizer()).marks;
    EXPECT_EQ(marks.warmup_end, one["warmup_samples"].get<double>());
    EXPECT_EQ(marks.decay_end, one["decay_samples"].get<double>());
    const double batch = config->settings.training().phases(0).samples();
    for (const Json& step : one["steps"]) {
      const double expected = step["lr_used"];
      EXPECT_NEAR(LearningRateAt(rule, marks, (step["step"].get<double>() - 1) * batch), expected,
                  1e-12 * expected)
          << step;
    }
  }
}

TEST_F(MegatronTest, LossScales) {
  for (const Json& one : Cases("loss_scale.json")) {
    Write("case.toml", "extends = 'run.toml'\ntrain.precision = 'fp16'\n[optimizer.loss_scale]\n" +
                           Translate(one["config"], {{"initial_scale", "initial"},
                                                     {"min_scale", "minimum"},
                                                     {"window", "window"},
                                                     {"hysteresis", "hysteresis"}}));
    const pb::Optimizer optimizer = Load({}, "case.toml").settings.optimizer();
    StepState state = InitialStepState(optimizer);
    std::vector<double> scales;
    for (const Json& overflow : one["overflow"]) {
      AdjustLossScale(MakeUpdateRule(optimizer), overflow == 1, state);
      scales.push_back(state.loss_scale);
    }
    EXPECT_EQ(scales, one["scale_after"].get<std::vector<double>>());
  }
}

}  // namespace
}  // namespace mplan
