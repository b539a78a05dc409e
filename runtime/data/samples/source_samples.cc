#include "runtime/data/samples/source_samples.h"

#include <algorithm>
#include <utility>

#include "runtime/data/samples/source_order.h"

namespace mplan {

SourceSamples::SourceSamples(std::shared_ptr<const IndexedDataset> dataset, Range sequences,
                             const SampleFormat& format, Table table)
    : dataset_(std::move(dataset)),
      sequences_(sequences),
      epoch_tokens_(dataset_->TokensIn(sequences)),
      format_(format),
      table_(std::move(table)),
      order_(table_.Array<uint32_t>(SourceArrays::kSequences)),
      landmarks_(table_.Array<int64_t>(SourceArrays::kLandmarks)),
      part_starts_(table_.Array<int64_t>(SourceArrays::kPartStarts)),
      part_offsets_(table_.Array<int64_t>(SourceArrays::kPartOffsets)),
      windows_(table_.Array<uint32_t>(SourceArrays::kWindows)),
      wide_windows_(table_.Array<uint64_t>(SourceArrays::kWideWindows)),
      first_end_(table_.At(table_.Array<int64_t>(SourceArrays::kFirstEnd), 0)) {}

void SourceSamples::Read(int64_t index, std::span<int32_t> tokens) const {
  CheckSampleIndex(*this, index);
  try {
    VisitSample(index, [this, &tokens](int64_t sequence, Range piece) {
      dataset_->Read(dataset_->Start(sequence) + piece.begin, tokens.first(piece.size()), format_.vocab);
      tokens = tokens.subspan(piece.size());
    });
  } catch (const Error&) {
    dataset_->RequireUnchanged();  // If it has changed, that is the cause.
    throw;
  }
  dataset_->RequireUnchanged();
  table_.RequireReadable();
}

SampleOrigin SourceSamples::OriginOf(int64_t index) const {
  SampleOrigin origin{.dataset = dataset_->prefix()};
  VisitSample(index, [this, &origin](int64_t sequence, Range /*piece*/) {
    origin.documents.push_back(dataset_->DocumentOf(sequence));
  });
  return origin;
}

void SourceSamples::VisitSample(int64_t index, const Visitor& visit) const {
  const uint64_t window = windows_.empty() ? table_.At(wide_windows_, index) : table_.At(windows_, index);
  if (std::cmp_greater_equal(window, size())) table_.RefuseDamage();
  int64_t offset = static_cast<int64_t>(window) * format_.seq_length;
  int64_t end = 0;
  int64_t left = format_.seq_length;
  for (int64_t part = std::ranges::upper_bound(part_offsets_, offset) - part_offsets_.begin() - 1; left > 0;
       ++part) {
    const int64_t start = table_.At(part_starts_, part) + offset - table_.At(part_offsets_, part);
    const int64_t count = std::min(table_.At(part_offsets_, part + 1) - offset, left);
    if (count <= 0) table_.RefuseDamage();
    VisitStream(start, count, visit);
    left -= count;
    offset += count;
    end = start + count;
  }
  // The last label is what really follows, whether or not that is unread. The epoch that follows another
  // may not have been drawn yet, so the start of the stream stands in for it.
  VisitStream(end >= first_end_ && end % epoch_tokens_ == 0 ? 0 : end, 1, visit);
}

void SourceSamples::VisitStream(int64_t start, int64_t count, const Visitor& visit) const {
  const int64_t landmark = std::ranges::upper_bound(landmarks_, start) - landmarks_.begin() - 1;
  int64_t skip = start - table_.At(landmarks_, landmark);
  for (int64_t place = landmark * SourceArrays::kLandmarkInterval; count > 0; ++place) {
    const int64_t sequence = sequences_.begin + table_.At(order_, place);
    if (sequence >= sequences_.end) table_.RefuseDamage();
    const int64_t length = dataset_->Length(sequence);
    if (skip >= length) {
      skip -= length;
      continue;
    }
    const int64_t taken = std::min(length - skip, count);
    visit(sequence, {skip, skip + taken});
    count -= taken;
    skip = 0;
  }
}

}  // namespace mplan
