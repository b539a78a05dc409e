// The order of samples across changes of a run. Every token of the datasets is another number.
#include <algorithm>
#include <random>
#include <set>

#include "tests/runtime/data/datasets.h"
#include "tests/runtime/data/files.h"

namespace mplan {
namespace {

constexpr int kSources = 3;
constexpr int kIdsOfASource = 1000;

class Reader {
 public:
  explicit Reader(uint32_t seed) : random_(seed) {
    for (int source = 0; source < kSources; ++source) {
      std::vector<Tokens> documents = {Counting(source * kIdsOfASource, 2)};
      int size = 2;
      for (int left = Between(0, 25); left > 0; --left) {
        documents.push_back(Counting(source * kIdsOfASource + size, Between(0, 30)));
        size += static_cast<int>(documents.back().size());
      }
      for (const Tokens& document : documents) {
        if (!document.empty()) ends_.push_back(document.back());
      }
      paths_.push_back(WriteDataset(folder_ / std::to_string(source), documents, TokenType::kUint16));
      const Tokens all = Counting(source * kIdsOfASource, size);
      unread_.emplace_back(all.begin(), all.end());
    }
  }

  // A job with other settings than the last, which stops somewhere.
  void RunJob() {
    pb::Plan plan = DrawPlan();
    const Corpus corpus(plan);
    const Leg planned = corpus.FirstLeg(Split::kTrain);
    const bool is_first = history_.empty();
    history_ =
        is_first ? History{planned} : Continue(history_, planned, planned.requested, /*is_branch=*/true);
    const std::unique_ptr<Samples> samples = OpenSamples(corpus, history_, Split::kTrain);
    for (const int64_t end = Between(consumed() + 1, static_cast<int>(planned.requested));
         consumed() < end;) {
      Tokens& tokens = log_.emplace_back(planned.seq_length + 1);
      samples->Read(consumed() - 1, tokens);
      Count(tokens, /*may_repeat=*/is_first);
    }
    Advance(history_, *samples, consumed());
  }

  void ExpectHistoryGivesTheLog() {
    const pb::Plan plan = DrawPlan();
    const Corpus corpus(plan);
    int64_t index = 0;
    History legs;
    for (const Leg& leg : history_) {
      legs.push_back(leg);
      const std::unique_ptr<Samples> samples = OpenSamples(corpus, legs, Split::kTrain);
      for (Tokens tokens(leg.seq_length + 1); index < SamplesBeforeLastLeg(legs) + leg.consumed; ++index) {
        samples->Read(index, tokens);
        ASSERT_EQ(tokens, log_.at(index)) << "sample " << index;
      }
    }
    EXPECT_EQ(index, consumed());
  }

 private:
  int Between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  int consumed() const { return static_cast<int>(log_.size()); }

  pb::Plan DrawPlan() {
    if (history_.empty() || Between(0, 2) > 0) {
      plan_.Clear();
      plan_.mutable_training()->set_seq_length(Between(1, 12));
      plan_.mutable_training()->set_vocab(kSources * kIdsOfASource);
      pb::Data& data = *plan_.mutable_data();
      data.set_seed(Between(0, 1));
      data.set_cyclic(Between(0, 3) == 0);
      data.add_split(1);
      std::ranges::rotate(paths_, paths_.begin() + Between(0, 1));
      const int count = Between(1, kSources);
      for (int source = 0; source < count; ++source) {
        data.add_paths(paths_[source]);
        if (count > 1) data.add_weights(Between(1, 5));
      }
    }
    plan_.mutable_data()->clear_requested_samples();
    plan_.mutable_data()->add_requested_samples(consumed() + Between(1, Between(0, 1) == 0 ? 20 : 200));
    return plan_;
  }

  void Count(const Tokens& tokens, bool may_repeat) {
    std::set<int32_t>& unread = unread_.at(tokens.front() / kIdsOfASource);
    for (const int32_t token : std::span(tokens).first(tokens.size() - 1)) {
      const bool was_unread = unread.erase(token) > 0;
      ASSERT_TRUE(was_unread || unread.empty() || may_repeat) << token << " in sample " << consumed() - 1;
    }
    if (const int32_t last = tokens.end()[-2]; std::ranges::count(ends_, last) == 0) {
      ASSERT_EQ(tokens.back(), last + 1) << "the last label of sample " << consumed() - 1;
    }
  }

  std::mt19937 random_;
  ScratchFolder folder_;
  std::vector<std::string> paths_;
  Tokens ends_;                            // Of documents.
  std::vector<std::set<int32_t>> unread_;  // By source.
  pb::Plan plan_;
  History history_;
  std::vector<Tokens> log_;
};

TEST(History, AfterAChangeNoTextRepeatsWhileSomeIsUnread) {
  for (uint32_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Reader reader(seed);
    for (int job = 0; job < 5; ++job) reader.RunJob();
    reader.ExpectHistoryGivesTheLog();
  }
}

class OneSource : public testing::Test {
 protected:
  // With room for 49 samples an epoch.
  pb::Plan PlanOf(int64_t samples) const {
    pb::Plan plan;
    plan.mutable_training()->set_seq_length(4);
    plan.mutable_training()->set_vocab(200);
    plan.mutable_data()->add_paths(path_);
    plan.mutable_data()->add_split(1);
    plan.mutable_data()->add_requested_samples(samples);
    return plan;
  }

  size_t LegsAfter(int64_t first, int64_t second, bool is_branch) const {
    History history = {Corpus(PlanOf(first)).FirstLeg(Split::kTrain)};
    Advance(history, *OpenDatasets(PlanOf(first)).train, 10);
    return Continue(history, Corpus(PlanOf(second)).FirstLeg(Split::kTrain), second, is_branch).size();
  }

  ScratchFolder folder_;
  std::string path_ =
      WriteDataset(folder_ / "data", {Counting(0, 90), Counting(90, 110)}, TokenType::kUint16);
};

TEST_F(OneSource, MegatronsOrderGoesOnWhereverItMay) {
  EXPECT_EQ(LegsAfter(200, 200, /*is_branch=*/false), 1);
  EXPECT_EQ(LegsAfter(20, 49, /*is_branch=*/false), 1);
  EXPECT_EQ(LegsAfter(49, 49, /*is_branch=*/true), 1);
  EXPECT_EQ(LegsAfter(20, 50, /*is_branch=*/false), 2);
  EXPECT_EQ(LegsAfter(200, 20, /*is_branch=*/false), 2);
  EXPECT_EQ(LegsAfter(200, 200, /*is_branch=*/true), 2);
}

TEST_F(OneSource, ABranchKeepsACycleOfOneEpoch) {
  pb::Plan plan = PlanOf(40);
  plan.mutable_data()->set_cyclic(true);
  const Leg first = Corpus(plan).FirstLeg(Split::kTrain);
  History history = {first};
  Advance(history, *OpenDatasets(plan).train, 10);
  EXPECT_EQ(Continue(history, first, 40, /*is_branch=*/true).size(), 1);
}

TEST_F(OneSource, AStoredTableIsUsedAndADamagedOneNeverBelieved) {
  pb::Plan plan = PlanOf(100);
  const auto first_sample = [&plan] {
    Tokens tokens(5);
    OpenDatasets(plan).train->Read(0, tokens);
    return tokens;
  };
  const Tokens expected = first_sample();
  plan.mutable_data()->set_cache_dir(folder_ / "cache");
  EXPECT_EQ(first_sample(), expected);
  const std::string file = std::filesystem::directory_iterator(folder_ / "cache")->path();
  const std::string whole = ReadFile(file);

  WriteFile(file, whole.substr(0, whole.size() / 2));
  EXPECT_EQ(first_sample(), expected);
  EXPECT_EQ(ReadFile(file), whole);

  constexpr size_t kHeader = 72;
  WriteFile(file, whole.substr(0, kHeader) + std::string(whole.size() - kHeader, '\x7f'));
  EXPECT_THAT(Refusal(first_sample), testing::HasSubstr(file + " does not fit its dataset"));
}

}  // namespace
}  // namespace mplan
