#include "worker/cluster/link.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace lockstep {

void Link::Send(Message message) {
  const absl::MutexLock lock(&mutex_);
  if (unsent_.empty() || message.header.kind != Message::Kind::kHeartbeat) {
    message.header.text_bytes = message.text.size();
    unsent_.append(reinterpret_cast<const char*>(&message.header), sizeof(message.header));
    unsent_ += message.text;
  }
  const ssize_t count = send(fd(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (count > 0) unsent_.erase(0, count);
}

bool Link::Receive(std::vector<Message>& messages) {
  std::array<char, 4096> buffer;
  ssize_t count = 0;
  while ((count = recv(fd(), buffer.data(), buffer.size(), 0)) > 0) {
    received_.append(buffer.data(), count);
  }
  const bool is_open = count < 0 && errno == EAGAIN;
  for (Message::Header header; received_.size() >= sizeof(header);) {
    std::memcpy(&header, received_.data(), sizeof(header));
    if (received_.size() < sizeof(header) + header.text_bytes) break;
    messages.push_back({header, received_.substr(sizeof(header), header.text_bytes)});
    received_.erase(0, sizeof(header) + header.text_bytes);
  }
  return is_open;
}

}  // namespace lockstep
