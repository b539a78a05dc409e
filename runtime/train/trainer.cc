#include "runtime/train/trainer.h"

#include <algorithm>
#include <csignal>

#include "runtime/launch/stop_signals.h"
#include "runtime/train/course.h"
#include "runtime/train/deadline.h"
#include "runtime/train/fp8_levels.h"
#include "runtime/train/resume.h"
#include "runtime/train/saver.h"
#include "runtime/train/stepper.h"
#include "runtime/train/tensor_dump.h"
#include "schema/error.h"
#include "schema/units.h"

namespace mplan {
namespace {

// Decides what comes next: a step, a save, an evaluation or the end.
class Trainer {
 public:
  Trainer(const Resources& resources, const TrainOptions& options)
      : run_(resources),
        options_(options),
        plan_(run_.rank.plan()),
        training_(plan_.training()),
        stepper_(run_, options_.stops_on_divergence),
        deadline_(plan_) {
    if (training_.eval_steps() == 0) return;
    if (run_.datasets.validation)
      validation_.emplace(run_.rank, run_.device, *run_.datasets.validation, training_.eval_samples());
    if (run_.datasets.test)
      test_.emplace(run_.rank, run_.device, *run_.datasets.test, training_.eval_samples());
  }

  Ending Run() {
    SetUp();
    const int64_t last = std::min(course_->last_step(), options_.stop_after.value_or(course_->last_step()));
    if (step() >= last) Say(fmt::format("nothing is left to train: the run ends at step {}", last));
    if (step() < last) stepper_.Prefetch(course_->BatchAt(step() + 1));
    while (true) {
      // Before the validation, which may be long or fail; but a planned stop leaves none to repeat.
      if (IsSaveDue() && (step() < last || last == course_->last_step())) Save();
      if (owes_validation_) Validate();
      if (objection_ || step() >= last || !MayGoOn()) break;
      TrainStep(last);
    }
    stepper_.Finish();
    Conclude();
    return objection_ ? Ending::kStoppedEarly : Ending::kFinished;
  }

 private:
  int64_t step() const { return stepper_.step(); }

  void Say(const std::string& line) const {
    if (run_.reporter != nullptr) run_.reporter->Say(line);
  }

  void SetUp() {
    if (!plan_.checkpointing().dir().empty()) saver_.emplace(run_);
    run_.executor.EnqueueSetUp();
    beginning_ = LoadBeginning(run_);
    run_.progress.Enter({.activity = std::string(kBetweenSteps)});
    const Position& start = beginning_.position;
    course_.emplace(plan_, start);
    RequireData();
    saved_ = start.step;
    owes_validation_ = start.owes_validation && validation_;
    if (validation_) validation_->SkipTo(start.validation_samples);
    deadline_.NoteSave(beginning_.write_seconds);
    if (run_.reporter != nullptr) run_.reporter->Expect(course_->last_step(), course_->final_samples());

    if (options_.dump_folder && start.step == 0)
      DumpTensors(run_.rank, run_.device, run_.executor, *options_.dump_folder, 0, std::nullopt);
    RestoreFp8Levels(run_, start.fp8_levels);
    stepper_.StartAt(start);
    // Until here there was nothing to save, and SIGTERM ended the process at once.
    if (saver_) CatchStopSignals({SIGTERM});
  }

  void RequireData() const {
    const Position& start = beginning_.position;
    if (start.step >= course_->last_step() || course_->final_samples() <= run_.datasets.train->size()) return;
    throw Error(
        "the checkpoint's {} steps took {} samples, so the run would need {} in all, and the plan orders {}; "
        "after lowering the batch, give the run's length as `train.samples` or `train.tokens`",
        start.step, FormatCount(start.consumed_samples), FormatCount(course_->final_samples()),
        FormatCount(run_.datasets.train->size()));
  }

  // All ranks ask before each step and each batch of an evaluation. Every job takes at least one step,
  // so that a run which requeues itself always gets on.
  bool MayGoOn() {
    if (!saver_ || step() == beginning_.position.step) return true;
    if (run_.rank.index() == 0 && deadline_.IsNear()) run_.agreement.ProposeStop("its job is about to end");
    objection_ = run_.agreement.Objection(++pieces_);
    return !objection_;
  }

  bool IsSaveDue() const {
    return saver_ && (step() % static_cast<int64_t>(plan_.checkpointing().interval()) == 0 ||
                      step() == course_->last_step());
  }

  void TrainStep(int64_t last) {
    const int64_t next = step() + 1;
    const double loss_scale = stepper_.state().loss_scale;
    stepper_.Enqueue(course_->BatchAt(next), next < last ? course_->BatchAt(next + 1) : 0);
    owes_validation_ = validation_ && (step() % static_cast<int64_t>(training_.eval_interval()) == 0 ||
                                       step() == course_->last_step());
    const bool pauses = owes_validation_ || IsSaveDue() || options_.dump_folder || step() == last;
    pauses ? stepper_.Finish() : stepper_.CatchUp();
    deadline_.NoteStep(stepper_.step_seconds());
    if (options_.dump_folder) {
      DumpTensors(run_.rank, run_.device, run_.executor, *options_.dump_folder, step(),
                  loss_scale * stepper_.counted_share());
      stepper_.RestartClock();
    }
    if (!saver_) return;
    saver_->Poll();
    deadline_.NoteSave(saver_->write_seconds());
  }

  void Evaluate(BatchFeed& feed, const std::string& split) {
    stepper_.Evaluate(feed, split, [this] { return MayGoOn(); });
  }

  void Validate() {
    const int64_t position = validation_->position();
    Evaluate(*validation_, "validation");
    owes_validation_ = objection_.has_value();
    if (owes_validation_) validation_->SkipTo(position);
  }

  void Save() {
    if (std::exchange(saved_, step()) == step()) return;
    const StepState& state = stepper_.state();
    Position position{.step = step(),
                      .consumed_samples = stepper_.consumed_samples(),
                      .planned_samples = SamplesThrough(training_, step()),
                      .validation_samples = validation_ ? validation_->position() : 0,
                      .owes_validation = owes_validation_,
                      .updates = state.updates,
                      .trained_samples = static_cast<int64_t>(state.trained_samples),
                      .fp8_levels = ReadFp8Levels(run_),
                      .last_sample = SampleChecksum(run_, stepper_.consumed_samples())};
    if (plan_.optimizer().has_loss_scale()) {
      position.loss_scale = {.scale = state.loss_scale,
                             .clean_streak = state.clean_streak,
                             .overflow_credit = state.overflow_credit};
    }
    saver_->Save(position, beginning_.origin);
    stepper_.RestartClock();
  }

  void Conclude() {
    if (saver_) Save();
    if (test_ && !objection_ && step() == course_->last_step()) Evaluate(*test_, "test");
    if (objection_) Say(fmt::format("the run stops after step {}, because {}", step(), *objection_));
    if (run_.reporter != nullptr && !objection_ && stepper_.state().updates == 0) {
      fmt::print(stderr,
                 "mrun: warning: the gradient overflowed in every step, so nothing was learnt; train for "
                 "longer, or lower `optimizer.loss_scale`\n");
    }
    if (saver_) saver_->Finish();
  }

  const Resources& run_;
  const TrainOptions& options_;
  const pb::Plan& plan_;
  const pb::Training& training_;
  Stepper stepper_;
  std::optional<BatchFeed> validation_;
  std::optional<BatchFeed> test_;
  Deadline deadline_;
  std::optional<Saver> saver_;
  Beginning beginning_;
  std::optional<Course> course_;
  std::optional<std::string> objection_;  // Why the run stops early.
  bool owes_validation_ = false;
  int64_t saved_ = 0;
  int64_t pieces_ = 0;  // Of work that the ranks have agreed to begin.
};

}  // namespace

Ending Train(const Resources& resources, const TrainOptions& options) {
  return Trainer(resources, options).Run();
}

}  // namespace mplan
