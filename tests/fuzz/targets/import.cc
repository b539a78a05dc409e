// run.sh, which may also be a list of flags or a log, and the files that it names. With a file `words`, it is
// imported as with --words.
#include "compiler/import/import.h"

#include <stdexcept>

#include "schema/error.h"
#include "tests/fuzz/driver/files.h"

namespace mplan::fuzz {

void Consume(const std::string& input) {
  Files files = Unpack(input);
  Lay(files);
  const ImportRequest request{
      .input = "run.sh", .arguments = Lines(files["arguments"]), .environment = {{"HOME", "/home/user"}}};
  importer::Session session{request};
  const bool imported = (files.contains("words") ? ImportWords(session) : ImportConfig(session)).has_value();
  const std::string messages = session.report.Render();
  if (!imported && !session.report.has_errors())
    throw std::logic_error("a script was refused without a reason");
  if (!imported) throw Error("{}", messages);
}

void Mutate(std::string& input, Random& random, const ByteMutator& mutate_bytes) {
  MutateFiles(input, random, mutate_bytes);
}

}  // namespace mplan::fuzz
