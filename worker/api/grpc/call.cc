#include "worker/api/grpc/call.h"

#include <vector>

#include <glog/logging.h>
#include <grpc/grpc.h>

#include "worker/base/status.h"

namespace lockstep {
namespace {

// A status travels in a header, and clients refuse more than 8 KiB of those.
constexpr size_t kMaxErrorBytes = 2000;
// What gRPC and this file hold for a call, as measured in resident memory, apart from its headers.
constexpr int64_t kCallBytes = 16 << 10;
constexpr int64_t kHeaderOverheadBytes = 160;

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxErrorBytes))};
}

std::string Flatten(const grpc::ByteBuffer& message) {
  std::vector<grpc::Slice> slices;
  CHECK(message.Dump(&slices).ok());
  std::string bytes;
  bytes.reserve(message.Length());
  for (const grpc::Slice& slice : slices) {
    bytes.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  return bytes;
}

// Long messages are not copied: each slice keeps the cord alive.
grpc::ByteBuffer ToByteBuffer(const absl::Cord& message) {
  constexpr size_t kMaxCopiedBytes = 512;
  if (const auto flat = message.TryFlat(); flat && flat->size() <= kMaxCopiedBytes) {
    const grpc::Slice slice(flat->data(), flat->size());
    return {&slice, 1};
  }
  std::vector<grpc::Slice> slices;
  for (const absl::string_view chunk : message.Chunks()) {
    slices.emplace_back(
        const_cast<char*>(chunk.data()), chunk.size(),
        [](void* owner) { delete static_cast<absl::Cord*>(owner); }, new absl::Cord(message));
  }
  return {slices.data(), slices.size()};
}

absl::string_view Authorization(const grpc::ServerContext& context) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

}  // namespace

void GrpcCall::Arrive(const ApiKeys& keys, const std::shared_ptr<QueueBudget>& queue) {
  if (method_.needs_key) {
    if (const absl::Status status = keys.Check(Authorization(context)); !status.ok()) {
      return Fail(status);
    }
  }
  int64_t base_bytes = kCallBytes;
  for (const auto& [key, value] : context.client_metadata()) {
    base_bytes += kHeaderOverheadBytes + static_cast<int64_t>(key.size() + value.size());
  }
  charge_ = std::make_shared<Charge>(queue, base_bytes);
  if (method_.is_probe) charge_->ForceResize(kWindowBytes);
  if (const absl::Status status = charge_->Resize(kWindowBytes); !status.ok()) return Fail(status);
  if (ended()) return;
  connection_ = context.peer();
  gate_.Enter(*connection_, *this);
}

void GrpcCall::Done() {
  LeaveGate();
  Abandon();
}

void GrpcCall::BeginReading() {
  stream.Read(&request_,
              completions_.Expect([self = shared_from_this()](bool ok) { self->EndReading(ok); }));
}

void GrpcCall::EndReading(bool ok) {
  LeaveGate();
  grpc::ByteBuffer request;
  request.Swap(&request_);
  if (ended()) return;
  if (!ok) return Fail(InvalidArgument("the call brought no request"));

  const auto size = static_cast<int64_t>(request.Length());
  if (const absl::Status status = charge_->Resize(2 * size); !status.ok()) return Fail(status);
  std::string bytes = Flatten(request);
  request.Clear();
  charge_->ForceResize(size);
  method_.handler(shared_from_this(), std::move(bytes));
}

void GrpcCall::LeaveGate() {
  if (connection_) gate_.Leave(*std::exchange(connection_, std::nullopt), *this);
}

// gRPC allows one write at a time. It buffers no more than that one for a client that has stopped
// reading, since a write completes only when flow control has let all of it out.
void GrpcCall::WriteNext() {
  if (writing_ || (!outbox_.has_backlog() && !ending_)) return;
  writing_ = true;
  void* tag = completions_.Expect([self = shared_from_this()](bool ok) {
    self->writing_ = false;
    self->outbox_.EndWrite();
    if (!ok) return self->Abandon();
    self->WriteNext();
  });
  const auto take_ending = [this] { return ToGrpc(*std::exchange(ending_, std::nullopt)); };
  if (!outbox_.has_backlog()) return stream.Finish(take_ending(), tag);

  const grpc::ByteBuffer message = ToByteBuffer(outbox_.BeginWrite());
  if (!outbox_.has_backlog() && ending_) {
    stream.WriteAndFinish(message, {}, take_ending(), tag);
  } else {
    stream.Write(message, tag);
  }
}

void GrpcCall::Disconnect(const absl::Status& reason) {
  grpc_call_cancel_with_status(context.c_call(), static_cast<grpc_status_code>(reason.code()),
                               std::string(reason.message()).c_str(), nullptr);
}

}  // namespace lockstep
