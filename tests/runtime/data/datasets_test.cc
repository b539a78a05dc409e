#include "runtime/data/datasets.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "runtime/data/expand_path.h"
#include "runtime/data/indexed_dataset.h"
#include "tests/runtime/data/datasets.h"
#include "tests/runtime/data/files.h"

namespace mplan {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr int kSeqLength = 4;

Tokens Sample(const Samples& samples, int64_t index) {
  Tokens tokens(kSeqLength + 1);
  samples.Read(index, tokens);
  return tokens;
}

pb::Plan PlanFor(const std::vector<std::string>& paths, const std::vector<uint64_t>& requested = {1},
                 const std::vector<double>& split = {1}) {
  pb::Plan plan;
  plan.mutable_training()->set_seq_length(kSeqLength);
  plan.mutable_training()->set_vocab(100);
  plan.mutable_data()->mutable_paths()->Add(paths.begin(), paths.end());
  plan.mutable_data()->mutable_requested_samples()->Add(requested.begin(), requested.end());
  plan.mutable_data()->mutable_split()->Add(split.begin(), split.end());
  return plan;
}

std::string RefusalOf(const pb::Plan& plan) {
  return Refusal([&] { OpenDatasets(plan); });
}

class DatasetsTest : public testing::Test {
 protected:
  std::string Write(const std::string& name, const std::vector<Tokens>& documents,
                    TokenType type = TokenType::kUint16) {
    return WriteDataset(folder_ / name, documents, type);
  }

  // The refusal of a good pair after one of its files was changed.
  template <typename Change>
  std::string RefusalAfter(const std::string& ending, const Change& change) {
    const std::string prefix = Write("corpus", {Counting(0, 6), Counting(6, 7)});
    std::string bytes = ReadFile(prefix + ending);
    change(bytes);
    WriteFile(prefix + ending, bytes);
    return RefusalOf(PlanFor({prefix}));
  }

  ScratchFolder folder_;
};

TEST_F(DatasetsTest, ReadsEveryIntegerType) {
  for (const TokenType type : {TokenType::kUint8, TokenType::kInt8, TokenType::kInt16, TokenType::kInt32,
                               TokenType::kInt64, TokenType::kUint16}) {
    const Datasets datasets = OpenDatasets(PlanFor({Write("corpus", {Counting(95, 5)}, type)}));
    EXPECT_EQ(Sample(*datasets.train, 0), Counting(95, 5)) << TokenTypeName(type);
    EXPECT_EQ(datasets.validation.samples, nullptr);
    EXPECT_EQ(datasets.test.samples, nullptr);
  }
}

TEST_F(DatasetsTest, StepsOverEmptySequences) {
  std::vector<Tokens> documents(200);
  documents[77] = Counting(0, 41);
  const Datasets datasets = OpenDatasets(PlanFor({Write("corpus", documents)}));
  std::set<Tokens> samples;
  std::set<Tokens> windows;
  for (int index = 0; index < 10; ++index) {
    samples.insert(Sample(*datasets.train, index));
    windows.insert(Counting(index * kSeqLength, kSeqLength + 1));
  }
  EXPECT_EQ(samples, windows);
  EXPECT_THAT(Refusal([&] { Sample(*datasets.train, 10); }), HasSubstr("sample 10 of a split that has 10"));
}

// The .bin is a sparse file of zeros, but for its end.
TEST_F(DatasetsTest, CountsBeyondFourBillionTokens) {
  constexpr int32_t kLength = 2'000'000'000;
  const std::string prefix = Write("huge", {{}, {}, {}, {}}, TokenType::kUint8);
  std::string index = ReadFile(prefix + ".idx");
  const std::array<int32_t, 4> lengths = {kLength, kLength, kLength, 3};
  const std::array<int64_t, 4> offsets = {0, kLength, int64_t{2} * kLength, int64_t{3} * kLength};
  std::memcpy(&index[sizeof(IndexHeader)], lengths.data(), sizeof(lengths));
  std::memcpy(&index[sizeof(IndexHeader) + sizeof(lengths)], offsets.data(), sizeof(offsets));
  WriteFile(prefix + ".idx", index);
  std::filesystem::resize_file(prefix + ".bin", offsets.back());
  std::ofstream(prefix + ".bin", std::ios::app) << "\1\2\3";

  const IndexedDataset dataset(prefix);
  Tokens last(3);
  dataset.Read(dataset.Start(3), last, 100);
  EXPECT_THAT(last, ElementsAre(1, 2, 3));

  pb::Plan plan = PlanFor({prefix}, {90'000});
  plan.mutable_training()->set_seq_length(100'000);
  const Datasets datasets = OpenDatasets(plan);
  EXPECT_EQ(datasets.train->size(), 120'000);
  EXPECT_THAT(datasets.summary, ElementsAre(HasSubstr("6,000,000,003 tokens, 1.50 epochs")));
}

TEST_F(DatasetsTest, LongBlendTakesEachComponentInItsOwnOrder) {
  const std::string low = Write("low", {Counting(0, 23), Counting(23, 27)});
  const std::string high = Write("high", {Counting(50, 31), Counting(81, 19)});
  pb::Plan plan = PlanFor({low, Write("unused", {}), high}, {20'000});
  for (const double weight : {3, 0, 1}) plan.mutable_data()->add_weights(weight);
  const Datasets blend = OpenDatasets(plan);
  const std::array alone = {OpenDatasets(PlanFor({low}, {15'075})), OpenDatasets(PlanFor({high}, {5'025}))};
  std::array<int64_t, 2> taken{};
  for (int64_t index = 0; index < 20'000; ++index) {
    const Tokens sample = Sample(*blend.train, index);
    const int component = sample.front() / 50;
    ASSERT_EQ(sample, Sample(*alone[component].train, taken[component]++)) << index;
  }
  EXPECT_THAT(taken, ElementsAre(15'000, 5'000));
  EXPECT_THAT(blend.summary, ElementsAre("train data: " + low + ", 50 tokens, 1200.00 epochs",
                                         HasSubstr("unused, 0 tokens, 0 epochs"),
                                         HasSubstr("high, 50 tokens, 400.00 epochs")));
}

TEST_F(DatasetsTest, ABlendOfMillionsIsWrittenWhole) {
  pb::Plan plan = PlanFor({Write("low", {Counting(0, 50)}), Write("high", {Counting(50, 50)})}, {2'200'000});
  for (const double weight : {3, 1}) plan.mutable_data()->add_weights(weight);
  plan.mutable_data()->set_cache_dir(folder_ / "cache");
  const Datasets blend = OpenDatasets(plan);
  ASSERT_EQ(blend.train->size(), 2'200'000);
  for (int64_t index = 4; index < 2'200'000; index += 9973)
    ASSERT_EQ(Sample(*blend.train, index).front() / 50, blend.train->DatasetOf(4 + index % 4)) << index;
}

TEST_F(DatasetsTest, RefusesBlendWithoutWeightsThatIsTooShort) {
  const std::vector paths = {Write("a", {Counting(0, 9)}), Write("b", {Counting(0, 13)})};
  EXPECT_EQ(OpenDatasets(PlanFor(paths, {5})).train->size(), 5);
  EXPECT_THAT(RefusalOf(PlanFor(paths, {6})), AllOf(HasSubstr("needs 6 train samples"), HasSubstr(paths[1]),
                                                    HasSubstr("holds 5"), HasSubstr("`data.weights`")));
}

TEST_F(DatasetsTest, RefusesUselessSplitOnlyIfRequested) {
  const std::string prefix = Write("corpus", {Counting(0, 9), {7}});
  EXPECT_THAT(RefusalOf(PlanFor({prefix}, {1, 1, 0}, {1, 1})),
              HasSubstr("validation split of " + prefix + " has only one token"));
  EXPECT_THAT(RefusalOf(PlanFor({prefix}, {1, 0, 1}, {949, 50, 1})),
              AllOf(HasSubstr("test split of " + prefix + " is empty"), HasSubstr("[949, 50, 1]")));
  EXPECT_EQ(OpenDatasets(PlanFor({prefix}, {1, 0, 0}, {949, 50, 1})).test.samples, nullptr);
}

TEST_F(DatasetsTest, RefusesImpossibleWeights) {
  pb::Plan plan = PlanFor({Write("corpus", {Counting(0, 9)})}, {1}, {0, 0});
  EXPECT_THAT(RefusalOf(plan), HasSubstr("`data.split` is [0, 0]"));
  plan.mutable_data()->set_split(0, 1);
  plan.mutable_data()->add_weights(-1);
  EXPECT_THAT(RefusalOf(plan), HasSubstr("`data.weights` is [-1]"));
  plan.mutable_data()->add_weights(2);
  EXPECT_THAT(RefusalOf(plan), HasSubstr("one weight a path"));
}

TEST_F(DatasetsTest, NamesWhatIsMissing) {
  EXPECT_THAT(RefusalOf(PlanFor({folder_ / "none"})), HasSubstr("none.bin do not exist"));
  const std::string prefix = Write("web_text_document", {Counting(0, 9)});
  EXPECT_THAT(RefusalOf(PlanFor({folder_ / "web"})), HasSubstr("did you mean " + prefix + "?"));
  std::filesystem::remove(prefix + ".bin");
  EXPECT_THAT(RefusalOf(PlanFor({prefix})), HasSubstr(prefix + ".bin does not exist"));
}

TEST_F(DatasetsTest, NamesEachKindOfDamage) {
  using Bytes = std::string;
  EXPECT_THAT(RefusalAfter(".bin", [](Bytes& b) { b.pop_back(); }), HasSubstr("corpus.bin is truncated"));
  EXPECT_THAT(RefusalAfter(".bin", [](Bytes& b) { b.clear(); }), HasSubstr("corpus.bin is truncated"));
  EXPECT_THAT(RefusalAfter(".bin", [](Bytes& b) { b += "xx"; }),
              HasSubstr("corpus.bin does not match its index"));
  EXPECT_THAT(RefusalAfter(".idx", [](Bytes& b) { b[0] = 'T'; }),
              HasSubstr("corpus.idx is not a Megatron index"));
  EXPECT_THAT(RefusalAfter(".idx", [](Bytes& b) { b[9] = 2; }), HasSubstr("corpus.idx has index version 2"));
  EXPECT_THAT(RefusalAfter(".idx", [](Bytes& b) { b[17] = 6; }), HasSubstr("corpus.idx has token type 6"));
  EXPECT_THAT(RefusalAfter(".idx", [](Bytes& b) { b[25] = 0x40; }), HasSubstr("corpus.idx is truncated"));
  EXPECT_THAT(RefusalAfter(".idx", [](Bytes& b) { b[34] = 5; }),
              HasSubstr("corpus.idx is damaged: sequence 1"));
  EXPECT_THAT(RefusalAfter(".idx", [](Bytes& b) { b[41] = '\xff'; }), HasSubstr("sequence 1 has length -"));
  EXPECT_THAT(RefusalAfter(".idx", [](Bytes& b) { b += 'x'; }), HasSubstr("corpus.idx is damaged"));
  for (size_t size = 0; size < 82; ++size) {
    EXPECT_THAT(RefusalAfter(".idx", [size](Bytes& b) { b.resize(size); }),
                HasSubstr("corpus.idx is truncated"))
        << size;
  }
}

TEST_F(DatasetsTest, RefusesTokensOutsideTheVocabulary) {
  EXPECT_THAT(RefusalOf(PlanFor({Write("big", {Counting(96, 5)})})),
              AllOf(HasSubstr("big.bin holds token id 100 at position 4"), HasSubstr("`model.vocab`")));
  EXPECT_THAT(RefusalOf(PlanFor({Write("negative", {Counting(-1, 5)}, TokenType::kInt32)})),
              HasSubstr("negative.bin holds the negative token id -1"));

  // One bad id in a large file escapes the look at start, and is found when it is read.
  Tokens tokens(400'001);
  tokens[20'001] = 100;
  const Datasets datasets = OpenDatasets(PlanFor({Write("rare", {tokens})}));
  EXPECT_THAT(Refusal([&] {
                for (int64_t index = 0; index < datasets.train->size(); ++index)
                  Sample(*datasets.train, index);
              }),
              HasSubstr("rare.bin holds token id 100 at position 20001"));
}

TEST_F(DatasetsTest, FingerprintFollowsTheDataAndNotItsPath) {
  const auto fingerprint = [](const std::string& path) { return Corpus(PlanFor({path})).Fingerprint(); };
  const std::string prefix = Write("corpus", {Counting(0, 4), Counting(4, 5)});
  setenv("MPLAN_TEST_FOLDER", folder_.path().c_str(), 1);
  for (const std::string& same :
       {prefix + ".bin", prefix + ".idx", std::string("${MPLAN_TEST_FOLDER}/./corpus"),
        Write("copy.bin", {Counting(0, 4), Counting(4, 5)})}) {
    EXPECT_EQ(fingerprint(same), fingerprint(prefix)) << same;
  }
  EXPECT_NE(fingerprint(Write("cut", {Counting(0, 5), Counting(5, 4)})), fingerprint(prefix));
  EXPECT_NE(fingerprint(Write("ids", {Counting(0, 4), Counting(5, 5)})), fingerprint(prefix));
}

// Checkpoints store it.
TEST_F(DatasetsTest, FingerprintNeverChanges) {
  EXPECT_EQ(IndexedDataset(Write("small", {Counting(0, 4), Counting(4, 5)})).fingerprint(),
            "4556b3effa6ae2d3");
  std::vector<Tokens> documents(100'000);
  for (int i = 0; i < std::ssize(documents); ++i) documents[i] = Counting(i % 90, i % 7);
  EXPECT_EQ(IndexedDataset(Write("large", documents)).fingerprint(), "7ce6cae4640b2e00");
}

TEST_F(DatasetsTest, NamesAFileThatChangesUnderIt) {
  const auto refusal = [this](const auto& change) {
    const std::string prefix = Write("corpus", {Counting(0, 40), Counting(40, 41)});
    for (const char* ending : {".bin", ".idx"})
      std::filesystem::last_write_time(prefix + ending,
                                       std::filesystem::file_time_type::clock::now() - std::chrono::hours(1));
    const Datasets datasets = OpenDatasets(PlanFor({prefix}));
    change(prefix);
    return Refusal([&] { Sample(*datasets.train, 0); });
  };
  using Path = std::string;
  EXPECT_THAT(refusal([](const Path& p) { std::filesystem::resize_file(p + ".bin", 0); }),
              HasSubstr("corpus.bin changed its size"));
  EXPECT_THAT(refusal([](const Path& p) { std::filesystem::resize_file(p + ".idx", 0); }),
              HasSubstr("corpus.idx changed its size"));
  EXPECT_THAT(refusal([](const Path& p) { std::fstream(p + ".bin") << 'x'; }),
              HasSubstr("corpus.bin was written to"));
  EXPECT_THAT(refusal([](const Path& p) { std::filesystem::remove(p + ".bin"); }),
              HasSubstr("corpus.bin was moved or removed"));
  EXPECT_THAT(refusal([](const Path& p) { utimensat(AT_FDCWD, (p + ".bin").c_str(), nullptr, 0); }),
              HasSubstr("nothing was thrown"));
}

TEST_F(DatasetsTest, WriterHandlesMoreDocumentsThanItBuffers) {
  std::vector<Tokens> documents(40'000);
  for (int i = 0; i < std::ssize(documents); ++i) documents[i] = Counting(0, i % 3);
  const IndexedDataset dataset(Write("many", documents));
  EXPECT_EQ(dataset.documents(), 40'000);
  EXPECT_EQ(dataset.Start(39'999), 39'999);
  EXPECT_TRUE(ReadFile(folder_ / "many.idx").ends_with(std::string("\x40\x9c\0\0\0\0\0\0", 8)));
}

TEST(SyntheticData, IsAFunctionOfSeedSplitAndIndex) {
  pb::Plan plan = PlanFor({}, {1000, 10, 0});
  const Datasets datasets = OpenDatasets(plan);
  EXPECT_THAT(datasets.summary, ElementsAre(HasSubstr("synthetic")));
  EXPECT_EQ(datasets.test.samples, nullptr);
  EXPECT_EQ(Sample(*datasets.train, 7), Sample(*OpenDatasets(PlanFor({}, {8})).train, 7));
  EXPECT_NE(Sample(*datasets.train, 7), Sample(*datasets.train, 8));
  EXPECT_NE(Sample(*datasets.train, 7), Sample(*datasets.validation.samples, 7));
  const uint64_t fingerprint = Corpus(plan).Fingerprint();
  plan.mutable_data()->set_seed(1);
  EXPECT_NE(Sample(*datasets.train, 7), Sample(*OpenDatasets(plan).train, 7));
  EXPECT_NE(fingerprint, Corpus(plan).Fingerprint());

  std::set<int32_t> seen;
  for (int64_t index = 0; index < 1000; ++index) {
    for (const int32_t token : Sample(*datasets.train, index)) seen.insert(token);
  }
  EXPECT_THAT(seen, testing::ElementsAreArray(Counting(0, 100)));
}

TEST(ExpandPathTest, ExpandsAsAShellWould) {
  setenv("HOME", "/home/me", 1);
  setenv("MPLAN_TEST_A", "a $b", 1);
  EXPECT_EQ(ExpandPath("~/$MPLAN_TEST_A/${MPLAN_TEST_A}x"), "/home/me/a $b/a $bx");
  EXPECT_EQ(ExpandPath("~x/~/$$y/$1/$"), "~x/~/$y/$1/$");
}

TEST(ExpandPathTest, NamesAVariableWithNoValue) {
  setenv("MPLAN_TEST_EMPTY", "", 1);
  EXPECT_THAT(Refusal([] { ExpandPath("$MPLAN_TEST_UNSET/x"); }),
              HasSubstr("MPLAN_TEST_UNSET, which is not set"));
  EXPECT_THAT(Refusal([] { ExpandPath("${MPLAN_TEST_EMPTY}/x"); }),
              HasSubstr("MPLAN_TEST_EMPTY, which is empty"));
  EXPECT_THAT(Refusal([] { ExpandPath("${HOME/x"); }), HasSubstr("malformed"));
}

}  // namespace
}  // namespace mplan
