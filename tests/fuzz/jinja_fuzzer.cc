// A JSON object of variables on the first line, and a template on the rest. It is refused in one
// line, or gives valid UTF-8 within its limits, and the same again.
#include <string>
#include <utility>

#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "tests/fuzz/support.h"
#include "worker/base/json.h"
#include "worker/base/utf8.h"
#include "worker/text/jinja/template.h"

namespace lockstep {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::pair<absl::string_view, absl::string_view> input =
      absl::StrSplit(AsText(data, size), absl::MaxSplits('\n', 1));
  const auto& [first_line, source] = input;
  const auto parsed = jinja::Template::Parse(source);
  if (!parsed.ok()) {
    CheckRefusal(parsed.status());
    return 0;
  }
  Json variables = ParseClientJson(first_line, "variables").value_or(nullptr);
  if (!variables.is_object()) variables = Json::object();
  const jinja::Limits limits{
      .max_steps = 20'000, .max_text_bytes = 1 << 16, .max_memory_bytes = 1 << 20};
  const absl::StatusOr<std::string> text = parsed->Render({&variables}, limits);
  if (!text.ok()) {
    CheckRefusal(text.status());
    return 0;
  }
  CHECK_EQ(ValidUtf8Size(*text), text->size());
  CHECK_LE(text->size(), limits.max_text_bytes);
  if (!absl::StrContains(source, "strftime_now"))
    CHECK(parsed->Render({&variables}, limits) == text);
  return 0;
}

}  // namespace lockstep
