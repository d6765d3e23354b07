// Keys, TLS and web pages, on both transports.
#include <absl/strings/str_replace.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/client_unary_call.h>

#include "tests/api/toy_transports.h"

namespace lockstep {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::Key;
using ::testing::Pair;
using Code = absl::StatusCode;

class AccessTest : public ToyTransportsTest {
 protected:
  absl::Status CallRpc(const std::string& method, const std::string& authorization = "",
                       const std::string& message = "hi") {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetSslTargetNameOverride("localhost");
    const auto channel =
        grpc::CreateCustomChannel(absl::StrCat("127.0.0.1:", rpc_->port()),
                                  client_tls_ ? grpc::SslCredentials({identity_.certificate})
                                              : grpc::InsecureChannelCredentials(),
                                  arguments);
    grpc::ClientContext context;
    if (!authorization.empty()) context.AddMetadata("authorization", authorization);
    const std::string path = "/toy.Toy/" + method;
    const grpc::Slice slice(message);
    grpc::ByteBuffer answer;
    const grpc::Status status = grpc::internal::BlockingUnaryCall(
        channel.get(), {path.c_str(), grpc::internal::RpcMethod::NORMAL_RPC}, &context,
        grpc::ByteBuffer(&slice, 1), &answer);
    EXPECT_EQ(answer.Length(), status.ok() ? message.size() : 0);
    return {static_cast<Code>(status.error_code()), status.error_message()};
  }

  HttpAnswer CallHttp(const std::string& authorization) {
    return Ask(Post("/echo", "hi", absl::StrCat("Authorization: ", authorization, "\r\n")));
  }

  HttpAnswer From(absl::string_view origin) {
    return Ask(Post("/echo", "hi", absl::StrCat("Origin: ", origin, "\r\n")));
  }
};

TEST_F(AccessTest, WithoutKeysAnyHeaderWillDo) {
  Start();
  for (const char* authorization : {"", "Bearer", "Bearer EMPTY", "Basic abc"}) {
    EXPECT_EQ(CallHttp(authorization).status, 200);
    EXPECT_OK(CallRpc("Echo", authorization));
  }
}

TEST_F(AccessTest, AnyOneKeyAdmitsAndNothingElseDoes) {
  options_.api_keys = {"first", "second"};
  Start();
  for (const char* authorization : {"Bearer first", "bearer  second"}) {
    EXPECT_EQ(CallHttp(authorization).status, 200);
    EXPECT_OK(CallRpc("Echo", authorization));
  }
  for (const char* authorization :
       {"", "Bearer", "first", "Basic first", "Bearer firs", "Bearer firsts", "Bearer FIRST"}) {
    const HttpAnswer answer = CallHttp(authorization);
    EXPECT_THAT(answer, Answers(401, "API key")) << authorization;
    EXPECT_THAT(answer.body, testing::Not(HasSubstr("firs")));
    EXPECT_THAT(answer.headers, Contains(Pair("www-authenticate", "Bearer")));
    EXPECT_THAT(CallRpc("Echo", authorization), FailsWith(Code::kUnauthenticated, "API key"));
  }
  EXPECT_EQ(Ask(PostHead("/echo", 1000)).status, 401);  // Its body is not waited for.
  EXPECT_EQ(Ask(Get("/health")).status, 200);
  EXPECT_OK(CallRpc("Open"));
}

TEST_F(AccessTest, GrpcHonoursTheLimitOnRequests) {
  options_.max_request_bytes = 1000;
  Start();
  EXPECT_OK(CallRpc("Echo", "", std::string(1000, 'a')));
  EXPECT_THAT(CallRpc("Echo", "", std::string(1001, 'a')),
              FailsWith(Code::kResourceExhausted, "1000"));
}

TEST_F(AccessTest, TlsServesBothProtocolsAndNothingOlderOrPlain) {
  UseTls();
  Start();
  EXPECT_OK(CallRpc("Echo"));
  SSL_CTX_set_security_level(client_tls_.get(), 0);
  SSL_CTX_set_min_proto_version(client_tls_.get(), TLS1_VERSION);
  for (const int version : {TLS1_1_VERSION, TLS1_2_VERSION, TLS1_3_VERSION}) {
    SSL_CTX_set_max_proto_version(client_tls_.get(), version);
    for (const int port : {http_->port(), rpc_->port()}) {
      EXPECT_EQ(RawHttpClient(port, client_tls_.get()).connected(), version >= TLS1_2_VERSION);
    }
  }
  EXPECT_EQ(RawHttpClient(http_->port()).Ask(Get("/health")).status, 0);
  EXPECT_EQ(Ask(Get("/health")).status, 200);
  client_tls_.reset();
  EXPECT_THAT(CallRpc("Echo"), FailsWith(Code::kUnavailable, ""));
}

TEST_F(AccessTest, OneFileMayHoldKeyAndCertificateAsAnEditorSavedThem) {
  UseTls();
  options_.tls_key_file.clear();
  options_.tls_certificate_file = folder_.Write(
      "both.pem",
      absl::StrReplaceAll("\xef\xbb\xbf" + identity_.key + "\n" + identity_.certificate + "\n",
                          {{"\n", "\r\n"}}));
  Start();
  EXPECT_OK(CallRpc("Echo"));
  EXPECT_EQ(Ask(Get("/health")).status, 200);
}

TEST_F(AccessTest, BadTlsFilesAreNamedAtListen) {
  Start();
  const auto expect = [&](const std::string& certificate, const std::string& key,
                          const char* text) {
    ListenOptions options = options_;
    options.tls_certificate_file = certificate;
    options.tls_key_file = key;
    const absl::Status status = RpcTransport::Listen(options, {}, {}).status();
    EXPECT_THAT(std::string(status.message()), HasSubstr(text));
    EXPECT_EQ(ExitCode(status), 2) << status;
    EXPECT_EQ(HttpTransport::Listen(options, {}, *rpc_, {}, Format).status(), status);
  };
  const std::string certificate = folder_.Write("certificate.pem", identity_.certificate);
  const std::string key = folder_.Write("key.pem", identity_.key);
  expect(folder_.path() / "missing.pem", key, "missing.pem");
  expect(certificate, folder_.path() / "missing.pem", "missing.pem");
  expect("", key, "needs --ssl-certfile");
  expect(certificate, "", "certificate.pem holds no PEM private key");
  expect(key, key, "key.pem holds no PEM certificate");
  expect(folder_.Write("cut.pem", identity_.certificate.substr(0, 200)), key, "damaged");
  expect(certificate, folder_.Write("other.pem", SelfSigned().key), "does not match");
  expect(certificate, folder_.Write("locked.pem", identity_.encrypted_key),
         "locked.pem is encrypted");
}

TEST_F(AccessTest, ByDefaultOnlyPagesOnLoopbackMayCall) {
  Start();
  EXPECT_THAT(Ask(Get("/health")).headers,
              testing::Not(Contains(Key("access-control-allow-origin"))));
  for (const char* origin : {"http://localhost", "https://localhost:3000", "http://127.0.0.1:80",
                             "http://[::1]", "http://[::1]:5173"}) {
    EXPECT_THAT(From(origin).headers, Contains(Pair("access-control-allow-origin", origin)));
  }
  for (const char* origin : {"", "null", "https://example.com", "http://localhost.example.com",
                             "http://127.0.0.1.example.com", "http://localhost:80@example.com"}) {
    const HttpAnswer answer = From(origin);
    EXPECT_THAT(answer, Answers(403, "--allowed-origins")) << origin;
    EXPECT_THAT(answer.headers, testing::Not(Contains(Key("access-control-allow-origin"))));
  }
}

TEST_F(AccessTest, AListedPageGetsItsPreflightWithoutAKeyAndCanReadRefusals) {
  options_.allowed_origins = {"https://App.example/"};
  options_.api_keys = {"key"};
  Start();
  HttpAnswer preflight =
      Ask("OPTIONS /echo HTTP/1.1\r\nOrigin: https://app.example\r\nAccess-Control-Request-Method: "
          "POST\r\n\r\n");
  EXPECT_EQ(preflight.status, 200);
  EXPECT_THAT(preflight.headers["access-control-allow-methods"], HasSubstr("POST"));
  EXPECT_THAT(preflight.headers["access-control-allow-headers"], HasSubstr("Authorization"));
  const HttpAnswer refusal = From("https://app.example");
  EXPECT_EQ(refusal.status, 401);
  EXPECT_THAT(refusal.headers,
              Contains(Pair("access-control-allow-origin", "https://app.example")));
  EXPECT_EQ(From("http://localhost").status, 403);
}

TEST_F(AccessTest, AStarAdmitsEveryPage) {
  options_.allowed_origins = {"*"};
  Start();
  EXPECT_THAT(From("https://example.com").headers,
              Contains(Pair("access-control-allow-origin", "*")));
}

}  // namespace
}  // namespace lockstep
