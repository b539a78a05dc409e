// Reads Parquet's pages themselves. Arrow's arrays would copy each text, and would gather all of a
// dictionary column's texts in memory.
#include <arrow/memory_pool.h>
#include <parquet/column_reader.h>
#include <parquet/exception.h>
#include <parquet/file_reader.h>
#include <parquet/metadata.h>

#include <array>
#include <utility>

#include "runtime/data/mdata/tables/formats.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

constexpr int kValuesAtOnce = 256;

parquet::ReaderProperties PageByPage() {
  parquet::ReaderProperties properties(arrow::system_memory_pool());
  // Without it, a row group's whole column is read at once.
  properties.enable_buffered_stream();
  properties.set_buffer_size(kMiB / 4);
  properties.set_page_checksum_verification(true);
  return properties;
}

// Older writers leave strings unmarked.
bool HoldsStrings(const parquet::ColumnDescriptor& leaf) {
  const parquet::LogicalType& type = *leaf.logical_type();
  return leaf.physical_type() == parquet::Type::BYTE_ARRAY &&
         (type.is_string() || type.is_none() || type.is_enum() || type.is_JSON());
}

// Null for a struct, a map, or a list of anything but single values.
const parquet::schema::Node* LeafOf(const parquet::schema::Node& field) {
  const parquet::schema::Node* node = &field;
  // A list is a group that holds a repeated value, or a repeated group of one value.
  for (int depth = 0; node->is_group() && field.logical_type()->is_list() && depth < 2; ++depth) {
    const auto& group = static_cast<const parquet::schema::GroupNode&>(*node);
    if (group.field_count() != 1) return nullptr;
    node = group.field(0).get();
  }
  return node->is_group() ? nullptr : node;
}

class ParquetTable final : public Table {
 public:
  explicit ParquetTable(TableFile file) : file_(std::move(file)) {
    try {
      reader_ = parquet::ParquetFileReader::Open(file_.bytes, PageByPage());
      ChooseLeaf(*reader_->metadata()->schema());
    } catch (const parquet::ParquetException& error) {
      file_.RefuseDamage("in its footer", error.what());
    }
    rows_ = reader_->metadata()->num_rows();
  }

  int64_t Read(Batcher& batcher) override {
    if (is_null_) return batcher.IsKeeping() ? rows_ : 0;
    const parquet::FileMetaData& metadata = *reader_->metadata();
    int group = 0;
    const auto place = [&] {
      return fmt::format("after row {}, in row group {} of {}", row_, group + 1, metadata.num_row_groups());
    };
    try {
      for (; group < metadata.num_row_groups(); ++group) {
        const int64_t last = row_ + metadata.RowGroup(group)->num_rows();
        if (last == row_ || batcher.MaySkipTo(Interpolate(file_.size, last, rows_))) {
          row_ = last;
          continue;
        }
        ReadGroup(group, batcher);
        if (batcher.IsDone()) return nulls_;
        if (row_ != last) file_.RefuseDamage(place(), fmt::format("the group should end with row {}", last));
      }
    } catch (const parquet::ParquetException& error) {
      file_.RefuseDamage(place(), error.what());
    }
    if (row_ != rows_)
      file_.RefuseDamage("in its footer", fmt::format("it lists {} rows of {}", rows_, row_));
    return nulls_;
  }

 private:
  void ChooseLeaf(const parquet::SchemaDescriptor& schema) {
    const parquet::schema::GroupNode& root = *schema.group_node();
    std::vector<std::string> names(root.field_count());
    for (int index = 0; index < root.field_count(); ++index) names[index] = root.field(index)->name();
    const parquet::schema::Node& field = *root.field(file_.FindColumn(names));
    const parquet::schema::Node* node = LeafOf(field);
    if (node == nullptr) file_.RefuseType("a nested one");
    leaf_ = schema.ColumnIndex(*node);
    const parquet::ColumnDescriptor& leaf = *schema.Column(leaf_);
    if (leaf.max_repetition_level() > 1) file_.RefuseType("a nested one");
    is_list_ = leaf.max_repetition_level() == 1;
    // A writer that saw only nulls gives the column no other type.
    is_null_ = leaf.logical_type()->is_null();
    if (!is_null_ && !HoldsStrings(leaf))
      file_.RefuseType((is_list_ ? "a list of " : "") + parquet::TypeToString(leaf.physical_type()));
    is_optional_ = field.is_optional();
    present_level_ = leaf.max_definition_level();
  }

  // Each entry of a column has a definition level, which is lower for a null or an empty list, and a
  // repetition level, which is 0 where a row starts. Only entries that are present have a value.
  void ReadGroup(int group, Batcher& batcher) {
    const std::shared_ptr<parquet::ColumnReader> column = reader_->RowGroup(group)->Column(leaf_);
    auto& strings = static_cast<parquet::ByteArrayReader&>(*column);
    std::array<int16_t, kValuesAtOnce> definitions{};
    std::array<int16_t, kValuesAtOnce> repetitions{};
    std::array<parquet::ByteArray, kValuesAtOnce> values;
    const int64_t before = row_;
    const auto add = [&](std::string_view text, TextEnd end) {
      batcher.Add(text, row_, end, Interpolate(file_.size, row_, rows_));
    };
    const auto end_list = [&] {
      if (is_list_ && row_ > before) add("", TextEnd::kDocument);
    };
    while (!batcher.IsDone() && strings.HasNext()) {
      int64_t present = 0;
      const int64_t entries =
          strings.ReadBatch(kValuesAtOnce, definitions.data(), repetitions.data(), values.data(), &present);
      if (entries == 0) throw parquet::ParquetException("a page has fewer values than it lists");
      for (int64_t entry = 0, value = 0; entry < entries; ++entry) {
        if (repetitions[entry] == 0) {
          end_list();
          ++row_;
        }
        if (is_optional_ && definitions[entry] == 0 && batcher.IsKeeping()) ++nulls_;
        std::string_view text;
        if (definitions[entry] == present_level_) {
          if (value == present) throw parquet::ParquetException("a page has fewer values than it lists");
          text = std::string_view(values[value++]);
        }
        add(text, is_list_ ? TextEnd::kSequence : TextEnd::kDocument);
      }
    }
    end_list();
  }

  TableFile file_;
  std::unique_ptr<parquet::ParquetFileReader> reader_;
  int leaf_ = 0;
  bool is_null_ = false;
  bool is_list_ = false;
  bool is_optional_ = false;
  int16_t present_level_ = 0;
  int64_t rows_ = 0;
  int64_t row_ = 0;  // The one being read, from 1.
  int64_t nulls_ = 0;
};

}  // namespace

std::unique_ptr<Table> OpenParquet(TableFile file) { return std::make_unique<ParquetTable>(std::move(file)); }

}  // namespace mplan
