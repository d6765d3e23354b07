// A byte of options, a byte that says how to cut, and a reply. The parts do not depend on the cuts,
// and no text is lost.
#include <random>

#include "tests/fuzz/support.h"
#include "tests/text/reply_parts.h"

namespace lockstep {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < 2) return 0;
  const ReplyParser::Options options = OptionsFromBits(data[0]);
  absl::string_view text = AsText(data + 2, size - 2);
  text = text.substr(0, ValidUtf8Size(text));
  const ReplyParts parts = ParseWhole(options, text);
  std::minstd_rand random(data[1]);
  CHECK_EQ(ParseInPieces(options, text, [&] { return random() % 8; }), parts);
  CHECK(KeepsAllText(options, text, parts)) << parts;
  CHECK(!options.single_call || parts.calls.size() <= 1) << parts;
  return 0;
}

}  // namespace lockstep
