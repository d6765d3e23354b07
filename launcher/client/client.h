#pragma once

#include <memory>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "launcher/client/server_access.h"
#include "lockstep/v1/generate.pb.h"

namespace lockstep {

// A blocking client of lockstep.v1.GenerateService. The server's errors keep their code and their
// message; a server that cannot be reached is kUnavailable. Callbacks run on the caller's thread.
class Client {
 public:
  using RequestMaker = absl::FunctionRef<v1::GenerateRequest(int index)>;
  using PieceHandler = absl::FunctionRef<absl::Status(int index, const v1::GenerateResponse&)>;

  // The first call connects, always directly: proxy variables are for the web, and would swallow
  // loopback traffic.
  static absl::StatusOr<std::unique_ptr<Client>> Create(const ServerAccess& server);

  virtual ~Client() = default;

  virtual absl::StatusOr<v1::GetStatusResponse> GetStatus() = 0;
  virtual absl::StatusOr<v1::GenerateResponse> Generate(const v1::GenerateRequest& request) = 0;

  // Runs `count` streams, `concurrency` at a time, making each request just before it is sent.
  // The first error, the server's or the handler's, cancels them all.
  virtual absl::Status StreamMany(int count, int concurrency, RequestMaker make_request,
                                  PieceHandler on_piece) = 0;

  absl::Status Stream(const v1::GenerateRequest& request,
                      absl::FunctionRef<absl::Status(const v1::GenerateResponse&)> on_piece) {
    return StreamMany(
        1, 1, [&](int) { return request; },
        [&](int, const v1::GenerateResponse& piece) { return on_piece(piece); });
  }
};

}  // namespace lockstep
