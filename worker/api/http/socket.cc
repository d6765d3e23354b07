#include "worker/api/http/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <utility>

#include <glog/logging.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

namespace lockstep {
namespace {

Socket::Progress FromSystem(ssize_t result) {
  if (result > 0) return result;
  return result < 0 && errno == EAGAIN ? Socket::Progress(0) : std::nullopt;
}

}  // namespace

Socket::Socket(UniqueFd fd, SSL_CTX* tls) : fd_(std::move(fd)), tls_(nullptr, SSL_free) {
  const int on = 1;
  setsockopt(fd_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  if (tls == nullptr) return;
  tls_.reset(CHECK_NOTNULL(SSL_new(tls)));
  CHECK_EQ(SSL_set_fd(tls_.get(), fd_.get()), 1);
  SSL_set_mode(tls_.get(), SSL_MODE_RELEASE_BUFFERS | SSL_MODE_ENABLE_PARTIAL_WRITE |
                               SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  SSL_set_accept_state(tls_.get());
}

bool Socket::in_handshake() const { return tls_ && SSL_is_init_finished(tls_.get()) == 0; }

Socket::Progress Socket::Read(std::span<char> buffer) {
  if (!tls_) return FromSystem(recv(fd_.get(), buffer.data(), buffer.size(), 0));
  return FromTls(SSL_read(tls_.get(), buffer.data(), static_cast<int>(buffer.size())));
}

Socket::Progress Socket::Write(std::span<const char> bytes) {
  if (!tls_) return FromSystem(send(fd_.get(), bytes.data(), bytes.size(), 0));
  return FromTls(SSL_write(tls_.get(), bytes.data(), static_cast<int>(bytes.size())));
}

Socket::Progress Socket::FromTls(int result) const {
  if (result > 0) return result;
  const int error = SSL_get_error(tls_.get(), result);
  ERR_clear_error();  // Or the thread's next connection would be blamed for it.
  return error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE ? Progress(0) : std::nullopt;
}

void Socket::EndWriting() {
  if (tls_) {
    SSL_shutdown(tls_.get());
    ERR_clear_error();
    tls_.reset();
  }
  shutdown(fd_.get(), SHUT_WR);
}

void Socket::DropUnsent() {
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  setsockopt(fd_.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
}

}  // namespace lockstep
