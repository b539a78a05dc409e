#pragma once

#include <string>

#include "runtime/train/resources.h"

namespace mplan {

// "8 ranks as tensor 2 x pipeline 2 x data 2"
std::string DescribeLayout(const pb::Plan& plan);

void PrintFallbacks(const Executor& executor);

// What is about to be trained, and where.
void PrintSummary(const Resources& run);
void PrintEvaluationSummary(const Resources& run);

}  // namespace mplan
