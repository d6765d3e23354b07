#include "worker/api/tls.h"

#include <glog/logging.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include "worker/base/file.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

Owned<BIO> Reader(const std::string& pem) {
  return {BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free_all};
}

std::string TakeReason() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "unknown error";
}

absl::Status UseChain(SSL_CTX* context, const std::string& pem, const std::string& file) {
  const Owned<BIO> reader = Reader(pem);
  int count = 0;
  while (const Owned<X509> next{PEM_read_bio_X509(reader.get(), nullptr, nullptr, nullptr),
                                X509_free}) {
    const bool used = count++ == 0 ? SSL_CTX_use_certificate(context, next.get()) == 1
                                   : SSL_CTX_add1_chain_cert(context, next.get()) == 1;
    if (!used) return InvalidArgument("cannot use the certificate in ", file, ": ", TakeReason());
  }
  const bool at_end = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  ERR_clear_error();
  if (!at_end) return InvalidArgument(file, " holds a damaged certificate; check --ssl-certfile");
  if (count == 0) return InvalidArgument(file, " holds no PEM certificate; check --ssl-certfile");
  return absl::OkStatus();
}

absl::Status UseKey(SSL_CTX* context, const std::string& pem, const std::string& file) {
  bool encrypted = false;
  // OpenSSL's own callback would ask the terminal for a passphrase.
  const auto decline = [](char*, int, int, void* asked) {
    *static_cast<bool*>(asked) = true;
    return -1;
  };
  const Owned<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(Reader(pem).get(), nullptr, decline, &encrypted), EVP_PKEY_free);
  const bool matches =
      key && X509_check_private_key(SSL_CTX_get0_certificate(context), key.get()) == 1;
  ERR_clear_error();
  if (encrypted) {
    return InvalidArgument("the key in ", file, " is encrypted; decrypt it with `openssl pkey`");
  }
  if (!key) return InvalidArgument(file, " holds no PEM private key; check --ssl-keyfile");
  if (!matches) {
    return InvalidArgument("the key in ", file,
                           " does not match the certificate; check --ssl-keyfile, and that the "
                           "server's own certificate is the first in --ssl-certfile");
  }
  if (SSL_CTX_use_PrivateKey(context, key.get()) == 1) return absl::OkStatus();
  return InvalidArgument("cannot use the key in ", file, ": ", TakeReason());
}

}  // namespace

absl::StatusOr<std::optional<TlsIdentity>> LoadTlsIdentity(const ListenOptions& options) {
  const std::string& chain_file = options.tls_certificate_file;
  const std::string& key_file = options.tls_key_file.empty() ? chain_file : options.tls_key_file;
  if (key_file.empty()) return std::nullopt;
  if (chain_file.empty()) return InvalidArgument("--ssl-keyfile needs --ssl-certfile too");

  TlsIdentity identity;
  ASSIGN_OR_RETURN(identity.chain_pem, ReadTextFile(chain_file));
  ASSIGN_OR_RETURN(identity.key_pem, ReadTextFile(key_file));
  SSL_CTX* context = CHECK_NOTNULL(SSL_CTX_new(TLS_server_method()));
  identity.context.reset(context, SSL_CTX_free);
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);  // Tickets cost us no memory.
  RETURN_IF_ERROR(UseChain(context, identity.chain_pem, chain_file));
  RETURN_IF_ERROR(UseKey(context, identity.key_pem, key_file));
  return identity;
}

}  // namespace lockstep
