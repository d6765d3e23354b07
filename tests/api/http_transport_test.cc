// HTTP over real sockets, with toy routes.
#include <fcntl.h>
#include <sys/resource.h>

#include <filesystem>
#include <list>
#include <random>

#include "tests/api/toy_transports.h"

namespace lockstep {
namespace {

using ::testing::Contains;
using ::testing::IsSupersetOf;
using ::testing::Pair;
using Code = absl::StatusCode;

constexpr char kChunked[] = "POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";

// No two nearby stretches are alike.
std::string Pattern(size_t size) {
  std::string block;
  for (int i = 0; block.size() < 70'001; ++i) absl::StrAppend(&block, i, " ");
  std::string bytes;
  while (bytes.size() < size) bytes += block;
  bytes.resize(size);
  return bytes;
}

using HttpTest = ToyTransportsTest;

// With and without TLS.
class HttpOrHttpsTest : public ToyTransportsTest, public testing::WithParamInterface<bool> {
 protected:
  HttpOrHttpsTest() {
    if (GetParam()) UseTls();
  }
};
INSTANTIATE_TEST_SUITE_P(, HttpOrHttpsTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "Tls" : "Plain"; });

TEST_P(HttpOrHttpsTest, PipelinedRequestsAreAnsweredInOrderWhereverTheyAreCut) {
  Start();
  const std::string large = Pattern(100'000);
  const std::string requests = absl::StrCat(Post("/echo", "one"), "\r\n", Get("/nothing"), kChunked,
                                            "2\r\ntw\r\n1;a=b\r\no\r\n0\r\nOrigin: x\r\n\r\n",
                                            "HEAD /files/a HTTP/1.1\r\n\r\n",
                                            Get("/files/a%20b%2?c=/d"), Get("http://x/health"));
  std::mt19937 random(1);
  RawHttpClient client = Connect();
  for (const size_t longest : {1, 3, 10, 40, 1000}) {
    for (size_t sent = 0, size = 0; sent < requests.size(); sent += size) {
      ASSERT_TRUE(client.Send(requests.substr(sent, size = 1 + random() % longest)));
    }
    ASSERT_TRUE(client.Send(Post("/echo", large)));
    EXPECT_EQ(client.ReadAnswer().body, "one");
    EXPECT_THAT(client.ReadAnswer(), Answers(404, "toy 404: there is nothing at \"/nothing\""));
    EXPECT_EQ(client.ReadAnswer().body, "two");
    EXPECT_THAT(client.ReadHead().headers,
                IsSupersetOf({Pair("content-length", "8"), Pair("content-type", "text/plain")}));
    EXPECT_EQ(client.ReadAnswer().body, "/files/a b%2");
    EXPECT_EQ(client.ReadAnswer().body, "/health");
    EXPECT_TRUE(client.ReadAnswer().body == large);
  }
  EXPECT_THAT(client.Ask(Get("/health", "Connection: close\r\n")).headers,
              Contains(Pair("connection", "close")));
  EXPECT_EQ(client.ReadToEnd(), "");
}

TEST_F(HttpTest, Http10ClosesUnlessAskedAndItsStreamsAreNotChunked) {
  Start();
  RawHttpClient once = Connect();
  EXPECT_EQ(once.Ask("GET /health HTTP/1.0\r\n\r\n").status, 200);
  EXPECT_EQ(once.ReadToEnd(), "");

  RawHttpClient client = Connect();
  EXPECT_THAT(client.Ask("GET /health HTTP/1.0\r\nConnection: keep-alive\r\n\r\n").headers,
              Contains(Pair("connection", "keep-alive")));
  client.Send("POST /hold HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
  With(NextHeld(), [](HttpCall& call) {
    call.BeginStream();
    call.Finish(absl::Cord("events"));
  });
  EXPECT_THAT(client.ReadHead().headers, Contains(Pair("connection", "close")));
  EXPECT_EQ(client.ReadToEnd(), "events");
}

TEST_F(HttpTest, ContinueIsSaidOnlyIfTheBodyIsWanted) {
  Start();
  RawHttpClient client = Connect();
  client.Send(PostHead("/echo", 2, "Expect: 100-Continue\r\n"));
  EXPECT_EQ(client.ReadHead().status, 100);
  EXPECT_THAT(client.Ask("hi"), Answers(200, "hi"));
  EXPECT_EQ(client.Ask(PostHead("/nothing", 2, "Expect: 100-continue\r\n")).status, 404);
}

TEST_F(HttpTest, ErrorsHaveTheirUsualStatusAndTheirRoutesFormat) {
  Start();
  for (const auto& [code, status] : {std::pair(Code::kInvalidArgument, 400),
                                     {Code::kUnauthenticated, 401},
                                     {Code::kNotFound, 404},
                                     {Code::kResourceExhausted, 429},
                                     {Code::kUnavailable, 503},
                                     {Code::kInternal, 500}}) {
    EXPECT_THAT(Ask(Post("/fail", absl::StrCat(code))), Answers(status, "failed"));
    EXPECT_THAT(Ask(Post("/other", absl::StrCat(code))),
                Answers(422, absl::StrCat("other ", status)));
  }
  EXPECT_THAT(Ask(Get("/other")), Answers(422, "other 405"));
  const HttpAnswer answer = Ask(Post("/health"));
  EXPECT_THAT(answer, Answers(405, "not \"POST\""));
  EXPECT_THAT(answer.headers,
              IsSupersetOf({Pair("allow", "GET, HEAD"), Pair("content-type", "application/json")}));
  EXPECT_THAT(Ask(Post("/echo", "a", "Content-Encoding: gzip\r\n")), Answers(415, "compressed"));
  EXPECT_EQ(Ask(Post("/echo", "a", "Content-Encoding: identity\r\n")).status, 200);
}

TEST_F(HttpTest, WhatIsNotHttpIsRefusedAndClosed) {
  Start();
  for (const std::string& request : std::vector<std::string>{
           "\x16\x03\x01 hello", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "GET /health HTTP/1.1\n\n",
           Get("/health", "No colon\r\n"), Get("/health", "Content-Length: -1\r\n"),
           Post("/echo", "a", "Content-Length: 2\r\n"),
           Post("/echo", "a", "Transfer-Encoding: chunked\r\n"),
           Get("/health", "Transfer-Encoding: odd\r\n"), absl::StrCat(kChunked, "zz\r\n")}) {
    RawHttpClient client = Connect();
    EXPECT_THAT(client.Ask(request), Answers(400, "not valid HTTP")) << request;
    EXPECT_EQ(client.ReadToEnd(), "");
  }
}

TEST_F(HttpTest, WhatAClientSentComesBackOnlyIfHarmless) {
  Start();
  const auto id_for = [&](absl::string_view id) {
    return Ask(Get("/health", absl::StrCat("x-request-id: ", id, "\r\n"))).headers["x-request-id"];
  };
  EXPECT_EQ(id_for("job 7/a"), "job 7/a");
  for (const std::string& id : {std::string(), std::string("a\xff"), std::string(129, 'a')}) {
    EXPECT_THAT(id_for(id), testing::MatchesRegex("[0-9a-f]{32}"));
  }
  EXPECT_NE(id_for(""), id_for(""));
  EXPECT_THAT(Ask(Get("/%0d%0a%ff%22")), Answers(404, R"("/\r\n\xff\"")"));
}

TEST_P(HttpOrHttpsTest, AClientCanReadItsRefusalAfterSendingFarTooMuch) {
  options_.max_request_bytes = 1000;
  Start();
  const std::string flood(8 << 20, 'a');
  EXPECT_EQ(Ask(Post("/echo", flood.substr(0, 1000))).status, 200);
  EXPECT_THAT(Ask(PostHead("/echo", 1001)), Answers(413, "1001 bytes, but the server takes 1000"));
  EXPECT_EQ(Ask(PostHead("/echo", UINT64_MAX)).status, 413);
  EXPECT_EQ(Ask(Post("/echo", flood)).status, 413);
  EXPECT_EQ(Ask(absl::StrCat(kChunked, "800000\r\n", flood)).status, 413);

  EXPECT_EQ(Ask(Get("/health", absl::StrCat("A: ", flood.substr(0, 32'000), "\r\n"))).status, 200);
  EXPECT_THAT(Ask(Get("/health", absl::StrCat("A: ", flood, "\r\n"))), Answers(431, "32768"));
  std::string many;
  for (int i = 0; i < 6000; ++i) many += "A: b\r\n";
  EXPECT_EQ(Ask(Get("/health", many)).status, 431);
  // A newer Beast has a lower limit of its own for this, and calls it malformed.
  EXPECT_THAT(Ask(absl::StrCat(kChunked, "1;", flood)).status, testing::AnyOf(431, 400));
}

TEST_F(HttpTest, ABodyIsChargedAsItComesAndAFullQueueStillAnswersProbes) {
  Start();
  EXPECT_THAT(Ask(Post("/echo", std::string(10 << 20, 'a'))), Answers(413, "--memory-limit"));
  RawHttpClient client = Connect();
  client.Send(PostHead("/hold", 4'000'000, "Expect: 100-continue\r\n"));
  EXPECT_EQ(client.ReadHead().status, 100);
  EXPECT_LT(queued_bytes(), 10'000);
  client.Send(std::string(1'000'000, 'a'));
  EXPECT_TRUE(Eventually([&] { return queued_bytes() > 1'000'000; }));
  client.Send(std::string(3'000'000, 'a'));
  const Held held = NextHeld();
  With(held, [](HttpCall& call) { EXPECT_EQ(call.charge()->size(), 4'000'000); });

  EXPECT_THAT(Ask(Post("/echo", std::string(5 << 20, 'a'))), Answers(429, "retry later"));
  EXPECT_THAT(Ask(PostHead("/echo", 12 << 20)), Answers(413, "--memory-limit"));
  With(held, [](HttpCall& call) { call.charge()->ForceResize(kSmallestCaps.queued_bytes); });
  EXPECT_THAT(Ask(Get("/files/a")), Answers(429, "retry later"));
  EXPECT_THAT(Ask("GET /health HTTP/1.1\r\nA: " + std::string(9000, 'a')),
              Answers(429, "retry later"));
  EXPECT_EQ(Ask(Get("/health", "Content-Length: 20\r\n") + std::string(20, 'a')).status, 200);
}

TEST_P(HttpOrHttpsTest, AStreamGoesOutAsItComesAndAFailureIsItsLastEvent) {
  Start();
  RawHttpClient client = Connect();
  const Held held = Hold(client);
  With(held, [](HttpCall& call) { call.BeginStream(); });
  EXPECT_THAT(client.ReadHead().headers,
              IsSupersetOf({Pair("content-type", "text/event-stream; charset=utf-8"),
                            Pair("cache-control", "no-cache"), Pair("x-accel-buffering", "no")}));
  With(held, [](HttpCall& call) { call.Send({}); });
  With(held, [](HttpCall& call) { call.Send(absl::Cord("a")); });
  EXPECT_EQ(client.ReadChunk(), "a");
  With(held, [](HttpCall& call) {
    call.Send(absl::Cord("b"));
    call.Fail(absl::InternalError("oops"));
    call.Send(absl::Cord("c"));
  });
  EXPECT_EQ(client.ReadChunks(), "bdata: toy 500: oops\n\n");
  EXPECT_EQ(client.Ask(Get("/health")).status, 200);
}

TEST_P(HttpOrHttpsTest, BurstsFarOverEveryCapReachAClientThatReads) {
  Start();
  const std::string large = Pattern(6 << 20);
  RawHttpClient client = Connect();
  With(Hold(client), [&](HttpCall& call) { call.Finish(absl::Cord(large + large + large)); });
  EXPECT_TRUE(client.ReadAnswer().body == large + large + large);

  const Held held = Hold(client);
  std::string expected;
  for (const std::string& message : {large, std::string("a"), large, large, std::string("b")}) {
    With(held, [&](HttpCall& call) { call.Send(absl::Cord(message)); });
    expected += message;
  }
  With(held, [](HttpCall& call) { call.Finish({}); });
  EXPECT_TRUE(client.ReadAnswer().body == expected);
}

TEST_P(HttpOrHttpsTest, AClientThatLeavesAbandonsItsCallAtAnyStage) {
  Start();
  const auto leaves = [&](const std::function<void(HttpCall&)>& stage,
                          absl::string_view more = "") {
    std::optional client = Connect();
    const Held held = Hold(*client);
    With(held, stage);
    if (!more.empty()) client->Send(more);
    EXPECT_FALSE(HasEnded(held, std::chrono::seconds(0)));
    client.reset();
    return HasEnded(held) && Eventually([&] { return held.call.expired(); });
  };
  EXPECT_TRUE(leaves([](HttpCall&) {}));
  EXPECT_TRUE(leaves([](HttpCall&) {}, Post("/echo", Pattern(40'000))));
  EXPECT_TRUE(leaves([](HttpCall& call) { call.BeginStream(); }));
  EXPECT_TRUE(leaves([](HttpCall& call) { call.Send(absl::Cord(Pattern(8 << 20))); }));

  RawHttpClient first = Connect();
  const Held with_turn = Hold(first);
  With(with_turn, [](HttpCall& call) { call.AwaitTurn(3 << 20, [](const absl::Status&) {}); });
  EXPECT_TRUE(
      leaves([](HttpCall& call) { call.AwaitTurn(3 << 20, [](const absl::Status&) { FAIL(); }); }));
  first.EndSending();
  EXPECT_TRUE(HasEnded(with_turn));
}

TEST_F(HttpTest, AProbeIsAnsweredAfterItsClientHasStoppedSending) {
  Start();
  RawHttpClient client = Connect();
  OnLoop([&] {
    client.Send(Get("/health"));
    client.EndSending();
  });
  EXPECT_EQ(client.ReadAnswer().status, 200);
}

TEST_F(HttpTest, AStreamKeepsItsTurnUntilItsFirstMessage) {
  Start();
  RawHttpClient client = Connect();
  const Held held = Hold(client);
  With(held, [](HttpCall& call) {
    call.AwaitTurn(3 << 20, [&call](const absl::Status&) { call.BeginStream(); });
  });
  EXPECT_EQ(client.ReadHead().status, 200);
  RawHttpClient other = Connect();
  With(Hold(other), [](HttpCall& call) {
    call.AwaitTurn(3 << 20, [&call](const absl::Status&) { call.Finish({}); });
  });
  OnLoop([&] { EXPECT_EQ(rpc_->output().num_waiting(), 1); });
  With(held, [](HttpCall& call) { call.Send(absl::Cord("a")); });
  EXPECT_EQ(other.ReadAnswer().status, 200);
}

TEST_F(HttpTest, AStreamThatGoesUnreadEndsWithItsReason) {
  patience_.in_the_way = absl::ZeroDuration();
  Start();
  RawHttpClient client = Connect();
  const Held held = Hold(client);
  const absl::Cord message(std::string(32 << 10, 'a'));
  EXPECT_TRUE(Eventually([&] {
    With(held, [&](HttpCall& call) { call.Send(message); });
    return HasEnded(held, std::chrono::seconds(0));
  }));
  const std::string body = client.ReadAnswer().body;
  EXPECT_THAT(body.substr(body.find_first_not_of('a')),
              testing::ContainsRegex("^data: toy 429: .* unread"));
}

TEST_F(HttpTest, AFinishedAnswerThatGoesUnreadLosesItsConnection) {
  patience_.in_the_way = -TransferAllowance(16 << 20);  // No time at all.
  Start();
  RawHttpClient client = Connect();
  const Held held = Hold(client);
  With(held, [](HttpCall& call) { call.Finish(absl::Cord(std::string(16 << 20, 'a'))); });
  EXPECT_TRUE(Eventually([&] { return held.call.expired(); }));
  EXPECT_LT(client.ReadAnswer().body.size(), 16 << 20);
}

TEST_F(HttpTest, EveryWaitForAClientEnds) {
  patience_.otherwise = patience_.for_headers = patience_.between_requests =
      absl::Milliseconds(200);
  Start();
  RawHttpClient silent = Connect();
  RawHttpClient in_head = Connect();
  in_head.Send("GET /hea");
  RawHttpClient in_body = Connect();
  in_body.Send(PostHead("/echo", 2) + "a");
  RawHttpClient answered_late = Connect();
  const Held held = Hold(answered_late);

  EXPECT_EQ(silent.ReadToEnd(), "");
  EXPECT_THAT(in_head.ReadAnswer(), Answers(408, "headers took over 200ms"));
  EXPECT_THAT(in_body.ReadAnswer(), Answers(408, "body took over 200ms"));
  With(held, [](HttpCall& call) { call.Finish({}); });
  EXPECT_EQ(answered_late.ReadAnswer().status, 200);
  EXPECT_TRUE(Eventually([&] { return queued_bytes() == 0; }));  // Though no client has closed.
}

TEST_F(HttpTest, AHandshakeThatNeverComesEnds) {
  UseTls();
  patience_.for_headers = absl::ZeroDuration();
  Start();
  EXPECT_EQ(RawHttpClient(http_->port()).ReadToEnd(), "");
}

TEST_F(HttpTest, AStalledUploadMakesWayForOthers) {
  patience_.in_the_way = absl::ZeroDuration();
  caps_.queued_bytes = 100'000;
  Start();
  RawHttpClient stalled = Connect();
  stalled.Send(PostHead("/echo", 40'000) + std::string(39'999, 'a'));
  EXPECT_TRUE(Eventually([&] { return queued_bytes() > 40'000; }));
  Charge other(rpc_->queue_budget(), 0);
  EXPECT_TRUE(Eventually([&] { return other.Resize(70'000).ok(); }));
  EXPECT_THAT(stalled.ReadAnswer(), Answers(408, "while others waited"));
}

TEST_P(HttpOrHttpsTest, PastTheLimitOnlyProbesAreAnswered) {
  Start(/*max_connections=*/1);
  std::optional busy = Connect();
  const Held held = Hold(*busy);
  EXPECT_THAT(Ask(Post("/echo", "a")), Answers(503, "1 connections are all in use"));
  EXPECT_EQ(Ask(Get("/health")).status, 200);
  busy.reset();
  EXPECT_TRUE(Eventually([&] { return queued_bytes() == 0; }));
  EXPECT_EQ(Ask(Post("/echo", "a")).status, 200);
}

TEST_F(HttpTest, ThereAreNoMoreConnectionsThanTheCapCouldHold) {
  UseTls();
  caps_.queued_bytes = 30'000;
  Start();
  const RawHttpClient first = Connect();
  EXPECT_THAT(Ask(Get("/health")).headers, Contains(Pair("connection", "close")));
}

TEST_F(HttpTest, IdleConnectionsMakeRoom) {
  patience_.in_the_way = absl::ZeroDuration();
  Start(/*max_connections=*/2);
  RawHttpClient busy = Connect();
  const Held held = Hold(busy);
  RawHttpClient idle = Connect();
  EXPECT_EQ(idle.Ask(Get("/health")).status, 200);
  const RawHttpClient newcomer = Connect();
  EXPECT_EQ(idle.ReadToEnd(), "");
  EXPECT_FALSE(HasEnded(held, std::chrono::seconds(0)));
}

TEST_F(HttpTest, NoSocketOutlivesAnExec) {
  const auto inheritable = [] {
    int count = 0;
    for (int fd = 0; fd < 1024; ++fd) count += fcntl(fd, F_GETFD) == 0;
    return count;
  };
  Start();
  const int before = inheritable();
  const auto other = HttpTransport::Listen(options_, {}, *rpc_, {}, Format).value();
  RawHttpClient client = Connect();
  EXPECT_EQ(client.Ask(Get("/health")).status, 200);
  EXPECT_EQ(inheritable(), before);
}

TEST_F(HttpTest, AClientWaitsOutAWantOfFiles) {
  Start();
  rlimit usual;
  getrlimit(RLIMIT_NOFILE, &usual);
  const auto lowest_free = static_cast<rlim_t>(UniqueFd(open("/dev/null", O_RDONLY)).get());
  const rlimit only_one_more{lowest_free + 1, usual.rlim_max};
  setrlimit(RLIMIT_NOFILE, &only_one_more);
  RawHttpClient client = Connect();
  client.Send(Get("/health"));
  absl::SleepFor(absl::Milliseconds(20));
  EXPECT_EQ(queued_bytes(), 0);
  setrlimit(RLIMIT_NOFILE, &usual);
  EXPECT_EQ(client.ReadAnswer().status, 200);
}

TEST_F(HttpTest, AThousandStreamsShareOneThreadAndTheSmallestCap) {
  constexpr int kStreams = 1000;
  Start();
  const std::string body = Pattern(8000);
  std::list<RawHttpClient> clients;
  std::vector<Held> calls;
  for (int i = 0; i < kStreams; ++i) calls.push_back(Hold(clients.emplace_back(Connect()), body));
  EXPECT_LT(std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}),
            kStreams / 4);

  for (int step = 0; step <= 5; ++step) {
    OnLoop([&] {
      for (int i = 0; i < kStreams; ++i) {
        const auto call = calls[i].call.lock();
        step < 5 ? call->Send(absl::Cord(absl::StrCat(step)))
                 : call->Finish(absl::Cord(absl::StrCat(":", i)));
      }
    });
  }
  for (int i = 0; RawHttpClient & client : clients)
    EXPECT_EQ(client.ReadAnswer().body, absl::StrCat("01234:", i++));
}

TEST_P(HttpOrHttpsTest, ClosingLetsAFinishedAnswerOut) {
  Start();
  RawHttpClient idle = Connect();
  EXPECT_EQ(idle.Ask(Get("/health")).status, 200);
  RawHttpClient client = Connect();
  const Held held = Hold(client);
  const auto closed =
      std::async(std::launch::async, [&] { std::exchange(http_, nullptr)->Close(); });
  EXPECT_EQ(idle.ReadToEnd(), "");
  With(held, [](HttpCall& call) { call.Finish(absl::Cord("just in time")); });
  EXPECT_THAT(client.ReadAnswer(), Answers(200, "just in time"));
}

TEST_F(HttpTest, ClosingDropsACallThatDoesNotEnd) {
  Start();
  RawHttpClient client = Connect();
  const Held held = Hold(client);
  Stop();
  EXPECT_TRUE(HasEnded(held));
  EXPECT_EQ(client.ReadToEnd(), "");
}

TEST_F(HttpTest, ListensOnEveryAddressOfANameAndRefusesATakenPort) {
  options_.host = "localhost";
  Start();
  EXPECT_EQ(Ask(Get("/health")).status, 200);
  const auto listen = [&](const std::string& host, int port) {
    return HttpTransport::Listen({.host = host, .http_port = port}, {}, *rpc_, {}, Format);
  };
  for (const int port : {http_->port(), rpc_->port()}) {
    EXPECT_THAT(listen("127.0.0.1", port), FailsWith(Code::kUnavailable, "choose another --port"));
  }
  EXPECT_THAT(listen("127.0.0.1", 65536), FailsWith(Code::kInvalidArgument, "65535"));

  for (const char* host : {"::1", "[::1]"}) {
    const auto transport = listen(host, 0);
    if (absl::IsInvalidArgument(transport.status())) GTEST_SKIP() << transport.status();
    RawHttpClient early((*transport)->port(), nullptr, AF_INET6);
    (*transport)->Start();
    EXPECT_EQ(early.Ask(Get("/")).status, 404);
    (*transport)->Close();
  }
}

}  // namespace
}  // namespace lockstep
