#pragma once

namespace lockstep {

// Keeps gRPC and protobuf out of the log. What matters comes back from them as a status, and no
// client may fill a server's log.
void SilenceGrpc();

}  // namespace lockstep
