#include "worker/api/routes/routes.h"

#include <functional>
#include <string>
#include <utility>

#include <absl/strings/strip.h>
#include <absl/time/clock.h>

#include "worker/api/routes/json_writer.h"
#include "worker/api/routes/logprobs.h"
#include "worker/api/routes/openai.h"
#include "worker/api/routes/tgi.h"
#include "worker/base/version.h"

namespace lockstep {
namespace {

using Handler = decltype(HttpRoute::handler);
using Outcome = Service::Outcome;

// For a route that takes JSON, and time.
Handler OnPool(Service& service,
               std::function<absl::StatusOr<Outcome>(const Intake&, const Body&,
                                                     const std::string& id, const MemoryCheck&)>
                   route) {
  return [&service, route = std::move(route)](const std::shared_ptr<HttpCall>& call,
                                              std::string text) {
    const auto work = [route, id = call->request_id()](const Intake& intake, std::string text,
                                                       Charge& charge) -> absl::StatusOr<Outcome> {
      ASSIGN_OR_RETURN(const Body body, Body::Parse(std::move(text), charge));
      return route(intake, body, id, charge.CheckOnTop());
    };
    service.Handle(work, call, std::move(text));
  };
}

Handler Tgi(Service& service, TgiRoute route) {
  return OnPool(service, [route](const Intake& intake, const Body& body, const std::string& /*id*/,
                                 const MemoryCheck& check) {
    return TgiGenerate(route, intake, body, check);
  });
}

// For a route that tells about the server, once it has a model.
Handler Report(const Service& service,
               std::function<absl::StatusOr<absl::Cord>(const HttpCall&)> describe) {
  return [&service, describe = std::move(describe)](const std::shared_ptr<HttpCall>& call,
                                                    const std::string& /*body*/) {
    const absl::StatusOr<absl::Cord> answer =
        service.is_loaded() ? describe(*call) : service.Availability();
    answer.ok() ? call->Finish(*answer) : call->Fail(answer.status());
  };
}

absl::StatusOr<Outcome> Tokenize(const Intake& intake, const Body& body, const std::string& /*id*/,
                                 const MemoryCheck& check) {
  const ServedModel& model = intake.model();
  RETURN_IF_ERROR(CheckModelName(model, body["model"].Text().value_or("")));
  const bool is_chat = static_cast<bool>(body["messages"]);
  if (is_chat == static_cast<bool>(body["prompt"])) {
    body["prompt"].Refuse(" or messages is needed, but not both");
  }
  RefuseUnsupported(body.root(), {{{"chat_template"}}});
  TextPrompt prompt = {.text = body["prompt"].Text().value_or("")};
  const bool add_special_tokens = body["add_special_tokens"].Bool().value_or(!is_chat);
  const bool names_tokens = body["return_token_strs"].Bool().value_or(false);
  RETURN_IF_ERROR(body.status());

  if (is_chat) {
    ASSIGN_OR_RETURN(prompt, RenderChat(model, body.json(), check));
  }
  prompt.add_special_tokens = add_special_tokens;
  ASSIGN_OR_RETURN(
      const std::vector<TokenId> ids,
      EncodePrompt(model, is_chat ? "messages" : "prompt", std::move(prompt), std::nullopt, check));
  constexpr size_t kBytesPerId = 32;  // As a number, and as text that grows.
  RETURN_IF_ERROR(check(ids.size() * kBytesPerId));
  JsonObject answer = JsonObject()
                          .Add("count", ids.size())
                          .Add("max_model_len", intake.limits().max_model_len)
                          .Add("tokens", std::span(ids));
  if (names_tokens) {
    JsonList names;
    for (const TokenId id : ids) names.Add(TokenNamer{model.tokenizer.get()}.Name(id));
    answer.Add("token_strs", names);
  }
  return JsonText(answer).text();
}

absl::StatusOr<Outcome> Detokenize(const Intake& intake, const Body& body,
                                   const std::string& /*id*/, const MemoryCheck& check) {
  RETURN_IF_ERROR(CheckModelName(intake.model(), body["model"].Text().value_or("")));
  body["tokens"].Require();
  const std::vector<TokenId> ids = body["tokens"].TokenIds();
  RETURN_IF_ERROR(body.status());
  ASSIGN_OR_RETURN(const std::string text,
                   DecodeTokens(intake.model(), intake.limits(), "tokens", ids,
                                /*skip_special_tokens=*/false, check));
  return JsonText(JsonObject().Add("prompt", text)).text();
}

JsonObject DescribeModel(const Intake& intake, absl::string_view name) {
  return JsonObject()
      .Add("id", name)
      .Add("object", "model")
      .Add("created", absl::ToUnixSeconds(absl::Now()))
      .Add("owned_by", "lockstep")
      .Add("root", intake.model().source)
      .Add("parent", nullptr)
      .Add("max_model_len", intake.limits().max_model_len);
}

}  // namespace

std::vector<HttpRoute> HttpRoutes(Service& service) {
  const Handler models = Report(service, [&](const HttpCall&) {
    JsonList all;
    for (const std::string& name : service.intake().model().names) {
      all.Add(DescribeModel(service.intake(), name));
    }
    return JsonText(JsonObject().Add("object", "list").Add("data", all)).text();
  });
  const Handler model = Report(service, [&](const HttpCall& call) -> absl::StatusOr<absl::Cord> {
    const absl::string_view name = absl::StripPrefix(call.path(), "/v1/models/");
    RETURN_IF_ERROR(CheckModelName(service.intake().model(), name));
    return JsonText(DescribeModel(service.intake(), name)).text();
  });
  const Handler info =
      Report(service, [&](const HttpCall&) { return JsonText(TgiInfo(service)).text(); });
  const Handler version = Report(service, [](const HttpCall&) {
    return JsonText(JsonObject().Add("version", Release())).text();
  });
  const Handler health = Report(service, [&](const HttpCall&) -> absl::StatusOr<absl::Cord> {
    RETURN_IF_ERROR(service.Availability());
    return absl::Cord();
  });
  const Handler metrics = Report(service, [&](const HttpCall&) {
    return absl::Cord(service.metrics().Scrape(service.engine(), service.load()));
  });

  const auto probe = [](const char* path, const Handler& handler) {
    return HttpRoute{.method = "GET", .path = path, .handler = handler, .is_probe = true};
  };
  // Load balancers and scrapers have no key.
  const auto open = [&](const char* path, const Handler& handler, const char* content_type) {
    HttpRoute route = probe(path, handler);
    route.content_type = content_type;
    route.needs_key = false;
    return route;
  };
  return {
      {"POST", "/v1/completions", OnPool(service, Complete)},
      {"POST", "/v1/chat/completions", OnPool(service, Chat)},
      {"POST", "/tokenize", OnPool(service, Tokenize)},
      {"POST", "/detokenize", OnPool(service, Detokenize)},
      {"POST", "/", Tgi(service, TgiRoute::kRoot), TgiError},
      {"POST", "/generate", Tgi(service, TgiRoute::kGenerate), TgiError},
      {"POST", "/generate_stream", Tgi(service, TgiRoute::kGenerateStream), TgiError},
      probe("/v1/models", models),
      probe("/v1/models/", models),
      probe("/v1/models/*", model),
      probe("/info", info),
      probe("/version", version),
      open("/", health, "text/plain"),
      open("/health", health, "text/plain"),
      open("/ping", health, "text/plain"),
      open("/metrics", metrics, "text/plain; version=0.0.4; charset=utf-8"),
  };
}

}  // namespace lockstep
