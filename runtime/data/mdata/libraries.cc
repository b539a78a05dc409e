#include "runtime/data/mdata/libraries.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>
#include <zlib.h>
#include <zstd.h>

#include "runtime/data/mdata/tables/table.h"

namespace mplan {

std::vector<Library> Libraries() {
  return {{"Apache Arrow", ArrowVersion()},
          {"SentencePiece", MPLAN_SENTENCEPIECE_VERSION},
          {"PCRE2", std::to_string(PCRE2_MAJOR) + "." + std::to_string(PCRE2_MINOR)},
          {"utf8proc", utf8proc_version()},
          {"zlib", zlibVersion()},
          {"zstd", ZSTD_versionString()}};
}

}  // namespace mplan
