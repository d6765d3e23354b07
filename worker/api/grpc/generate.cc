#include "worker/api/grpc/generate.h"

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "worker/api/grpc/reply.h"
#include "worker/api/grpc/request.h"
#include "worker/api/grpc/serialization.h"
#include "worker/api/grpc/status.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

using Outcome = Service::Outcome;

absl::StatusOr<Outcome> Answer(const google::protobuf::Message& response, Charge& charge) {
  RETURN_IF_ERROR(charge.Resize(charge.size() + static_cast<int64_t>(response.ByteSizeLong())));
  return Serialize(response);
}

FieldNames NamesFor(const Prompt& prompt) {
  const auto* text = std::get_if<TextPrompt>(&prompt);
  return {.prompt = text != nullptr && text->is_chat ? "messages" : "prompt"};
}

absl::StatusOr<Outcome> Generate(bool streams, const Intake& intake, std::string bytes,
                                 Charge& charge) {
  v1::GenerateRequest request;
  RETURN_IF_ERROR(Parse(std::move(bytes), request, charge));
  const MemoryCheck check = charge.CheckOnTop();
  ASSIGN_OR_RETURN(Prompt prompt, TakePrompt(intake.model(), request, check));
  GenerationOptions options = ReadOptions(request.sampling());
  options.names = NamesFor(prompt);

  Query query = {.streams = streams};
  ASSIGN_OR_RETURN(query.choices, intake.Prepare(std::move(prompt), options, check));
  const Request& only = query.choices.front().request;
  auto reply = std::make_unique<GrpcReply>(only.prompt, options.logprobs.has_value());
  query.reply_bytes = static_cast<int64_t>(only.prompt.size() * sizeof(TokenId));
  query.logprobs_bytes = reply->MaxLogprobsBytes(only, intake.limits(), streams);
  query.reply = std::move(reply);
  return query;
}

absl::StatusOr<Outcome> Tokenize(const Intake& intake, std::string bytes, Charge& charge) {
  v1::TokenizeRequest request;
  RETURN_IF_ERROR(Parse(std::move(bytes), request, charge));
  const MemoryCheck check = charge.CheckOnTop();
  ASSIGN_OR_RETURN(Prompt prompt, TakePrompt(intake.model(), request, check));
  const absl::string_view field = NamesFor(prompt).prompt;
  ASSIGN_OR_RETURN(const std::vector<TokenId> ids,
                   EncodePrompt(intake.model(), field, std::move(prompt), std::nullopt, check));
  RETURN_IF_ERROR(check(2 * ids.size() * sizeof(TokenId)));
  v1::TokenizeResponse response;
  response.mutable_token_ids()->Assign(ids.begin(), ids.end());
  response.set_max_model_len(intake.limits().max_model_len);
  return Answer(response, charge);
}

absl::StatusOr<Outcome> Detokenize(const Intake& intake, std::string bytes, Charge& charge) {
  v1::DetokenizeRequest request;
  RETURN_IF_ERROR(Parse(std::move(bytes), request, charge));
  const std::span ids(request.token_ids().data(), request.token_ids_size());
  v1::DetokenizeResponse response;
  ASSIGN_OR_RETURN(*response.mutable_text(),
                   DecodeTokens(intake.model(), intake.limits(), "token_ids", ids,
                                request.skip_special_tokens(), charge.CheckOnTop()));
  return Answer(response, charge);
}

void GetStatus(const Service& service, const std::shared_ptr<Call>& call,
               const std::string& /*request*/) {
  if (!service.is_loaded()) return call->Fail(service.Availability());
  call->Finish(
      Serialize(DescribeServer(service.intake().model(), service.engine(), service.load())));
}

}  // namespace

RpcService GenerateService(Service& service) {
  const auto on_pool = [&service](Service::Work work) {
    return std::bind_front(&Service::Handle, &service, std::move(work));
  };
  return {kGenerateServiceName,
          {{"Generate", on_pool(std::bind_front(Generate, /*streams=*/false))},
           {"GenerateStream", on_pool(std::bind_front(Generate, /*streams=*/true))},
           {"Tokenize", on_pool(Tokenize)},
           {"Detokenize", on_pool(Detokenize)},
           {"GetStatus", std::bind_front(GetStatus, std::cref(service)), /*is_probe=*/true}}};
}

}  // namespace lockstep
