#include "compiler/migrate/migration.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "compiler/compile.h"
#include "compiler/intent.h"
#include "compiler/migrate/format_1.pb.h"
#include "support/error.h"
#include "tests/compiler/plans.h"

namespace mplan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

constexpr const char* kExpensive = "train.steps=1e10 ";

// As the first release wrote it, which knew none of these keys.
format1::Plan Stored(const std::string& overrides) {
  const pb::Plan settings = TinyConfig(overrides).settings;
  nlohmann::json config = nlohmann::json::parse(settings.config_json());
  config["cluster"].erase("gpu_arch");
  config["data"].erase("synthetic");
  config["checkpoint"].erase("minutes");
  config["job"].erase("exclusive");
  format1::Plan stored;
  stored.set_name(settings.name());
  stored.set_config_json(config.dump());
  return stored;
}

Migration Migrate(const format1::Plan& stored, const std::vector<std::string>& overrides = {}) {
  pb::PlanFile file;
  file.set_plan(stored.SerializeAsString());
  return {file, {.name = "old.pb", .overrides = overrides}};
}

Config ConfigOf(const Migration& migration) {
  Diagnostics diagnostics;
  if (std::optional<Config> config = migration.Load(diagnostics)) return *std::move(config);
  throw Error("{}", Render(diagnostics.at(0)));
}

// The code of what `mplan compile` would say against the run.
std::string DoubtAbout(const Migration& migration) {
  const Config config = ConfigOf(migration);
  pb::Plan plan = Compile(config);
  return ReviewIntent(config, plan).value_or(Diagnostic{}).code;
}

TEST(Migration, GivesThePlanOfTheOriginalConfig) {
  for (
      const char* overrides :
      {"", "train.tokens=1000 optimizer.warmup_fraction=0.1 train.eval_steps=1",
       "train.samples=400 train.ramp_up.samples=40 train.ramp_up.start=2 train.ramp_up.increment=2",
       "cluster.profile=dgx-a100 cluster.gpus_per_node=2 train.recompute=auto", "cluster.gpu_fp8=false",
       "cluster.gpus_per_node=2 model.moe.experts_per_rank=2 capture.layer_stride=2",
       "train.precision=fp16 optimizer.loss_scale.fixed=128",
       R"(data.paths=['${DATA}/a"b','../é\c'] data.weights=1,0.1 checkpoint.dir=$$saves checkpoint.keep=0)"}) {
    const Migration migration = Migrate(Stored(overrides));
    EXPECT_THAT(migration.additions(), IsEmpty()) << overrides;
    EXPECT_TRUE(Compile(ConfigOf(migration)).SerializeAsString() == TinyPlan(overrides).SerializeAsString())
        << overrides;
  }
}

TEST(Migration, AnExpensiveRunIsNeitherRefusedNorShortened) {
  for (const auto& [overrides, addition] :
       {std::pair("", "data.synthetic = true"), std::pair("checkpoint.dir=saves", "data.synthetic = true"),
        std::pair("checkpoint.init_from=weights model.pad_token=0", "data.synthetic = true"),
        std::pair("data.paths=text", R"(checkpoint.dir = "")")}) {
    format1::Plan stored = Stored(kExpensive + std::string(overrides));
    stored.add_keys()->set_name("model.pad_token");
    const Migration migration = Migrate(stored);
    EXPECT_THAT(migration.additions(), ElementsAre(addition));
    EXPECT_EQ(DoubtAbout(migration), "") << overrides;
  }
}

TEST(Migration, ATrialStaysOne) {
  format1::Plan stored = Stored(kExpensive);
  stored.mutable_training()->set_trial_seconds(600);
  EXPECT_EQ(DoubtAbout(Migrate(stored)), "trial");
}

TEST(Migration, AnOverrideGetsNoFreePass) {
  EXPECT_EQ(DoubtAbout(Migrate(Stored("data.paths=text"), {"train.steps=1e10"})), "no-checkpoints");
}

TEST(Migration, AFineTuneGoesOnTrainingThePaddingRow) {
  format1::Plan stored = Stored("checkpoint.init_from=weights");
  EXPECT_THAT(Migrate(stored).additions(), ElementsAre("model.pad_token = -1"));
  stored.add_keys()->set_name("model.pad_token");
  EXPECT_THAT(Migrate(stored).additions(), IsEmpty());
}

TEST(Migration, ValidationGoesOnInTheBlend) {
  format1::Plan stored = Stored("data.paths=a,b train.eval_steps=5");
  nlohmann::json config = nlohmann::json::parse(stored.config_json());
  config["data"].erase("eval_mode");
  stored.set_config_json(config.dump());
  const Migration migration = Migrate(stored);
  EXPECT_THAT(migration.additions(), ElementsAre(R"(data.eval_mode = "blend")"));
  EXPECT_THAT(ConfigOf(migration).settings.data().evaluated(), IsEmpty());
}

TEST(Migration, TheStagesKeepTheirLayers) {
  const auto additions = [](uint32_t first_stage) {
    format1::Plan stored = Stored("model.layers=6 cluster.gpus_per_node=2 parallel.pipeline=2");
    stored.add_programs()->add_blocks()->set_layers(first_stage);
    format1::Block& last = *stored.add_programs()->add_blocks();
    last.set_first_layer(first_stage);
    last.set_layers(6 - first_stage);
    return Migrate(stored).additions();
  };
  EXPECT_THAT(additions(1), ElementsAre("parallel.stage_layers = [1,5]"));
  EXPECT_THAT(additions(3), IsEmpty());
}

TEST(Migration, TheVariablesKeepTheirValues) {
  const std::vector<std::string> variables = {"HUB=hunter2=\"", "STARS=***", "EMPTY="};
  format1::Plan stored = Stored("job.environment=HUB=a,STARS=b,EMPTY=c");
  for (const std::string& variable : variables) stored.mutable_job()->add_environment(variable);
  const Migration migration = Migrate(stored);
  const pb::Plan settings = ConfigOf(migration).settings;
  EXPECT_THAT(settings.job().environment(), testing::ElementsAreArray(variables));
  EXPECT_THAT(settings.config_json() + migration.source().text.value(), testing::Not(HasSubstr("hunter2")));
  EXPECT_THAT(ConfigOf(Migrate(stored, {"job.environment=A=b"})).settings.job().environment(),
              ElementsAre("A=b"));
}

TEST(Migration, WhatIsNoResolvedConfigIsRefused) {
  for (const std::string& config :
       {std::string(), std::string("[]"), std::string(R"({"extends": "demo"})"),
        std::string(R"({"a": {"b = 1\nextends": "demo"}})"), std::string(2000, '[')}) {
    format1::Plan stored;
    stored.set_config_json(config);
    EXPECT_THAT([&stored] { Migrate(stored); }, ThrowsMessage<Error>(HasSubstr("old.pb cannot be migrated")));
  }
}

}  // namespace
}  // namespace mplan
