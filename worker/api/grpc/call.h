// One gRPC call. All of this is for the EventLoop's thread.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/byte_buffer.h>

#include "worker/api/api_keys.h"
#include "worker/api/call_base.h"
#include "worker/api/grpc/transport.h"
#include "worker/api/grpc/upload_gate.h"

namespace lockstep {

// The operations under way on a completion queue, each with what to do when it completes.
class Completions {
 public:
  using Callback = std::function<void(bool ok)>;

  void* Expect(Callback callback) {
    ++count_;
    return new Callback(std::move(callback));
  }

  Callback Take(void* tag) {
    --count_;
    return std::move(*std::unique_ptr<Callback>(static_cast<Callback*>(tag)));
  }

  bool empty() const { return count_ == 0; }

 private:
  int count_ = 0;
};

// Each operation under way holds a reference to it.
class GrpcCall final : public CallBase<Call>,
                       public std::enable_shared_from_this<GrpcCall>,
                       UploadGate::Upload {
 public:
  // What a client may send of a request before we read it. A longer one costs it a round trip.
  static constexpr int kWindowBytes = 4 << 10;

  GrpcCall(const RpcMethod& method, Completions& completions, UploadGate& gate,
           OutputBudget& output)
      : CallBase(output, Outbox::Writes::kOneMessage),
        method_(method),
        completions_(completions),
        gate_(gate) {}

  // Only the headers have come so far.
  void Arrive(const ApiKeys& keys, const std::shared_ptr<QueueBudget>& queue);

  // gRPC has finished with it, for whatever reason.
  void Done();

  // gRPC fills these in when the call arrives.
  grpc::ServerContext context;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream{&context};

 private:
  void BeginReading() override;
  void Refuse(const absl::Status& reason) override { Fail(reason); }
  void EndReading(bool ok);
  void LeaveGate();

  void WriteNext() override;
  void Disconnect(const absl::Status& reason) override;

  const RpcMethod& method_;
  Completions& completions_;
  UploadGate& gate_;
  std::optional<std::string> connection_;  // While in the gate.
  grpc::ByteBuffer request_;
  bool writing_ = false;
};

}  // namespace lockstep
