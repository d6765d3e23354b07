// An HTTP client that sends exactly the bytes it is given, and shares no code with the server.
#pragma once

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <csignal>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <glog/logging.h>
#include <openssl/ssl.h>

#include "worker/base/file.h"

namespace lockstep {

struct HttpAnswer {
  int status = 0;                              // 0 if the connection closed instead.
  std::map<std::string, std::string> headers;  // Names are in lower case.
  std::string body;
};

inline std::string Get(absl::string_view target, absl::string_view headers = "") {
  return absl::StrCat("GET ", target, " HTTP/1.1\r\nHost: x\r\n", headers, "\r\n");
}

inline std::string PostHead(absl::string_view target, size_t length,
                            absl::string_view headers = "") {
  return absl::StrCat("POST ", target, " HTTP/1.1\r\nHost: x\r\nContent-Length: ", length, "\r\n",
                      headers, "\r\n");
}

inline std::string Post(absl::string_view target, absl::string_view body = "",
                        absl::string_view headers = "") {
  return absl::StrCat(PostHead(target, body.size(), headers), body);
}

class RawHttpClient {
 public:
  // To the loopback address of `family`. `tls` may be null.
  explicit RawHttpClient(int port, SSL_CTX* tls = nullptr, int family = AF_INET)
      : fd_(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    std::signal(SIGPIPE, SIG_IGN);
    const timeval timeout{.tv_sec = 60};
    const int on = 1;
    const int buffer_bytes = 128 << 10;  // Or it grows, and hides a stall.
    setsockopt(fd_.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
    setsockopt(fd_.get(), SOL_SOCKET, SO_RCVBUF, &buffer_bytes, sizeof(buffer_bytes));
    setsockopt(fd_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    const sockaddr_in v4{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    const sockaddr_in6 v6{AF_INET6, htons(port), 0, IN6ADDR_LOOPBACK_INIT};
    connected_ = family == AF_INET
                     ? connect(fd_.get(), reinterpret_cast<const sockaddr*>(&v4), sizeof(v4)) == 0
                     : connect(fd_.get(), reinterpret_cast<const sockaddr*>(&v6), sizeof(v6)) == 0;
    if (tls == nullptr) return;
    tls_.reset(SSL_new(tls));
    SSL_set_fd(tls_.get(), fd_.get());
    connected_ = SSL_connect(tls_.get()) == 1;
  }

  bool connected() const { return connected_; }

  bool Send(absl::string_view bytes) {
    if (!tls_) return WriteAll(fd_.get(), bytes);
    return SSL_write(tls_.get(), bytes.data(), static_cast<int>(bytes.size())) > 0;
  }

  // With TLS, the connection itself stays open both ways.
  void EndSending() {
    if (tls_) {
      SSL_shutdown(tls_.get());
    } else {
      shutdown(fd_.get(), SHUT_WR);
    }
  }

  HttpAnswer Ask(absl::string_view request) {
    CHECK(Send(request));
    return ReadAnswer();
  }

  HttpAnswer ReadHead() {
    HttpAnswer answer;
    const std::string first = ReadLine();
    if (first.empty()) return answer;
    CHECK_EQ(first.substr(0, 9), "HTTP/1.1 ");
    answer.status = std::stoi(first.substr(9));
    for (std::string line; !(line = ReadLine()).empty();) {
      const std::vector<std::string> field = absl::StrSplit(line, absl::MaxSplits(": ", 1));
      CHECK(answer.headers.emplace(absl::AsciiStrToLower(field.at(0)), field.at(1)).second) << line;
    }
    return answer;
  }

  HttpAnswer ReadAnswer() {
    HttpAnswer answer = ReadHead();
    if (answer.headers.contains("content-length")) {
      answer.body = Read(std::stoul(answer.headers["content-length"]));
    } else {
      answer.body = answer.headers.contains("transfer-encoding") ? ReadChunks() : ReadToEnd();
    }
    return answer;
  }

  // Empty at the end of the stream, which must be a proper one.
  std::string ReadChunk() {
    const std::string size = ReadLine();
    CHECK(!size.empty()) << "the stream was cut short";
    std::string chunk = Read(std::stoul(size, nullptr, 16));
    CHECK_EQ(Read(2), "\r\n");
    return chunk;
  }

  std::string ReadChunks() {
    std::string body;
    for (std::string chunk; !(chunk = ReadChunk()).empty();) body += chunk;
    return body;
  }

  std::string ReadToEnd() { return Read(std::string::npos); }

 private:
  bool Fill() {
    char bytes[64 << 10];
    errno = 0;
    const ssize_t count = tls_ ? SSL_read(tls_.get(), bytes, sizeof(bytes))
                               : recv(fd_.get(), bytes, sizeof(bytes), 0);
    CHECK(count > 0 || errno != EAGAIN) << "the server neither answered nor closed";
    if (count > 0) buffer_.append(bytes, count);
    return count > 0;
  }

  std::string Read(size_t size) {
    while (buffer_.size() < size && Fill()) continue;
    std::string bytes = buffer_.substr(0, size);
    buffer_.erase(0, size);
    return bytes;
  }

  std::string ReadLine() {
    while (buffer_.find("\r\n") == std::string::npos) {
      if (!Fill()) return "";
    }
    std::string line = Read(buffer_.find("\r\n"));
    Read(2);
    return line;
  }

  UniqueFd fd_;
  std::unique_ptr<SSL, void (*)(SSL*)> tls_{nullptr, SSL_free};
  bool connected_;
  std::string buffer_;
};

}  // namespace lockstep
