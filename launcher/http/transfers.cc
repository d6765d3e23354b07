#include "launcher/http/transfers.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>

#include <glog/logging.h>

namespace lockstep {
namespace {

constexpr long kConnectTimeoutSeconds = 10;

}  // namespace

Transfers::Transfers(const std::string& api_key, int max_connections)
    : epoll_(epoll_create1(EPOLL_CLOEXEC)), multi_(CHECK_NOTNULL(curl_multi_init())) {
  PCHECK(epoll_);
  curl_multi_setopt(multi_, CURLMOPT_SOCKETFUNCTION, Watch);
  curl_multi_setopt(multi_, CURLMOPT_SOCKETDATA, this);
  curl_multi_setopt(multi_, CURLMOPT_MAXCONNECTS, long{max_connections});
  AddHeader("Content-Type: application/json");
  AddHeader("Expect:");
  if (!api_key.empty()) AddHeader("Authorization: Bearer " + api_key);
}

Transfers::~Transfers() {
  curl_multi_cleanup(multi_);
  curl_slist_free_all(headers_);
}

CURL* Transfers::Add(const std::string& url) {
  CURL* curl = CHECK_NOTNULL(curl_easy_init());
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  curl_easy_setopt(curl, CURLOPT_PROXY, "");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectTimeoutSeconds);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers_);
  CHECK_EQ(curl_multi_add_handle(multi_, curl), CURLM_OK);
  return curl;
}

void Transfers::Remove(CURL* curl) {
  curl_multi_remove_handle(multi_, curl);
  curl_easy_cleanup(curl);
}

std::vector<Transfers::Ended> Transfers::Wait(absl::Duration timeout) {
  long due_ms = -1;
  curl_multi_timeout(multi_, &due_ms);
  if (due_ms >= 0) timeout = std::min(timeout, absl::Milliseconds(due_ms));
  // Up, or the last millisecond before a deadline would be spent spinning.
  timeout =
      absl::Ceil(std::clamp(timeout, absl::ZeroDuration(), absl::Hours(1)), absl::Milliseconds(1));
  std::array<epoll_event, 256> events;
  const int num_events = epoll_wait(epoll_.get(), events.data(), events.size(),
                                    static_cast<int>(absl::ToInt64Milliseconds(timeout)));
  int count = 0;
  for (int i = 0; i < num_events; ++i) {
    curl_multi_socket_action(multi_, events[i].data.fd, /*ev_bitmask=*/0, &count);
  }
  curl_multi_socket_action(multi_, CURL_SOCKET_TIMEOUT, /*ev_bitmask=*/0, &count);

  std::vector<Ended> ended;
  while (const CURLMsg* message = curl_multi_info_read(multi_, &count)) {
    ended.push_back({message->easy_handle, message->data.result});
  }
  return ended;
}

int Transfers::Watch(CURL* /*curl*/, curl_socket_t socket, int what, Transfers* self,
                     void* /*unused*/) {
  const int epoll = self->epoll_.get();
  epoll_ctl(epoll, EPOLL_CTL_DEL, socket, nullptr);
  if (what == CURL_POLL_REMOVE) return 0;
  epoll_event event = {.data = {.fd = socket}};
  if ((what & CURL_POLL_IN) != 0) event.events |= EPOLLIN;
  if ((what & CURL_POLL_OUT) != 0) event.events |= EPOLLOUT;
  PCHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &event) == 0);
  return 0;
}

void Transfers::AddHeader(const std::string& line) {
  headers_ = CHECK_NOTNULL(curl_slist_append(headers_, line.c_str()));
}

int HttpStatus(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

int MakeRoomForConnections(int wanted) {
  // Rank 0 inherits the limit, and may keep half of it for other things.
  constexpr int kFilesPerConnection = 2;
  constexpr int kOtherFiles = 32;
  const int num_files = RaiseOpenFileLimit(int64_t{kFilesPerConnection} * wanted + kOtherFiles);
  return std::max(1, (num_files - kOtherFiles) / kFilesPerConnection);
}

}  // namespace lockstep
