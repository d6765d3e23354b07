#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include <openssl/types.h>

#include "worker/base/file.h"

namespace lockstep {

// A TCP connection that never blocks, with or without TLS. Its thread must block SIGPIPE.
//
// OpenSSL works on the descriptor itself and holds buffers only while it has bytes in them. Asio's
// TLS stream would keep four of 17 KiB for each connection.
class Socket {
 public:
  // How many bytes were moved: 0 means to try again once the descriptor is ready. Nothing means
  // that the peer has gone, or has no more to send.
  using Progress = std::optional<size_t>;

  // `tls` may be null.
  Socket(UniqueFd fd, SSL_CTX* tls);

  bool in_handshake() const;

  // These two carry out the handshake as well. After a Write of 0, offer the same bytes again, or
  // those and more.
  Progress Read(std::span<char> buffer);
  Progress Write(std::span<const char> bytes);

  // Tells the peer that nothing more will come. From then on, Read leaves bytes encrypted.
  void EndWriting();

  // Makes closing drop what the kernel has not yet sent.
  void DropUnsent();

 private:
  Progress FromTls(int result) const;

  UniqueFd fd_;
  std::unique_ptr<SSL, void (*)(SSL*)> tls_;
};

}  // namespace lockstep
