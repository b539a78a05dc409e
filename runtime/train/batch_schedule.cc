#include "runtime/train/batch_schedule.h"

#include <algorithm>
#include <iterator>

#include "schema/phases.h"
#include "schema/schedule.h"
#include "support/units.h"

namespace mplan {
namespace {

using Unit = pb::Duration::Unit;

int64_t CountIn(const Stretch& stretch, Unit unit) {
  if (unit == pb::Duration::STEPS) return stretch.steps;
  return unit == pb::Duration::SAMPLES ? stretch.samples : stretch.tokens;
}

double Real(auto count) { return static_cast<double>(count); }

// In the plan's first steps. Its first and last batches go on beyond its ends.
double SamplesThrough(const pb::Training& training, double steps) {
  double samples = 0;
  for (const pb::BatchPhase& phase : training.phases()) {
    const bool is_last = &phase == &*training.phases().rbegin();
    if (is_last || steps <= Real(phase.steps())) return samples + steps * phase.samples();
    samples += Real(phase.steps()) * phase.samples();
    steps -= Real(phase.steps());
  }
  return samples;
}

// The fewest of the plan's steps that hold so many samples, or all of them.
int64_t StepsCovering(const pb::Training& training, int64_t samples) {
  int64_t steps = 0;
  for (const pb::BatchPhase& phase : training.phases()) {
    const int64_t taken =
        std::min<int64_t>(phase.steps(), CeilDiv(std::max<int64_t>(samples, 0), phase.samples()));
    steps += taken;
    samples -= taken * phase.samples();
  }
  return steps;
}

bool IsOnPlan(const pb::Training& training, const Position& start) {
  return start.step <= TotalSteps(training) &&
         Real(start.consumed_samples) == SamplesThrough(training, Real(start.step)) &&
         start.consumed_tokens == start.consumed_samples * training.seq_length();
}

// Joins it to the last, if their steps have the same size.
void Append(std::vector<Stretch>& stretches, const Stretch& more) {
  const auto is_like = [&more](const Stretch& last) {
    return Real(last.samples) * Real(more.steps) == Real(last.steps) * Real(more.samples) &&
           Real(last.tokens) * Real(more.steps) == Real(last.steps) * Real(more.tokens);
  };
  if (stretches.empty() || !is_like(stretches.back())) stretches.emplace_back();
  stretches.back().steps += more.steps;
  stretches.back().samples += more.samples;
  stretches.back().tokens += more.tokens;
}

// The steps after `first`, up to `last`.
std::vector<Stretch> Slice(const std::vector<Stretch>& stretches, int64_t first, int64_t last) {
  std::vector<Stretch> slice;
  for (const auto& [steps, samples, tokens] : stretches) {
    const int64_t taken = std::min(steps, last) - std::max<int64_t>(first, 0);
    if (taken == steps) {
      slice.push_back({steps, samples, tokens});
    } else if (taken > 0) {
      slice.push_back({taken, samples / steps * taken, tokens / steps * taken});
    }
    first -= steps;
    last -= steps;
  }
  return slice;
}

Position WithinPhase(const Position& position, const PhaseRecord& phase) {
  return {.step = position.step - phase.consumed.steps,
          .consumed_samples = position.consumed_samples - phase.consumed.samples,
          .consumed_tokens = position.consumed_tokens - phase.consumed.tokens,
          .stretches = Slice(position.stretches, phase.consumed.steps, position.step),
          .updates = position.updates - phase.trained.steps,
          .trained_samples = position.trained_samples - phase.trained.samples,
          .trained_tokens = position.trained_tokens - phase.trained.tokens};
}

pb::Stretch AsReal(const Stretch& stretch) {
  return StretchOf(Real(stretch.steps), Real(stretch.samples), Real(stretch.tokens));
}

}  // namespace

BatchSchedule::BatchSchedule(const pb::Plan& plan, const Position& start, const PhaseRecord& phase)
    : training_(&plan.training()),
      origin_(phase.consumed),
      earlier_(Slice(start.stretches, 0, origin_.steps)) {
  LayOut(plan, WithinPhase(start, phase));
  rate_.marks.reached = phase.rate.value_or(-1);
  if (!plan.phase().shares_schedule()) return;
  // The steps behind the run are the real ones, which need not be those that the plan foresaw.
  std::vector<pb::Stretch> steps;
  std::ranges::transform(StretchesThrough(last_step()), std::back_inserter(steps), AsReal);
  const pb::LearningRate rate = SharedRate(plan, std::move(steps));
  rate_ = {PlaceOnSchedule(plan, AsReal({start.updates, start.trained_samples, start.trained_tokens})),
           {rate.warmup_end(), rate.decay_start(), rate.decay_end()}};
}

void BatchSchedule::LayOut(const pb::Plan& plan, const Position& start) {
  const pb::LearningRate& rate = plan.optimizer().rate();
  if (IsOnPlan(*training_, start)) {
    for (const pb::BatchPhase& phase : training_->phases())
      AddSteps(static_cast<int64_t>(phase.steps()), phase.samples());
    rate_ = {Real(start.trained_samples), {rate.warmup_end(), rate.decay_start(), rate.decay_end()}};
    return;
  }
  stretches_ = start.stretches;
  last_step_ = start.step;
  final_samples_ = start.consumed_samples;
  AddRemainder(start);
  rate_ = FindRate(rate, start);
  // Only evaluation has the full batch then.
  const uint32_t last_batch = training_->phases().rbegin()->samples();
  if (last_step_ > start.step && final_samples_ > TotalSamples(*training_) + last_batch &&
      last_batch < training_->eval_samples() && training_->length().unit() == pb::Duration::TOKENS) {
    throw Error(
        "at this sequence length the plan's own samples end within its ramp-up, at a batch of {}, and the "
        "run "
        "goes beyond them; remove `train.ramp_up`, and set the batch that the run should have",
        last_batch);
  }
}

void BatchSchedule::AddSteps(int64_t steps, int64_t batch) {
  if (steps <= 0) return;
  Append(stretches_, {steps, steps * batch, steps * batch * training_->seq_length()});
  last_step_ += steps;
  final_samples_ += steps * batch;
}

// As many whole steps as the length has room for.
void BatchSchedule::AddRemainder(const Position& start) {
  const Unit unit = training_->length().unit();
  if (unit != pb::Duration::STEPS) lead_ = StepsCovering(*training_, start.consumed_samples) - start.step;
  int64_t left = static_cast<int64_t>(training_->length().count()) -
                 CountIn({start.step, start.consumed_samples, start.consumed_tokens}, unit);
  int64_t behind = start.step + lead_;
  for (const pb::BatchPhase& phase : training_->phases()) {
    const int64_t batch = phase.samples();
    const int64_t size = CountIn({1, batch, batch * training_->seq_length()}, unit);
    const int64_t skipped = std::min<int64_t>(phase.steps(), behind);
    behind -= skipped;
    int64_t steps = std::max<int64_t>(left, 0) / size;
    if (&phase != &*training_->phases().rbegin()) steps = std::min<int64_t>(steps, phase.steps() - skipped);
    AddSteps(steps, batch);
    left -= steps * size;
  }
}

int64_t BatchSchedule::BatchAt(int64_t step) const {
  step -= origin_.steps;
  for (const Stretch& stretch : stretches_) {
    if (step <= stretch.steps) return stretch.samples / stretch.steps;
    step -= stretch.steps;
  }
  return 0;
}

std::vector<Stretch> BatchSchedule::StretchesThrough(int64_t step) const {
  std::vector<Stretch> through = earlier_;
  for (const Stretch& stretch : Slice(stretches_, 0, step - origin_.steps)) Append(through, stretch);
  return through;
}

// From the run's start, along its steps.
double BatchSchedule::Convert(double count, Unit from, Unit to) const {
  if (from == to) return count;
  double converted = 0;
  for (const Stretch& stretch : stretches_) {
    const double size = Real(CountIn(stretch, from));
    if (count <= size || &stretch == &stretches_.back())
      return converted + count * Real(CountIn(stretch, to)) / size;
    converted += Real(CountIn(stretch, to));
    count -= size;
  }
  return converted;
}

// On a scale on which each step to come is worth its batch.
double BatchSchedule::AsSamples(double count, Unit unit) const {
  if (unit == pb::Duration::SAMPLES) return count;
  if (unit == pb::Duration::TOKENS) return count / training_->seq_length();
  return SamplesThrough(*training_, count + Real(lead_)) - SamplesThrough(*training_, Real(lead_));
}

// The first point from which the rest would fit the decay, at the size of step that the run had then. So a
// later change neither takes a decay back nor skips into one. `end` and the result are in `axis`.
double BatchSchedule::FinalDecayStart(const pb::Duration& decay, double end, Unit axis) const {
  double reached = 0;
  double start = end;
  for (const Stretch& stretch : stretches_) {
    const double size = Real(CountIn(stretch, axis));
    start = std::max(reached, end - Real(decay.count()) * size / Real(CountIn(stretch, decay.unit())));
    reached += size;
    if (start < reached) break;
  }
  return start;
}

BatchSchedule::Rate BatchSchedule::FindRate(const pb::LearningRate& rate, const Position& start) const {
  const pb::Duration& length = rate.length();
  const pb::Duration& warmup = rate.warmup();
  // The decay is a function of the unit that its length is in, unless the warm-up sets its pace.
  const bool is_paced = rate.decay() == pb::LearningRate::INVERSE_SQUARE_ROOT && warmup.count() > 0;
  const Unit axis = is_paced ? warmup.unit() : length.unit();
  const auto place = [&](double count, Unit unit) { return AsSamples(Convert(count, unit, axis), axis); };
  const Stretch trained = {start.updates, start.trained_samples, start.trained_tokens};

  Rate found{.trained_samples = AsSamples(Real(CountIn(trained, axis)), axis)};
  RateMarks& marks = found.marks;
  // A budget of tokens counts in whole samples, as it does in the plan.
  const uint64_t spare = length.unit() == pb::Duration::TOKENS ? length.count() % training_->seq_length() : 0;
  const double end = Real(length.count() - spare);
  marks.decay_end = place(end, length.unit());
  marks.warmup_end = rate.warmup_fraction() * marks.decay_end + place(Real(warmup.count()), warmup.unit());
  marks.decay_start = rate.has_final_decay() ? AsSamples(FinalDecayStart(rate.final_decay(), end, axis), axis)
                                             : marks.warmup_end;
  // A warm-up that is under way stays linear in its own unit. Moving the origin does that, and no decay
  // that is in another unit depends on the origin.
  const double warmed = Real(CountIn(trained, warmup.unit()));
  if (warmup.unit() != axis && warmed < Real(warmup.count()) && found.trained_samples < marks.warmup_end) {
    const double done = warmed / Real(warmup.count());
    const double origin = (found.trained_samples - done * marks.warmup_end) / (1 - done);
    for (double* count : {&found.trained_samples, &marks.warmup_end, &marks.decay_start, &marks.decay_end})
      *count -= origin;
  }
  return found;
}

}  // namespace mplan
