#include "launcher/batch/poster.h"

#include <sys/epoll.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include <curl/curl.h>
#include <glog/logging.h>

#include "worker/base/file.h"

namespace lockstep::batch {
namespace {

constexpr long kConnectTimeoutSeconds = 10;

size_t OnBody(char* data, size_t /*one*/, size_t size, std::string* body) {
  body->append(data, size);
  return size;
}

// With epoll, since curl_multi_perform makes a system call for every request, whichever is ready.
class CurlPoster final : public Poster {
 public:
  CurlPoster(const std::string& address, const std::string& api_key, int max_connections)
      : origin_("http://" + address),
        epoll_(epoll_create1(EPOLL_CLOEXEC)),
        multi_(CHECK_NOTNULL(curl_multi_init())) {
    PCHECK(epoll_);
    curl_multi_setopt(multi_, CURLMOPT_SOCKETFUNCTION, Watch);
    curl_multi_setopt(multi_, CURLMOPT_SOCKETDATA, this);
    curl_multi_setopt(multi_, CURLMOPT_MAXCONNECTS, long{max_connections});
    AddHeader("Content-Type: application/json");
    AddHeader("Expect:");
    if (!api_key.empty()) AddHeader("Authorization: Bearer " + api_key);
  }

  CurlPoster(const CurlPoster&) = delete;
  CurlPoster& operator=(const CurlPoster&) = delete;

  ~CurlPoster() override {
    while (!in_flight_.empty()) Remove(in_flight_.begin()->first);
    curl_multi_cleanup(multi_);
    curl_slist_free_all(headers_);
  }

  void Post(Exchange exchange) override {
    CURL* curl = CHECK_NOTNULL(curl_easy_init());
    auto& [request, response, window] = in_flight_[curl] = std::move(exchange);
    curl_easy_setopt(curl, CURLOPT_URL, (origin_ + request.path).c_str());
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectTimeoutSeconds);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers_);
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request.body.data());
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, curl_off_t{std::ssize(request.body)});
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, OnBody);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &response.body);
    CHECK_EQ(curl_multi_add_handle(multi_, curl), CURLM_OK);
  }

  std::vector<Exchange> Wait(absl::Duration timeout) override {
    long due_ms = -1;
    curl_multi_timeout(multi_, &due_ms);
    if (due_ms >= 0) timeout = std::min(timeout, absl::Milliseconds(due_ms));
    std::array<epoll_event, 256> events;
    const int num_events = epoll_wait(epoll_.get(), events.data(), events.size(),
                                      static_cast<int>(absl::ToInt64Milliseconds(timeout)));
    int count = 0;
    for (int i = 0; i < num_events; ++i) {
      curl_multi_socket_action(multi_, events[i].data.fd, /*ev_bitmask=*/0, &count);
    }
    curl_multi_socket_action(multi_, CURL_SOCKET_TIMEOUT, /*ev_bitmask=*/0, &count);

    std::vector<Exchange> ended;
    while (const CURLMsg* message = curl_multi_info_read(multi_, &count)) {
      ended.push_back(Finish(message->easy_handle, message->data.result));
    }
    return ended;
  }

 private:
  static int Watch(CURL* /*curl*/, curl_socket_t socket, int what, CurlPoster* self, void*) {
    const int epoll = self->epoll_.get();
    epoll_ctl(epoll, EPOLL_CTL_DEL, socket, nullptr);
    if (what == CURL_POLL_REMOVE) return 0;
    epoll_event event = {.data = {.fd = socket}};
    if ((what & CURL_POLL_IN) != 0) event.events |= EPOLLIN;
    if ((what & CURL_POLL_OUT) != 0) event.events |= EPOLLOUT;
    PCHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &event) == 0);
    return 0;
  }

  void AddHeader(const std::string& line) {
    headers_ = CHECK_NOTNULL(curl_slist_append(headers_, line.c_str()));
  }

  Exchange Finish(CURL* curl, CURLcode code) {
    Response& response = in_flight_.at(curl).response;
    if (code == CURLE_OK) {
      long status = 0;
      curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
      response.status = static_cast<int>(status);
      curl_header* id = nullptr;
      if (curl_easy_header(curl, "X-Request-Id", 0, CURLH_HEADER, -1, &id) == CURLHE_OK) {
        response.request_id = id->value;
      }
    } else {
      response.body = absl::StrCat(origin_, ": ", curl_easy_strerror(code));
    }
    return Remove(curl);
  }

  Exchange Remove(CURL* curl) {
    curl_multi_remove_handle(multi_, curl);
    auto entry = in_flight_.extract(curl);
    curl_easy_cleanup(curl);
    return std::move(entry.mapped());
  }

  const std::string origin_;
  const UniqueFd epoll_;
  CURLM* const multi_;
  curl_slist* headers_ = nullptr;
  std::map<CURL*, Exchange> in_flight_;  // libcurl points into these, so they must not move.
};

}  // namespace

std::unique_ptr<Poster> Poster::Create(const std::string& address, const std::string& api_key,
                                       int max_connections) {
  return std::make_unique<CurlPoster>(address, api_key, max_connections);
}

int MakeRoomForConnections(int wanted) {
  // Rank 0 inherits the limit, and may keep half of it for other things.
  constexpr int kFilesPerConnection = 2;
  constexpr int kOtherFiles = 32;
  const rlim_t needed = kFilesPerConnection * wanted + kOtherFiles;
  rlimit limit;
  PCHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
  const rlimit raised = {std::clamp(needed, limit.rlim_cur, limit.rlim_max), limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  const auto num_files = static_cast<int>(std::min(needed, limit.rlim_cur));
  return std::max(1, (num_files - kOtherFiles) / kFilesPerConnection);
}

}  // namespace lockstep::batch
