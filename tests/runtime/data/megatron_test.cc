// The data path against values that Megatron-LM itself produced.
#include <fmt/ranges.h>
#include <openssl/sha.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "runtime/data/dataset_writer.h"
#include "runtime/data/datasets.h"
#include "runtime/data/samples/numpy_rules.h"
#include "runtime/data/split.h"
#include "tests/runtime/data/datasets.h"
#include "tests/runtime/data/files.h"

namespace mplan {
namespace {

using nlohmann::json;

json Reference(const std::string& name) {
  return json::parse(ReadFile("tests/data/megatron/" + name + ".json"));
}

std::string Fixture(const json& name) { return "tests/data/megatron/data/" + name.get<std::string>(); }

std::string Sha256(std::span<const std::byte> bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

std::string FileSha256(const std::string& path) {
  const std::string bytes = ReadFile(path);
  return Sha256(std::as_bytes(std::span(bytes)));
}

std::vector<double> SplitWeights(const json& text) {
  return json::parse("[" + text.get<std::string>() + "]").get<std::vector<double>>();
}

std::vector<int32_t> Sequence(const IndexedDataset& dataset, int64_t sequence) {
  std::vector<int32_t> tokens(dataset.Length(sequence));
  dataset.Read(dataset.Start(sequence), tokens, INT32_MAX);
  return tokens;
}

pb::Plan PlanFor(const json& config) {
  pb::Plan plan;
  plan.mutable_training()->set_seq_length(config.at("seq_length"));
  plan.mutable_training()->set_vocab(128256);
  pb::Data& data = *plan.mutable_data();
  data.set_seed(config.at("seed"));
  if (config.contains("dataset")) {
    data.add_paths(Fixture(config.at("dataset")));
  } else {
    for (const json& name : config.at("datasets")) data.add_paths(Fixture(name));
    for (const json& weight : config.at("weights")) data.add_weights(weight);
  }
  for (const double share : SplitWeights(config.at("split"))) data.add_split(share);
  for (const json& count : config.at("requested")) data.add_requested_samples(count);
  return plan;
}

void ExpectSamples(const Samples* samples, const json& expected, int64_t seq_length) {
  ASSERT_EQ(samples == nullptr, expected.is_null());
  if (samples == nullptr) return;
  ASSERT_EQ(samples->size(), expected.at("length"));
  std::vector<int32_t> all;
  std::vector<int32_t> sample(seq_length + 1);
  const json& first = expected.at("first_samples");
  for (int64_t index = 0; index < samples->size(); ++index) {
    samples->Read(index, sample);
    if (index < std::ssize(first)) {
      EXPECT_EQ(json(sample), first.at(index)) << "sample " << index;
    }
    all.insert(all.end(), sample.begin(), sample.end());
  }
  EXPECT_EQ(json(sample), expected.at("last_samples").back());
  EXPECT_EQ(Sha256(std::as_bytes(std::span(all))), expected.at("all_samples_sha256").get<std::string>());
}

void ExpectOrder(const json& cases) {
  ASSERT_FALSE(cases.empty());
  for (const json& expected : cases) {
    SCOPED_TRACE(expected.at("name").dump());
    const pb::Plan plan = PlanFor(expected.at("config"));
    const Datasets datasets = OpenDatasets(plan);
    ExpectSamples(datasets.train.get(), expected.at("train"), plan.training().seq_length());
    ExpectSamples(datasets.validation.samples.get(), expected.at("valid"), plan.training().seq_length());
    ExpectSamples(datasets.test.samples.get(), expected.at("test"), plan.training().seq_length());
  }
}

TEST(MegatronData, ReadsItsFiles) {
  const json files = Reference("indexed_datasets").at("files");
  ASSERT_FALSE(files.empty());
  for (const json& file : files) {
    const IndexedDataset dataset(Fixture(file.at("name")));
    EXPECT_EQ(std::string(TokenTypeName(dataset.token_type())), file.at("dtype").get<std::string>());
    EXPECT_EQ(dataset.sequences(), file.at("sequences"));
    EXPECT_EQ(dataset.documents(), file.at("documents"));
    EXPECT_EQ(dataset.tokens(), file.at("tokens"));
    EXPECT_EQ(json(Sequence(dataset, 0)), file.at("first_sequence"));
    EXPECT_EQ(json(Sequence(dataset, dataset.sequences() - 1)), file.at("last_sequence"));
    std::vector<int64_t> tokens(dataset.tokens());
    dataset.ReadUnchecked(0, tokens);
    EXPECT_EQ(std::accumulate(tokens.begin(), tokens.end(), int64_t{0}), file.at("token_sum"));
  }
}

TEST(MegatronData, WritesTheSameBytes) {
  const json files = Reference("indexed_datasets").at("files");
  const ScratchFolder folder;
  for (const json& file : files) {
    const IndexedDataset dataset(Fixture(file.at("name")));
    DatasetWriter writer(folder / "copy", TokenTypeFor(file.at("vocab_size")));
    for (int64_t sequence = 0; sequence < dataset.sequences(); ++sequence) {
      const std::vector<int32_t> tokens = Sequence(dataset, sequence);
      writer.Append(tokens);
      writer.EndSequence();
      if (tokens.back() == file.at("eod")) writer.EndDocument();
    }
    writer.Finish();
    writer.Publish();
    EXPECT_EQ(FileSha256(folder / "copy.bin"), file.at("bin_sha256").get<std::string>());
    EXPECT_EQ(FileSha256(folder / "copy.idx"), file.at("idx_sha256").get<std::string>());
  }
}

TEST(MegatronData, SplitsAtTheSameSequences) {
  const json cases = Reference("split_counts").at("cases");
  ASSERT_FALSE(cases.empty());
  for (const json& expected : cases) {
    int64_t begin = 0;
    for (const Split split : kSplits) {
      const Range range = SplitRange(SplitWeights(expected.at("split")), split, expected.at("sequences"));
      const json& count = expected.at("counts").at(static_cast<size_t>(split));
      EXPECT_EQ(range.begin, begin) << expected;
      EXPECT_EQ(range.size(), count.is_null() ? 0 : count.get<int64_t>()) << expected;
      begin = range.end;
    }
  }
}

TEST(MegatronData, ShufflesAsNumPy) {
  const json vectors = Reference("dataset_samples").at("shuffle_vectors");
  ASSERT_FALSE(vectors.empty());
  for (const json& expected : vectors) {
    std::mt19937 generator(expected.at("seed").get<uint32_t>());
    for (const char* key : {"shuffled", "then_shuffled_7"}) {
      std::vector<int> values(expected.at(key).size());
      std::iota(values.begin(), values.end(), 0);
      Shuffle(std::span(values), generator);
      EXPECT_EQ(json(values), expected.at(key));
    }
  }
}

// The values are (w / numpy.sum(w))[0] for w = 1 / numpy.arange(1, n + 1). Adding from left to
// right gives other bits for the two longest.
TEST(MegatronData, NormalizesAsNumPy) {
  const std::map<int, double> first_shares = {{5, 0x1.c077975b8fe22p-2},
                                              {11, 0x1.53162cb110fb6p-2},
                                              {130, 0x1.77e08111e42e4p-3},
                                              {300, 0x1.45f9f3be2ac8ap-3}};
  for (const auto& [count, share] : first_shares) {
    std::vector<double> weights(count);
    for (int i = 0; i < count; ++i) weights[i] = 1.0 / (i + 1);
    EXPECT_EQ(Normalize(weights).front(), share) << count;
  }
}

TEST(MegatronData, OrdersOneDatasetAlike) { ExpectOrder(Reference("dataset_samples").at("cases")); }

TEST(MegatronData, OrdersBlendsAlike) { ExpectOrder(Reference("dataset_samples").at("blends")); }

}  // namespace
}  // namespace mplan
