// render_chat_template MODE PATH... renders templates for the Python tests of this folder.
//
// Standard input is a JSON list of requests. Each path gets one line of output: a list with
// {"text": ...} or {"error": ...} for each request. The modes:
//   jinja     PATH is a template's file, and a request is its variables.
//   template  PATH is a model's folder, and a request is the variables for its ChatTemplate.
//   chat      The same, with requests in OpenAI's form.
//   reply     A request maps each PATH to a reply of that model, and "text" is its parts, as JSON.
#include <iostream>
#include <iterator>
#include <string>

#include <nlohmann/json.hpp>

#include "worker/base/file.h"
#include "worker/base/json.h"
#include "worker/base/status.h"
#include "worker/text/chat/chat_template.h"
#include "worker/text/chat/conversation.h"
#include "worker/text/chat/reply_parser.h"
#include "worker/text/jinja/template.h"

namespace lockstep {
namespace {

constexpr const char* kToolFormats[] = {"none", "hermes", "llama3", "mistral"};

std::string ParseReply(const ChatTemplate& chat_template, const std::string& reply) {
  ReplyParser parser({.format = chat_template.reply_format()});
  Json parts = {{"tool_format", kToolFormats[static_cast<int>(chat_template.reply_format().tools)]},
                {"calls", Json::array()}};
  std::string reasoning;
  std::string content;
  for (const ReplyDelta& delta : {parser.Push(reply), parser.Flush()}) {
    reasoning += delta.reasoning;
    content += delta.content;
    for (const ToolCallDelta& call : delta.tool_calls) {
      parts["calls"].push_back(Json::array({call.name, call.arguments}));
    }
  }
  parts["reasoning"] = reasoning;
  parts["content"] = content;
  return ToJsonLine(parts);
}

template <typename Template, typename Render>
void PrintResults(const absl::StatusOr<Template>& loaded, const Json& requests, Render render) {
  Json results = Json::array();
  for (Json request : requests) {
    const absl::StatusOr<std::string> text =
        loaded.ok() ? render(*loaded, request) : loaded.status();
    results.emplace_back()[text.ok() ? "text" : "error"] =
        text.value_or(std::string(text.status().message()));
  }
  std::cout << ToJsonLine(results) << '\n';
}

void Run(const std::string& mode, const char* path, const Json& requests) {
  if (mode == "jinja") {
    PrintResults(jinja::Template::Parse(ReadTextFile(path).value()), requests,
                 [](const auto& parsed, Json& request) { return parsed.Render({&request}); });
    return;
  }
  PrintResults(ChatTemplate::Load(path), requests,
               [&](const auto& loaded, Json& request) -> absl::StatusOr<std::string> {
                 if (mode == "template") return loaded->Render(request);
                 if (mode == "chat") return RenderConversation(*loaded, request);
                 return ParseReply(*loaded, request.at(path));
               });
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  const std::string input(std::istreambuf_iterator<char>(std::cin), {});
  const lockstep::Json requests = lockstep::ParseJson(input, "standard input").value();
  for (int i = 2; i < argc; ++i) lockstep::Run(argv[1], argv[i], requests);
}
