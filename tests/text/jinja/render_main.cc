// render_chat_template FOLDER... renders each folder's chat template for test_against_jinja2.py.
//
// Standard input is a JSON list of sets of variables. Each folder gets one line of output: a list
// with {"text": ...} or {"error": ...} for each set.
#include <iostream>
#include <iterator>
#include <string>

#include <nlohmann/json.hpp>

#include "worker/base/json.h"
#include "worker/text/chat_template.h"

int main(int argc, char** argv) {
  using lockstep::Json;
  const std::string input(std::istreambuf_iterator<char>(std::cin), {});
  const Json requests = lockstep::ParseJson(input, "standard input").value();
  for (int i = 1; i < argc; ++i) {
    const auto chat_template = lockstep::ChatTemplate::Load(argv[i]);
    Json results = Json::array();
    for (const Json& variables : requests) {
      const absl::StatusOr<std::string> text =
          chat_template.ok() ? (*chat_template)->Render(variables) : chat_template.status();
      results.emplace_back()[text.ok() ? "text" : "error"] =
          text.value_or(std::string(text.status().message()));
    }
    std::cout << lockstep::ToJsonLine(results) << '\n';
  }
}
