// The dataset that `mdata tokenize` or `mdata merge` writes.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "runtime/data/dataset_writer.h"
#include "runtime/data/mdata/interrupt_cleanup.h"

namespace mplan {

// Throws if the prefix names a folder.
void RequireFileName(const std::string& prefix);

// Nothing is left of it after an error or a signal. Make it before any thread.
class Output {
 public:
  // Without `force`, it refuses to replace any file.
  Output(const std::string& prefix, TokenType type, bool force);

  DatasetWriter& writer() { return writer_; }
  // `part` is stored in the record, unless it is null.
  void Publish(const TokenizerRecord& tokenizer, const nlohmann::json& part = nullptr);
  // "wrote a.bin and a.idx: 2 documents, 9 tokens"
  std::string Summary() const;

 private:
  std::string prefix_;
  bool force_;
  InterruptCleanup cleanup_;
  DatasetWriter writer_;
};

}  // namespace mplan
