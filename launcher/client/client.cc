#include "launcher/client/client.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <list>

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <glog/logging.h>
#include <grpcpp/create_channel.h>

#include "lockstep/v1/generate.grpc.pb.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

constexpr int kConnectTimeoutMs = 5000;
constexpr int kKeepaliveMs = 20000;
constexpr std::chrono::seconds kStatusTimeout(30);

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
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
  return grpc::CreateCustomChannel("dns:///" + address, grpc::InsecureChannelCredentials(),
                                   arguments);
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
  explicit GrpcClient(const std::string& address)
      : address_(address), channel_(OpenChannel(address)), stub_(channel_) {}

  absl::StatusOr<v1::GetStatusResponse> GetStatus() override {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + kStatusTimeout);
    v1::GetStatusResponse response;
    RETURN_IF_ERROR(Explain(stub_.GetStatus(&context, {}, &response)));
    return response;
  }

  absl::StatusOr<v1::GenerateResponse> Generate(const v1::GenerateRequest& request) override {
    grpc::ClientContext context;
    v1::GenerateResponse response;
    RETURN_IF_ERROR(Explain(stub_.Generate(&context, request, &response)));
    return response;
  }

  absl::Status StreamMany(int count, int concurrency, RequestMaker make_request,
                          PieceHandler on_piece) override {
    grpc::CompletionQueue queue;
    std::list<OpenStream> streams;
    int num_started = 0;
    absl::Status result;
    const auto record = [&](const absl::Status& status) {
      if (status.ok() || !result.ok()) return;
      result = status;
      for (OpenStream& stream : streams) stream.context.TryCancel();
    };

    while (true) {
      while (result.ok() && num_started < count && std::ssize(streams) < concurrency) {
        OpenStream& stream = streams.emplace_back();
        stream.index = num_started++;
        stream.reader =
            stub_.AsyncGenerateStream(&stream.context, make_request(stream.index), &queue, &stream);
      }
      if (streams.empty()) return result;

      void* tag = nullptr;
      bool ok = false;
      CHECK(queue.Next(&tag, &ok));
      OpenStream& stream = *static_cast<OpenStream*>(tag);
      if (stream.phase == OpenStream::Phase::kFinishing) {
        record(Explain(stream.status));
        streams.remove_if([&](const OpenStream& other) { return &other == tag; });
      } else if (ok) {
        if (stream.phase == OpenStream::Phase::kReading && result.ok()) {
          record(on_piece(stream.index, stream.piece));
        }
        stream.phase = OpenStream::Phase::kReading;
        stream.reader->Read(&stream.piece, &stream);
      } else {
        stream.phase = OpenStream::Phase::kFinishing;
        stream.reader->Finish(&stream.status, &stream);
      }
    }
  }

 private:
  // Passes the server's own errors on, and rewords those that gRPC made.
  absl::Status Explain(const grpc::Status& status) {
    if (status.error_code() == grpc::StatusCode::UNAVAILABLE &&
        channel_->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_READY) {
      VLOG(1) << status.error_message();
      return absl::UnavailableError(
          reached_ ? absl::StrCat("the server at ", address_, " went away; its log may say why")
                   : absl::StrCat("cannot reach a server at ", address_,
                                  "; start one with `lockstep serve`, or check the address"));
    }
    reached_ = true;
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }

  const std::string address_;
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

absl::StatusOr<std::unique_ptr<Client>> Client::Create(const std::string& address) {
  if (!IsHostAndPort(address)) {
    return InvalidArgument("the server's address \"", absl::CHexEscape(address),
                           "\" is not HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051");
  }
  // Whatever matters comes back as a status.
  gpr_set_log_function([](gpr_log_func_args* entry) { VLOG(1) << "gRPC: " << entry->message; });
  return std::make_unique<GrpcClient>(address);
}

}  // namespace lockstep
