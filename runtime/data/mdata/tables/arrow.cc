// Reads Arrow's IPC formats, a record batch at a time.
#include <arrow/array.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>

#include <optional>
#include <utility>

#include "runtime/data/mdata/tables/formats.h"
#include "support/error.h"

namespace mplan {
namespace {

using arrow::Type;

constexpr std::string_view kEndOfStream{"\xff\xff\xff\xff\0\0\0\0", 8};

bool IsString(const arrow::DataType& type) {
  if (type.id() == Type::DICTIONARY)
    return IsString(*static_cast<const arrow::DictionaryType&>(type).value_type());
  return arrow::is_base_binary_like(type.id()) || arrow::is_binary_view_like(type.id());
}

bool IsList(const arrow::DataType& type) {
  return type.id() == Type::LIST || type.id() == Type::LARGE_LIST || type.id() == Type::FIXED_SIZE_LIST;
}

// Nothing for a null.
std::optional<std::string_view> StringAt(const arrow::Array& array, int64_t index) {
  if (array.IsNull(index)) return std::nullopt;
  if (array.type_id() == Type::DICTIONARY) {
    const auto& coded = static_cast<const arrow::DictionaryArray&>(array);
    return StringAt(*coded.dictionary(), coded.GetValueIndex(index));
  }
  if (arrow::is_binary_view_like(array.type_id()))
    return static_cast<const arrow::BinaryViewArray&>(array).GetView(index);
  if (arrow::is_large_binary_like(array.type_id()))
    return static_cast<const arrow::LargeBinaryArray&>(array).GetView(index);
  return static_cast<const arrow::BinaryArray&>(array).GetView(index);
}

std::shared_ptr<arrow::Array> ListAt(const arrow::Array& array, int64_t index) {
  if (array.type_id() == Type::LIST) return static_cast<const arrow::ListArray&>(array).value_slice(index);
  if (array.type_id() == Type::LARGE_LIST)
    return static_cast<const arrow::LargeListArray&>(array).value_slice(index);
  return static_cast<const arrow::FixedSizeListArray&>(array).value_slice(index);
}

class ArrowTable final : public Table {
 public:
  ArrowTable(TableFile file, bool stream) : file_(std::move(file)), is_stream_(stream) {
    if (is_stream_) RequireEndOfStream();
    options_.memory_pool = arrow::system_memory_pool();
    options_.use_threads = false;
    const std::shared_ptr<arrow::Schema> schema = is_stream_ ? OpenStream()->schema() : OpenFile()->schema();
    const int index = file_.FindColumn(schema->field_names());
    const arrow::DataType& type = *schema->field(index)->type();
    // A writer that saw only nulls gives the column no other type.
    if (type.id() != Type::NA && !IsString(IsList(type) ? *type.field(0)->type() : type))
      file_.RefuseType(type.ToString());
    options_.included_fields = {index};
  }

  int64_t Read(Batcher& batcher) override {
    if (is_stream_) {
      ReadStream(batcher);
    } else {
      ReadFile(batcher);
    }
    return nulls_;
  }

 private:
  // A stream that is cut between two batches would otherwise pass for a whole one.
  void RequireEndOfStream() const {
    const int64_t length = std::min(file_.size, std::ssize(kEndOfStream));
    if (file_.Require(file_.bytes->ReadAt(file_.size - length, length), "at its end")->ToString() !=
        kEndOfStream)
      file_.RefuseDamage("at its end",
                         "it lacks the marker that a writer adds when it closes an Arrow stream");
  }

  // Unlike the file, a stream over it allocates no more than is left, whatever a damaged length asks for.
  std::shared_ptr<arrow::ipc::RecordBatchStreamReader> OpenStream() {
    stream_ =
        file_.Require(arrow::io::RandomAccessFile::GetStream(file_.bytes, 0, file_.size), "at its start");
    return file_.Require(arrow::ipc::RecordBatchStreamReader::Open(stream_, options_), "in its schema");
  }

  std::shared_ptr<arrow::ipc::RecordBatchFileReader> OpenFile() const {
    return file_.Require(arrow::ipc::RecordBatchFileReader::Open(file_.bytes, options_), "in its footer");
  }

  std::string Place() const { return fmt::format("after row {}", row_); }

  void ReadStream(Batcher& batcher) {
    const auto reader = OpenStream();
    int64_t start = 0;
    while (const auto batch = file_.Require(reader->Next(), Place())) {
      const int64_t end = file_.Require(stream_->Tell(), Place());
      ReadBatch(*batch, std::exchange(start, end), end, batcher);
      if (batcher.IsDone()) return;
    }
    if (file_.Require(stream_->Tell(), Place()) != file_.size)
      file_.RefuseDamage(Place(), "the stream ends there, but the file goes on, as when files are joined");
  }

  void ReadFile(Batcher& batcher) {
    const auto reader = OpenFile();
    const int batches = reader->num_record_batches();
    for (int index = 0; index < batches && !batcher.IsDone(); ++index) {
      ReadBatch(*file_.Require(reader->ReadRecordBatch(index), Place()),
                Interpolate(file_.size, index, batches), Interpolate(file_.size, index + 1, batches),
                batcher);
    }
  }

  // The batch lies between those positions of the file.
  void ReadBatch(const arrow::RecordBatch& batch, int64_t start, int64_t end, Batcher& batcher) {
    if (batcher.MaySkipTo(end)) {
      row_ += batch.num_rows();
      return;
    }
    // The reader trusts the offsets in a batch.
    if (const arrow::Status status = batch.ValidateFull(); !status.ok())
      file_.RefuseDamage(Place(), status.message());
    const std::shared_ptr<arrow::Array> column = batch.column(0);
    for (int64_t index = 0; index < column->length(); ++index) {
      ++row_;
      const int64_t position = start + Interpolate(end - start, index + 1, column->length());
      std::optional<std::string_view> text = "";
      if (IsList(*column->type()) && column->IsValid(index)) {
        const std::shared_ptr<arrow::Array> list = ListAt(*column, index);
        for (int64_t sentence = 0; sentence < list->length(); ++sentence)
          batcher.Add(StringAt(*list, sentence).value_or(""), row_, TextEnd::kSequence, position);
      } else {
        text = StringAt(*column, index);
      }
      if (!text && batcher.IsKeeping()) ++nulls_;
      batcher.Add(text.value_or(""), row_, TextEnd::kDocument, position);
    }
  }

  TableFile file_;
  bool is_stream_;
  std::shared_ptr<arrow::io::InputStream> stream_;
  arrow::ipc::IpcReadOptions options_ = arrow::ipc::IpcReadOptions::Defaults();
  int64_t row_ = 0;  // The one being read, from 1.
  int64_t nulls_ = 0;
};

}  // namespace

std::unique_ptr<Table> OpenArrow(TableFile file, bool stream) {
  return std::make_unique<ArrowTable>(std::move(file), stream);
}

}  // namespace mplan
