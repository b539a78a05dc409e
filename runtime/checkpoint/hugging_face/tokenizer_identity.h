#pragma once

#include "runtime/checkpoint/hugging_face/tokenizer_description.h"
#include "runtime/data/tokenizer_record.h"

namespace mplan {

// The fingerprint covers each ordinary token's id and text. It leaves out added tokens and markers such as
// `<s>` or `[INST]`, which a base model and its chat model spell differently, and the rules for cutting text,
// which each converter writes in its own way. The name also says whether a start token is added.
TokenizerRecord RecordOf(const DescribedTokenizer& tokenizer);

bool AddsStartToken(const TokenizerRecord& record);

}  // namespace mplan
