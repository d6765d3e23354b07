#include "launcher/client/client.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <list>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/time/clock.h>
#include <glog/logging.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "lockstep/v1/generate.grpc.pb.h"
#include "worker/base/grpc_logs.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

constexpr int kConnectTimeoutMs = 5000;
constexpr int kKeepaliveMs = 20000;
constexpr std::chrono::seconds kStatusTimeout(30);

using Credentials = std::shared_ptr<grpc::ChannelCredentials>;

// Accepts one certificate. An endpoint file has the address that a server listens on, which is
// seldom the name that its certificate was issued for.
class PinnedVerifier final : public grpc::experimental::ExternalCertificateVerifier {
 public:
  explicit PinnedVerifier(absl::string_view pem) : pem_(WithoutSpace(pem)) {}

  bool Verify(grpc::experimental::TlsCustomVerificationCheckRequest* request,
              std::function<void(grpc::Status)> /*callback*/, grpc::Status* verdict) override {
    const grpc::string_ref offered = request->peer_cert();
    if (offered.empty() ||
        !absl::StrContains(pem_, WithoutSpace({offered.data(), offered.size()}))) {
      *verdict = {grpc::StatusCode::UNAUTHENTICATED, "not the endpoint file's certificate"};
    }
    return true;  // The verdict is in.
  }

  void Cancel(grpc::experimental::TlsCustomVerificationCheckRequest* /*request*/) override {}

 private:
  static std::string WithoutSpace(absl::string_view pem) {
    std::string text(pem);
    std::erase_if(text, absl::ascii_isspace);
    return text;
  }

  const std::string pem_;
};

absl::StatusOr<Credentials> ChooseCredentials(const ServerAccess& server) {
  const std::string& file =
      server.ca_file.empty() ? server.pinned_certificate_file : server.ca_file;
  if (file.empty()) return grpc::InsecureChannelCredentials();
  ASSIGN_OR_RETURN(const std::string pem, ReadCertificates(file));
  if (!server.ca_file.empty()) return grpc::SslCredentials({.pem_root_certs = pem});

  namespace tls = grpc::experimental;
  tls::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(std::make_shared<tls::StaticDataCertificateProvider>(pem));
  options.watch_root_certs();  // Or it would need the system's, which may be missing.
  options.set_verify_server_certs(false);
  options.set_check_call_host(false);
  options.set_certificate_verifier(tls::ExternalCertificateVerifier::Create<PinnedVerifier>(pem));
  return tls::TlsCredentials(options);
}

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address,
                                           const Credentials& credentials) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Despite its name, the time that one attempt to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kConnectTimeoutMs);
  // A host that vanishes must not look like a long prefill.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Bandwidth probes would wake the server between its steps, for streams of a few bytes.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  return grpc::CreateCustomChannel("dns:///" + address, credentials, arguments);
}

// One call of GenerateStream. It has one operation under way at any time, and is that one's tag.
struct OpenStream {
  enum class Phase : uint8_t { kStarting, kReading, kFinishing };

  int index = 0;
  Phase phase = Phase::kStarting;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncReader<v1::GenerateResponse>> reader;
  v1::GenerateResponse piece;
  grpc::Status status;
};

class GrpcClient final : public Client {
 public:
  GrpcClient(const ServerAccess& server, const Credentials& credentials)
      : server_(server), channel_(OpenChannel(server.address, credentials)), stub_(channel_) {}

  absl::StatusOr<v1::GetStatusResponse> GetStatus() override {
    grpc::ClientContext context;
    Authorize(context);
    context.set_deadline(std::chrono::system_clock::now() + kStatusTimeout);
    v1::GetStatusResponse response;
    RETURN_IF_ERROR(Explain(stub_.GetStatus(&context, {}, &response)));
    return response;
  }

  absl::StatusOr<v1::GenerateResponse> Generate(const v1::GenerateRequest& request) override {
    grpc::ClientContext context;
    Authorize(context);
    v1::GenerateResponse response;
    RETURN_IF_ERROR(Explain(stub_.Generate(&context, request, &response)));
    return response;
  }

  std::unique_ptr<Streams> OpenStreams() override { return std::make_unique<GrpcStreams>(*this); }

 private:
  class GrpcStreams final : public Streams {
   public:
    explicit GrpcStreams(GrpcClient& client) : client_(client) {}

    ~GrpcStreams() override {
      for (OpenStream& stream : streams_) stream.context.TryCancel();
      const auto ignore = [](int, const v1::GenerateResponse&) { return absl::OkStatus(); };
      while (!streams_.empty()) std::ignore = Wait(absl::InfiniteDuration(), ignore);
    }

    void Start(int index, const v1::GenerateRequest& request) override {
      OpenStream& stream = streams_.emplace_back();
      stream.index = index;
      client_.Authorize(stream.context);
      stream.reader = client_.stub_.AsyncGenerateStream(&stream.context, request, &queue_, &stream);
    }

    absl::StatusOr<bool> Wait(absl::Duration timeout, PieceHandler on_piece) override {
      void* tag = nullptr;
      bool ok = false;
      const auto deadline = absl::ToChronoTime(absl::Now() + timeout);
      if (queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;

      OpenStream& stream = *static_cast<OpenStream*>(tag);
      if (stream.phase == OpenStream::Phase::kFinishing) {
        const absl::Status status = client_.Explain(stream.status);
        streams_.remove_if([&](const OpenStream& other) { return &other == tag; });
        RETURN_IF_ERROR(status);
        return true;
      }
      if (!ok) {
        stream.phase = OpenStream::Phase::kFinishing;
        stream.reader->Finish(&stream.status, &stream);
        return false;
      }
      absl::Status handled;
      if (stream.phase == OpenStream::Phase::kReading)
        handled = on_piece(stream.index, stream.piece);
      stream.phase = OpenStream::Phase::kReading;
      stream.reader->Read(&stream.piece, &stream);
      RETURN_IF_ERROR(handled);
      return false;
    }

   private:
    GrpcClient& client_;
    grpc::CompletionQueue queue_;
    std::list<OpenStream> streams_;
  };

  void Authorize(grpc::ClientContext& context) const {
    if (!server_.api_key.empty()) context.AddMetadata("authorization", "Bearer " + server_.api_key);
  }

  // Passes the server's own errors on, and rewords those that gRPC made.
  absl::Status Explain(const grpc::Status& status) {
    if (status.error_code() == grpc::StatusCode::UNAVAILABLE &&
        channel_->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_READY) {
      VLOG(1) << status.error_message();
      return absl::UnavailableError(
          reached_
              ? absl::StrCat("the server at ", server_.address, " went away; its log may say why")
              : absl::StrCat("cannot reach a server at ", server_.address, "; ",
                             WayToReach(status.error_message())));
    }
    reached_ = true;
    if (status.error_code() == grpc::StatusCode::UNAUTHENTICATED) return KeyRefused(server_);
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }

  const char* WayToReach(const std::string& reason) const {
    if (absl::StrContains(reason, "Connection refused")) {
      return "start one with `lockstep serve`, or name another with --server or --endpoint-file";
    }
    if (server_.ca_file.empty() && server_.pinned_certificate_file.empty()) {
      return "check the address, and give --ssl-ca-certs if it uses TLS";
    }
    return "check the address, that it uses TLS, and that its certificate is trusted for that host";
  }

  const ServerAccess server_;
  const std::shared_ptr<grpc::Channel> channel_;
  v1::GenerateService::Stub stub_;
  bool reached_ = false;
};

bool IsHostAndPort(absl::string_view address) {
  const size_t colon = address.rfind(':');
  int port = 0;
  return colon != absl::string_view::npos && colon > 0 &&
         std::ranges::all_of(address, [](char c) { return c > ' ' && c != '/'; }) &&
         absl::SimpleAtoi(address.substr(colon + 1), &port) && port > 0 && port <= UINT16_MAX;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Client>> Client::Create(const ServerAccess& server) {
  RETURN_IF_ERROR(CheckApiKey(server));
  if (!IsHostAndPort(server.address)) {
    return InvalidArgument("the server's address \"", absl::CHexEscape(server.address),
                           "\" is not HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051");
  }
  SilenceGrpc();
  ASSIGN_OR_RETURN(const Credentials credentials, ChooseCredentials(server));
  return std::make_unique<GrpcClient>(server, credentials);
}

absl::Status Client::Stream(const v1::GenerateRequest& request,
                            absl::FunctionRef<absl::Status(const v1::GenerateResponse&)> on_piece) {
  const std::unique_ptr<Streams> streams = OpenStreams();
  streams->Start(0, request);
  const auto forward = [&](int, const v1::GenerateResponse& piece) { return on_piece(piece); };
  for (bool ended = false; !ended;) {
    ASSIGN_OR_RETURN(ended, streams->Wait(absl::InfiniteDuration(), forward));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
