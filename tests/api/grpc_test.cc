// The server and our client over real sockets, with the test in the engine's place.
#include <chrono>
#include <future>
#include <list>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <grpcpp/create_channel.h>

#include "grpc/health/v1/health.pb.h"
#include "launcher/client/client.h"
#include "lockstep/v1/generate.grpc.pb.h"
#include "tests/api/fake_engine.h"
#include "tests/api/toy_model.h"
#include "tests/support/status.h"
#include "worker/api/grpc/serialization.h"
#include "worker/api/prompt.h"
#include "worker/api/server.h"

namespace lockstep {
namespace {

using Code = absl::StatusCode;
using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

template <typename Message>
Message FromText(const std::string& text) {
  Message message;
  CHECK(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

v1::GenerateRequest Ask(const std::string& text = "prompt: 'Hi'") {
  return FromText<v1::GenerateRequest>(text);
}

std::string Response(const std::string& text) {
  return FromText<v1::GenerateResponse>(text).ShortDebugString();
}

// A call to any method, read one message at a time.
template <typename Message = v1::GenerateResponse>
class Stream {
 public:
  Stream(grpc::Channel& channel, const char* path, const google::protobuf::Message& request) {
    context_.set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(2));
    reader_.reset(grpc::internal::ClientReaderFactory<Message>::Create(
        &channel, {path, grpc::internal::RpcMethod::SERVER_STREAMING}, &context_, request));
  }

  Message Read() {
    Message message;
    EXPECT_TRUE(reader_->Read(&message));
    return message;
  }

  // Skips what is unread.
  absl::Status Finish() {
    for (Message message; reader_->Read(&message);) continue;
    const grpc::Status status = reader_->Finish();
    return {static_cast<Code>(status.error_code()), status.error_message()};
  }

  void Cancel() { context_.TryCancel(); }

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReader<Message>> reader_;
};

constexpr char kGenerateStream[] = "/lockstep.v1.GenerateService/GenerateStream";

const ListenOptions kAnyPorts = {.grpc_port = 0, .http_port = 0};

class LoadingServerTest : public testing::Test {
 protected:
  explicit LoadingServerTest(RequestLimits limits = kToyLimits,
                             RequestCaps caps = {256 << 20, 256 << 20}, Patience patience = {})
      : engine_(limits, caps), server_(ApiServer::Listen(kAnyPorts, {}, patience).value()) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);  // Or the window grows, and hides a stall.
    channel_ = grpc::CreateCustomChannel(address_, grpc::InsecureChannelCredentials(), arguments);
  }

  Stream<> Open(const v1::GenerateRequest& request = Ask()) {
    return {*channel_, kGenerateStream, request};
  }

  Stream<HealthCheckResponse> Health(const char* path, const char* service) {
    HealthCheckRequest request;
    request.set_service(service);
    return {*channel_, path, request};
  }

  HealthCheckResponse::ServingStatus Check(const char* service) {
    return Health("/grpc.health.v1.Health/Check", service).Read().status();
  }

  std::future<absl::StatusOr<v1::GenerateResponse>> GenerateAsync(const std::string& request) {
    return std::async(std::launch::async, [=, this] { return client_->Generate(Ask(request)); });
  }

  const ServedModel model_ = LoadToyModel();
  FakeEngine engine_;
  std::unique_ptr<ApiServer> server_;
  const std::string address_ = absl::StrCat("127.0.0.1:", server_->grpc_port());
  std::unique_ptr<Client> client_ = Client::Create({address_}).value();
  std::shared_ptr<grpc::Channel> channel_;
};

class ServerTest : public LoadingServerTest {
 protected:
  ServerTest() { server_->Serve(model_, engine_); }
};

TEST_F(LoadingServerTest, ServesBetweenLoadingAndDraining) {
  auto watch = Health("/grpc.health.v1.Health/Watch", "");
  const auto expect_health = [&](HealthCheckResponse::ServingStatus expected) {
    EXPECT_EQ(watch.Read().status(), expected);
    EXPECT_EQ(Check(""), expected);
    EXPECT_EQ(Check("lockstep.v1.GenerateService"), expected);
  };
  expect_health(HealthCheckResponse::NOT_SERVING);
  EXPECT_THAT(client_->Generate(Ask()), FailsWith(Code::kUnavailable, "loading"));
  EXPECT_THAT(client_->GetStatus(), FailsWith(Code::kUnavailable, "loading"));

  server_->Serve(model_, engine_);
  expect_health(HealthCheckResponse::SERVING);
  Stream under_way = Open();
  engine_.Emit(0, Output(Ids("a")));

  server_->Drain();
  expect_health(HealthCheckResponse::NOT_SERVING);
  EXPECT_THAT(client_->Generate(Ask()), FailsWith(Code::kUnavailable, "shutting down"));
  EXPECT_OK(client_->GetStatus());

  engine_.Emit(0, Output(Ids("b"), FinishReason::kLength));
  server_.reset();
  EXPECT_EQ(under_way.Read().text(), "a");
  EXPECT_EQ(under_way.Read().text(), "b");
  EXPECT_OK(under_way.Finish());
  EXPECT_THAT(watch.Finish(), FailsWith(Code::kUnavailable, "shutting down"));
  EXPECT_THAT(client_->GetStatus(), FailsWith(Code::kUnavailable, "went away"));
}

TEST_F(LoadingServerTest, HealthKnowsNoOtherService) {
  EXPECT_THAT(Health("/grpc.health.v1.Health/Check", "x").Finish(), FailsWith(Code::kNotFound, ""));
  EXPECT_EQ(Health("/grpc.health.v1.Health/Watch", "x").Read().status(),
            HealthCheckResponse::SERVICE_UNKNOWN);
}

TEST_F(LoadingServerTest, ATakenPortIsOneErrorAndNoLog) {
  testing::internal::CaptureStderr();
  EXPECT_THAT(ApiServer::Listen({.grpc_port = server_->grpc_port(), .http_port = 0}),
              FailsWith(Code::kUnavailable, address_ + ": the port is in use"));
  EXPECT_THAT(ApiServer::Listen({.grpc_port = 65536, .http_port = 0}),
              FailsWith(Code::kInvalidArgument, "65535"));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST_F(LoadingServerTest, OnlyAnHttpPortThatNobodyChoseMovesAside) {
  ListenOptions options = {.grpc_port = 0, .http_port = server_->http_port()};
  EXPECT_THAT(ApiServer::Listen(options), FailsWith(Code::kUnavailable, "choose another --port"));
  options.http_port_may_move = true;
  EXPECT_NE(ApiServer::Listen(options).value()->http_port(), server_->http_port());
}

TEST_F(LoadingServerTest, Ipv6HostsWorkWithOrWithoutBrackets) {
  for (const char* host : {"::1", "[::1]"}) {
    const auto server = ApiServer::Listen({.host = host, .grpc_port = 0, .http_port = 0});
    if (absl::IsInvalidArgument(server.status())) GTEST_SKIP() << server.status();
    (*server)->Serve(model_, engine_);
    EXPECT_OK(
        Client::Create({absl::StrCat("[::1]:", (*server)->grpc_port())}).value()->GetStatus());
  }
}

TEST_F(ServerTest, EverySamplingFieldReachesTheEngine) {
  Stream stream = Open(Ask(R"(
      prompt_token_ids: [5, 6]
      sampling { max_tokens: 3 temperature: 0.5 top_k: 4 top_p: 0.75 min_p: 0.125
                 repetition_penalty: 1.5 frequency_penalty: 0.25 presence_penalty: -1
                 logit_bias { key: 9 value: -2 } logit_bias { key: 8 value: 3 }
                 seed: 18446744073709551615 stop_token_ids: 7 ignore_eos: true
                 logprobs: 2 prompt_logprobs: 0 })"));
  using testing::ElementsAre, testing::FieldsAre;
  EXPECT_THAT(engine_.request(0),
              FieldsAre(ElementsAre(5, 6), 3, 0,
                        FieldsAre(1.5F, 0.25F, -1, 0.5F, 4, 0.75F, 0.125F, UINT64_MAX),
                        ElementsAre(FieldsAre(8, 3), FieldsAre(9, -2)), ElementsAre(7), 2, 0));
}

TEST_F(ServerTest, AStreamHasAPieceForEachTokenAndJoinsToTheUnaryAnswer) {
  const std::string request = "prompt: 'Hi' sampling { logprobs: 1 prompt_logprobs: 0 }";
  const auto play = [&](RequestId id) {
    engine_.Emit(id, {.prompt = {{'H', -1}}});
    engine_.Emit(id, {.prompt = {{'i', -2}}, .output = {{0xC3, -3, {{7, -0.25F}}}}});
    engine_.Emit(id, Output({0xA9, kEos}, FinishReason::kStopToken));
  };
  const std::string first = R"(
      token_ids: 195
      logprobs { token_id: 195 logprob: -3 top_logprobs { token_id: 7 logprob: -0.25 } }
      prompt_token_ids: [256, 72, 105]
      prompt_logprobs { token_id: 72 logprob: -1 } prompt_logprobs { token_id: 105 logprob: -2 } )";
  const std::string second = "text: 'é' token_ids: 169 logprobs { token_id: 169 logprob: -0.5 } ";
  const std::string third = R"(
      token_ids: 257 logprobs { token_id: 257 logprob: -0.5 }
      finish_reason: FINISH_REASON_STOP stop_token_id: 257
      usage { prompt_tokens: 3 completion_tokens: 3 total_tokens: 6 prompt_tokens_details {} } )";

  Stream stream = Open(Ask(request));
  play(0);
  for (const std::string& piece : {first, second, third}) {
    EXPECT_EQ(stream.Read().ShortDebugString(), Response(piece + "request_id: '0'"));
  }
  EXPECT_OK(stream.Finish());

  auto answer = GenerateAsync(request);
  play(1);
  EXPECT_EQ(answer.get().value().ShortDebugString(),
            Response(first + second + third + "request_id: '1'"));
}

TEST_F(ServerTest, ScoringAPromptAnswersWithoutAToken) {
  Stream stream = Open(Ask("prompt: 'H' sampling { max_tokens: 0 prompt_logprobs: 0 }"));
  engine_.Emit(0, {.prompt = {{'H', -1}}, .finish = FinishReason::kLength});
  EXPECT_EQ(stream.Read().ShortDebugString(), Response(R"(
      request_id: '0' prompt_token_ids: [256, 72] prompt_logprobs { token_id: 72 logprob: -1 }
      finish_reason: FINISH_REASON_LENGTH
      usage { prompt_tokens: 2 total_tokens: 2 prompt_tokens_details {} })"));
}

TEST_F(ServerTest, AStopStringFreesTheRequestAndLaterTokensDoNotCount) {
  auto answer = GenerateAsync("prompt: 'H' sampling { stop: 'bc' }");
  for (const TokenId id : Ids("abcde")) engine_.Emit(0, Output({id}));
  EXPECT_EQ(answer.get().value().ShortDebugString(), Response(R"(
      request_id: '0' text: 'a' token_ids: [97, 98, 99] prompt_token_ids: [256, 72]
      finish_reason: FINISH_REASON_STOP stop_string: 'bc'
      usage { prompt_tokens: 2 completion_tokens: 3 total_tokens: 5 prompt_tokens_details {} })"));
  EXPECT_TRUE(engine_.IsCancelled(0));
}

TEST_F(ServerTest, UsageCountsTheCachedTokens) {
  auto answer = GenerateAsync("prompt: 'Hello' sampling { stop: 'a' }");
  engine_.Emit(0, {.output = {{'a', -1}}, .num_cached_tokens = 4});
  EXPECT_EQ(answer.get().value().usage().prompt_tokens_details().cached_tokens(), 4);
}

TEST_F(ServerTest, CancellationFreesTheRequest) {
  Stream stream = Open();
  EXPECT_FALSE(engine_.IsCancelled(0, absl::ZeroDuration()));
  stream.Cancel();
  EXPECT_TRUE(engine_.IsCancelled(0));
  engine_.Emit(0, {.finish = FinishReason::kError, .error = absl::CancelledError()});
  EXPECT_OK(client_->GetStatus());
}

TEST_F(ServerTest, AClientThatStopsReadingIsEndedAndDelaysNobody) {
  Stream stalled = Open(Ask("prompt: 'H' sampling { logprobs: 20 }"));
  engine_.request(0);
  Stream other = Open();

  RequestUpdate update = Output(std::vector(100, kWord));
  for (ScoredToken& token : update.output) token.top.assign(20, {kWord, -1});
  int num_rounds = 0;
  for (; !engine_.IsCancelled(0, absl::ZeroDuration()); ++num_rounds) {
    ASSERT_LT(num_rounds, 1000);
    engine_.Emit(0, update);
    engine_.Emit(1, Output(Ids("a")));
    ASSERT_EQ(other.Read().text(), "a");
  }
  EXPECT_GT(num_rounds, 40);  // A round is some 22 KB.
  EXPECT_THAT(stalled.Finish(), FailsWith(Code::kResourceExhausted, "unread"));
}

TEST_F(ServerTest, ManyStreamsShareOneThreadAndLoseNothing) {
  constexpr int kStreams = 1000;
  std::vector<std::string> texts(kStreams);
  auto result = std::async(std::launch::async, [&]() -> absl::Status {
    const auto append = [&](int index, const v1::GenerateResponse& piece) {
      texts[index] += piece.text();
      return absl::OkStatus();
    };
    const std::unique_ptr<Streams> streams = client_->OpenStreams();
    for (int index = 0; index < kStreams; ++index) streams->Start(index, Ask());
    for (int num_open = kStreams; num_open > 0;) {
      const absl::StatusOr<bool> ended = streams->Wait(absl::InfiniteDuration(), append);
      if (!ended.ok()) return ended.status();
      if (*ended) --num_open;
    }
    return absl::OkStatus();
  });
  engine_.request(kStreams - 1);
  EXPECT_LT(std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}),
            kStreams / 4);

  for (int id = 0; id < kStreams; ++id) engine_.Emit(id, Output(Ids("ab")));
  for (int id = 0; id < kStreams; ++id) engine_.Emit(id, Output(Ids("c"), FinishReason::kLength));
  EXPECT_OK(result.get());
  EXPECT_THAT(texts, testing::Each("abc"));
}

TEST_F(ServerTest, TheEnginesErrorsKeepTheirCodesAndFollowItsTokens) {
  Stream stream = Open();
  RequestUpdate update = Output(Ids("a"), FinishReason::kError);
  update.error = absl::InternalError("logits are not finite" + std::string(20000, '.'));
  engine_.Emit(0, update);
  EXPECT_EQ(stream.Read().text(), "a");
  EXPECT_THAT(stream.Finish(), FailsWith(Code::kInternal, "not finite"));

  engine_.RefuseWith(absl::ResourceExhaustedError("the queue is full"));
  EXPECT_THAT(client_->Generate(Ask()), FailsWith(Code::kResourceExhausted, "queue is full"));
}

TEST_F(ServerTest, RefusesMalformedAndOversizedRequests) {
  const auto invalid = [](const char* text) { return FailsWith(Code::kInvalidArgument, text); };
  EXPECT_THAT(Open(Ask("")).Finish(), invalid("exactly one of"));
  EXPECT_THAT(Open(Ask("prompt: 'a' prompt_token_ids: 1")).Finish(), invalid("exactly one of"));

  v1::GenerateRequest request;
  request.GetReflection()->MutableUnknownFields(&request)->AddLengthDelimited(1, "\xff");
  EXPECT_THAT(Open(request).Finish(), invalid("UTF-8"));

  request.Clear();
  request.set_prompt(std::string(kMaxRequestBytes - 8, 'a'));
  EXPECT_THAT(Open(request).Finish(), invalid("bytes of text"));
  request.set_prompt(std::string(kMaxRequestBytes, 'a'));
  EXPECT_THAT(Open(request).Finish(), FailsWith(Code::kResourceExhausted, "16777216"));
}

TEST_F(ServerTest, StatusReportsTheEngine) {
  EXPECT_EQ(client_->GetStatus().value().ShortDebugString(), FromText<v1::GetStatusResponse>(R"(
      model: 'toy' max_model_len: 64 vocab_size: 260 supports_chat: true
      ranks { host: 'a' pid: 10 device: 'cpu' weights_bytes: 100 workspace_bytes: 200
              kv_committed_bytes: 50 kv_ceiling_bytes: 300 overhead_bytes: 70
              planned { budget_bytes: 900 weights_bytes: 110 workspace_bytes: 210 overhead_bytes: 80
                        kv_floor_bytes: 40 kv_ceiling_bytes: 300 swap_bytes: 20 } }
      ranks { rank: 1 host: 'b' pid: 11 device: 'GPU-7' weights_bytes: 101 workspace_bytes: 201
              kv_committed_bytes: 51 kv_ceiling_bytes: 21474836480
              planned { weights_bytes: 101 workspace_bytes: 201 kv_ceiling_bytes: 21474836480 } }
      num_requests_running: 1 num_requests_waiting: 2 num_kv_pages: 30 num_kv_pages_used: 4
      num_kv_pages_committed: 20 num_kv_pages_cached: 7 num_swap_pages_used: 8
      num_steps: 5 num_preemptions: 6 num_swaps: 3
      num_prompt_tokens: 90 num_cached_tokens: 64 num_generated_tokens: 12
      kv_capacity { num_blocks: 30 num_tokens: 960 num_full_requests: 1.5 }
      caps { queued_bytes: 268435456 unsent_bytes: 268435456 }
      quantization: 'fp8 by row' kv_cache_dtype: 'int8')")
                                                                 .ShortDebugString());
}

TEST_F(ServerTest, AClientThatCannotUseAPieceCancelsItsStream) {
  auto result = std::async(std::launch::async, [&] {
    return client_->Stream(Ask(), [](const auto&) { return absl::DataLossError("disk full"); });
  });
  engine_.Emit(0, Output(Ids("a")));
  EXPECT_THAT(result.get(), FailsWith(Code::kDataLoss, "disk full"));
  EXPECT_TRUE(engine_.IsCancelled(0));
}

TEST(ParsedBytesTest, CoversWhatProtobufReports) {
  std::vector<v1::GenerateRequest> requests(5);
  requests[0].set_prompt(std::string(100'000, 'a'));
  for (int i = 0; i < 10'000; ++i) {
    requests[1].add_prompt_token_ids(1);
    requests[2].add_messages();
    requests[3].mutable_sampling()->add_stop();
    (*requests[4].mutable_sampling()->mutable_logit_bias())[i] = 0;
  }
  for (const v1::GenerateRequest& request : requests) {
    const std::string bytes = request.SerializeAsString();
    v1::GenerateRequest parsed;
    ASSERT_TRUE(parsed.ParseFromString(bytes));
    EXPECT_GE(ParsedBytes(*request.GetDescriptor(), bytes) + sizeof(parsed),
              parsed.SpaceUsedLong());
    EXPECT_GT(ParsedBytes(*request.GetDescriptor(), bytes.substr(0, bytes.size() / 2)), 0);
  }
}

// Caps as small as a plan gives, and a long context.
class TightServerTest : public LoadingServerTest {
 protected:
  static constexpr int kContext = 131072;
  // Over half of what the server can hold.
  static constexpr char kLargeAnswer[] = "prompt: 'H' sampling { logprobs: 20 max_tokens: 10000 }";

  explicit TightServerTest(Patience patience = {absl::Minutes(10)})
      : LoadingServerTest({kToyLimits.vocab_size, kContext}, {10 << 20, 5 << 20}, patience) {
    server_->Serve(model_, engine_);
  }

  static RequestUpdate Scored(int num_tokens, std::optional<FinishReason> finish = std::nullopt) {
    RequestUpdate update = Output(std::vector(num_tokens, kWord), finish);
    for (ScoredToken& token : update.output) token.top.assign(20, {kWord, -1});
    return update;
  }

  Stream<> OpenUnary(const v1::GenerateRequest& request) {
    return {*channel_, "/lockstep.v1.GenerateService/Generate", request};
  }

  void AwaitInLine(int count) {
    const int expected = engine_.load().num_waiting + count;
    const absl::Time deadline = absl::Now() + absl::Minutes(1);
    while (client_->GetStatus().value().num_requests_waiting() != expected) {
      ASSERT_LT(absl::Now(), deadline);
    }
  }
};

TEST_F(TightServerTest, AFullQueueRefusesUntilRequestsEnd) {
  v1::GenerateRequest request;
  request.set_prompt(std::string(kContext - 2, 'a'));
  std::list<Stream<>> accepted;
  for (int id = 0; id < 3; ++id) {
    accepted.emplace_back(*channel_, kGenerateStream, request);
    EXPECT_EQ(engine_.request(id).prompt.size(), kContext - 1);
  }
  request.set_prompt(std::string(3 << 20, 'a'));
  EXPECT_THAT(Open(request).Finish(), FailsWith(Code::kResourceExhausted, "retry later"));
  EXPECT_EQ(Check(""), HealthCheckResponse::SERVING);

  for (int id = 0; Stream<> & stream : accepted) {
    engine_.Emit(id++, Output(Ids("a"), FinishReason::kLength));
    EXPECT_OK(stream.Finish());
  }
  EXPECT_THAT(Open(request).Finish(), FailsWith(Code::kInvalidArgument, "bytes of text"));
}

TEST_F(TightServerTest, WhatCouldNeverFitIsRefusedAtOnce) {
  const auto never = FailsWith(Code::kResourceExhausted, "--memory-limit");
  v1::GenerateRequest request;
  request.set_prompt(std::string(6 << 20, 'a'));
  EXPECT_THAT(Open(request).Finish(), never);
  request.Clear();
  for (int i = 0; i < 200'000; ++i) request.add_messages();  // Only 400 KB on the wire.
  EXPECT_THAT(Open(request).Finish(), never);

  EXPECT_THAT(client_->Generate(Ask("prompt: 'H' sampling { logprobs: 20 }")), never);
  EXPECT_THAT(client_->Generate(Ask("prompt: 'H' sampling { logprobs: 20 max_tokens: 999999 }")),
              FailsWith(Code::kInvalidArgument, "max_tokens"));
  EXPECT_EQ(engine_.num_submitted(), 0);
}

TEST_F(TightServerTest, LargeAnswersWaitTheirTurnAndOthersPass) {
  Stream first = OpenUnary(Ask(kLargeAnswer));
  engine_.request(0);
  Stream cancelled = OpenUnary(Ask(kLargeAnswer));
  AwaitInLine(1);
  Stream second = OpenUnary(Ask(kLargeAnswer));
  AwaitInLine(2);
  Stream drained = OpenUnary(Ask(kLargeAnswer));
  AwaitInLine(3);
  cancelled.Cancel();
  AwaitInLine(2);

  Stream streamed = Open(Ask(kLargeAnswer));
  engine_.Emit(1, Output(Ids("a"), FinishReason::kLength));
  EXPECT_EQ(streamed.Read().text(), "a");

  for (int i = 1; i < 10'000; ++i) engine_.Emit(0, Scored(1));
  engine_.Emit(0, Scored(1, FinishReason::kLength));
  AwaitInLine(2);
  EXPECT_EQ(first.Read().logprobs_size(), 10'000);
  AwaitInLine(1);

  server_->Drain();
  EXPECT_THAT(drained.Finish(), FailsWith(Code::kUnavailable, "shutting down"));
  engine_.Emit(2, Output(Ids("b"), FinishReason::kLength));
  EXPECT_EQ(second.Read().text(), "b");
  EXPECT_EQ(engine_.num_submitted(), 3);
}

TEST_F(TightServerTest, StalledStreamsShareOneCapAndALiveOneGoesOn) {
  constexpr int kStalled = 16;
  const v1::GenerateRequest request = Ask("prompt: 'H' sampling { logprobs: 20 }");
  Stream live = Open(request);
  engine_.request(0);
  std::list<Stream<>> stalled;
  for (int i = 0; i < kStalled; ++i) stalled.emplace_back(*channel_, kGenerateStream, request);

  for (int round = 0; round < 25; ++round) {  // About half of one stream's own cap.
    for (int id = 0; id <= kStalled; ++id) engine_.Emit(id, Scored(100));
    for (int i = 0; i < 100; ++i) ASSERT_EQ(live.Read().text(), "word");
  }
  for (int id = 0; id <= kStalled; ++id) engine_.Emit(id, Scored(1, FinishReason::kLength));
  EXPECT_OK(live.Finish());
  int num_ended = 0;
  for (Stream<>& stream : stalled) {
    const absl::Status status = stream.Finish();
    if (status.ok()) continue;
    EXPECT_THAT(status, FailsWith(Code::kResourceExhausted, "for all unsent answers"));
    ++num_ended;
  }
  EXPECT_THAT(num_ended, testing::AllOf(testing::Ge(6), testing::Le(10)));
}

class ImpatientServerTest : public TightServerTest {
 protected:
  ImpatientServerTest() : TightServerTest({.in_the_way = absl::ZeroDuration()}) {}
};

TEST_F(ImpatientServerTest, AnUnreadAnswerLosesItsTurn) {
  Stream unread = OpenUnary(Ask(kLargeAnswer));
  engine_.Emit(0, Scored(2000, FinishReason::kLength));
  auto answer = GenerateAsync("prompt: 'H' sampling { logprobs: 20 max_tokens: 15000 }");
  engine_.Emit(1, Output(Ids("a"), FinishReason::kLength));
  EXPECT_OK(answer.get());
  EXPECT_THAT(unread.Finish(), FailsWith(Code::kResourceExhausted, "unread"));
}

TEST_F(ImpatientServerTest, ARequestThatNeverComesMakesWay) {
  grpc::ClientContext context;
  const std::unique_ptr<grpc::ClientReaderWriter<v1::GenerateRequest, v1::GenerateResponse>> silent(
      grpc::internal::ClientReaderWriterFactory<v1::GenerateRequest, v1::GenerateResponse>::Create(
          channel_.get(), {kGenerateStream, grpc::internal::RpcMethod::BIDI_STREAMING}, &context));
  EXPECT_EQ(Check(""), HealthCheckResponse::SERVING);

  auto answer = GenerateAsync("prompt: 'H'");
  engine_.Emit(0, Output(Ids("a"), FinishReason::kLength));
  EXPECT_OK(answer.get());
  EXPECT_THAT(silent->Finish().error_message(), testing::HasSubstr("while others waited"));
}

}  // namespace
}  // namespace lockstep
