// Both transports on loopback, with routes and methods that only echo or hand their calls over.
#pragma once

#include <deque>
#include <future>
#include <memory>
#include <string>
#include <utility>

#include <absl/synchronization/mutex.h>
#include <gmock/gmock.h>
#include <openssl/pem.h>
#include <openssl/x509.h>

#include "tests/api/raw_http_client.h"
#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/api/grpc/transport.h"
#include "worker/api/http/transport.h"

namespace lockstep {

// A new key, and a certificate for localhost that it signed itself.
struct SelfSigned {
  SelfSigned() {
    EVP_PKEY* pair = EVP_EC_gen("P-256");
    X509* x509 = X509_new();
    X509_gmtime_adj(X509_getm_notBefore(x509), -3600);
    X509_gmtime_adj(X509_getm_notAfter(x509), 3600);
    X509_NAME_add_entry_by_txt(X509_get_subject_name(x509), "CN", MBSTRING_ASC,
                               reinterpret_cast<const unsigned char*>("localhost"), -1, -1, 0);
    X509_set_issuer_name(x509, X509_get_subject_name(x509));
    X509_set_pubkey(x509, pair);
    CHECK_GT(X509_sign(x509, pair, EVP_sha256()), 0);

    BIO* bio = BIO_new(BIO_s_mem());
    const auto take = [bio](int written) {
      CHECK_EQ(written, 1);
      std::string pem(BIO_pending(bio), '\0');
      BIO_read(bio, pem.data(), static_cast<int>(pem.size()));
      return pem;
    };
    char passphrase[] = "open sesame";
    certificate = take(PEM_write_bio_X509(bio, x509));
    key = take(PEM_write_bio_PrivateKey(bio, pair, nullptr, nullptr, 0, nullptr, nullptr));
    encrypted_key = take(
        PEM_write_bio_PrivateKey(bio, pair, EVP_aes_128_cbc(), nullptr, 0, nullptr, passphrase));
    BIO_free(bio);
    X509_free(x509);
    EVP_PKEY_free(pair);
  }

  std::string certificate;
  std::string key;
  std::string encrypted_key;
};

MATCHER_P2(Answers, status, text, "") {
  *result_listener << arg.status << " " << arg.body.substr(0, 300);
  return arg.status == status && absl::StrContains(arg.body, text);
}

class ToyTransportsTest : public testing::Test {
 protected:
  static constexpr RequestCaps kSmallestCaps = {11 << 20, 5 << 20};

  // A call to /hold.
  struct Held {
    std::weak_ptr<HttpCall> call;
    std::shared_future<void> work;  // Ready once the call has let go of the promise.
  };

  static HttpError Format(const absl::Status& error, int status) {
    return {status, absl::StrCat("toy ", status, ": ", error.message())};
  }

  ~ToyTransportsTest() override { Stop(); }

  void UseTls() {
    options_.tls_certificate_file = folder_.Write("certificate.pem", identity_.certificate);
    options_.tls_key_file = folder_.Write("key.pem", identity_.key);
    client_tls_.reset(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
    CHECK_EQ(SSL_CTX_load_verify_file(client_tls_.get(), options_.tls_certificate_file.c_str()), 1);
    SSL_CTX_set_verify(client_tls_.get(), SSL_VERIFY_PEER, nullptr);
  }

  void Start(int max_connections = kMaxHttpConnections) {
    const auto echo = [](const auto& call, std::string body) {
      call->Finish(absl::Cord(std::move(body)));
    };
    const auto name = [](const auto& call, const std::string&) {
      call->Finish(absl::Cord(call->path()));
    };
    const auto fail = [](const auto& call, const std::string& code) {
      call->Fail({static_cast<absl::StatusCode>(std::stoi(code)), "failed"});
    };
    const auto hold = [this](const std::shared_ptr<HttpCall>& call, const std::string&) {
      const auto work = std::make_shared<std::promise<void>>();
      call->Keep(work);
      const absl::MutexLock lock(&mutex_);
      held_.push_back({call, work->get_future()});
    };
    const ErrorFormat other = [](const absl::Status&, int status) {
      return HttpError{422, absl::StrCat("other ", status)};
    };

    rpc_ =
        RpcTransport::Listen(
            options_, patience_,
            {{"toy.Toy", {{"Echo", echo}, {.name = "Open", .handler = echo, .needs_key = false}}}})
            .value();
    rpc_->Start();
    OnLoop([this] { rpc_->SetCaps(caps_); });
    http_ =
        HttpTransport::Listen(
            options_, patience_, *rpc_,
            {{"POST", "/echo", echo},
             {"POST", "/fail", fail},
             {"POST", "/hold", hold},
             {"POST", "/other", fail, other},
             {.method = "GET", .path = "/files/*", .handler = name, .content_type = "text/plain"},
             {.method = "GET",
              .path = "/health",
              .handler = name,
              .is_probe = true,
              .needs_key = false}},
            Format, max_connections)
            .value();
    http_->Start();
  }

  // Checks that all memory has been given back.
  void Stop() {
    if (http_) std::exchange(http_, nullptr)->Close();
    if (!rpc_) return;
    rpc_->Close();
    EXPECT_EQ(rpc_->queue_budget()->used_bytes(), 0);
    EXPECT_EQ(rpc_->output().used_bytes(), 0);
    rpc_.reset();
  }

  RawHttpClient Connect() { return RawHttpClient(http_->port(), client_tls_.get()); }
  HttpAnswer Ask(absl::string_view request) { return Connect().Ask(request); }

  // Waits for it.
  void OnLoop(const std::function<void()>& task) {
    std::promise<void> done;
    rpc_->Post([&] {
      task();
      done.set_value();
    });
    done.get_future().wait();
  }

  // Does nothing if the call is over.
  void With(const Held& held, const std::function<void(HttpCall&)>& task) {
    OnLoop([&] {
      if (const auto call = held.call.lock()) task(*call);
    });
  }

  Held Hold(RawHttpClient& client, absl::string_view body = "") {
    CHECK(client.Send(Post("/hold", body)));
    return NextHeld();
  }

  Held NextHeld() {
    const auto any = [this] { return !held_.empty(); };
    const absl::MutexLock lock(&mutex_);
    CHECK(mutex_.AwaitWithTimeout(absl::Condition(&any), absl::Minutes(1)));
    Held held = std::move(held_.front());
    held_.pop_front();
    return held;
  }

  static bool HasEnded(const Held& held, std::chrono::seconds wait = std::chrono::minutes(1)) {
    return held.work.wait_for(wait) == std::future_status::ready;
  }

  static bool Eventually(const std::function<bool()>& holds) {
    for (const absl::Time deadline = absl::Now() + absl::Minutes(1); !holds();) {
      if (absl::Now() > deadline) return false;
      absl::SleepFor(absl::Milliseconds(1));
    }
    return true;
  }

  int64_t queued_bytes() const { return rpc_->queue_budget()->used_bytes(); }

  // For Start.
  ListenOptions options_{.grpc_port = 0, .http_port = 0};
  Patience patience_{.in_the_way = absl::Minutes(10)};
  RequestCaps caps_ = kSmallestCaps;

  const TempFolder folder_;
  const SelfSigned identity_;
  std::shared_ptr<SSL_CTX> client_tls_;
  std::unique_ptr<RpcTransport> rpc_;
  std::unique_ptr<HttpTransport> http_;

 private:
  absl::Mutex mutex_;
  std::deque<Held> held_;
};

}  // namespace lockstep
