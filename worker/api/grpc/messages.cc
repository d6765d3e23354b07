#include "worker/api/grpc/messages.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include <google/protobuf/stubs/logging.h>
#include <google/protobuf/wire_format_lite.h>
#include <nlohmann/json.hpp>

#include "worker/base/status.h"

namespace lockstep {
namespace {

// The two requests name these fields alike.
template <typename Message>
absl::StatusOr<TextPrompt> TakeChat(const ServedModel& model, Message& request,
                                    const MemoryCheck& check) {
  constexpr size_t kJsonBytesPerMessage = 288;  // Apart from its text, which is moved there.
  const size_t json_bytes = request.messages_size() * kJsonBytesPerMessage;
  RETURN_IF_ERROR(check(json_bytes));
  Json chat = Json::object();
  if (request.has_add_generation_prompt()) {
    chat["add_generation_prompt"] = request.add_generation_prompt();
  }
  Json& messages = chat["messages"];
  for (v1::ChatMessage& message : *request.mutable_messages()) {
    messages.push_back({{"role", std::move(*message.mutable_role())},
                        {"content", std::move(*message.mutable_content())}});
  }
  return RenderChat(model, chat, OnTopOf(json_bytes, check));
}

template <typename Message>
absl::StatusOr<Prompt> TakeTextOrChat(const ServedModel& model, Message& request,
                                      const MemoryCheck& check) {
  TextPrompt prompt;
  if (request.has_prompt()) {
    prompt.text = std::move(*request.mutable_prompt());
  } else {
    ASSIGN_OR_RETURN(prompt, TakeChat(model, request, check));
  }
  if (request.has_add_special_tokens()) prompt.add_special_tokens = request.add_special_tokens();
  return prompt;
}

void WriteEnding(const Ending& ending, v1::GenerateResponse& out) {
  out.set_finish_reason(ending.reason == Ending::Reason::kLength ? v1::FINISH_REASON_LENGTH
                                                                 : v1::FINISH_REASON_STOP);
  if (ending.reason == Ending::Reason::kStopToken) out.set_stop_token_id(ending.stop_token);
  if (ending.reason == Ending::Reason::kStopString) out.set_stop_string(ending.stop_string);
  v1::Usage& usage = *out.mutable_usage();
  usage.set_prompt_tokens(ending.prompt_tokens);
  usage.set_completion_tokens(ending.completion_tokens);
  usage.set_total_tokens(ending.prompt_tokens + ending.completion_tokens);
  usage.mutable_prompt_tokens_details()->set_cached_tokens(ending.cached_tokens);
}

void WriteRank(const RankInfo& rank, const MeasuredMemory& memory, v1::RankStatus& out) {
  out.set_rank(rank.rank);
  out.set_host(rank.host);
  out.set_pid(rank.pid);
  out.set_device(rank.device);
  out.set_weights_bytes(memory.weights_bytes);
  out.set_workspace_bytes(memory.workspace_bytes);
  out.set_kv_committed_bytes(memory.kv_committed_bytes);
  out.set_kv_ceiling_bytes(rank.planned.kv_ceiling_bytes);
  if (memory.overhead_bytes) out.set_overhead_bytes(*memory.overhead_bytes);

  v1::Ledger& planned = *out.mutable_planned();
  planned.set_budget_bytes(rank.planned.budget_bytes);
  planned.set_weights_bytes(rank.planned.weights_bytes);
  planned.set_workspace_bytes(rank.planned.workspace_bytes);
  planned.set_overhead_bytes(rank.planned.overhead_bytes);
  planned.set_kv_floor_bytes(rank.planned.kv_floor_bytes);
  planned.set_kv_ceiling_bytes(rank.planned.kv_ceiling_bytes);
  planned.set_swap_bytes(rank.planned.swap_bytes);
  planned.set_unquantized_weights_bytes(rank.planned.unquantized_weights_bytes);
}

void WriteScoredToken(const ScoredToken& token, v1::ScoredToken& out) {
  out.set_token_id(token.token);
  out.set_logprob(token.logprob);
  for (const TokenLogprob& other : token.top) {
    v1::TokenLogprob& entry = *out.add_top_logprobs();
    entry.set_token_id(other.token);
    entry.set_logprob(other.logprob);
  }
}

int64_t MaxScoredTokenBytes(int num_top, int vocab_size) {
  const TokenLogprob widest = {vocab_size, -1};
  v1::GenerateResponse response;
  WriteScoredToken({widest.token, widest.logprob, std::vector(num_top, widest)},
                   *response.add_logprobs());
  return static_cast<int64_t>(response.ByteSizeLong());
}

}  // namespace

int64_t ParsedBytes(const google::protobuf::Descriptor& type, absl::string_view bytes) {
  using google::protobuf::FieldDescriptor;
  using Wire = google::protobuf::internal::WireFormatLite;
  // An object, its place in a list that doubles, and the same again for our own copy of it.
  constexpr int64_t kFieldBytes = 96;
  constexpr int64_t kListedIdBytes = 3 * sizeof(TokenId);

  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                               static_cast<int>(bytes.size()));
  int64_t total = 0;
  // What is malformed ends the count, as it will end the parsing.
  while (const uint32_t tag = input.ReadTag()) {
    const FieldDescriptor* field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
    const Wire::WireType wire_type = Wire::GetTagWireType(tag);
    const bool is_id =
        field != nullptr && field->is_packable() && wire_type == Wire::WIRETYPE_VARINT;
    total += is_id ? kListedIdBytes : kFieldBytes;
    if (wire_type == Wire::WIRETYPE_START_GROUP || wire_type == Wire::WIRETYPE_END_GROUP) continue;
    if (wire_type != Wire::WIRETYPE_LENGTH_DELIMITED) {
      if (!Wire::SkipField(&input, tag)) break;
      continue;
    }
    int size = 0;
    if (!input.ReadVarintSizeAsInt(&size)) break;
    const absl::string_view content = bytes.substr(input.CurrentPosition(), size);
    if (field != nullptr && field->message_type() != nullptr) {
      total += ParsedBytes(*field->message_type(), content);
    } else if (field != nullptr && field->is_packable()) {
      total +=
          kListedIdBytes * std::ranges::count_if(content, [](uint8_t byte) { return byte < 0x80; });
    } else {
      total += std::ssize(content);
    }
    if (!input.Skip(size)) break;
  }
  return total;
}

absl::Status Parse(std::string bytes, google::protobuf::Message& message, Charge& charge) {
  // `bytes` go once parsed, and their share then covers the strings that are copied out.
  RETURN_IF_ERROR(charge.Resize(std::ssize(bytes) + ParsedBytes(*message.GetDescriptor(), bytes)));
  const google::protobuf::LogSilencer silencer;
  if (message.ParseFromString(std::exchange(bytes, {}))) return absl::OkStatus();
  return InvalidArgument("the request is not a valid ", message.GetTypeName(),
                         "; its strings must be UTF-8");
}

absl::Cord Serialize(const google::protobuf::Message& message) {
  return absl::Cord(message.SerializeAsString());
}

absl::StatusOr<Prompt> TakePrompt(const ServedModel& model, v1::GenerateRequest& request,
                                  const MemoryCheck& check) {
  const auto& ids = request.prompt_token_ids();
  const int num_inputs = request.has_prompt() + !ids.empty() + !request.messages().empty();
  if (num_inputs != 1) {
    return InvalidArgument("give exactly one of prompt, prompt_token_ids and messages, not ",
                           num_inputs);
  }
  if (!ids.empty()) return std::vector<TokenId>(ids.begin(), ids.end());
  return TakeTextOrChat(model, request, check);
}

absl::StatusOr<Prompt> TakePrompt(const ServedModel& model, v1::TokenizeRequest& request,
                                  const MemoryCheck& check) {
  const int num_inputs = request.has_prompt() + !request.messages().empty();
  if (num_inputs != 1) {
    return InvalidArgument("give exactly one of prompt and messages, not ", num_inputs);
  }
  return TakeTextOrChat(model, request, check);
}

GenerationOptions ReadOptions(const v1::SamplingParams& sampling) {
  GenerationOptions options{
      .frequency_penalty = sampling.frequency_penalty(),
      .presence_penalty = sampling.presence_penalty(),
      .stop = {sampling.stop().begin(), sampling.stop().end()},
      .stop_token_ids = {sampling.stop_token_ids().begin(), sampling.stop_token_ids().end()},
      .ignore_eos = sampling.ignore_eos(),
  };
  if (sampling.has_max_tokens()) options.max_tokens = sampling.max_tokens();
  if (sampling.has_temperature()) options.temperature = sampling.temperature();
  if (sampling.has_top_k()) options.top_k = sampling.top_k();
  if (sampling.has_top_p()) options.top_p = sampling.top_p();
  if (sampling.has_min_p()) options.min_p = sampling.min_p();
  if (sampling.has_repetition_penalty()) options.repetition_penalty = sampling.repetition_penalty();
  if (sampling.has_seed()) options.seed = sampling.seed();
  if (sampling.has_logprobs()) options.logprobs = sampling.logprobs();
  if (sampling.has_prompt_logprobs()) options.prompt_logprobs = sampling.prompt_logprobs();
  if (sampling.has_skip_special_tokens()) {
    options.skip_special_tokens = sampling.skip_special_tokens();
  }
  for (const auto& [token, bias] : sampling.logit_bias()) {
    options.logit_bias.push_back({token, bias});
  }
  std::ranges::sort(options.logit_bias, {}, &LogitBias::token);  // A map's order is random.
  return options;
}

GrpcReply::GrpcReply(std::span<const TokenId> prompt, bool with_logprobs)
    : with_logprobs_(with_logprobs) {
  rest_.mutable_prompt_token_ids()->Assign(prompt.begin(), prompt.end());
}

int64_t GrpcReply::MaxLogprobsBytes(const Request& request, const RequestLimits& limits,
                                    bool streams) const {
  const int64_t prompt_length = std::ssize(request.prompt);
  int64_t bytes = 0;
  if (request.num_prompt_top_logprobs) {
    bytes += (prompt_length - 1) *
             MaxScoredTokenBytes(*request.num_prompt_top_logprobs, limits.vocab_size);
  }
  if (with_logprobs_ && !streams) {
    bytes += request.max_tokens.value_or(limits.max_model_len - prompt_length) *
             MaxScoredTokenBytes(request.num_top_logprobs, limits.vocab_size);
  }
  return bytes;
}

void GrpcReply::AddPromptScore(int /*choice*/, const ScoredToken& token) {
  v1::GenerateResponse part;
  WriteScoredToken(token, *part.add_prompt_logprobs());
  logprobs_.Append(part.SerializeAsString());
}

void GrpcReply::Add(int /*choice*/, const AnswerChunk& chunk) {
  rest_.mutable_text()->append(chunk.text);
  if (chunk.token) rest_.add_token_ids(chunk.token->token);
  if (chunk.token && with_logprobs_) {
    v1::GenerateResponse part;
    WriteScoredToken(*chunk.token, *part.add_logprobs());
    logprobs_.Append(part.SerializeAsString());
  }
  if (chunk.ending) WriteEnding(*chunk.ending, rest_);
}

Reply::Size GrpcReply::draft_size() const {
  const size_t rest_bytes =
      rest_.text().capacity() + rest_.token_ids().Capacity() * sizeof(TokenId);
  return {static_cast<int64_t>(logprobs_.size() + rest_bytes), std::ssize(logprobs_)};
}

absl::Cord GrpcReply::Take(bool /*is_last*/) {
  rest_.set_request_id(absl::StrCat(id_));
  absl::Cord message = std::exchange(logprobs_, {});
  message.Append(std::exchange(rest_, {}).SerializeAsString());
  return message;
}

v1::GetStatusResponse DescribeServer(const ServedModel& model, const Engine& engine,
                                     const EngineLoad& load) {
  v1::GetStatusResponse status;
  status.set_model(model.name);
  status.set_max_model_len(engine.limits().max_model_len);
  status.set_vocab_size(engine.limits().vocab_size);
  status.set_quantization(engine.quantization());
  status.set_kv_cache_dtype(engine.kv_cache_dtype());
  status.set_supports_chat(model.chat_template.ok());
  const std::vector<MeasuredMemory> memory = engine.memory();
  for (const RankInfo& rank : engine.ranks())
    WriteRank(rank, memory[rank.rank], *status.add_ranks());

  const KvCapacity capacity = engine.kv_capacity();
  status.mutable_kv_capacity()->set_num_blocks(capacity.num_blocks);
  status.mutable_kv_capacity()->set_num_tokens(capacity.num_tokens);
  status.mutable_kv_capacity()->set_num_full_requests(capacity.num_full_requests);
  status.mutable_caps()->set_queued_bytes(engine.caps().queued_bytes);
  status.mutable_caps()->set_unsent_bytes(engine.caps().unsent_bytes);

  status.set_num_requests_running(load.num_running);
  status.set_num_requests_waiting(load.num_waiting);
  status.set_num_kv_pages(load.num_kv_pages);
  status.set_num_kv_pages_used(load.num_kv_pages_used);
  status.set_num_kv_pages_committed(load.num_kv_pages_committed);
  status.set_num_kv_pages_cached(load.num_kv_pages_cached);
  status.set_num_swap_pages_used(load.num_swap_pages_used);
  status.set_num_steps(load.num_steps);
  status.set_num_preemptions(load.num_preemptions);
  status.set_num_swaps(load.num_swaps);
  status.set_num_prompt_tokens(load.num_prompt_tokens);
  status.set_num_cached_tokens(load.num_cached_tokens);
  status.set_num_generated_tokens(load.num_generated_tokens);
  return status;
}

}  // namespace lockstep
